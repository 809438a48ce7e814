//! The numbers that a rank's layers and experts have in the whole model.

use std::collections::{BTreeMap, HashMap};

use reslice_core::{Error, Result};

use super::experts;
use super::files::Iteration;
use super::names::{self, EMBEDDING, LEGACY_EMBEDDING, LEGACY_HEAD, Numbered, OUTPUT};
use super::ranks::Place;
use crate::common::support::decimal;
use crate::common::tensor_parallel::RankFile;

/// A number for each (chunk, stage) that holds layers, in the model's order.
type ByChunk = BTreeMap<(u32, u32), u64>;

/// From a rank's own names to those of a model on one rank.
pub(super) struct Numbering {
    /// The first layer of each chunk, for each stack of layers, such as `decoder.layers.`.
    starts: HashMap<String, ByChunk>,
    /// The layers in each chunk. `None` unless there is one stack.
    pub(super) stage_sizes: Option<Vec<u64>>,
    pub(super) is_interleaved: bool,
    experts_per_rank: u64,
    is_tied: bool,
}

impl Numbering {
    /// `first_ranks` has the first rank of each tensor-parallel group.
    pub(super) fn new<'a>(
        iteration: &Iteration,
        first_ranks: impl Iterator<Item = (&'a Place, &'a RankFile)>,
    ) -> Result<Self> {
        let mut lengths = HashMap::<String, ByChunk>::new();
        let mut experts_per_rank = 0;
        let mut has_embedding = false;
        for (place, rank) in first_ranks {
            for weight in rank.weights() {
                let (chunk, name) = without_chunk(&weight.name);
                if experts::is_packed(name) {
                    let advice = "grouped experts share this tensor, and neither `args` nor its shape says how many; save the model as torch_dist";
                    return Err(Error::unsupported(advice).in_tensor(name));
                }
                if let Some(layer) = Numbered::staged_layer(name) {
                    let stack = lengths.entry(layer.before.into()).or_default();
                    let length = stack.entry((chunk, place.stage)).or_default();
                    *length = (layer.number + 1).max(*length);
                }
                if let Some(expert) = Numbered::expert(name) {
                    experts_per_rank = (expert.number + 1).max(experts_per_rank);
                }
                has_embedding |= names::in_language_model(name) == EMBEDDING;
            }
        }

        let stacks: Vec<&ByChunk> = lengths.values().collect();
        let stage_sizes = match stacks[..] {
            [only] => Some(stage_sizes(iteration, only)?),
            _ => None,
        };
        let held = experts_per_rank * u64::from(iteration.ranks.ep);
        if let Some(expected) = iteration.args.count("num_experts")
            && held > 0
            && expected != held
        {
            return Err(Error::mismatch(format!(
                "the files hold {held} experts, but num_experts is {expected}"
            )));
        }
        let is_interleaved = lengths
            .values()
            .flat_map(ByChunk::keys)
            .any(|(chunk, _)| *chunk > 0);
        let starts = lengths
            .into_iter()
            .map(|(stack, lengths)| (stack, starts(lengths)));
        Ok(Self {
            starts: starts.collect(),
            stage_sizes,
            is_interleaved,
            experts_per_rank,
            is_tied: has_embedding && iteration.args.is_tied(),
        })
    }

    /// The last stage's copy of a tied embedding gets the embedding's name, so that the two are compared.
    pub(super) fn global(&self, local: &str, place: Place) -> String {
        let (chunk, name) = without_chunk(local);
        let start = |layer: Numbered| {
            self.starts
                .get(layer.before)?
                .get(&(chunk, place.stage))
                .copied()
        };
        let name = match Numbered::staged_layer(name) {
            Some(layer) => layer.with(start(layer).unwrap_or(0) + layer.number),
            None if name == LEGACY_HEAD => LEGACY_EMBEDDING.into(),
            None if self.is_tied && names::in_language_model(name) == OUTPUT => {
                name.replace(OUTPUT, EMBEDDING)
            }
            None => name.into(),
        };
        match Numbered::expert(&name) {
            Some(expert) => {
                expert.with(u64::from(place.expert) * self.experts_per_rank + expert.number)
            }
            None => name,
        }
    }
}

/// Each chunk starts where the one before it ends.
fn starts(lengths: ByChunk) -> ByChunk {
    let mut starts = ByChunk::new();
    let mut next = 0;
    for (chunk, length) in lengths {
        starts.insert(chunk, next);
        next += length;
    }
    starts
}

/// The layers in each chunk, empty ones too. Fails unless they make up the model.
fn stage_sizes(iteration: &Iteration, lengths: &ByChunk) -> Result<Vec<u64>> {
    let total: u64 = lengths.values().sum();
    if let Some(expected) = iteration.args.layer_count()
        && expected != total
    {
        return Err(Error::mismatch(format!(
            "the files hold {total} layers, but num_layers is {expected}"
        )));
    }
    let mut sizes = Vec::new();
    for chunk in 0..iteration.chunks_per_rank() {
        for stage in 0..iteration.ranks.grid.pp {
            sizes.push(lengths.get(&(chunk, stage)).copied().unwrap_or(0));
        }
    }
    Ok(sizes)
}

fn without_chunk(local: &str) -> (u32, &str) {
    local
        .split_once('/')
        .and_then(|(chunk, name)| Some((decimal(chunk)?, name)))
        .unwrap_or((0, local))
}
