//! Tells the model from the optimizer, which share one flat list of names.

use std::collections::HashSet;

use reslice_conventions::mindspore::role;
use reslice_core::{Entry, State, Tensor};

/// Those of `tensors` that `state` wants. `is_elsewhere` knows of tensors beyond these.
pub(super) fn entries(
    tensors: Vec<(String, Tensor)>,
    state: State,
    is_elsewhere: impl Fn(&str) -> bool,
) -> Vec<Entry> {
    let names: HashSet<&str> = tensors.iter().map(|(name, _)| name.as_str()).collect();
    let roles: Vec<_> = tensors
        .iter()
        .map(|(name, _)| role(name, |of| names.contains(of) || is_elsewhere(of)))
        .collect();
    let entries = tensors
        .into_iter()
        .zip(roles)
        .map(|((name, tensor), role)| Entry::new(name, tensor, role));
    entries.filter(|entry| state.wants(&entry.role)).collect()
}
