//! The optimizer files of one shard.

use std::ops::Range;
use std::sync::Arc;

use reslice_core::{Error, Rank, Result, Segment, Tensor, Value};
use reslice_layout::flat::{Partition, alignment_gaps, round_robin, sub_groups, undo_round_robin};
use reslice_torch_zip::{describe, size_value, tensor_value};

use super::flats::Flats;
use super::source::{Source, state_name};
use super::target::Target;
use crate::zero::experts::Placement;
use crate::zero::groups::{Group, Optimizer, Param};
use crate::zero::optimizer_file::{GROUP_MASTERS, GROUP_OPTIMIZER, STAGE3_MASTERS, STATE_DICT};

/// The first release whose stage 1 has today's layout. The loader demands a version.
const EARLIEST_VERSION: &str = "0.3.17";

pub(super) struct NewOptimizer<'a> {
    target: &'a Target,
    old: &'a Optimizer,
    flats: Vec<NewFlat<'a>>,
    /// `None` for an elastic save.
    param_groups: Option<Value>,
    config: Value,
    version: Value,
}

/// A group, or at stage 3 a sub-group.
struct NewFlat<'a> {
    group: &'a Group,
    placement: Placement,
    /// In flat order. Every expert-parallel rank calls its experts what the first one's are called.
    params: Vec<&'a Param>,
    gaps: Vec<u64>,
    /// Where each parameter lies in the whole group, below stage 3.
    spans: Vec<Range<u64>>,
    /// One for each expert-parallel rank.
    parts: Vec<Part>,
}

struct Part {
    masters: Flats,
    moments: Vec<(Arc<str>, Flats)>,
}

impl<'a> NewOptimizer<'a> {
    pub(super) fn new(
        source: &Source,
        target: &'a Target,
        mp: Rank,
        old: &'a Optimizer,
    ) -> Result<Self> {
        let cutter = Cutter {
            source,
            target,
            mp,
            old,
        };
        let (mut flats, mut param_groups) = (Vec::new(), Vec::new());
        for group in &old.groups {
            let first = flats.len();
            for members in cutter.members(group)? {
                flats.push(cutter.flat(group, &members)?);
            }
            let numbers = Value::list((first..flats.len()).map(Value::from));
            param_groups.push(
                group
                    .settings
                    .as_ref()
                    .map(|settings| settings.with_entry("params", numbers)),
            );
        }
        let param_groups = param_groups
            .into_iter()
            .collect::<Option<Vec<_>>>()
            .map(Value::list);
        Ok(Self {
            target,
            old,
            flats,
            param_groups,
            config: target.saved_config(),
            version: version(source),
        })
    }

    pub(super) fn param_shapes(&self) -> Value {
        Value::list(self.flats.iter().map(|flat| {
            Value::ordered_dict(
                flat.params
                    .iter()
                    .map(|param| (&param.name, size_value(param.master.shape()))),
            )
        }))
    }

    /// The file of data-parallel rank `dp`.
    pub(super) fn file(&self, dp: Rank) -> Result<Vec<Segment>> {
        let (mut masters, mut states) = (Vec::new(), Vec::new());
        for flat in &self.flats {
            let (part, copy) = flat.placement.locate(dp);
            let Part {
                masters: master,
                moments,
            } = &flat.parts[part as usize];
            masters.push(tensor_value(
                master.of_rank(copy, self.target.is_bf16_optimizer)?,
            ));
            let mut state = scalars(flat.group)?;
            for (key, moment) in moments {
                state.push((
                    key,
                    tensor_value(moment.of_rank(copy, self.param_groups.is_some())?),
                ));
            }
            states.push(state);
        }
        let inner = match &self.param_groups {
            Some(groups) => {
                let states = states
                    .into_iter()
                    .enumerate()
                    .filter(|(_, state)| !state.is_empty());
                let states = Value::dict(states.map(|(index, state)| (index, Value::dict(state))));
                Value::dict([("state", states), ("param_groups", groups.clone())])
            }
            None => Value::list(states.into_iter().map(Value::dict)),
        };
        let mut zero = Vec::new();
        if !self.target.is_bf16_optimizer {
            zero.push(("zero_stage", self.target.stage.into()));
            zero.extend(loss_scaling(self.old));
        }
        if self.target.stage == 3 {
            let count = self.target.grid.dp.into();
            zero.extend([
                ("partition_count", count),
                (STATE_DICT, inner),
                (STAGE3_MASTERS, Value::list(masters)),
            ]);
        } else {
            zero.extend([
                (GROUP_OPTIMIZER, inner),
                (GROUP_MASTERS, Value::list(masters)),
            ]);
            zero.extend(self.group_layout(dp));
        }
        let stamp = [
            ("ds_config", self.config.clone()),
            ("ds_version", self.version.clone()),
        ];
        describe(&Value::dict(
            [(STATE_DICT, Value::dict(zero))].into_iter().chain(stamp),
        ))
    }

    /// The entries that only stages 1 and 2 have.
    fn group_layout(&self, dp: Rank) -> Vec<(&'static str, Value)> {
        let each = |entry: &dyn Fn(&NewFlat, Rank) -> Value| {
            Value::list(
                self.flats
                    .iter()
                    .map(|flat| entry(flat, flat.placement.locate(dp).1)),
            )
        };
        let mut entries = vec![
            (
                "group_paddings",
                each(&|flat, copy| flat.partition().padding_of(copy).into()),
            ),
            (
                "partition_count",
                each(&|flat, _| flat.placement.copies.into()),
            ),
            (
                "param_slice_mappings",
                each(&|flat, copy| flat.slice_mapping(copy)),
            ),
            ("ds_version", self.version.clone()),
        ];
        if self.target.is_aligned {
            entries.push((
                "param_alignment_paddings",
                each(&|flat, _| Value::list(flat.gaps.iter().map(|&gap| gap.into()))),
            ));
        }
        entries.extend(kept(
            self.old,
            &[
                "clip_grad",
                "base_optimizer_state_step",
                "universal_checkpoint_info",
            ],
        ));
        entries
    }
}

impl NewFlat<'_> {
    fn partition(&self) -> Partition {
        Partition::of_group(
            self.spans.last().map_or(0, |span| span.end),
            self.placement.copies,
        )
    }

    /// Where each parameter's fragment lies in the tensor of `copy`. `ds_to_universal.py` reads by this.
    fn slice_mapping(&self, copy: Rank) -> Value {
        let held = self.partition().held_by(copy);
        let first = self.spans.partition_point(|span| span.end <= held.start);
        let touched = self.params[first..]
            .iter()
            .zip(&self.spans[first..])
            .take_while(|(_, span)| span.start < held.end);
        let class = Value::new_global("deepspeed.utils.tensor_fragment", "fragment_address");
        Value::ordered_dict(touched.map(|(param, span)| {
            let (start, end) = (span.start.max(held.start), span.end.min(held.end));
            let address = Value::dict([
                ("numel", (end - start).into()),
                ("start", (start - held.start).into()),
            ]);
            (&param.name, Value::new_object(class.clone(), address))
        }))
    }
}

struct Cutter<'a> {
    source: &'a Source<'a>,
    target: &'a Target,
    mp: Rank,
    old: &'a Optimizer,
}

impl Cutter<'_> {
    /// For each flat tensor of `group`, the indices of its parameters in flat order.
    fn members(&self, group: &Group) -> Result<Vec<Vec<usize>>> {
        let (params, dp) = (&group.parts[0], self.target.grid.dp);
        let (run, parts) = (&self.source.native.run, group.parts.len() as Rank);
        let mut order: Vec<_> = (0..params.len()).collect();
        // The reader could not undo an order that only --ds-config tells of.
        let was_dealt = self
            .target
            .config
            .round_robin(self.old.stage, run.first().model.release());
        if was_dealt && !run.config.is_recorded() && !self.old.is_bf16_optimizer {
            order = undo_round_robin(order, run.grid.dp / parts);
        }
        let dtypes: Vec<_> = params
            .iter()
            .map(|param| self.source.working_dtype(self.mp, &param.name))
            .collect();
        let runs: Vec<_> = order.chunk_by(|&a, &b| dtypes[a] == dtypes[b]).collect();
        if self.target.stage == 3 {
            let split = |run: &[usize]| {
                let piece_len = |&index: &usize| {
                    Partition::of_parameter(params[index].master.element_count(), dp).piece_len()
                };
                let ranges = sub_groups(
                    &run.iter().map(piece_len).collect::<Vec<_>>(),
                    self.target.config.sub_group_size(),
                );
                ranges
                    .into_iter()
                    .map(|range| run[range].to_vec())
                    .collect::<Vec<_>>()
            };
            return Ok(runs.into_iter().flat_map(split).collect());
        }
        if let ([first, second, ..], 3) = (&runs[..], self.old.stage) {
            let (a, b) = (&params[first[0]].name, &params[second[0]].name);
            return Err(Error::unsupported(format!(
                "{a} and {b} share a group but not a dtype, which only stage 3 allows"
            )));
        }
        Ok(vec![if self.target.is_round_robin {
            round_robin(order, dp / parts)
        } else {
            order
        }])
    }

    fn flat<'g>(&self, group: &'g Group, members: &[usize]) -> Result<NewFlat<'g>> {
        let placement = Placement::new(
            group.parts.len() as Rank,
            self.target.grid.dp,
            &self.target.config,
        );
        let pick = |part: &'g Vec<Param>| {
            let params = members
                .iter()
                .map(|&index| part.get(index))
                .collect::<Option<Vec<_>>>();
            params.ok_or_else(|| {
                Error::mismatch("the expert-parallel ranks have different parameters")
            })
        };
        let params = pick(&group.parts[0])?;
        let counts: Vec<_> = params
            .iter()
            .map(|param| param.master.element_count())
            .collect();
        let gaps = match params.first().filter(|_| self.target.is_aligned) {
            Some(first) => alignment_gaps(
                &counts,
                self.source.working_dtype(self.mp, &first.name).size(),
            ),
            None => vec![0; params.len()],
        };
        let place = |end: &mut u64, (count, gap): (&u64, &u64)| {
            let start = std::mem::replace(end, end.saturating_add(count + gap));
            Some(start..start.saturating_add(*count))
        };
        let spans = counts.iter().zip(&gaps).scan(0, place).collect();
        let parts = group
            .parts
            .iter()
            .map(|part| self.cut(&pick(part)?, &gaps, placement.copies))
            .collect::<Result<_>>()?;
        Ok(NewFlat {
            group,
            placement,
            params,
            gaps,
            spans,
            parts,
        })
    }

    fn cut(&self, params: &[&Param], gaps: &[u64], ranks: Rank) -> Result<Part> {
        let lay_out = |tensors: Vec<Tensor>| match tensors.iter().find_map(Tensor::refusal) {
            Some(why) => Err(why.clone()),
            None if self.target.stage == 3 => Flats::sub_group(&tensors, ranks),
            None => Flats::group(&tensors, gaps, ranks),
        };
        let masters = lay_out(
            params
                .iter()
                .map(|param| self.source.master(&param.name, &param.master))
                .collect(),
        )?;
        let fullest = params.iter().max_by_key(|param| param.moments.len());
        let mut moments = Vec::new();
        for (key, _) in fullest.iter().flat_map(|param| &param.moments) {
            let moment = |param: &&Param| match param.moments.iter().find(|(other, _)| other == key)
            {
                Some((_, tensor)) => Ok(self
                    .source
                    .held(&state_name(&param.name, key, tensor), tensor)),
                None => Err(Error::incomplete(format!(
                    "{} has no {key}, but others of its group do",
                    param.name
                ))),
            };
            moments.push((
                key.clone(),
                lay_out(params.iter().map(moment).collect::<Result<_>>()?)?,
            ));
        }
        Ok(Part { masters, moments })
    }
}

/// A group's step and the like, in new tensors.
pub(super) fn scalars(group: &Group) -> Result<Vec<(&str, Value)>> {
    group
        .scalars
        .iter()
        .map(|(key, scalar)| Ok((key.as_str(), scalar.to_value()?)))
        .collect()
}

/// The saved scaler replaces the live one, so there must be a real object even if the source has none.
pub(super) fn loss_scaling(old: &Optimizer) -> [(&'static str, Value); 3] {
    let class = Value::new_global("deepspeed.runtime.fp16.loss_scaler", "LossScaler");
    let unscaled = Value::new_object(
        class,
        Value::dict([("cur_scale", 1.0.into()), ("dynamic", false.into())]),
    );
    [
        ("loss_scaler", unscaled),
        ("dynamic_loss_scale", false.into()),
        ("overflow", false.into()),
    ]
    .map(|(key, default)| (key, old.zero.get(key).unwrap_or(default)))
}

pub(super) fn kept(old: &Optimizer, keys: &[&'static str]) -> Vec<(&'static str, Value)> {
    keys.iter()
        .filter_map(|&key| Some((key, old.zero.get(key)?)))
        .collect()
}

pub(super) fn version(source: &Source) -> Value {
    source
        .native
        .run
        .first()
        .model
        .get("ds_version")
        .unwrap_or_else(|| EARLIEST_VERSION.into())
}
