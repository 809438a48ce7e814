//! A torch optimizer's state dict that `torch.save` pickled whole, as groups and as the roles of its tensors.

use std::collections::HashMap;

use reslice_conventions::{names, torch};
use reslice_core::{Key, Member, MemberId, Optimizer, Result, Role, Value};
use reslice_torch_zip::tensor_of;

use super::support::in_parallel;
use crate::common::support::read_number;

/// No optimizer keeps more for one parameter, so a longer dict is not looked into.
const MAX_STATE_KEYS: usize = 64;

pub(crate) struct SavedOptimizer {
    pub(crate) optimizer: Optimizer,
    /// The keys that lead to its state dict.
    path: Vec<Key>,
    /// The name of the parameter under each key of its state, where the save tells it.
    names: HashMap<Key, String>,
}

impl SavedOptimizer {
    /// `None` if its groups are not in torch's form.
    pub(crate) fn read(path: Vec<Key>, state_dict: &Value) -> Result<Option<Self>> {
        let Some(mut optimizer) = torch::read_state_dict(state_dict) else {
            return Ok(None);
        };
        let states = states_by_key(state_dict);
        for group in &mut optimizer.groups {
            let mut steps = Vec::new();
            for member in &mut group.members {
                if let Some(state) = states.get(&key_of(member)) {
                    member.plain_state = plain_values(state);
                    steps.extend(state.get(torch::STEP));
                }
            }
            if group.step.is_none() {
                group.step = common_step(&steps)?;
            }
        }

        let members = optimizer.groups.iter().flat_map(|group| &group.members);
        let mut names: HashMap<Key, String> = members
            .filter_map(|member| Some((key_of(member), member.name()?.into())))
            .collect();
        for (position, name) in torch::name_members(&mut optimizer) {
            names.insert(Key::Index(position), name);
        }
        Ok(Some(Self {
            optimizer,
            path,
            names,
        }))
    }

    /// The role of the tensor at `path`, if it is this optimizer's state for a parameter whose name is known.
    pub(crate) fn role_of(&self, path: &[Key]) -> Option<Role> {
        match path.strip_prefix(self.path.as_slice())? {
            [state, id, keys @ ..] if names::text(state) == torch::STATE && !keys.is_empty() => {
                Some(Role::State {
                    of: self.names.get(id)?.clone(),
                    key: names::join(keys),
                })
            }
            _ => None,
        }
    }
}

fn key_of(member: &Member) -> Key {
    match &member.id {
        MemberId::Name(name) => Key::Name(name.clone()),
        MemberId::Position(position) => Key::Index(*position),
    }
}

fn states_by_key(state_dict: &Value) -> HashMap<Key, Value> {
    let saved = state_dict.get(torch::STATE).unwrap_or_default();
    let mut states = HashMap::new();
    for (id, state) in saved.entries().unwrap_or_default() {
        if let Some(position) = id.as_i64() {
            states.insert(Key::Index(position), state);
        }
    }
    for (name, state) in torch::named_entries(&saved) {
        states.insert(Key::Name(name), state);
    }
    states.retain(|_, state| {
        state
            .entry_count()
            .is_some_and(|count| count <= MAX_STATE_KEYS)
    });
    states
}

/// What a parameter's state holds beside tensors and containers of them.
fn plain_values(state: &Value) -> Vec<(String, Value)> {
    // Parameters may share one large value, so each is looked into only so far.
    const MAX_NODES: usize = 1024;
    let is_plain = |value: &Value| {
        let mut nodes = value.reachable().enumerate();
        nodes.all(|(index, node)| index < MAX_NODES && tensor_of(&node).is_none())
    };
    let mut values = torch::named_entries(state);
    values.retain(|(_, value)| is_plain(value));
    values
}

/// The number that all of `steps` are, if there is one.
fn common_step(steps: &[Value]) -> Result<Option<u64>> {
    let steps = in_parallel(steps, read_step);
    let steps = steps.into_iter().collect::<Result<Vec<_>>>()?;
    match steps.split_first() {
        Some((first, rest)) if rest.iter().all(|step| step == first) => Ok(*first),
        _ => Ok(None),
    }
}

/// Adam's step is a float tensor of one element (`optim/adam.py`, torch 2.13), and in older saves an integer.
fn read_step(step: &Value) -> Result<Option<u64>> {
    let number = match tensor_of(step) {
        Some(tensor) => read_number(&tensor)?,
        None => step.as_f64(),
    };
    let whole = number.filter(|number| *number >= 0.0 && number.fract() == 0.0);
    Ok(whole.map(|number| number as u64))
}
