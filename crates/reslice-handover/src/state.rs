//! Looking up one side's weights and its optimizer's state.

use std::collections::{HashMap, HashSet};
use std::fmt;

use reslice_conventions::torch::STEP;
use reslice_core::{Checkpoint, Entry, Error, Group, Member, Result, Role, Tensor};

/// The keys under which Megatron keeps a weight's master among its state.
const MASTER_KEYS: [&str; 2] = ["fp32_param", "param"];

/// One of the two saves, as messages call it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Source,
    Template,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Source => "the source",
            Self::Template => "the template",
        })
    }
}

pub(crate) fn check_has_optimizer(checkpoint: &Checkpoint, side: Side) -> Result<()> {
    let mut tensors = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_optimizer());
    if let Some(entry) = tensors
        .clone()
        .find(|entry| entry.tensor.refusal().is_some())
    {
        reslice_plan::edit::check_readable(entry)
            .map_err(|error| error.within(side.to_string()))?;
    }
    let why = match (tensors.next(), side) {
        (None, Side::Template) => {
            "has no optimizer state; save the new job after its first step, and give that save's own folder"
        }
        (None, Side::Source) => {
            "has no optimizer state, which the new job needs to resume; `convert` takes the weights alone"
        }
        _ if checkpoint.extras.training.optimizers.is_empty() => {
            "does not record its optimizer's parameter groups"
        }
        _ => return Ok(()),
    };
    Err(Error::incomplete(format!("{side} {why}")))
}

pub(crate) fn is_master(key: &str) -> bool {
    MASTER_KEYS.contains(&key)
}

/// Whether state under this key is one of the optimizer's running values, such as `exp_avg`.
pub(crate) fn is_moment(key: &str) -> bool {
    key != STEP && !is_master(key)
}

pub(crate) fn weights(checkpoint: &Checkpoint) -> impl Iterator<Item = &Entry> + Clone {
    checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
}

/// The state of an optimizer that names its parameters.
pub(crate) struct NamedState<'a> {
    tensors: HashMap<&'a str, Vec<(&'a str, &'a Tensor)>>,
    /// Each parameter, with its group and that group's number among all.
    members: HashMap<&'a str, (usize, &'a Group, &'a Member)>,
    /// The parameters that have moments, in the order of their groups.
    pub(crate) trained: Vec<&'a str>,
}

impl<'a> NamedState<'a> {
    pub(crate) fn of(checkpoint: &'a Checkpoint) -> Self {
        let mut tensors = HashMap::<_, Vec<_>>::new();
        for entry in &checkpoint.entries {
            if let Role::State { of, key } = &entry.role {
                tensors
                    .entry(of.as_str())
                    .or_default()
                    .push((key.as_str(), &entry.tensor));
            }
        }
        let mut state = Self {
            tensors,
            members: HashMap::new(),
            trained: Vec::new(),
        };
        for (number, group) in checkpoint.extras.training.groups().enumerate() {
            for member in &group.members {
                let Some(name) = member.name() else { continue };
                state.members.insert(name, (number, group, member));
                if state.moments(name).next().is_some() {
                    state.trained.push(name);
                }
            }
        }
        state
    }

    pub(crate) fn moments(&self, name: &str) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
        let own = self.tensors.get(name).into_iter().flatten();
        own.copied().filter(|(key, _)| is_moment(key))
    }

    pub(crate) fn tensor(&self, name: &str, key: &str) -> Option<&'a Tensor> {
        let found = self.tensors.get(name)?.iter().find(|(own, _)| *own == key);
        found.map(|(_, tensor)| *tensor)
    }

    pub(crate) fn master(&self, name: &str) -> Option<&'a Tensor> {
        MASTER_KEYS.iter().find_map(|key| self.tensor(name, key))
    }

    pub(crate) fn member(&self, name: &str) -> Option<(usize, &'a Group, &'a Member)> {
        self.members.get(name).copied()
    }

    /// The shape of a trained parameter, by its largest moment.
    pub(crate) fn shape(&self, name: &str) -> &'a [u64] {
        let largest = self
            .moments(name)
            .max_by_key(|(_, tensor)| (tensor.element_count(), tensor.ndim()));
        largest.map_or(&[], |(_, tensor)| tensor.shape())
    }

    /// Fails if a parameter has moments and is in no group.
    pub(crate) fn check_all_are_in_groups(&self, side: Side) -> Result<()> {
        let trained: HashSet<_> = self.trained.iter().collect();
        let strays = self
            .tensors
            .keys()
            .filter(|name| !trained.contains(name) && self.moments(name).next().is_some());
        match strays.min() {
            Some(name) => Err(Error::mismatch(format!(
                "{side} has moments for {name}, but none of its optimizer's groups lists it"
            ))),
            None => Ok(()),
        }
    }
}
