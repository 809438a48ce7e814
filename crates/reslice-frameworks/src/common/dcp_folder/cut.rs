//! Cuts tensors into chunks. Any tiling loads into any mesh; this one lets an FSDP rank read only its own file.

use reslice_core::{Rank, Region, Tensor};
use reslice_layout::placement::part;

/// torch's loader reads a whole chunk to use any part of it, so chunks are kept to this size.
const CHUNK_BYTES: u64 = 64 << 20;
/// About as many chunks as a folder is cut into, unless it has more tensors. Every rank of the job parses their list.
const CHUNK_TARGET: u64 = 1 << 16;

pub(super) struct Cutter {
    ranks: u64,
    /// How many neighbouring ranks' rows make one chunk: 1, unless that would give too many chunks.
    ranks_per_chunk: u64,
    chunk_bytes: u64,
}

impl Cutter {
    pub(super) fn new<'a>(tensors: impl Iterator<Item = &'a Tensor>, ranks: Rank) -> Self {
        let ranks = u64::from(ranks);
        let mut chunks = 0u64;
        let mut bytes = 0u64;
        for tensor in tensors {
            chunks += tensor.shape().first().map_or(0, |&rows| rows.min(ranks));
            bytes = bytes.saturating_add(tensor.byte_len());
        }
        let ranks_per_chunk = if chunks > CHUNK_TARGET {
            chunks.div_ceil(CHUNK_TARGET)
        } else {
            1
        };
        Self {
            ranks,
            ranks_per_chunk: ranks_per_chunk.min(ranks),
            chunk_bytes: CHUNK_BYTES.max(bytes / CHUNK_TARGET),
        }
    }

    /// The chunks of the `number`th tensor, each with the rank that stores it. Ranks take turns at shared chunks.
    pub(super) fn cut(&self, tensor: &Tensor, number: u64) -> Vec<(Region, Rank)> {
        let whole = Region::whole(tensor.shape());
        if tensor.ndim() == 0 || whole.is_void() {
            return vec![(whole, (number % self.ranks) as Rank)];
        }
        let rows = tensor.shape()[0];
        let mut chunks = Vec::new();
        for first in (0..self.ranks).step_by(self.ranks_per_chunk as usize) {
            let count = self.ranks_per_chunk.min(self.ranks - first);
            let held =
                part(rows, self.ranks, first).start..part(rows, self.ranks, first + count - 1).end;
            if held.is_empty() {
                break;
            }
            let rank = (first + number % count) as Rank;
            self.split(whole.with(0, held), tensor.dtype().size(), &mut |region| {
                chunks.push((region, rank))
            });
        }
        chunks
    }

    /// Cuts a box that is too large along its first dimensions, so that each part stays contiguous.
    fn split(&self, region: Region, element_bytes: u64, found: &mut impl FnMut(Region)) {
        let bytes = region.element_count() * element_bytes;
        let long_dim = region.iter().position(|range| range.end - range.start > 1);
        let dim = match long_dim {
            Some(dim) if bytes > self.chunk_bytes => dim,
            _ => return found(region),
        };
        let range = region[dim].clone();
        let step = (self.chunk_bytes / (bytes / (range.end - range.start))).max(1);
        for start in range.clone().step_by(step as usize) {
            self.split(
                region.with(dim, start..range.end.min(start + step)),
                element_bytes,
                found,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use reslice_core::{DType, Tiles};

    use super::*;

    fn zeros(shape: &[u64]) -> Tensor {
        Tensor::zeros(DType::F32, shape.into()).unwrap()
    }

    #[test]
    fn each_rank_gets_the_rows_that_fsdp_gives_it() {
        let tensor = zeros(&[5, 2]);
        let chunks = Cutter::new([&tensor].into_iter(), 4).cut(&tensor, 7);
        let rows: Vec<_> = chunks
            .iter()
            .map(|(region, rank)| (region[0].clone(), *rank))
            .collect();
        assert_eq!(rows, [(0..2, 0), (2..4, 1), (4..5, 2)]);
    }

    #[test]
    fn many_ranks_share_chunks() {
        let tensors = vec![zeros(&[4096, 8]); 1000];
        let cutter = Cutter::new(tensors.iter(), 1024);
        assert_eq!(cutter.cut(&tensors[0], 0).len(), 64);
    }

    #[test]
    fn chunks_tile_the_tensor_and_stay_small() {
        for (shape, ranks) in [
            (&[3, 20_000, 3001][..], 2),
            (&[1, 1, 40_000_000], 5),
            (&[100_000, 999], 3),
        ] {
            let tensor = zeros(shape);
            let chunks = Cutter::new([&tensor].into_iter(), ranks).cut(&tensor, 0);
            assert!(
                chunks
                    .iter()
                    .all(|(region, _)| region.fits(shape)
                        && region.element_count() * 4 <= CHUNK_BYTES)
            );
            assert_eq!(
                Tiles::new(chunks).unwrap().hole(&Region::whole(shape)),
                None
            );
        }
    }
}
