//! Device matrices and tensor maps: how one tensor is spread over the ranks of one pipeline stage.

use std::ops::Range;

use reslice_core::{Error, Rank, Region, Result};

/// The most ranks that a layout or a strategy may describe.
pub(crate) const RANK_LIMIT: Rank = 1 << 18;
/// The most axes in a device matrix, and the most dimensions in a tensor map.
const AXIS_LIMIT: usize = 64;

/// Cuts a tensor into a grid of blocks, and gives each rank one. Ranks with the same block are replicas.
///
/// The ranks fill the device matrix in row-major order. Its axes are numbered from the right, so axis 0 varies
/// fastest. The tensor map lists, for each dimension of the tensor, the axes that cut it, outermost first.
/// With the matrix `[2, 3]`:
///
/// ```text
///  map [[1], [0]]    map [[0], []]    map [[0, 1]]
///    0 | 1 | 2           0, 3         0 | 3 | 1 | 4 | 2 | 5
///    3 | 4 | 5           1, 4
///                        2, 5
/// ```
///
/// A block is named by its index in each dimension. A layout that cuts nothing fits a tensor of any shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    device_matrix: Vec<Rank>,
    tensor_map: Vec<Vec<usize>>,
    /// The axes that cut each dimension, outermost first.
    cutting: Vec<Vec<Axis>>,
    /// The axes that cut nothing, highest number first.
    free: Vec<Axis>,
    optimizer_shards: Rank,
    rows: Rows,
}

/// How the first dimension is shared out. Only old embedding tables are not cut evenly.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Every block has as many rows.
    Even,
    /// The blocks end at these rows.
    Ending(Vec<u64>),
    /// The rows fall into this many equal fields, and rank `r` holds part `r` of each: of 8 rows in 2 fields,
    /// the first of 2 ranks holds rows 0, 1, 4 and 5. Such a piece is no box, so it has no region.
    Fields(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Axis {
    size: Rank,
    /// The distance between ranks that are neighbours on this axis.
    stride: Rank,
}

fn count(axes: &[Axis]) -> Rank {
    axes.iter().map(|axis| axis.size).product()
}

/// The number whose digits are the coordinates of `rank` on `axes`.
fn place(axes: &[Axis], rank: Rank) -> Rank {
    axes.iter().fold(0, |index, axis| {
        index * axis.size + rank / axis.stride % axis.size
    })
}

/// The lowest rank with that [`place`].
fn rank_at(axes: &[Axis], mut place: Rank) -> Rank {
    let mut rank = 0;
    for axis in axes.iter().rev() {
        rank += place % axis.size * axis.stride;
        place /= axis.size;
    }
    rank
}

/// Building one.
impl Layout {
    /// A layout with even cuts and no optimizer sharding.
    pub fn new(device_matrix: &[Rank], tensor_map: &[Vec<usize>]) -> Result<Self> {
        let lengths = [device_matrix.len(), tensor_map.len()]
            .into_iter()
            .chain(tensor_map.iter().map(Vec::len));
        if lengths.max() > Some(AXIS_LIMIT) {
            return Err(Error::limit(format!(
                "a device matrix or tensor map may have at most {AXIS_LIMIT} entries"
            )));
        }
        let mut axes = Vec::new();
        let mut stride = 1 as Rank;
        for &size in device_matrix.iter().rev() {
            axes.push(Some(Axis { size, stride }));
            stride = stride
                .checked_mul(size)
                .filter(|ranks| (1..=RANK_LIMIT).contains(ranks))
                .ok_or_else(|| {
                    Error::limit(format!(
                        "the device matrix {device_matrix:?} must have 1 to {RANK_LIMIT} ranks"
                    ))
                })?;
        }
        let mut take = |&number: &usize| match axes.get_mut(number) {
            Some(Some(axis)) if axis.size == 1 => Ok(*axis),
            Some(slot) => slot
                .take()
                .ok_or_else(|| Error::mismatch(format!("the tensor map uses axis {number} twice"))),
            None => Err(Error::mismatch(format!(
                "the device matrix {device_matrix:?} has no axis {number}"
            ))),
        };
        let cutting = tensor_map
            .iter()
            .map(|numbers| numbers.iter().map(&mut take).collect())
            .collect::<Result<_>>()?;
        let free = axes.into_iter().rev().flatten().collect();
        let device_matrix = device_matrix.to_vec();
        let tensor_map = tensor_map.to_vec();
        Ok(Self {
            device_matrix,
            tensor_map,
            cutting,
            free,
            optimizer_shards: 1,
            rows: Rows::Even,
        })
    }

    /// Cuts the rows of each block again, into `shards`, and deals these out in turn to the block's replicas.
    ///
    /// ```
    /// # use {reslice_core::Region, reslice_layout::Layout};
    /// // Ranks 2 and 6 held rows 8 to 11. Now each has half of them.
    /// let layout = Layout::new(&[2, 4], &[vec![0], vec![]])?.with_optimizer_shards(2)?;
    /// assert_eq!(layout.region_of(6, &[16, 6])?, Region::from(vec![10..12, 0..6]));
    /// # Ok::<(), reslice_core::Error>(())
    /// ```
    pub fn with_optimizer_shards(self, shards: Rank) -> Result<Self> {
        let replicas = count(&self.free);
        if !replicas.is_multiple_of(shards) {
            return Err(Error::mismatch(format!(
                "{shards} optimizer shards do not divide {replicas} replicas"
            )));
        }
        if shards > 1 && (self.cutting.is_empty() || self.rows != Rows::Even) {
            return Err(Error::mismatch(
                "optimizer sharding needs rows that are cut evenly",
            ));
        }
        Ok(Self {
            optimizer_shards: shards,
            ..self
        })
    }

    /// Gives the blocks along the first dimension these numbers of rows.
    pub fn with_row_counts(self, counts: &[u64]) -> Result<Self> {
        let blocks = self.grid().first().copied().unwrap_or(0);
        if counts.len() as u64 != blocks || blocks == 0 {
            return Err(Error::mismatch(format!(
                "{} row counts are given for {blocks} blocks",
                counts.len()
            )));
        }
        let running_total = |end: &mut u64, &count: &u64| {
            *end = end.saturating_add(count);
            Some(*end)
        };
        Ok(Self {
            rows: Rows::Ending(counts.iter().scan(0, running_total).collect()),
            ..self
        })
    }

    /// Cuts each of `fields` equal runs of rows over all ranks, whatever the tensor map says. See [`Rows::Fields`].
    pub fn with_fields(self, fields: u64) -> Result<Self> {
        if fields == 0 {
            return Ok(self);
        }
        let mut tensor_map = vec![Vec::new(); self.tensor_map.len().max(1)];
        tensor_map[0] = (0..self.device_matrix.len()).rev().collect();
        Ok(Self {
            rows: Rows::Fields(fields),
            ..Self::new(&self.device_matrix, &tensor_map)?
        })
    }
}

/// Ranks and blocks, whatever the tensor's shape.
impl Layout {
    /// The sizes of the device axes, with axis 0 last.
    pub fn device_matrix(&self) -> &[Rank] {
        &self.device_matrix
    }

    /// For each dimension, the axes that cut it.
    pub fn tensor_map(&self) -> &[Vec<usize>] {
        &self.tensor_map
    }

    /// 1 if there is no optimizer sharding.
    pub fn optimizer_shards(&self) -> Rank {
        self.optimizer_shards
    }

    /// The mean distance between the ranks that optimizer sharding deals out to. MindSpore records it.
    pub fn optimizer_step(&self) -> Rank {
        let last = count(&self.free) - 1;
        rank_at(&self.free, last).checked_div(last).unwrap_or(0)
    }

    /// How the first dimension is shared out.
    pub fn rows(&self) -> &Rows {
        &self.rows
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> Rank {
        self.device_matrix.iter().product()
    }

    /// How many ranks hold each block.
    pub fn replicas(&self) -> Rank {
        count(&self.free) / self.optimizer_shards
    }

    /// Whether every rank holds all of the tensor.
    pub fn is_whole(&self) -> bool {
        self.replicas() == self.ranks()
    }

    /// The number of blocks along each dimension.
    pub fn grid(&self) -> Vec<u64> {
        self.cutting
            .iter()
            .enumerate()
            .map(|(dim, axes)| u64::from(count(axes) * self.shards_in(dim)))
            .collect()
    }

    /// The block that `rank` holds. Ranks of later pipeline stages count on, and wrap around.
    pub fn block_of(&self, rank: Rank) -> Vec<u64> {
        let index = |(dim, axes): (usize, &Vec<Axis>)| {
            let shards = self.shards_in(dim);
            u64::from(place(axes, rank) * shards + place(&self.free, rank) % shards)
        };
        self.cutting.iter().enumerate().map(index).collect()
    }

    /// The ranks that hold `block`, ascending.
    pub fn holders(&self, block: &[u64]) -> Vec<Rank> {
        let offset = |(dim, (axes, &index)): (usize, (&Vec<Axis>, &u64))| {
            rank_at(axes, index as Rank / self.shards_in(dim))
        };
        let lowest: Rank = self.cutting.iter().zip(block).enumerate().map(offset).sum();
        let shard = block
            .first()
            .map_or(0, |&index| index as Rank % self.optimizer_shards);
        let places = (shard..count(&self.free)).step_by(self.optimizer_shards as usize);
        places
            .map(|place| lowest + rank_at(&self.free, place))
            .collect()
    }

    /// The blocks of which `rank` needs a part, to have what `other` gives it.
    pub fn blocks_for(&self, other: &Self, rank: Rank) -> Vec<Vec<u64>> {
        let theirs = other.grid();
        let block = other.block_of(rank);
        let even = self.rows == Rows::Even && other.rows == Rows::Even;
        let touched = |(dim, ours): (usize, u64)| match (block.get(dim), theirs.get(dim)) {
            (Some(index), Some(&theirs)) if even || dim > 0 => {
                index * ours / theirs..((index + 1) * ours).div_ceil(theirs)
            }
            _ => 0..ours,
        };
        all_indices(self.grid().into_iter().enumerate().map(touched).collect())
    }

    fn shards_in(&self, dim: usize) -> Rank {
        if dim == 0 { self.optimizer_shards } else { 1 }
    }
}

/// Blocks of a tensor of a given shape. Every cut must divide its dimension: there is no padding.
impl Layout {
    /// The shape of the tensor whose pieces have this shape.
    pub fn whole_shape(&self, piece: &[u64]) -> Result<Vec<u64>> {
        if self.is_whole() {
            return Ok(piece.to_vec());
        }
        self.check_ndim(piece)?;
        let mut shape: Vec<_> = piece
            .iter()
            .zip(self.grid())
            .map(|(len, blocks)| len.saturating_mul(blocks))
            .collect();
        if let Rows::Ending(ends) = &self.rows {
            shape[0] = ends.last().copied().unwrap_or(0);
        }
        Ok(shape)
    }

    /// The elements that `rank` holds.
    pub fn region_of(&self, rank: Rank, shape: &[u64]) -> Result<Region> {
        self.check_boxes(shape)?;
        Ok(self.region(&self.block_of(rank), shape))
    }

    /// The blocks that `region` touches, in row-major order.
    pub fn blocks_within(&self, region: &Region, shape: &[u64]) -> Result<Vec<Vec<u64>>> {
        self.check_boxes(shape)?;
        if !region.fits(shape) {
            return Err(Error::mismatch(format!(
                "the region {region} lies outside the shape {shape:?}"
            )));
        }
        if region.is_void() {
            return Ok(Vec::new());
        }
        let touched = |(dim, blocks): (usize, u64)| match &self.rows {
            _ if blocks == 1 => 0..1,
            Rows::Ending(ends) if dim == 0 => {
                let block_at = |row: u64| ends.partition_point(|&end| end <= row) as u64;
                block_at(region[0].start)..block_at(region[0].end - 1) + 1
            }
            _ => {
                region[dim].start / (shape[dim] / blocks)
                    ..region[dim].end.div_ceil(shape[dim] / blocks)
            }
        };
        Ok(all_indices(
            self.grid().into_iter().enumerate().map(touched).collect(),
        ))
    }

    /// The elements of `block`, in a shape that has been [checked](Self::check).
    pub(crate) fn region(&self, block: &[u64], shape: &[u64]) -> Region {
        if self.is_whole() {
            return Region::whole(shape);
        }
        let range = |(dim, (&index, blocks)): (usize, (&u64, u64))| match &self.rows {
            Rows::Ending(ends) if dim == 0 => {
                index
                    .checked_sub(1)
                    .map_or(0, |before| ends[before as usize])..ends[index as usize]
            }
            _ => index * (shape[dim] / blocks)..(index + 1) * (shape[dim] / blocks),
        };
        block
            .iter()
            .zip(self.grid())
            .enumerate()
            .map(range)
            .collect()
    }

    /// Fails unless a tensor of this shape can be cut so.
    pub fn check(&self, shape: &[u64]) -> Result<()> {
        if self.is_whole() {
            return Ok(());
        }
        self.check_ndim(shape)?;
        for (dim, (&len, blocks)) in shape.iter().zip(self.grid()).enumerate() {
            let parts = match &self.rows {
                Rows::Ending(ends) if dim == 0 && ends.last() == Some(&len) => 1,
                Rows::Ending(ends) if dim == 0 => {
                    return Err(Error::mismatch(format!(
                        "blocks that end at rows {ends:?} do not make {shape:?}"
                    )));
                }
                Rows::Fields(fields) if dim == 0 => blocks.saturating_mul(*fields),
                _ => blocks,
            };
            if !len.is_multiple_of(parts) {
                let cut = format!(
                    "the strategy cuts dimension {dim} of {shape:?} into {parts} equal parts"
                );
                return Err(Error::mismatch(format!(
                    "{cut}, but {parts} does not divide {len}"
                )));
            }
        }
        Ok(())
    }

    fn check_boxes(&self, shape: &[u64]) -> Result<()> {
        if matches!(self.rows, Rows::Fields(_)) && !self.is_whole() {
            return Err(Error::unsupported(
                "the pieces of a cut by fields are no regions",
            ));
        }
        self.check(shape)
    }

    fn check_ndim(&self, shape: &[u64]) -> Result<()> {
        let ndim = self.cutting.len();
        if shape.len() != ndim {
            return Err(Error::mismatch(format!(
                "the strategy has a map of {ndim} dimensions for the shape {shape:?}"
            )));
        }
        Ok(())
    }
}

/// Every choice of one number from each range, in row-major order.
fn all_indices(ranges: Vec<Range<u64>>) -> Vec<Vec<u64>> {
    let total: u64 = ranges.iter().map(|range| range.end - range.start).product();
    let nth = |mut number: u64| {
        let mut index = vec![0; ranges.len()];
        for (slot, range) in index.iter_mut().zip(&ranges).rev() {
            *slot = range.start + number % (range.end - range.start);
            number /= range.end - range.start;
        }
        index
    };
    (0..total).map(nth).collect()
}
