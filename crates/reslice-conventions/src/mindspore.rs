//! MindSpore's one flat list of tensors, in which only names tell the model from the optimizer and the counters.

use reslice_core::{Batch, LossScale, Result, Role, Training};

use crate::{Convention, Folders};

/// MindSpore's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        rank_prefixes: &["rank_"],
        ..Folders::NONE
    },
    ..Convention::named("MindSpore")
};

/// The owner of the [`Remainder`](reslice_core::Remainder) of a save that MindSpore wrote.
pub const NAME: &str = "mindspore";
/// The prefix of the gradients that a pipeline sums over micro-batches.
pub const GRADIENTS: &str = "accu_grads";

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

/// The scalars of the optimizer and of the job.
pub const COUNTERS: &[&str] = &[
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
/// norm and of fake quantization (mindspore.nn), and MindFormers' caches and statistics of experts and of attention.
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
pub fn may_differ_among_ranks(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    is_gradient(name) || BUFFERS.contains(&last) || COUNTERS.contains(&name)
}

/// Whether `name` is a buffer in which gradients accumulate.
pub fn is_gradient(name: &str) -> bool {
    name.split('.').next() == Some(GRADIENTS)
}

/// What the tensor `name` is to the job. `stat.w` is a weight unless `w` is a tensor too.
pub fn role(name: &str, is_tensor: impl Fn(&str) -> bool) -> Role {
    match name.split_once('.') {
        Some((key, of)) if STATE_PREFIXES.contains(&key) && is_tensor(of) => Role::State {
            of: of.into(),
            key: key.into(),
        },
        None if COUNTERS.contains(&name) => Role::Optimizer,
        _ => Role::Weight,
    }
}

/// The run that a save's counters describe. `read_number` reads the scalar of a name, if the save has it.
///
/// The counters stay among the tensors, which is how they reach a MindSpore output.
pub fn read_training(read_number: impl Fn(&str) -> Result<Option<f64>>) -> Result<Training> {
    let count = |name: &str| -> Result<Option<u64>> {
        let whole = read_number(name)?.filter(|number| *number >= 0.0 && number.fract() == 0.0);
        Ok(whole.map(|number| number as u64))
    };
    let mut training = Training::default();
    // `step_num` is the job's (`train/callback/_checkpoint.py` in MindSpore 2.10), and `global_step` the optimizer's.
    training.progress.step = match count("step_num")? {
        Some(step) => Some(step),
        None => count("global_step")?,
    };
    training.progress.epoch = count("epoch_num")?;
    training.batch = count("global_batch_size")?.map(|global| Batch {
        global: Some(global),
        ..Batch::default()
    });
    if let Some(scale) = read_number("loss_scale")? {
        // Only `DynamicLossScaleUpdateCell` has these two (`nn/wrap/loss_scale.py` in MindSpore 2.10).
        let steps = count("current_iterator_step")?.zip(count("last_overflow_iterator_step")?);
        training.loss_scale = Some(LossScale {
            scale,
            is_dynamic: steps.is_some(),
            good_steps: steps.and_then(|(now, last_overflow)| now.checked_sub(last_overflow)),
        });
    }
    Ok(training)
}
