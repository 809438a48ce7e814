//! The optimizers of a run, as the list of state dicts that Lightning loads.

use std::collections::HashMap;

use reslice_conventions::{decimal, lightning, names, torch};
use reslice_core::{Entry, Group, Member, MemberId, Optimizer, OptimizerKind, Role, Value};
use reslice_torch_zip::tensor_value;

/// The tensors of each parameter's state, by their keys.
type States = HashMap<MemberId, Vec<(String, Value)>>;

/// How a state dict refers to its parameters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keys {
    /// By counting through the groups.
    Positions,
    /// By the module's names, where the source has them. A torch optimizer loads either, but the sharded strategies
    /// take a number for a place in the model and not in the groups, and so would swap the moments of several groups
    /// (`_rekey_optimizer_state_if_needed` in `fabric/strategies/model_parallel.py`, lightning 2.6).
    Names,
}

/// The state dicts of `optimizers`, which hold all of `entries`. `None` if one of those has no certain place.
pub(super) fn state_dicts(
    optimizers: &[Optimizer],
    entries: &[&Entry],
    keys: Keys,
) -> Option<Value> {
    let mut states = States::new();
    for entry in entries {
        let (id, key) = owner(entry)?;
        let state = states.entry(id).or_default();
        // Two optimizers may both have a parameter of this name or number.
        if state.iter().any(|(known, _)| *known == key) {
            return None;
        }
        state.push((key, tensor_value(entry.tensor.clone())));
    }
    let has_positions = states.keys().any(|id| matches!(id, MemberId::Position(_)));
    if has_positions && optimizers.len() > 1 {
        return None;
    }
    let mut state_dicts = Vec::new();
    for optimizer in optimizers {
        state_dicts.push(state_dict(optimizer, &mut states, keys)?);
    }
    states.is_empty().then(|| Value::list(state_dicts))
}

/// The parameter that a tensor is state of, and its key in that state.
fn owner(entry: &Entry) -> Option<(MemberId, String)> {
    if let Role::State { of, key } = &entry.role {
        return Some((MemberId::Name(of.clone()), key.clone()));
    }
    let [.., state, position, key] = entry.path.as_deref()? else {
        return None;
    };
    if names::text(state) != torch::STATE {
        return None;
    }
    let position = decimal(&position.to_string())?;
    Some((MemberId::Position(position), key.to_string()))
}

/// Takes the optimizer's own out of `states`.
fn state_dict(optimizer: &Optimizer, states: &mut States, keys: Keys) -> Option<Value> {
    let mut ordered = Vec::new();
    for group in &optimizer.groups {
        // Loading replaces the job's settings with these.
        group.setting("lr")?;
        for member in &group.members {
            let mut state = states.remove(&member.id).unwrap_or_default();
            state.extend(member.plain_state.iter().cloned());
            if optimizer.kind == OptimizerKind::Adam && !state.is_empty() {
                add_step(&mut state, group)?;
            }
            ordered.push(state);
        }
    }
    let members = optimizer.groups.iter().flat_map(|group| &group.members);
    let names: Option<Vec<&str>> = members.map(Member::name).collect();
    match names {
        Some(names) if keys == Keys::Names => Some(named_state_dict(optimizer, &names, ordered)),
        _ => Some(torch::write_state_dict(optimizer, ordered)),
    }
}

/// `names` and `states` have an item for each parameter, group by group.
fn named_state_dict(
    optimizer: &Optimizer,
    names: &[&str],
    states: Vec<Vec<(String, Value)>>,
) -> Value {
    let names: Vec<&str> = names.iter().copied().map(lightning::weight_name).collect();
    let mut groups = Vec::new();
    let mut first = 0;
    for group in &optimizer.groups {
        let end = first + group.members.len();
        let params = names[first..end].iter().copied().map(Value::from);
        groups.push(torch::write_group(group, Value::list(params)));
        first = end;
    }
    let named = names.into_iter().zip(states);
    let state = named
        .filter(|(_, state)| !state.is_empty())
        .map(|(name, state)| (name, Value::dict(state)));
    Value::dict([
        (torch::STATE, Value::dict(state)),
        (torch::PARAM_GROUPS, Value::list(groups)),
    ])
}

/// Adam needs a step for each parameter, and makes a tensor of a plain one (`optim/adam.py`, torch 2.13).
fn add_step(state: &mut Vec<(String, Value)>, group: &Group) -> Option<()> {
    if state.iter().all(|(key, _)| key != torch::STEP) {
        state.push((torch::STEP.into(), group.step?.into()));
    }
    Some(())
}
