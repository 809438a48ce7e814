//! Joins the state dicts of all ranks into whole tensors.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use reslice_core::{DType, Error, Key, Location, Notes, Rank, Result, Tensor, Value, message};
use reslice_layout::placement::LocalShard;

use super::files::{Kind, RankFiles};
use super::holding::{Holding, RankState, Share};
use super::shards::{self, Arrangement, Local, Origin};
use crate::common::replicas::{any_of, is_named_as_trained};
use crate::common::support::in_parallel;

/// How many ranks' pickles are in memory at once.
const BATCH: usize = 32;

/// The state dict that the files of one kind make together.
pub(super) struct Merged {
    pub(super) tensors: Vec<WholeTensor>,
    /// The lowest rank's own, for what is not a tensor.
    pub(super) root: Value,
    pub(super) root_file_len: u64,
}

pub(super) struct WholeTensor {
    pub(super) path: Vec<Key>,
    pub(super) tensor: Tensor,
    /// Whether the files hold shards of it, rather than plain tensors.
    pub(super) is_sharded: bool,
}

pub(super) fn merge(files: &Arc<RankFiles>, kind: Kind, notes: &Notes) -> Result<Merged> {
    let mut merger = Merger::default();
    let mut first = None;
    let mut widest_mesh = 0;
    for batch in files.present(kind).chunks(BATCH) {
        let states = in_parallel(batch, |(_, file)| RankState::open(file));
        for (&(rank, file), state) in batch.iter().zip(states) {
            let state = state?;
            widest_mesh = widest_mesh.max(state.widest_mesh);
            first.get_or_insert((state.root, state.file_len));
            for (path, holding) in state.tensors {
                merger.add(rank, file, path, holding);
            }
        }
    }
    if let Some(missing) = files.missing(kind) {
        // Unless one mesh has every rank, the missing one may be a pipeline stage with tensors of its own.
        if widest_mesh != u64::from(files.world_size) {
            return Err(missing);
        }
        notes.warn(message!(
            "{}; only what other ranks also hold can be read",
            missing
        ));
    }
    let (root, root_file_len) = first.unwrap_or_default();
    let origin = Origin {
        files: files.clone(),
        kind,
        is_disjoint: (1..files.world_size.into()).contains(&widest_mesh),
    };
    Ok(Merged {
        tensors: merger.finish(&origin),
        root,
        root_file_len,
    })
}

#[derive(Default)]
struct Merger {
    tensors: Vec<Gathered>,
    numbers: HashMap<Vec<Key>, usize>,
    places: HashSet<Arc<LocalShard>>,
    /// The tensor whose copies show whether all ranks are at one step.
    step_counter: Option<usize>,
}

struct Gathered {
    path: Vec<Key>,
    dtype: DType,
    shape: Vec<u64>,
    parts: Result<Parts>,
}

enum Parts {
    /// The lowest rank's, and the others' if they are to be compared.
    Whole(Vec<(Rank, Tensor)>),
    Shards(Vec<(Rank, Arc<LocalShard>)>, Vec<Local>),
}

impl Merger {
    fn add(
        &mut self,
        rank: Rank,
        file: &Location,
        path: Vec<Key>,
        Holding {
            dtype,
            shape,
            share,
        }: Holding,
    ) {
        let number = self
            .numbers
            .get(&path)
            .copied()
            .unwrap_or(self.tensors.len());
        if number == self.tensors.len() {
            let is_plain = matches!(share, Ok(Share::Whole(_)));
            let is_step =
                matches!(&path[..], [Key::Name(a), _, Key::Name(b)] if a == "state" && b == "step");
            if is_step && is_plain && self.step_counter.is_none() {
                self.step_counter = Some(number);
            }
            self.numbers.insert(path.clone(), number);
            let parts = if is_plain {
                Parts::Whole(Vec::new())
            } else {
                Parts::Shards(Vec::new(), Vec::new())
            };
            self.tensors.push(Gathered {
                path,
                dtype,
                shape: shape.clone(),
                parts: Ok(parts),
            });
        }
        let known = &mut self.tensors[number];
        let Ok(parts) = &mut known.parts else { return };
        match (parts, share) {
            (_, Err(why)) => known.parts = Err(why),
            _ if (dtype, &shape) != (known.dtype, &known.shape) => {
                let earlier = format!("{} {:?}", known.dtype, known.shape);
                known.parts = Err(Error::mismatch(format!(
                    "it is {dtype} {shape:?} in {file}, but {earlier} in a lower rank's file"
                )));
            }
            (Parts::Whole(copies), Ok(Share::Whole(tensor))) => {
                let is_trained =
                    matches!(known.path.last(), Some(Key::Name(name)) if is_named_as_trained(name));
                if copies.is_empty() || is_trained || self.step_counter == Some(number) {
                    copies.push((rank, tensor));
                }
            }
            (Parts::Shards(holders, locals), Ok(Share::Shards(shards))) => {
                for (shard, local) in shards {
                    let place = self
                        .places
                        .get(&shard)
                        .cloned()
                        .unwrap_or_else(|| Arc::new(shard));
                    self.places.insert(place.clone());
                    holders.push((rank, place));
                    locals.push(Local::new(local));
                }
            }
            _ => {
                known.parts = Err(Error::mismatch(format!(
                    "it is sharded in only one of {file} and a lower rank's file"
                )))
            }
        }
    }

    fn finish(self, origin: &Origin) -> Vec<WholeTensor> {
        let mut arrangements: HashMap<Vec<(Rank, usize)>, Result<Arc<Arrangement>>> =
            HashMap::new();
        let other_steps = format!(
            "the files in {} show different steps, so they are not of one save",
            origin.files.folder
        );
        // Tied weights must stay one tensor.
        let mut replicated = HashMap::new();
        let mut finished = Vec::with_capacity(self.tensors.len());
        for (number, gathered) in self.tensors.into_iter().enumerate() {
            let Gathered {
                path,
                dtype,
                shape,
                parts,
            } = gathered;
            let is_sharded = matches!(parts, Ok(Parts::Shards(..)));
            let tensor = match parts {
                Err(why) => Err(why),
                Ok(Parts::Whole(copies)) if self.step_counter == Some(number) => {
                    let copies = copies.into_iter().map(|(_, copy)| copy).collect();
                    Tensor::matching(copies, other_steps.as_str())
                }
                Ok(Parts::Whole(copies)) => {
                    let key: Vec<_> = copies.iter().map(|(_, copy)| copy.identity()).collect();
                    replicated
                        .entry(key)
                        .or_insert_with(|| any_of(copies))
                        .clone()
                }
                Ok(Parts::Shards(holders, locals)) => {
                    // Equal places are one allocation, which `self.places` keeps alive.
                    let key = holders
                        .iter()
                        .map(|(rank, place)| (*rank, Arc::as_ptr(place).addr()))
                        .collect();
                    let arrange = || Arrangement::new(holders, origin.clone()).map(Arc::new);
                    let arrangement = arrangements.entry(key).or_insert_with(arrange).clone();
                    arrangement.and_then(|arrangement| {
                        shards::tensor(dtype, shape.clone(), arrangement, locals)
                    })
                }
            };
            finished.push(WholeTensor {
                path,
                tensor: tensor.unwrap_or_else(|why| Tensor::refused(dtype, shape, why)),
                is_sharded,
            });
        }
        finished
    }
}
