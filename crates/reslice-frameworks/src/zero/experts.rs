//! Mixtures of experts: their files, and which ranks hold which experts.

use std::collections::HashMap;

use reslice_core::{Error, Location, Rank, Result, Value};

use super::config::Config;
use super::files::{Files, Name, load};
use super::groups::Param;
use super::model_file::{ModelFile, named};
use super::problems::{Checked, all};
use crate::common::support::{decimal, in_parallel};

/// In a name, what comes before the expert's number.
const MARKER: &str = ".deepspeed_experts.";

/// The experts of one shard.
#[derive(Default)]
pub(super) struct Experts {
    /// Their state dict, under global numbers and in working precision.
    pub(super) module: Vec<(String, Value)>,
    /// How many each layer has, by the start of their names.
    counts: HashMap<String, u64>,
}

impl Experts {
    pub(super) fn open(files: &Files, model: &ModelFile, mp: Rank) -> Checked<Self> {
        let Some(counts) = model.get("num_experts") else {
            return Ok(Self::default());
        };
        // Any job may save a `num_experts` of its own; DeepSpeed's is a list, or in early releases came with files.
        let has_files = files.has(|name| matches!(name, Name::Expert { .. }));
        let counts = counts
            .items()
            .unwrap_or_else(|| if has_files { vec![counts] } else { Vec::new() });
        let mut locations = Vec::new();
        for (layer, count) in (0..).zip(counts) {
            for expert in (0..u32::MAX).take(count.as_u64().unwrap_or(0) as usize) {
                let holder = || format!("expert {expert} in MoE layer {layer}");
                locations.push(files.need(Name::Expert { mp, layer, expert }, holder)?);
            }
        }
        let module = all(in_parallel(&locations, |file| {
            named(file, "the expert", &load(file)?)
        }))?
        .concat();
        let mut counts = HashMap::new();
        for (layer, number, _) in module.iter().filter_map(|(name, _)| split(name)) {
            let count = counts.entry(layer.to_owned()).or_insert(0);
            *count = (number + 1).max(*count);
        }
        Ok(Self { module, counts })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.module.is_empty()
    }

    /// Renames the experts of one of `parts` expert-parallel ranks, each of which numbers its own from 0.
    ///
    /// Of 6 experts on 2 ranks, expert 1 of rank 1 is expert 4.
    pub(super) fn number_globally(
        &self,
        params: &mut [Param],
        part: Rank,
        parts: Rank,
        file: &Location,
    ) -> Result<()> {
        if parts == 1 {
            return Ok(());
        }
        for param in params {
            let global = split(&param.name).and_then(|(layer, local, rest)| {
                let count = self
                    .counts
                    .get(layer)
                    .filter(|&count| count.is_multiple_of(u64::from(parts)))?;
                let per_part =
                    Some(count / u64::from(parts)).filter(|&per_part| local < per_part)?;
                Some(format!(
                    "{layer}{MARKER}{}.{rest}",
                    u64::from(part) * per_part + local
                ))
            });
            param.name = global.ok_or_else(|| {
                let name = &param.name;
                Error::mismatch(format!(
                    "{file} spreads {name} over {parts} ranks, but the expert files do not fit that"
                ))
            })?;
        }
        Ok(())
    }
}

/// `moe.deepspeed_experts.3.weight` as `moe`, 3 and `weight`.
fn split(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_once(MARKER)?;
    let (number, rest) = rest.split_once('.')?;
    Some((layer, decimal::<u32>(number)?.into(), rest))
}

/// How a group is spread over the data-parallel ranks: in `parts` different lists of parameters, each cut in `copies`.
///
/// 2 parts on 6 ranks lie as `0 1 0 1 0 1`, or with `use_data_before_expert_parallelism` as `0 0 0 1 1 1`.
/// A group without experts has one part.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub(super) parts: Rank,
    pub(super) copies: Rank,
    data_first: bool,
}

impl Placement {
    /// `parts` divides `ranks`.
    pub(super) fn new(parts: Rank, ranks: Rank, config: &Config) -> Self {
        Self {
            parts,
            copies: ranks / parts,
            data_first: parts > 1 && config.data_before_experts(),
        }
    }

    pub(super) fn ranks_of(self, part: Rank) -> impl Iterator<Item = Rank> {
        (0..self.copies).map(move |copy| {
            if self.data_first {
                part * self.copies + copy
            } else {
                copy * self.parts + part
            }
        })
    }

    /// The part that `dp` holds a piece of, and which piece.
    pub(super) fn locate(self, dp: Rank) -> (Rank, Rank) {
        if self.data_first {
            (dp / self.copies, dp % self.copies)
        } else {
            (dp % self.parts, dp / self.parts)
        }
    }
}
