//! The optimizer of one shard: its ranks' flat tensors, taken apart into whole parameters.

use std::sync::Arc;

use reslice_core::{Error, Rank, Result, Tensor, Value};
use reslice_layout::flat::{Partition, undo_round_robin};

use super::config::{Config, stage_of};
use super::cut::{Cut, Holders};
use super::experts::{Experts, Placement};
use super::model_file::{Declared, ModelFile, mixed, param_shapes};
use super::optimizer_file::{
    Flat, FlatState, OptimizerFile, RankState, STEP, Scalar, memberships, not_elementwise,
};

pub(super) struct Optimizer {
    /// The first rank's state dict, for the loss scaler and the like.
    pub(super) zero: Value,
    pub(super) stage: u8,
    pub(super) is_bf16_optimizer: bool,
    /// Whether there are gaps between parameters.
    pub(super) is_aligned: bool,
    pub(super) groups: Vec<Group>,
}

#[derive(Clone)]
pub(super) struct Group {
    /// The learning rate and so on. Elastic saves lack them.
    pub(super) settings: Option<Value>,
    pub(super) scalars: Vec<(String, Scalar)>,
    /// The parameters in the job's own order. A group of experts has a list for each expert-parallel rank.
    pub(super) parts: Vec<Vec<Param>>,
}

#[derive(Clone)]
pub(super) struct Param {
    pub(super) name: String,
    pub(super) master: Tensor,
    pub(super) moments: Vec<(Arc<str>, Tensor)>,
}

impl Group {
    pub(super) fn step(&self) -> Option<&Scalar> {
        let found = self.scalars.iter().find(|(key, _)| key == STEP);
        found.map(|(_, step)| step)
    }
}

impl Param {
    pub(super) fn moment(&self, key: &str) -> Option<&Tensor> {
        let found = self.moments.iter().find(|(name, _)| **name == *key);
        found.map(|(_, tensor)| tensor)
    }
}

impl Optimizer {
    pub(super) fn params(&self) -> impl Iterator<Item = (&Group, &Param)> {
        self.groups.iter().flat_map(|group| {
            group
                .parts
                .iter()
                .flatten()
                .map(move |param| (group, param))
        })
    }
}

/// All that one shard's optimizer is put together from.
pub(super) struct Partitions<'a> {
    pub(super) model: &'a ModelFile,
    pub(super) first: &'a OptimizerFile,
    /// Each data-parallel rank's file, with its rank in the whole job. There is at least one.
    pub(super) ranks: &'a [(Rank, RankState)],
    pub(super) experts: &'a Experts,
    pub(super) config: &'a Config,
    pub(super) with_moments: bool,
}

impl Partitions<'_> {
    pub(super) fn join(&self) -> Result<Optimizer> {
        let first = self.first;
        let reference = &self.ranks[0].1;
        let recorded = first.zero.get("zero_stage").as_ref().and_then(stage_of);
        let is_bf16_optimizer = !reference.cuts_parameters
            && recorded.is_none()
            && first.zero.get("loss_scaler").is_none();
        let stage = if reference.cuts_parameters {
            3
        } else {
            recorded.or(self.config.stage()).unwrap_or(1).min(2)
        };
        let round_robin =
            !is_bf16_optimizer && self.config.round_robin(stage, self.model.release());
        let declared = self.declared()?;
        let states = first.states();
        let gaps = self.gaps(&declared)?;

        let mut groups = Vec::new();
        for membership in memberships(&first.location, first.param_groups(), declared.len())? {
            let state = membership.flats.first().and_then(|flat| states.get(flat));
            let mut parts: Vec<Vec<Param>> = vec![Vec::new()];
            for flat in membership.flats {
                let placement = self.placement(flat)?;
                parts.resize_with(parts.len().max(placement.parts as usize), Vec::new);
                for (part, params) in (0..placement.parts).zip(&mut parts) {
                    let holders = placement.ranks_of(part).map(|dp| &self.ranks[dp as usize]);
                    let holders: Vec<_> = holders.map(|(rank, state)| (*rank, state)).collect();
                    let mut found = self.params(flat, &holders, &declared[flat], &gaps[flat])?;
                    self.experts.number_globally(
                        &mut found,
                        part,
                        placement.parts,
                        &first.location,
                    )?;
                    params.extend(if round_robin {
                        undo_round_robin(found, placement.copies)
                    } else {
                        found
                    });
                }
            }
            let scalars = FlatState::of(&first.location, state)?.scalars;
            groups.push(Group {
                settings: membership.settings,
                scalars,
                parts,
            });
        }
        Ok(Optimizer {
            zero: first.zero.clone(),
            stage,
            is_bf16_optimizer,
            is_aligned: gaps.iter().flatten().any(|&gap| gap > 0),
            groups,
        })
    }

    /// The parameters of each flat tensor.
    fn declared(&self) -> Result<Vec<Vec<Declared>>> {
        // Releases before 0.6 kept the shapes in the optimizer's file.
        let (file, shapes) = match self.model.get("param_shapes") {
            Some(shapes) => (&self.model.location, Some(shapes)),
            None => (
                &self.first.location,
                self.first
                    .root
                    .get("param_shapes")
                    .filter(|shapes| !shapes.is_none()),
            ),
        };
        let lacking = || {
            Error::damaged(
                &self.model.location,
                "it has no `param_shapes` to name the optimizer's tensors",
            )
        };
        let shapes = shapes.ok_or_else(lacking)?;
        let mut declared = param_shapes(file, &shapes)?;
        let flat_count = self.ranks[0].1.flats.len();
        if shapes.is_mapping() && flat_count > 1 {
            declared = self.split_by_length(declared.concat());
        }
        if declared.len() != flat_count {
            let count = declared.len();
            let other = &self.first.location;
            return Err(Error::mismatch(format!(
                "{file} names {count} flat tensors, but {other} holds {flat_count}"
            )));
        }
        Ok(declared)
    }

    /// Shares one list of parameters out among the flat tensors, filling each in turn.
    fn split_by_length(&self, params: Vec<Declared>) -> Vec<Vec<Declared>> {
        let reference = &self.ranks[0].1;
        let ranks = self.ranks.len() as Rank;
        let (holders, cut_into) = if reference.cuts_parameters {
            (&self.ranks[..1], ranks)
        } else {
            (self.ranks, 1)
        };
        let mut params = params.into_iter().peekable();
        let mut split = Vec::new();
        for flat in 0..reference.flats.len() {
            let lens = holders
                .iter()
                .map(|(_, state)| state.flats[flat].master.element_count());
            let mut room: u64 = lens.sum();
            let mut filled = Vec::new();
            while let Some(param) = params.peek() {
                let len = Partition::of_parameter(param.element_count, cut_into).piece_len();
                if len > room {
                    break;
                }
                room -= len;
                filled.extend(params.next());
            }
            split.push(filled);
        }
        if params.peek().is_some() {
            split.push(params.collect());
        }
        split
    }

    /// The unused elements after each parameter.
    fn gaps(&self, declared: &[Vec<Declared>]) -> Result<Vec<Vec<u64>>> {
        let Some(saved) = self
            .first
            .zero
            .get("param_alignment_paddings")
            .filter(|gaps| !gaps.is_none())
        else {
            return Ok(declared
                .iter()
                .map(|params| vec![0; params.len()])
                .collect());
        };
        let of_flat = |(flat, params): (usize, &Vec<Declared>)| {
            let gaps = saved
                .item(flat)
                .filter(|gaps| gaps.item_count() == Some(params.len()))?
                .items()?;
            gaps.iter()
                .map(|gap| gap.as_u64().filter(|&gap| gap <= u16::MAX.into()))
                .collect()
        };
        (declared
            .iter()
            .enumerate()
            .map(of_flat)
            .collect::<Option<_>>())
        .ok_or_else(|| {
            Error::damaged(
                &self.first.location,
                "`param_alignment_paddings` does not fit `param_shapes`",
            )
        })
    }

    fn placement(&self, flat: usize) -> Result<Placement> {
        let reference = &self.ranks[0].1;
        let ranks = self.ranks.len() as Rank;
        let count = reference.flats[flat].partition_count.unwrap_or(ranks);
        if count != ranks
            && (self.experts.is_empty()
                || reference.cuts_parameters
                || !ranks.is_multiple_of(count))
        {
            let file = &reference.file;
            let model = &self.model.location;
            return Err(Error::mismatch(format!(
                "{file} was cut for {count} ranks, but {model} was saved on {ranks}"
            )));
        }
        Ok(Placement::new(ranks / count, ranks, self.config))
    }

    fn params(
        &self,
        flat: usize,
        holders: &Holders,
        declared: &[Declared],
        gaps: &[u64],
    ) -> Result<Vec<Param>> {
        let reference = holders[0].1;
        let cut = Cut::new(
            reference.cuts_parameters,
            declared,
            gaps,
            holders.len() as Rank,
        );
        let masters = cut.gather(holders, flat, "master", |flat| Some(&flat.master))?;
        let param = |(declared, master): (&Declared, Tensor)| Param {
            name: declared.name.clone(),
            master,
            moments: Vec::new(),
        };
        let mut params: Vec<_> = declared
            .iter()
            .zip(cut.take_apart(masters)?)
            .map(param)
            .collect();

        for (key, sample) in &reference.flats[flat].moments {
            let tensors = match cut.gather(holders, flat, key, |flat| moment(flat, key)) {
                Err(error) if key.starts_with("exp_avg") || error.is_transient() => {
                    return Err(error);
                }
                _ if !self.with_moments => continue,
                Ok(flats) => cut.take_apart(flats)?,
                Err(_) => (declared.iter())
                    .map(|param| {
                        not_elementwise(&reference.file, key, sample.dtype(), &param.shape)
                    })
                    .collect(),
            };
            for (param, tensor) in params.iter_mut().zip(tensors) {
                param.moments.push((key.clone(), tensor));
            }
        }
        Ok(params)
    }
}

fn moment<'a>(flat: &'a Flat, key: &str) -> Option<&'a Tensor> {
    flat.moments
        .iter()
        .find(|(name, _)| **name == *key)
        .map(|(_, tensor)| tensor)
}

/// Fails unless `state` was saved together with `reference`.
pub(super) fn check_same_save(reference: &RankState, rank: Rank, state: &RankState) -> Result<()> {
    let differ = |found: String, expected: String| Err(mixed(&state.file, rank, &found, &expected));
    let layout = |state: &RankState| {
        format!(
            "{} flat tensors of stage {}",
            state.flats.len(),
            if state.cuts_parameters { "3" } else { "1 or 2" }
        )
    };
    if (state.cuts_parameters, state.flats.len())
        != (reference.cuts_parameters, reference.flats.len())
    {
        return differ(layout(state), layout(reference));
    }
    for (expected, found) in reference.flats.iter().zip(&state.flats) {
        if found.step.map(f64::to_bits) != expected.step.map(f64::to_bits) {
            return differ(step_text(found.step), step_text(expected.step));
        }
        if found.partition_count != expected.partition_count {
            let text =
                |flat: &Flat| format!("a partition count of {}", flat.partition_count.unwrap_or(0));
            return differ(text(found), text(expected));
        }
    }
    Ok(())
}

pub(super) fn step_text(step: Option<f64>) -> String {
    step.map_or_else(
        || "no optimizer step".into(),
        |step| format!("optimizer step {step}"),
    )
}
