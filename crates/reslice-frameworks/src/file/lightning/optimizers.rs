//! The optimizers of a run, as the list of numbered state dicts that Lightning loads.

use std::collections::HashMap;

use reslice_conventions::{decimal, names, torch};
use reslice_core::{Entry, Group, MemberId, Optimizer, OptimizerKind, Role, Value};
use reslice_torch_zip::tensor_value;

/// The tensors of each parameter's state, by their keys.
type States = HashMap<MemberId, Vec<(String, Value)>>;

/// The state dicts of `optimizers`, which hold all of `entries`. `None` if one of those has no certain place.
pub(super) fn state_dicts(optimizers: &[Optimizer], entries: &[&Entry]) -> Option<Value> {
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
        state_dicts.push(state_dict(optimizer, &mut states)?);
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
fn state_dict(optimizer: &Optimizer, states: &mut States) -> Option<Value> {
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
    Some(torch::write_state_dict(optimizer, ordered))
}

/// Adam needs a step for each parameter, and makes a tensor of a plain one (`optim/adam.py`, torch 2.13).
fn add_step(state: &mut Vec<(String, Value)>, group: &Group) -> Option<()> {
    if state.iter().all(|(key, _)| key != torch::STEP) {
        state.push((torch::STEP.into(), group.step?.into()));
    }
    Some(())
}
