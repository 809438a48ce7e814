//! The optimizer files of one shard.

use std::ops::Range;
use std::sync::Arc;

use reslice_conventions::deepspeed::{self, CONFIG, VERSION};
use reslice_core::{Error, Rank, Result, Segment, Tensor, Value};
use reslice_layout::flat::{Partition, alignment_gaps, round_robin, sub_groups, undo_round_robin};
use reslice_torch_zip::{describe, size_value, tensor_value};

use super::flats::Flats;
use super::source::Source;
use super::target::Target;
use crate::zero::experts::Placement;
use crate::zero::groups::{Group, Param};
use crate::zero::job::{Job, OPTIMIZER_KEYS};
use crate::zero::optimizer_file::{GROUP_MASTERS, GROUP_OPTIMIZER, STAGE3_MASTERS, STATE_DICT};

/// The first release whose stage 1 has today's layout. The loader demands a version.
const EARLIEST_VERSION: &str = "0.3.17";

pub(super) struct NewOptimizer<'a> {
    target: &'a Target,
    /// The entries of the state dict that do not depend on the ranks.
    inert: &'a Value,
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
        inert: &'a Value,
        groups: &'a [Group],
    ) -> Result<Self> {
        let cutter = Cutter { source, target };
        let mut flats = Vec::new();
        let mut param_groups = Vec::new();
        for group in groups {
            let first = flats.len();
            for members in cutter.members(group)? {
                flats.push(cutter.flat(group, &members)?);
            }
            let numbers = Value::list((first..flats.len()).map(Value::from));
            let settings = group.settings.as_ref();
            param_groups.push(settings.map(|it| it.with_entry("params", numbers)));
        }
        let param_groups: Option<Vec<_>> = param_groups.into_iter().collect();
        Ok(Self {
            target,
            inert,
            flats,
            param_groups: param_groups.map(Value::list),
            config: target.saved_config(),
            version: version(&source.job),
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
        let mut masters = Vec::new();
        let mut states = Vec::new();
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
            zero.extend(deepspeed::scaler_entries(self.inert));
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
        describe(&Value::dict([
            (STATE_DICT, Value::dict(zero)),
            (CONFIG, self.config.clone()),
            (VERSION, self.version.clone()),
        ]))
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
            (VERSION, self.version.clone()),
        ];
        if self.target.is_aligned {
            entries.push((
                "param_alignment_paddings",
                each(&|flat, _| Value::list(flat.gaps.iter().map(|&gap| gap.into()))),
            ));
        }
        for key in OPTIMIZER_KEYS {
            if let Some(value) = self.inert.get(key) {
                entries.push((key, value));
            }
        }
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
            let start = span.start.max(held.start);
            let end = span.end.min(held.end);
            let address = Value::dict([
                ("numel", (end - start).into()),
                ("start", (start - held.start).into()),
            ]);
            (&param.name, Value::new_object(class.clone(), address))
        }))
    }
}

/// Lays groups out as `runtime/zero/stage_1_and_2.py` and `runtime/zero/stage3.py` do (DeepSpeed 0.20.3).
struct Cutter<'a> {
    source: &'a Source,
    target: &'a Target,
}

impl Cutter<'_> {
    /// For each flat tensor of `group`, the indices of its parameters in flat order.
    fn members(&self, group: &Group) -> Result<Vec<Vec<usize>>> {
        let job = &self.source.job;
        let params = &group.parts[0];
        let order = self.job_order(group);
        let dtypes: Vec<_> = params
            .iter()
            .map(|param| job.precision_of(&param.name))
            .collect();
        let runs: Vec<_> = order.chunk_by(|&a, &b| dtypes[a] == dtypes[b]).collect();
        if self.target.stage == 3 {
            return Ok(runs
                .into_iter()
                .flat_map(|run| self.sub_groups(params, run))
                .collect());
        }
        if let [first, second, ..] = runs[..]
            && job.stage == Some(3)
        {
            return Err(Error::unsupported(format!(
                "{} and {} share a group but not a dtype, which only stage 3 allows",
                params[first[0]].name, params[second[0]].name
            )));
        }
        if self.target.is_round_robin {
            let copies = self.target.grid.dp / group.parts.len() as Rank;
            return Ok(vec![round_robin(order, copies)]);
        }
        Ok(vec![order])
    }

    /// The indices of the parameters of `group`, in the order in which the job builds it.
    fn job_order(&self, group: &Group) -> Vec<usize> {
        let job = &self.source.job;
        let order = (0..group.parts[0].len()).collect();
        // The reader could not undo an order that only the given config tells of.
        if let (Some(stage), Some(dp)) = (job.stage, self.source.dp)
            && self.target.config.round_robin(stage, job.release())
            && !job.config().is_recorded()
            && !job.is_bf16_optimizer
        {
            return undo_round_robin(order, dp / group.parts.len() as Rank);
        }
        order
    }

    /// Splits `run`, which has indices of `params`.
    fn sub_groups(&self, params: &[Param], run: &[usize]) -> Vec<Vec<usize>> {
        let piece_len = |&index: &usize| {
            let element_count = params[index].master.element_count();
            Partition::of_parameter(element_count, self.target.grid.dp).piece_len()
        };
        let piece_lens: Vec<_> = run.iter().map(piece_len).collect();
        let ranges = sub_groups(&piece_lens, self.target.config.sub_group_size());
        ranges
            .into_iter()
            .map(|range| run[range].to_vec())
            .collect()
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
        let gaps = match params.first() {
            Some(first) if self.target.is_aligned => {
                alignment_gaps(&counts, self.source.job.precision_of(&first.name).size())
            }
            _ => vec![0; params.len()],
        };
        let mut spans = Vec::with_capacity(counts.len());
        let mut start = 0u64;
        for (&count, &gap) in counts.iter().zip(&gaps) {
            spans.push(start..start.saturating_add(count));
            start = start.saturating_add(count + gap);
        }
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
        let masters = lay_out(params.iter().map(|param| param.master.clone()).collect())?;
        let fullest = params.iter().max_by_key(|param| param.moments.len());
        let mut moments = Vec::new();
        for (key, _) in fullest.iter().flat_map(|param| &param.moments) {
            let moment = |param: &&Param| match param.moment(key) {
                Some(tensor) => Ok(tensor.clone()),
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

pub(super) fn version(job: &Job) -> Value {
    let saved = job.engine.get(VERSION).filter(|version| !version.is_none());
    saved.unwrap_or_else(|| EARLIEST_VERSION.into())
}
