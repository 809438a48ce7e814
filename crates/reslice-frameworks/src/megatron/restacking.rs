//! From tensors under core names back to the keys of a given save. It undoes [`to_core`](super::core_names::to_core).

use std::collections::HashMap;

use reslice_core::{Entry, Error, Result, Role, Tensor};
use reslice_plan::edit::shapes;

use super::experts;
use super::names::{self, MTP_LAYER, Numbered, OLD_MTP_LAYER};
use super::stacked::{EXPERTS, LAYER_STACKS, split_tensor};

/// The keys of one save's weights.
pub(super) struct SavedKeys<'a> {
    shapes: HashMap<&'a str, &'a [u64]>,
}

/// Tensors by core name: weights under no key, and their state under its own.
pub(super) struct CoreTensors<'a>(HashMap<(String, Option<&'a str>), &'a Tensor>);

impl<'a> CoreTensors<'a> {
    pub(super) fn new(entries: &'a [Entry]) -> Self {
        let mut tensors = HashMap::new();
        for entry in entries {
            let (name, key) = match &entry.role {
                Role::State { of, key } => (of, Some(key.as_str())),
                _ => (&entry.name, None),
            };
            tensors.insert((core_name(name), key), &entry.tensor);
        }
        Self(tensors)
    }

    /// The weight of the core name `name`, or its state under `key`.
    pub(super) fn get(&self, name: String, key: Option<&str>) -> Option<Tensor> {
        self.0.get(&(name, key)).map(|tensor| Tensor::clone(tensor))
    }

    /// The keys of the state, in the order of the alphabet.
    pub(super) fn state_keys(&self) -> Vec<&'a str> {
        let mut keys: Vec<_> = self.0.keys().filter_map(|(_, key)| *key).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

/// The core name of a tensor that is neither stacked nor saved in parts.
pub(super) fn core_name(name: &str) -> String {
    let name = names::unwrapped(name).replace(OLD_MTP_LAYER, MTP_LAYER);
    names::local(&experts::sequential_name(&name).unwrap_or(name))
}

impl<'a> SavedKeys<'a> {
    pub(super) fn new(entries: &'a [Entry]) -> Self {
        let weights = entries.iter().filter(|entry| entry.role.is_model());
        let shapes = weights.map(|entry| (entry.name.as_str(), entry.tensor.shape()));
        Self {
            shapes: shapes.collect(),
        }
    }

    /// The core names of what `key` holds, in order, and the number of leading axes that stack them.
    pub(super) fn contents(&self, key: &str) -> (Vec<String>, usize) {
        let shape = self.shapes.get(key).copied().unwrap_or_default();
        let length = |axis: usize| shape.get(axis).copied().unwrap_or(0);
        let whole = split_tensor(key).map_or(key.to_owned(), |joined| joined.whole);
        let mut names = vec![whole.clone()];
        let mut depth = 0;
        if Numbered::layer(&whole).is_none()
            && let Some(stack) = LAYER_STACKS.into_iter().find(|it| whole.contains(it))
        {
            let of_layer = |number| whole.replacen(stack, &format!("{stack}{number}."), 1);
            names = (0..length(0)).map(of_layer).collect();
            depth = 1;
        }
        if whole.contains(EXPERTS) {
            let mut numbers = vec![String::new()];
            if Numbered::after(EXPERTS, &whole).is_none() {
                numbers = (0..length(depth)).map(|it| format!("{it}.")).collect();
                depth += 1;
            }
            for name in std::mem::take(&mut names) {
                let own = |number| format!(".experts.local_experts.{number}");
                names.extend(numbers.iter().map(|it| name.replacen(EXPERTS, &own(it), 1)));
            }
        }
        (names.iter().map(|name| core_name(name)).collect(), depth)
    }

    /// What `key` holds of the weights, or of their state `state_key`. `None` if `tensors` have none of it.
    pub(super) fn restack(
        &self,
        key: &str,
        state_key: Option<&str>,
        tensors: &CoreTensors,
    ) -> Result<Option<Tensor>> {
        let (names, depth) = self.contents(key);
        let count = names.len();
        let mut parts = Vec::new();
        for name in names {
            if let Some(whole) = tensors.get(name, state_key) {
                parts.push(self.own_rows(key, depth, &whole)?);
            }
        }
        if depth == 0 || parts.is_empty() {
            return Ok(parts.pop());
        }
        if parts.len() != count {
            return Err(Error::incomplete(format!(
                "{key} stacks {count} tensors, but only {} of them have {}",
                parts.len(),
                state_key.unwrap_or("a value")
            )));
        }
        let stacked = shapes::stack(&parts).and_then(|it| it.reshape(self.shapes[key].into()));
        stacked.map(Some).map_err(|error| error.in_tensor(key))
    }

    /// The rows of `whole` that `key` holds, if it is one part of a fused tensor.
    fn own_rows(&self, key: &str, depth: usize, whole: &Tensor) -> Result<Tensor> {
        let Some(joined) = split_tensor(key) else {
            return Ok(whole.clone());
        };
        let rows = |part: &str| {
            let length = self.shapes.get(part).and_then(|shape| shape.get(depth));
            length.copied().unwrap_or(0)
        };
        let before = joined.parts.iter().take_while(|part| *part != key);
        let start: u64 = before.map(|part| rows(part)).sum();
        whole.narrow(0, start..start + rows(key))
    }
}
