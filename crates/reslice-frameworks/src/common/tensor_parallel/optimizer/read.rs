//! From each rank's numbered parameters to one optimizer with the whole model's names.

use std::collections::{HashMap, HashSet};

use reslice_conventions::{megatron, torch};
use reslice_core::{
    Checkpoint, Entry, Group, Member, MemberId, Optimizer, Optional, Parameter, Remainder, Result,
    Role, Value,
};
use reslice_plan::edit::is_scalar_state;
use reslice_torch_zip::{named_tensors, tensor_of};

use super::{has_master, masters_key, unwrapped, with_contents};
use crate::common::support::in_parallel;
use crate::common::support::read_number;

/// One rank's optimizer and its tensors, named by the order of `weights` within each group; or why that cannot be.
pub(crate) fn name_state(
    saved: &Value,
    weights: &[Entry],
    grouping: impl Fn(&[Group], &Entry) -> Option<usize>,
) -> Result<(Optimizer, Vec<Entry>), String> {
    let inner = unwrapped(saved);
    let optimizer = torch::read_optimizer(&inner.get(torch::PARAM_GROUPS).unwrap_or_default());
    let state = inner.get(torch::STATE).and_then(|state| state.entries());
    let (Some(mut optimizer), Some(state)) = (optimizer, state) else {
        return Err("it is not one torch optimizer with `state` and `param_groups`".into());
    };
    let mut state_by_number = HashMap::new();
    for (number, own) in state {
        let number = number
            .as_i64()
            .ok_or("its `state` has a key that is no number")?;
        state_by_number.insert(MemberId::Position(number), own);
    }

    let group_count = optimizer.groups.len();
    let mut weights_by_group = vec![Vec::new(); group_count];
    for weight in weights {
        let Some(index) = grouping(&optimizer.groups, weight) else {
            return Err(format!(
                "its {group_count} parameter groups do not show which tensor has which number"
            ));
        };
        weights_by_group[index].push(weight);
    }

    let mut entries = Vec::new();
    for (index, group) in optimizer.groups.iter_mut().enumerate() {
        let weights = &weights_by_group[index];
        if group.members.len() != weights.len() {
            return Err(format!(
                "a group has {} parameters for {} tensors",
                group.members.len(),
                weights.len()
            ));
        }
        for (member, weight) in group.members.iter_mut().zip(weights) {
            let own = state_by_number.remove(&member.id).unwrap_or_default();
            *member = name_member(weight, &own, &mut entries)?;
        }
        if let Some(key) = masters_key(saved) {
            let masters = saved.get(key).and_then(|lists| lists.item(index)?.items());
            entries.extend(name_masters(&masters.unwrap_or_default(), weights)?);
        }
    }
    if !state_by_number.is_empty() {
        return Err("it has state for parameters that are in no group".into());
    }
    Ok((optimizer, entries))
}

/// The member for `weight`. The tensors among its `state` go to `entries`.
fn name_member(weight: &Entry, state: &Value, entries: &mut Vec<Entry>) -> Result<Member, String> {
    let name = &weight.name;
    let mut member = Member::named(name);
    for (key, value) in state.entries().unwrap_or_default() {
        let Some(key) = key.as_str() else {
            return Err(format!("the state of {name} has a key that is no text"));
        };
        if let Some(tensor) = tensor_of(&value) {
            entries.push(checked(Entry::state(name, key, tensor), weight)?);
        } else if named_tensors(&value).is_ok_and(|nested| nested.is_empty()) {
            member.plain_state.push((key.into(), value));
        } else {
            return Err(format!("the state of {name} holds nested tensors"));
        }
    }
    Ok(member)
}

fn name_masters(masters: &[Value], weights: &[&Entry]) -> Result<Vec<Entry>, String> {
    let with_masters: Vec<_> = weights.iter().filter(|weight| has_master(weight)).collect();
    if with_masters.len() != masters.len() {
        return Err(format!(
            "a group has {} fp32 masters for {} 16-bit tensors",
            masters.len(),
            with_masters.len()
        ));
    }
    let mut entries = Vec::new();
    for (master, weight) in masters.iter().zip(with_masters) {
        let tensor = tensor_of(master).ok_or("an fp32 master is no tensor")?;
        let entry = Entry::state(&weight.name, megatron::MASTER_KEY, tensor);
        entries.push(checked(entry, weight)?);
    }
    Ok(entries)
}

fn checked(state: Entry, weight: &Entry) -> Result<Entry, String> {
    if is_scalar_state(&state) || state.tensor.shape() == weight.tensor.shape() {
        return Ok(state);
    }
    Err(format!(
        "by its place {} would be state of {}, which is {}",
        state.tensor, weight.name, weight.tensor
    ))
}

/// The tensors under their paths, for a save of one rank whose names are unknown.
pub(crate) fn nameless_state(saved: &Value) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for named in named_tensors(saved)? {
        let name = format!("optimizer.{}", named.name());
        entries.push(Entry::new(name, named.tensor, Role::Optimizer));
    }
    Ok(entries)
}

/// One rank's optimizer under the names that `global` gives its weights in the whole model.
pub(crate) fn with_global_names(
    optimizer: &Optimizer,
    global: impl Fn(&str) -> String,
) -> Optimizer {
    let mut optimizer = optimizer.clone();
    for member in optimizer
        .groups
        .iter_mut()
        .flat_map(|group| &mut group.members)
    {
        if let MemberId::Name(name) = &mut member.id {
            *name = global(name);
        }
    }
    optimizer
}

/// Gives the merged `checkpoint` one optimizer, joined from those of its `stages`. `saved` is the first rank's dict.
///
/// What is left of that dict without state, groups and masters joins the remainder of `owner`.
pub(crate) fn record_optimizer(
    checkpoint: &mut Checkpoint,
    owner: &'static str,
    stages: Vec<Optimizer>,
    saved: &Value,
) -> Result<()> {
    checkpoint.extras.training.optimizers.clear();
    let Some(mut optimizer) = stages.into_iter().reduce(join) else {
        return Ok(());
    };
    order_members(&mut optimizer, &checkpoint.entries);
    let steps = steps_in_tensors(&checkpoint.entries)?;
    for group in &mut optimizer.groups {
        group.step = group.step.or_else(|| common_step(group, &steps));
    }
    // Every weight is in a group, or the state would have no names. Its master is among that state.
    for entry in &mut checkpoint.entries {
        if entry.role.is_model() {
            entry.parameter = Some(Parameter {
                working: entry.tensor.dtype(),
                frozen: false,
                has_master: false,
            });
        }
    }

    let groups = torch::write_groups(&optimizer);
    checkpoint
        .extras
        .entries
        .push((torch::PARAM_GROUPS.into(), groups));
    let training = &mut checkpoint.extras.training;
    training.optimizers.push(optimizer);
    training.loss_scale = megatron::read_loss_scale(saved, |scale| match tensor_of(scale) {
        Some(tensor) => read_number(&tensor),
        None => Ok(None),
    })?;

    let empty = with_contents(saved, Value::none(), Value::none(), Value::none());
    // A larger tensor is one rank's piece of something unknown. Without this dict, the writers refuse the optimizer.
    if named_tensors(&empty)?
        .iter()
        .all(|named| named.tensor.element_count() <= 1)
    {
        let mut inert = training.remainder.of(owner).unwrap_or_default().to_vec();
        inert.push((megatron::OPTIMIZER.into(), empty));
        training.remainder = Remainder::new(owner, inert);
    }
    Ok(())
}

/// Adds the members of a later `stage`. Groups go by their settings, since stages may list them in different orders.
fn join(mut joined: Optimizer, stage: Optimizer) -> Optimizer {
    for (index, group) in stage.groups.into_iter().enumerate() {
        if group.members.is_empty() {
            continue;
        }
        let is_same =
            |other: &&mut Group| !other.members.is_empty() && have_same_settings(other, &group);
        if let Some(same) = joined.groups.iter_mut().find(is_same) {
            same.members.extend(group.members);
            continue;
        }
        match joined.groups.get_mut(index) {
            Some(empty) if empty.members.is_empty() => *empty = group,
            _ => joined.groups.push(group),
        }
    }
    joined
}

/// Settings that are tensors, such as the step of an optimizer in a CUDA graph, are not read to be compared.
fn have_same_settings(a: &Group, b: &Group) -> bool {
    let is_in_b = |(key, ours): &(String, Value)| match b.setting(key) {
        Some(theirs) => {
            ours == theirs || (tensor_of(ours).is_some() && tensor_of(theirs).is_some())
        }
        None => false,
    };
    a.settings.len() == b.settings.len() && a.settings.iter().all(is_in_b)
}

/// Puts members in the model's order, and lists once a weight that several ranks hold, such as a tied embedding.
fn order_members(optimizer: &mut Optimizer, entries: &[Entry]) {
    let names = entries.iter().map(|entry| entry.name.as_str());
    let positions: HashMap<&str, usize> = names.zip(0..).collect();
    let mut seen = HashSet::new();
    for group in &mut optimizer.groups {
        for member in std::mem::take(&mut group.members) {
            if seen.insert(member.id.clone()) {
                group.members.push(member);
            }
        }
        group
            .members
            .sort_by_cached_key(|member| positions.get(member.name()?).copied());
    }
}

/// The step of each parameter that has it as a tensor, as torch's own optimizers do.
fn steps_in_tensors(entries: &[Entry]) -> Result<HashMap<String, u64>> {
    let mut tensors = Vec::new();
    for entry in entries {
        if let Role::State { of, key } = &entry.role
            && key == "step"
        {
            tensors.push((of, &entry.tensor));
        }
    }
    let numbers = in_parallel(&tensors, |(_, tensor)| read_number(tensor));
    let mut steps = HashMap::new();
    for ((name, _), number) in tensors.into_iter().zip(numbers) {
        // Ranks that differ in a step are refused when that tensor is copied.
        if let Some(step) = number.optional()?.flatten() {
            steps.insert(name.clone(), step as u64);
        }
    }
    Ok(steps)
}

/// The step that all members with a step agree on.
fn common_step(group: &Group, in_tensors: &HashMap<String, u64>) -> Option<u64> {
    let step_of = |member: &Member| match member.plain_state.iter().find(|(key, _)| key == "step") {
        Some((_, step)) => step.as_u64(),
        None => in_tensors.get(member.name()?).copied(),
    };
    let mut steps = group.members.iter().filter_map(step_of);
    let first = steps.next()?;
    steps.all(|step| step == first).then_some(first)
}
