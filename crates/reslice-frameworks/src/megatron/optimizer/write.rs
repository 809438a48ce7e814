//! From the optimizer of the whole model to those of a job.

use std::collections::{HashMap, HashSet};

use reslice_conventions::megatron::{GRAD_SCALER, MASTER_KEY, MASTERS, OPTIMIZER};
use reslice_conventions::torch::{PARAM_GROUPS, STATE, STEP};
use reslice_core::{
    Checkpoint, DType, Entry, Group, Member, OptimizerKind, Result, Role, Span, Tensor, Value,
};
use reslice_plan::edit::{check_readable, is_scalar_state, subject};
use reslice_torch_zip::{dtype_value, tensor_value};

use super::buffers::Holder;
use super::chain::{self, Kind, Link};
use super::groups::{self, OF_EXPERTS};
use super::torch_dist::{COMMON_STEP, RESHARDABLE};
use super::{FORM_KEY, coalesced};
use crate::common::tensor_parallel::{self, Param, cannot_carry};
use crate::megatron::args::Args;
use crate::megatron::ranks::{Place, Ranks};
use crate::megatron::restacking::core_name;
use crate::megatron::sharing::Chunks;
use crate::megatron::{NAME, names};

/// The optimizers of the job that will load an output.
pub(in crate::megatron) struct JobOptimizer {
    /// Each optimizer of the chain, with its groups.
    links: Vec<(Link, Vec<Group>)>,
    /// Each parameter by its core name, with the number of its group in `source_groups`.
    members: HashMap<String, (usize, Member)>,
    source_groups: Vec<Group>,
    /// The source's dict without state, groups and masters.
    empty: Value,
    args: Args,
    pub(in crate::megatron) is_distributed: bool,
}

impl JobOptimizer {
    /// `None` if the checkpoint has no optimizer to carry. Its tensors are not stacked.
    ///
    /// A job matches state to parameters by their order alone, and finds groups by settings that only Megatron has. So
    /// another trainer's state is refused; it takes a save of the job as a template.
    pub(in crate::megatron) fn new(
        checkpoint: &Checkpoint,
        links: Vec<Link>,
        args: &Args,
    ) -> Result<Option<Self>> {
        let training = &checkpoint.extras.training;
        let has_state = checkpoint.entries.iter().any(|it| it.role.is_optimizer());
        for entry in checkpoint
            .entries
            .iter()
            .filter(|it| it.role.is_optimizer())
        {
            check_readable(entry)?;
        }
        let empty = training.remainder.get(NAME, OPTIMIZER);
        let (Some(empty), [optimizer]) = (empty, training.optimizers.as_slice()) else {
            return match (has_state, training.remainder.of(NAME)) {
                (false, _) => Ok(None),
                (true, Some(_)) => Err(cannot_carry(
                    "the optimizer, which holds tensors that belong to no parameter",
                )),
                (true, None) => Err(cannot_carry(
                    "the optimizer, whose order of parameters in the job is not known",
                )),
            };
        };
        let is_distributed = empty.get(FORM_KEY).is_some();
        if is_distributed && !has_state {
            return Ok(None);
        }
        let mut members = HashMap::new();
        for (index, group) in optimizer.groups.iter().enumerate() {
            for member in &group.members {
                members.extend(
                    member
                        .name()
                        .map(|it| (core_name(it), (index, member.clone()))),
                );
            }
        }
        let with_groups = |link: Link| {
            let groups = groups_for(link.kind, &optimizer.groups);
            (link, groups)
        };
        let job = Self {
            links: links.into_iter().map(with_groups).collect(),
            members,
            source_groups: optimizer.groups.clone(),
            empty: tensor_parallel::with_loss_scale(empty, training)?,
            args: args.clone(),
            is_distributed,
        };
        job.check(checkpoint, optimizer.kind)?;
        Ok(Some(job))
    }

    /// Fails unless the job would put each parameter in a group like its own, and finds all the state that it reads.
    fn check(&self, checkpoint: &Checkpoint, kind: OptimizerKind) -> Result<()> {
        let state = checkpoint
            .entries
            .iter()
            .filter(|it| it.role.is_optimizer());
        let with_state: HashSet<&str> = state.clone().map(subject).collect();
        let present: HashSet<&str> = state.map(|entry| entry.name.as_str()).collect();
        for weight in checkpoint.entries.iter().filter(|it| is_trained(it)) {
            let name = weight.name.as_str();
            for (_, groups) in self.links.iter().filter(|(link, _)| link.kind.has(name)) {
                let in_job = &groups[self.group_in(groups, weight)?];
                let is_kept = match self.members.get(&core_name(name)) {
                    Some((index, _)) => is_same_class(in_job, &self.source_groups[*index]),
                    None => !with_state.contains(name),
                };
                if !is_kept {
                    return Err(cannot_carry(&format!(
                        "the state of {name}, which the job would put in another group"
                    )));
                }
            }
            if !self.is_distributed || kind != OptimizerKind::Adam {
                continue;
            }
            for key in [MASTER_KEY, "exp_avg", "exp_avg_sq"] {
                if !present.contains(format!("optimizer.{name}.{key}").as_str()) {
                    return Err(cannot_carry(&format!(
                        "the distributed optimizer without `{key}` for {name}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn group_in(&self, groups: &[Group], weight: &Entry) -> Result<usize> {
        let name = &weight.name;
        groups::by_rule(groups, name, weight.tensor.ndim(), &self.args).ok_or_else(|| {
            cannot_carry(&format!(
                "the optimizer, which has no single group for {name}"
            ))
        })
    }

    /// What a rank that holds `chunks` has under `optimizer`.
    pub(in crate::megatron) fn of_rank(&self, chunks: &Chunks) -> Result<Value> {
        let mut parts = Vec::new();
        for (link, groups) in &self.links {
            if self.is_distributed {
                parts.push(self.without_state(groups)?);
                continue;
            }
            let mut filled: Vec<(&Group, Vec<&Param>)> =
                groups.iter().map(|it| (it, Vec::new())).collect();
            for (chunk, params) in chunks.iter().enumerate() {
                for param in params {
                    if link.has(chunk, &param.local) && is_trained(&param.weight) {
                        filled[self.group_in(groups, &param.weight)?].1.push(param);
                    }
                }
            }
            let plain_state = |param: &Param| self.plain_state(param);
            parts.push(tensor_parallel::optimizer_dict(
                &self.empty,
                &filled,
                plain_state,
                0,
            )?);
        }
        Ok(chain::listed(parts))
    }

    /// That rank's `distrib_optim.pt`.
    pub(in crate::megatron) fn buffers_of_rank(
        &self,
        chunks: &Chunks,
        place: Place,
        ranks: Ranks,
    ) -> Result<Value> {
        let holder = Holder {
            chunks,
            stage: place.stage,
            args: &self.args,
        };
        let mut parts = Vec::new();
        for (link, _) in &self.links {
            if !link.is_saved_at(place, ranks) {
                parts.push(Value::none());
                continue;
            }
            let buffers = holder.buffers(link);
            let with_dtypes = buffers.iter().map(|it| (it, self.dtypes(it.dtype)));
            parts.push(coalesced::write(&holder, with_dtypes)?);
        }
        Ok(chain::listed(parts))
    }

    /// For each optimizer, its dict as `torch_dist` has it: with all that is the same on every rank.
    pub(in crate::megatron) fn common_parts(&self) -> Result<Vec<Value>> {
        let mut parts = Vec::new();
        for (_, groups) in &self.links {
            let mut part = self.without_state(groups)?;
            if !self.is_distributed {
                let mut state = Value::empty_dict();
                if groups.iter().all(|group| group.setting(STEP).is_none())
                    && let Some(step) = self.common_step()?
                {
                    state = state.with_entry(COMMON_STEP, step_tensor(step)?);
                }
                let inner = part
                    .get(OPTIMIZER)
                    .unwrap_or_default()
                    .with_entry(STATE, state);
                part = match self.empty.get(MASTERS) {
                    Some(_) => part.with_entry(OPTIMIZER, inner),
                    None => inner,
                };
            }
            parts.push(part);
        }
        Ok(parts)
    }

    /// What `common.pt` has under `optimizer`, and what its `content_metadata` must say of that.
    pub(in crate::megatron) fn for_any_layout(
        &self,
    ) -> Result<(Value, Vec<(&'static str, Value)>)> {
        let mut parts = self.common_parts()?;
        let mut content = vec![("chained_optim_avoid_prefix", true.into())];
        if self.is_distributed {
            content.push(("distrib_optim_sharding_type", RESHARDABLE.into()));
            for part in &mut parts {
                *part = part.with_entry(FORM_KEY, RESHARDABLE);
            }
        }
        Ok((chain::numbered(parts), content))
    }

    /// The groups without their parameters, and the loss scale.
    fn without_state(&self, groups: &[Group]) -> Result<Value> {
        let step = self.common_step()?;
        let mut dicts = Vec::new();
        for group in groups {
            let mut group = group.clone();
            // An empty group counts too, and the loader wants one step in all of them.
            if let Some((step, old)) = step.zip(group.setting(STEP)) {
                let value = old.as_u64().map_or((step as f64).into(), |_| step.into());
                groups::update(&mut group, STEP, value);
            }
            dicts.push(Value::dict(group.settings));
        }
        let inner = Value::dict([(PARAM_GROUPS, Value::list(dicts))]);
        let scaler = self.empty.get(GRAD_SCALER).map(|it| (GRAD_SCALER, it));
        Ok(Value::dict([(OPTIMIZER, inner)].into_iter().chain(scaler)))
    }

    fn common_step(&self) -> Result<Option<u64>> {
        let groups = self
            .source_groups
            .iter()
            .filter(|it| !it.members.is_empty());
        let steps: HashSet<_> = groups.map(|group| group.step).collect();
        if steps.len() > 1 {
            return Err(cannot_carry(
                "the optimizer, whose parameters differ in their step, where Megatron keeps one for all",
            ));
        }
        Ok(steps.into_iter().next().flatten())
    }

    /// The state of `param` that is not among its entries. `torch_dist` has no step for each parameter.
    fn plain_state(&self, param: &Param) -> Result<Vec<(String, Value)>> {
        let Some((index, member)) = self.members.get(&core_name(&param.weight.name)) else {
            return Ok(Vec::new());
        };
        let group = &self.source_groups[*index];
        let mut state = member.plain_state.clone();
        let has_step = group.setting(STEP).is_some()
            || state.iter().any(|(key, _)| key == STEP)
            || param.state.iter().any(is_scalar_state);
        if let Some(step) = group.step.filter(|_| !has_step && !param.state.is_empty()) {
            state.push((STEP.into(), step_tensor(step)?));
        }
        Ok(state)
    }

    /// The key of a buffer of weights in `dtype` (`validate_args` in megatron-core 0.19's `training/arguments.py`).
    fn dtypes(&self, dtype: DType) -> Value {
        let has_fp32_gradients = self.args.is_on("accumulate_allreduce_grads_in_fp32")
            || (self.args.is_on("bf16") && !self.args.is_on("grad_reduce_in_bf16"));
        let of_gradients = if has_fp32_gradients {
            DType::F32
        } else {
            dtype
        };
        Value::tuple([dtype_value(dtype), dtype_value(of_gradients)])
    }
}

fn is_trained(weight: &Entry) -> bool {
    weight.role == Role::Weight
        && !names::is_buffer(&weight.name)
        && weight.parameter.is_none_or(|it| !it.frozen)
}

fn is_same_class(a: &Group, b: &Group) -> bool {
    groups::are_alike(a, b, &[OF_EXPERTS])
}

/// The groups of an optimizer that trains the parameters of `kind`, in the order of the source's.
fn groups_for(kind: Kind, source: &[Group]) -> Vec<Group> {
    let is_for_experts = kind == Kind::Experts;
    let mut groups: Vec<Group> = Vec::new();
    for group in source {
        let was_for_experts = group.setting(OF_EXPERTS) == Some(&true.into());
        let mut names = group.members.iter().filter_map(Member::name);
        if was_for_experts != is_for_experts && !names.any(|name| kind.has(name)) {
            continue;
        }
        match groups.iter_mut().find(|known| is_same_class(known, group)) {
            Some(known) if !group.members.is_empty() => known.members.extend(group.members.clone()),
            _ => {
                let mut group = group.clone();
                groups::update(&mut group, OF_EXPERTS, is_for_experts.into());
                groups.push(group);
            }
        }
    }
    groups
}

/// A step as torch's own optimizers count it.
pub(super) fn step_tensor(step: u64) -> Result<Value> {
    let bytes = (step as f32).to_le_bytes().to_vec();
    let tensor = Tensor::stored(
        Span::memory("the optimizer's step", bytes),
        DType::F32,
        Vec::new(),
    )?;
    Ok(tensor_value(tensor))
}
