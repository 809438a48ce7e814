//! Joins the shards of one tensor, as MindFormers' loader does (`checkpoint/reshard.py`, mindformers 2.1.0).

use std::collections::{BTreeMap, HashMap};

use reslice_conventions::mindformers::METADATA_FILE;
use reslice_conventions::mindspore::may_differ_among_ranks;
use reslice_core::{Error, Piece, Pieces, Rank, Region, Result, Tensor, Tiles};

use super::files::Files;
use super::metadata::{Axes, Holder, Layout};
use crate::common::replicas::{any_of, is_named_as_trained};

/// How a tensor is cut into equal shards, which are numbered in row-major order.
pub(super) struct Cut {
    shape: Vec<u64>,
    /// The number of shards along each dimension.
    counts: Vec<u64>,
    /// The shard of each rank that the layout lists.
    shard_of_rank: HashMap<Rank, u64>,
}

impl Cut {
    pub(super) fn new(shape: &[u64], layout: Option<&Layout>) -> Result<Self> {
        let mut cut = Self {
            shape: shape.to_vec(),
            counts: vec![1; shape.len()],
            shard_of_rank: HashMap::new(),
        };
        let Some(layout) = layout else {
            return Ok(cut);
        };
        let axes = cutting_axes(layout, shape.len())?;
        for axis in &axes {
            cut.counts[axis.dim] *= axis.size;
        }
        for (place, &rank) in (0u64..).zip(&layout.rank_list) {
            let mut shard = 0;
            for axis in &axes {
                shard = shard * axis.size + place / axis.stride % axis.size;
            }
            cut.shard_of_rank.insert(rank, shard);
        }
        let mut dims = shape.iter().zip(&cut.counts);
        if dims.any(|(len, count)| len % count != 0) {
            return Err(Error::unsupported(format!(
                "its shape {shape:?} does not divide into {:?} shards",
                cut.counts
            )));
        }
        Ok(cut)
    }

    pub(super) fn shard_count(&self) -> u64 {
        self.counts.iter().product()
    }

    pub(super) fn shard_shape(&self) -> Vec<u64> {
        let dims = self.shape.iter().zip(&self.counts);
        dims.map(|(len, count)| len / count).collect()
    }

    fn region(&self, shard: u64) -> Region {
        let lengths = self.shard_shape();
        let mut start = vec![0; lengths.len()];
        let mut rest = shard;
        for dim in (0..lengths.len()).rev() {
            start[dim] = rest % self.counts[dim] * lengths[dim];
            rest /= self.counts[dim];
        }
        Region::at(&start, &lengths)
    }
}

/// An axis of the device matrix that cuts the dimension `dim`.
struct Axis {
    dim: usize,
    size: u64,
    /// How far apart its ranks are in the layout's list.
    stride: u64,
}

/// The outermost comes first. No axis comes twice, so their sizes multiply to no more than the number of ranks.
fn cutting_axes(layout: &Layout, ndim: usize) -> Result<Vec<Axis>> {
    let malformed = |why: &str| Error::damaged(METADATA_FILE, why);
    let mut unused = Vec::new();
    let mut stride = 1u64;
    for &size in layout.device_matrix.iter().rev() {
        unused.push(Some((size, stride)));
        stride = stride.saturating_mul(size);
    }
    if stride == 0 || stride != layout.rank_list.len() as u64 {
        return Err(malformed("its rank_list does not fill its device_matrix"));
    }
    if layout.tensor_map.len() < ndim {
        return Err(malformed("its tensor_map is shorter than its shape"));
    }
    let mut axes = Vec::new();
    for (dim, entry) in layout.tensor_map.iter().enumerate().take(ndim) {
        let numbers = match entry {
            Axes::One(number) => std::slice::from_ref(number),
            Axes::Several(numbers) => numbers,
        };
        for &number in numbers.iter().filter(|&&number| number != -1) {
            let slot = usize::try_from(number)
                .ok()
                .and_then(|at| unused.get_mut(at));
            let Some(slot) = slot else {
                return Err(malformed("its tensor_map names an axis that is not there"));
            };
            let Some((size, stride)) = *slot else {
                return Err(malformed("its tensor_map names an axis twice"));
            };
            if size > 1 {
                *slot = None;
                axes.push(Axis { dim, size, stride });
            }
        }
    }
    Ok(axes)
}

/// One rank's shard, or why its file cannot be read.
type Replica = (Rank, Result<Tensor>);

/// The shards of a tensor that the files have.
pub(super) struct Shards {
    cut: Cut,
    replicas: BTreeMap<u64, Vec<Replica>>,
}

impl Shards {
    pub(super) fn find(files: &Files, name: &str, cut: Cut, holders: &[Holder]) -> Self {
        // The writer numbers a rank's shard as if the layout listed the ranks in order. The loader goes by the layout.
        let in_layout = |holder: &Holder| cut.shard_of_rank.get(&holder.storage_rank).copied();
        let are_numbers_right = holders
            .iter()
            .all(|holder| in_layout(holder).is_none_or(|shard| shard == holder.shard));

        let mut replicas: BTreeMap<u64, Vec<Replica>> = BTreeMap::new();
        let mut outside: BTreeMap<u64, Vec<Replica>> = BTreeMap::new();
        for holder in holders {
            let Some(tensor) = files.tensor(&holder.file_name, name) else {
                continue;
            };
            let replica = (holder.storage_rank, tensor);
            match in_layout(holder) {
                Some(shard) => replicas.entry(shard).or_default().push(replica),
                None if are_numbers_right => outside.entry(holder.shard).or_default().push(replica),
                None => {}
            }
        }
        // Another stage's copy counts only if it is the one that was saved.
        for (shard, others) in outside {
            replicas.entry(shard).or_insert(others);
        }
        Self { cut, replicas }
    }

    /// Whether its files are sound, and none has it.
    pub(super) fn is_empty(&self) -> bool {
        self.replicas.is_empty()
    }

    /// The whole tensor. If a shard is lost, the others can still be read; `lost` gets the reason.
    pub(super) fn join(self, name: &str, lost: &mut Option<Error>) -> Result<Tensor> {
        let mut all = self.replicas.values().flatten();
        let Some(sample) = all.find_map(|(_, tensor)| tensor.as_ref().ok()) else {
            return Err(self.why_absent(0));
        };
        let dtype = sample.dtype();
        let shard_shape = self.cut.shard_shape();
        // What every rank holds whole may be a statistic of its own batches.
        let is_cut = self.cut.shard_count() > 1;
        let must_match = !may_differ_among_ranks(name) && (is_cut || is_named_as_trained(name));

        let mut tiles = Vec::new();
        for shard in 0..self.cut.shard_count() {
            let mut sound = Vec::new();
            for (rank, tensor) in self.replicas.get(&shard).into_iter().flatten() {
                let Ok(tensor) = tensor else { continue };
                if tensor.dtype() != dtype || tensor.shape() != shard_shape {
                    return Err(Error::mismatch(format!(
                        "rank {rank} holds {} {:?}, where {dtype} {shard_shape:?} is expected",
                        tensor.dtype(),
                        tensor.shape()
                    )));
                }
                sound.push((*rank, tensor.clone()));
            }
            if !must_match {
                sound.truncate(1);
            }
            let region = self.cut.region(shard);
            let piece = if sound.is_empty() {
                Err(lost.insert(self.why_absent(shard)).clone())
            } else {
                Ok(piece(region.clone(), sound)?)
            };
            tiles.push((region, piece));
        }
        let shards = Joined(Tiles::new(tiles)?);
        Tensor::from_pieces(dtype, self.cut.shape, shards)
    }

    fn why_absent(&self, shard: u64) -> Error {
        let mut replicas = self.replicas.get(&shard).into_iter().flatten();
        match replicas.find_map(|(_, tensor)| tensor.as_ref().err()) {
            Some(fault) => fault.clone(),
            None => Error::incomplete(format!(
                "no file holds the region {}, which {METADATA_FILE} describes",
                self.cut.region(shard)
            )),
        }
    }
}

fn piece(region: Region, replicas: Vec<(Rank, Tensor)>) -> Result<Piece> {
    let rank = match replicas.as_slice() {
        [(only, _)] => Some(*only),
        _ => None,
    };
    let data = any_of(replicas)?;
    Ok(Piece { region, data, rank })
}

struct Joined(Tiles<Result<Piece>>);

impl Pieces for Joined {
    fn within(&self, region: &Region) -> Result<Vec<Piece>> {
        let touched = self.0.within(region).into_iter();
        touched.map(|(_, piece)| piece.clone()).collect()
    }
}
