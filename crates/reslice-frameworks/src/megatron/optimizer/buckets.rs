//! The forms of `torch_dist` that keep each model-parallel rank's buffers: `dp_reshardable` and
//! `dp_zero_gather_scatter`.
//!
//! Their keys start with `[chained_N.]optimizer.distributed.dp_group_idx_I.`, where I numbers the ranks that hold
//! different parameters (`sharded_state_dict` in megatron-core 0.19's `optimizer/distrib_optimizer.py`).

use std::collections::{BTreeMap, HashMap};

use reslice_core::{
    Checkpoint, Complaint, Entry, Error, KeyedValue, Result, Role, Tensor, Value, ValueContent,
};

use super::buffers::{Buffer, Holder, SavedBuffer};
use super::chain::{Kind, Link};
use super::coalesced;
use crate::common::distributed::flatten::load;
use crate::common::support::decimal;
use crate::common::tensor_parallel::{ParallelSizes, Param, RANK_LIMIT};
use crate::megatron::args::Args;
use crate::megatron::experts::{self, ExpertForm};
use crate::megatron::names::Numbered;
use crate::megatron::pipeline::Pipeline;
use crate::megatron::ranks::{Place, Ranks};
use crate::megatron::sharing::{self, Chunks, SharedModel};
use crate::megatron::{core_names, order, stages};
use crate::{MegatronOptions, WriteOptions};

const STEM: &str = "optimizer.distributed.dp_group_idx_";
/// The bytes item with what `distrib_optim.pt` would hold.
const GATHERED: &str = "param_state/shard_0_1";

/// An optimizer's number in its chain, and a rank's among those that hold it.
pub(super) type HolderId = (usize, u32);

/// The holder of a key, and the rest of that key.
pub(super) fn split_key(key: &str) -> Option<(HolderId, &str)> {
    let (chained, rest) = key.split_once(STEM)?;
    let link = match chained {
        "" => 0,
        _ => decimal(chained.strip_prefix("chained_")?.strip_suffix('.')?)?,
    };
    let (rank, rest) = rest.split_once('.')?;
    Some(((link, decimal(rank)?), rest))
}

/// What the key of a bucket's tensor says: `….gbuf_idx_B.dtype_(…).bucket_idx_N.K`.
struct BucketKey<'a> {
    holder: HolderId,
    buffer: usize,
    bucket: usize,
    state_key: &'a str,
}

impl<'a> BucketKey<'a> {
    fn parse(key: &'a str) -> Option<Self> {
        let (holder, rest) = split_key(key)?;
        let (buffer, rest) = rest.strip_prefix("gbuf_idx_")?.split_once('.')?;
        let (bucket, state_key) = rest.split_once(".bucket_idx_")?.1.split_once('.')?;
        Some(Self {
            holder,
            buffer: decimal(buffer)?,
            bucket: decimal(bucket)?,
            state_key,
        })
    }
}

pub(super) fn is_bucket(entry: &Entry) -> bool {
    entry.role == Role::Optimizer && BucketKey::parse(&entry.name).is_some()
}

/// The buffers of every rank of a save.
pub(super) struct SavedBuffers(HashMap<HolderId, Vec<SavedBuffer>>);

/// One rank's proven layout for one optimizer.
struct Located {
    id: HolderId,
    place: Place,
    chunks: Chunks,
    buffers: Vec<Buffer>,
}

/// Where all parameters lie in a save's buffers.
pub(super) struct Layout<'a> {
    saved: &'a SavedBuffers,
    args: &'a Args,
    model: SharedModel,
    holders: Vec<Located>,
}

impl SavedBuffers {
    pub(super) fn new(entries: &[Entry], values: &[KeyedValue]) -> Result<Self> {
        type ByKey<'a> = BTreeMap<&'a str, BTreeMap<usize, Tensor>>;
        let mut buckets = BTreeMap::<(HolderId, usize), ByKey>::new();
        for entry in entries {
            if let Some(key) = BucketKey::parse(&entry.name) {
                reslice_plan::edit::check_readable(entry)?;
                let of_buffer = buckets.entry((key.holder, key.buffer)).or_default();
                let of_key = of_buffer.entry(key.state_key).or_default();
                of_key.insert(key.bucket, entry.tensor.clone());
            }
        }
        let mut by_holder = HashMap::<_, Vec<_>>::new();
        for ((holder, _), by_key) in buckets {
            let mut buffer = SavedBuffer {
                dtypes: Value::none(),
                state: Vec::new(),
                buckets: None,
            };
            for (key, tensors) in by_key {
                buffer.buckets = Some(tensors.values().map(Tensor::element_count).collect());
                let flat = Tensor::concat(tensors.into_values().collect(), 0)?;
                buffer.state.push((key.into(), flat));
            }
            by_holder.entry(holder).or_default().push(buffer);
        }
        for value in values {
            if let Some((holder, GATHERED)) = split_key(&value.key) {
                let dict = load(&value.content).map(|list| list.item(0).unwrap_or_default());
                let buffers = dict.and_then(|dict| coalesced::read(&dict));
                by_holder.insert(
                    holder,
                    buffers.map_err(|error| error.within(value.key.as_str()))?,
                );
            }
        }
        Ok(Self(by_holder))
    }

    /// The proven layout of `model`, which has core names. `None`, with the reason, if its job cannot be rebuilt.
    ///
    /// The keys are the same with and without Transformer Engine, and for every kind of experts, but the buffers are
    /// not. What `args` say is tried first.
    pub(super) fn locate<'a>(
        &'a self,
        model: &Checkpoint,
        links: &[Link],
        args: &'a Args,
    ) -> Result<Result<Layout<'a>, Error>> {
        let has_engine = args.text("transformer_impl").is_none_or(|it| it != "local");
        let has_experts = model.entries.iter().any(|it| Kind::Experts.has(&it.name));
        let mut forms = vec![ExpertForm::of_job(args)];
        if has_experts {
            let others = [
                ExpertForm::Sequential,
                ExpertForm::Grouped,
                ExpertForm::Packed,
            ];
            forms.extend(
                others
                    .into_iter()
                    .filter(|it| *it != ExpertForm::of_job(args)),
            );
        }
        let mut first_fault = None;
        for has_engine in [has_engine, !has_engine] {
            for form in &forms {
                let (ranks, shared) = match rebuild_job(model, has_engine, *form, args) {
                    Ok(job) => job,
                    Err(why) => return Ok(Err(why)),
                };
                match self.locate_in(&shared, ranks, links, args) {
                    Ok(holders) => {
                        return Ok(Ok(Layout {
                            saved: self,
                            args,
                            model: shared,
                            holders,
                        }));
                    }
                    Err(fault) if matches!(fault.root_cause(), Error::Mismatch(_)) => {
                        first_fault.get_or_insert(fault);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Err(first_fault.unwrap_or_else(|| Error::mismatch("no layout was tried")))
    }

    fn locate_in(
        &self,
        model: &SharedModel,
        ranks: Ranks,
        links: &[Link],
        args: &Args,
    ) -> Result<Vec<Located>> {
        let mut holders = Vec::new();
        for (number, link) in links.iter().enumerate() {
            let per_stage = link.holders(ranks);
            for rank in 0..per_stage * ranks.grid.pp {
                let id = (number, rank);
                let place = ranks.place(rank / per_stage, rank % per_stage);
                let chunks = model.of_rank(place)?;
                let holder = Holder {
                    chunks: &chunks,
                    stage: place.stage,
                    args,
                };
                let buffers = holder
                    .locate(link, self.of(id))
                    .map_err(|error| error.within(format!("{STEM}{rank}")))?;
                holders.push(Located {
                    id,
                    place,
                    chunks,
                    buffers,
                });
            }
        }
        let is_located = |(link, rank): &HolderId| {
            let link = links.get(*link);
            link.is_some_and(|link| *rank < link.holders(ranks) * ranks.grid.pp)
        };
        match self.0.keys().filter(|id| !is_located(id)).min() {
            Some((_, rank)) => Err(Error::mismatch(format!(
                "it has state under {STEM}{rank}, but a job of {ranks} has no such rank"
            ))),
            None => Ok(holders),
        }
    }

    fn of(&self, id: HolderId) -> &[SavedBuffer] {
        self.0.get(&id).map_or(&[], Vec::as_slice)
    }
}

/// The ranks of the job that `args` describe, and what each holds of `model`.
fn rebuild_job(
    model: &Checkpoint,
    has_engine: bool,
    form: ExpertForm,
    args: &Args,
) -> Result<(Ranks, SharedModel)> {
    let size = |name: &str| args.count(name).unwrap_or(1);
    let Some(tp) = args.count("tensor_model_parallel_size") else {
        return Err(Error::unsupported(
            "the save has no `args` with the job's parallel sizes",
        ));
    };
    let pp = size("pipeline_model_parallel_size");
    let ep = size("expert_model_parallel_size");
    let expert_tp = args.expert_tp().unwrap_or(tp);
    let totals = [tp, expert_tp.saturating_mul(ep)].map(|it| it.saturating_mul(pp));
    if !totals.iter().all(|it| (1..=RANK_LIMIT).contains(it)) {
        return Err(Error::limit(format!(
            "its job is not within 1 to {RANK_LIMIT} ranks"
        )));
    }
    let ranks = Ranks {
        grid: ParallelSizes {
            tp: tp as u32,
            pp: pp as u32,
        },
        ep: ep as u32,
        expert_tp: expert_tp as u32,
    };

    let mut model = model.clone();
    if has_engine {
        core_names::to_engine(&mut model);
    }
    let mut params = sharing::params(&model, args, ranks, &WriteOptions::default())?;
    order::sort(&mut params)?;
    let pp = ranks.grid.pp;
    let layers = stages::count_layers(params.iter().map(|it| it.local.as_str()), pp, args)?;
    let pipeline = Pipeline::new(layers, pp, &MegatronOptions::default(), args, None)?;
    Ok((
        ranks,
        SharedModel::new(params, &pipeline, ranks, form, args)?,
    ))
}

impl Layout<'_> {
    /// The state of the whole parameters.
    pub(super) fn whole_state(&self) -> Result<Vec<Entry>> {
        // For each parameter and key, what each rank of its cut holds. A tied embedding lies in two stages.
        let mut pieces = BTreeMap::<(String, String), BTreeMap<u32, Vec<Tensor>>>::new();
        for located in &self.holders {
            let holder = self.holder(located);
            for (param, state) in holder.state(&located.buffers, self.saved.of(located.id))? {
                let rank = match Numbered::expert(&param.weight.name) {
                    Some(_) => located.place.expert_tp_rank,
                    None => located.place.tp_rank,
                };
                for entry in unpacked(param, state, self.model.experts_per_rank)? {
                    if let Role::State { of, key } = entry.role {
                        let by_rank = pieces.entry((of, key)).or_default();
                        by_rank.entry(rank).or_default().push(entry.tensor);
                    }
                }
            }
        }

        let cuts = self.model.cuts();
        let mut entries = Vec::new();
        for ((name, key), by_rank) in pieces {
            let complaint = || {
                Complaint::from(format!(
                    "the ranks differ in their copies of `{key}` of {name}"
                ))
            };
            let mut blocks = Vec::new();
            for copies in by_rank.into_values() {
                blocks.push(Tensor::matching(copies, complaint())?);
            }
            let whole = cuts[name.as_str()].join(&blocks, complaint);
            entries.push(Entry::state(
                &name,
                &key,
                whole.map_err(|error| error.in_tensor(&name))?,
            ));
        }
        Ok(entries)
    }

    /// Puts the state that the located model came with in the place of the save's own.
    pub(super) fn renew(&self, buckets: &mut [Entry], values: &mut [KeyedValue]) -> Result<()> {
        let by_id: HashMap<_, _> = self.holders.iter().map(|it| (it.id, it)).collect();
        let mut filled = HashMap::new();
        for located in &self.holders {
            for (number, buffer) in located.buffers.iter().enumerate() {
                filled.insert((located.id, number), self.holder(located).fill(buffer)?);
            }
        }
        for entry in buckets {
            let part = BucketKey::parse(&entry.name).and_then(|key| {
                let lengths = self
                    .saved
                    .of(key.holder)
                    .get(key.buffer)?
                    .buckets
                    .as_ref()?;
                let start: u64 = lengths.get(..key.bucket)?.iter().sum();
                let mut state = filled.get(&(key.holder, key.buffer))?.iter();
                let (_, flat) = state.find(|(own, _)| own == key.state_key)?;
                Some(flat.narrow(0, start..start + entry.tensor.element_count()))
            });
            let absent = || Error::mismatch(format!("the source has nothing for {}", entry.name));
            entry.tensor = part.ok_or_else(absent)??.cast(entry.tensor.dtype())?;
        }
        for value in values {
            if let Some((id, GATHERED)) = split_key(&value.key) {
                let located = by_id[&id];
                let holder = self.holder(located);
                let dict = coalesced::renew(&holder, &located.buffers, self.saved.of(id))?;
                value.content = ValueContent::Loaded(Value::list([dict]));
            }
        }
        Ok(())
    }

    fn holder<'a>(&'a self, located: &'a Located) -> Holder<'a> {
        Holder {
            chunks: &located.chunks,
            stage: located.place.stage,
            args: self.args,
        }
    }
}

/// The `state` of `param`, or of each expert that is packed in it. Such a tensor has the name of its first expert.
fn unpacked(param: &Param, state: Vec<Entry>, count: u64) -> Result<Vec<Entry>> {
    let Some(first) = Numbered::expert(&param.weight.name) else {
        return Ok(state);
    };
    if !experts::is_packed(&param.local) {
        return Ok(state);
    }
    let mut entries = Vec::new();
    for entry in &state {
        let tensors = experts::unpack_tensor(&param.local, &entry.tensor, count)?;
        let tensors = tensors.map(|(_, tensors)| tensors).unwrap_or_default();
        for (number, tensor) in (first.number..).zip(tensors) {
            entries.push(reslice_plan::edit::derived(
                entry,
                &first.with(number),
                tensor,
            ));
        }
    }
    Ok(entries)
}
