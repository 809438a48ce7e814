//! Tells the model from the optimizer, which share one flat list of names.

use std::collections::HashSet;

use reslice_core::{Entry, Role, State, Tensor};

/// Gradients that a pipeline sums over micro-batches.
pub(super) const GRADIENTS: &str = "accu_grads";

/// A parameter `P` has its state under `PREFIX.P`.
const STATE_PREFIXES: &[&str] = &[
    "moment1",
    "moment2",
    "adam_m",
    "adam_v",
    "vhat",
    "moments",
    "accum",
    "stat",
    "lamb_m",
    "lamb_v",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    GRADIENTS,
];

pub(super) const COUNTERS: &[&str] = &[
    "global_step",
    "learning_rate",
    "beta1_power",
    "beta2_power",
    "momentum",
    "epoch_num",
    "step_num",
    "loss_scale",
    "global_batch_size",
];

/// The last parts of the names of parameters that each rank updates from its own batches: the statistics of batch
/// norm and of fake quantisation (mindspore.nn), and MindFormers' caches and statistics of experts and of attention.
const BUFFERS: &[&str] = &[
    "moving_mean",
    "moving_variance",
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "minq",
    "maxq",
    "key_past",
    "value_past",
    "key_cache",
    "value_cache",
    "expert_load",
    "fi_parameter",
    "fi_accu",
    "max_logits_val",
];

/// Whether sound replicas of `name` may differ. MindSpore saves buffers as parameters, so only the name tells.
pub(super) fn may_differ_among_ranks(name: &str) -> bool {
    let first = name.split('.').next().unwrap_or(name);
    let last = name.rsplit('.').next().unwrap_or(name);
    first == GRADIENTS || BUFFERS.contains(&last) || COUNTERS.contains(&name)
}

/// `stat.w` is a weight unless `w` is a tensor too.
pub(super) fn role(name: &str, is_tensor: impl Fn(&str) -> bool) -> Role {
    match name.split_once('.') {
        Some((key, of)) if STATE_PREFIXES.contains(&key) && is_tensor(of) => Role::State {
            of: of.into(),
            key: key.into(),
        },
        None if COUNTERS.contains(&name) => Role::Optimizer,
        _ => Role::Weight,
    }
}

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

/// The first few of `items`, for a message.
pub(super) fn some_of<T: ToString>(items: &[T]) -> String {
    const SHOWN: usize = 4;
    let shown = items
        .iter()
        .take(SHOWN)
        .map(T::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    if items.len() > SHOWN {
        format!("{shown} and {} more", items.len() - SHOWN)
    } else {
        shown
    }
}
