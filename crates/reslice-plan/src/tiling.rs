//! Cuts the wanted part of a computed matrix into tiles whose inputs fit a small buffer.

use std::ops::Range;

use reslice_core::{Kernel, Region, Tensor};

/// What the inputs and the result of one tile may take together...
const TILE_BYTES: u64 = 3 << 20;
/// ...unless there are so many inputs that each read would be shorter than this.
const LEAST_READ: u64 = 64 << 10;

/// The tiles of one computed matrix.
pub(crate) struct Tiling<'a> {
    result: &'a Tensor,
    kernel: &'a Kernel,
    grain: [u64; 2],
}

impl<'a> Tiling<'a> {
    pub(crate) fn new(result: &'a Tensor, kernel: &'a Kernel) -> Self {
        Self {
            result,
            kernel,
            grain: kernel.grain(result.shape()[1]),
        }
    }

    /// The least region around `wanted` that cuts no grain.
    pub(crate) fn cover(&self, wanted: &Region) -> Region {
        let widened = |dim: usize| {
            let grain = self.grain[dim];
            let end = wanted[dim].end.next_multiple_of(grain);
            wanted[dim].start / grain * grain..end.min(self.result.shape()[dim])
        };
        (0..2).map(widened).collect()
    }

    /// Halves `region`, which cuts no grain, until each tile is small enough.
    pub(crate) fn cut(&self, region: Region, tiles: &mut Vec<Region>) {
        let bytes = self.bytes_for(&region);
        let limit = TILE_BYTES.max(LEAST_READ * self.result.op().inputs().len() as u64);
        if bytes <= limit {
            return tiles.push(region);
        }
        // Whole rows are read fastest. But the right factor of a product shrinks only with the columns.
        let halves = match [0, 1].map(|dim| self.halves(&region, dim)) {
            [Some(by_rows), _] if self.bytes_for(&by_rows[0]) <= bytes / 4 * 3 => by_rows,
            [_, Some(halves)] | [Some(halves), None] => halves,
            [None, None] => return tiles.push(region),
        };
        for half in halves {
            self.cut(half, tiles);
        }
    }

    fn halves(&self, region: &Region, dim: usize) -> Option<[Region; 2]> {
        let Range { start, end } = region[dim];
        let grains = (end - start).div_ceil(self.grain[dim]);
        let middle = start + grains.div_ceil(2) * self.grain[dim];
        (grains > 1).then(|| [start..middle, middle..end].map(|range| region.with(dim, range)))
    }

    fn bytes_for(&self, tile: &Region) -> u64 {
        let mut bytes = tile.element_count() * self.result.dtype().size();
        for (index, input) in self.result.op().inputs().iter().enumerate() {
            let needed = self.kernel.needs(tile, index, input.shape());
            bytes = bytes.saturating_add(needed.element_count() * input.dtype().size());
        }
        bytes
    }
}
