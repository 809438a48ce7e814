//! Megatron-LM's state dict: the top level of a rank's `model_optim_rng.pt`, or `common.pt` of a `torch_dist` save.
//!
//! In fp32, `optimizer` is torch's dict. In 16 bits it is `{optimizer: that, grad_scaler, fp32_from_fp16_params}`
//! (`Float16OptimizerWithFloat16Params.state_dict` in megatron-core 0.16.1's `optimizer/optimizer.py`).

use reslice_core::{
    Batch, Grid, LossKind, LossScale, Rank, Remainder, Result, SchedulerKind, Training, Value,
};

use crate::{Convention, Folders, Keys, KnownFile, Saves, StepName, torch};

/// The owner of the [`Remainder`] of a save that Megatron wrote, in either of its formats.
pub const NAME: &str = "megatron";
/// The key of the job's arguments.
pub const ARGS: &str = "args";
/// The key of the job's step.
pub const ITERATION: &str = "iteration";
/// The key of the optimizer, and of torch's dict within it.
pub const OPTIMIZER: &str = "optimizer";
/// The key of the scheduler.
pub const SCHEDULER: &str = "opt_param_scheduler";
/// The key of the masters within the optimizer: a list for each group, with an item for each 16-bit parameter.
pub const MASTERS: &str = "fp32_from_fp16_params";
/// The key of a master among its parameter's state.
pub const MASTER_KEY: &str = "fp32_param";
/// The key of the states of the random number generators.
pub const RANDOM_STATE: &str = "rng_state";
/// The key of the number that says how QKV is ordered.
pub const VERSION: &str = "checkpoint_version";
/// The key of what describes the keys of one `torch_dist` save.
pub const CONTENT_METADATA: &str = "content_metadata";
/// The key of the loss scaler within the optimizer.
pub const GRAD_SCALER: &str = "grad_scaler";

/// The save that a run starts from, in place of a step's.
const RELEASE: &str = "release";

/// Megatron-LM's names. A `torch_dist` save keeps all that is not sharded in `common.pt`
/// (`dist_checkpointing/strategies/common.py`, megatron-core 0.16.1).
pub static CONVENTION: Convention = Convention {
    keys: Keys {
        step: &[ITERATION],
        scheduler: &[SCHEDULER],
        random_state: &[RANDOM_STATE],
        ..Keys::NONE
    },
    folders: Folders {
        steps: &["iter_0", RELEASE],
        ..Folders::NONE
    },
    files: &[KnownFile::torch("common.pt", &[LossKind::Step, LossKind::Scheduler]).generic()],
    in_every_save: &["common.pt"],
    saves: Saves {
        prefixes: &["iter_"],
        parse: Some(|name| (name == RELEASE).then_some(StepName::Release)),
        ..Saves::NONE
    },
    ..Convention::named("Megatron-LM")
};

/// Whether `name` is a weight in the state dict of a rank's model. Transformer Engine also keeps pickled settings
/// there, as tensors of bytes.
pub fn is_weight(name: &str) -> bool {
    !name.ends_with("_extra_state")
}

/// Whether a top-level key holds what differs from rank to rank: `model`, `model0`, the optimizer, random states.
pub fn is_per_rank(key: &str) -> bool {
    match key.strip_prefix("model") {
        Some(chunk) => chunk.bytes().all(|byte| byte.is_ascii_digit()),
        None => matches!(key, OPTIMIZER | RANDOM_STATE | "rerun_state_machine"),
    }
}

/// The run that these top-level entries describe, but for the [loss scale](read_loss_scale).
///
/// The groups list their parameters by position, if at all. The remainder has `args` and the other inert values.
pub fn read_training(entries: &[(String, Value)]) -> Training {
    let entry = |key: &str| {
        let found = entries.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| value.clone())
    };
    let args = entry(ARGS).unwrap_or_default();
    let mut training = Training::default();
    training.progress.step = entry(ITERATION).and_then(|step| step.as_u64());
    training.progress.samples = count(&args, "consumed_train_samples");
    training.batch = read_batch(&args);
    training.grid = read_grid(&args);
    if let Some(saved) = entry(OPTIMIZER) {
        let inner = saved.get(OPTIMIZER).unwrap_or(saved);
        let groups = inner.get(torch::PARAM_GROUPS).unwrap_or_default();
        training.optimizers.extend(torch::read_optimizer(&groups));
    }

    let mut inert = Vec::new();
    for (key, value) in entries {
        if is_per_rank(key) || key == CONTENT_METADATA {
            continue;
        }
        match torch::read_scheduler(value) {
            Some(mut scheduler) if key == SCHEDULER => {
                scheduler.kind = SchedulerKind::Megatron;
                training.schedulers.push(scheduler);
                // The key stays, to keep its place among the others.
                inert.push((key.clone(), Value::none()));
            }
            _ => inert.push((key.clone(), value.clone())),
        }
    }
    training.remainder = Remainder::new(NAME, inert);
    training
}

/// The top-level entries that all ranks' files share. `args` may be `None`.
///
/// Another trainer's scheduler counts in another way, so it is left out.
pub fn write_training(training: &Training, args: Value, iteration: u64) -> Vec<(String, Value)> {
    let mut entries = Vec::new();
    if !args.is_none() {
        entries.push((ARGS.into(), args));
    }
    entries.push((VERSION.into(), 3.0.into()));
    entries.push((ITERATION.into(), iteration.into()));
    let mut schedulers = training.schedulers.iter();
    let scheduler = schedulers.find(|scheduler| scheduler.kind == SchedulerKind::Megatron);
    for (key, value) in training.remainder.of(NAME).unwrap_or_default() {
        match (key.as_str(), scheduler) {
            (ARGS | VERSION | ITERATION | OPTIMIZER, _) => {}
            (SCHEDULER, Some(scheduler)) => entries.push((key.clone(), scheduler.state.clone())),
            _ => entries.push((key.clone(), value.clone())),
        }
    }
    entries
}

/// The loss scale in the value under `optimizer`. The scale is a tensor of one element, which `read_number` reads.
///
/// A constant scaler saves an empty dict (`optimizer/grad_scaler.py` in megatron-core 0.16.1), and gives `None`.
pub fn read_loss_scale(
    optimizer: &Value,
    read_number: impl FnOnce(&Value) -> Result<Option<f64>>,
) -> Result<Option<LossScale>> {
    let scaler = optimizer.get(GRAD_SCALER).unwrap_or_default();
    let Some(scale) = scaler.get("scale") else {
        return Ok(None);
    };
    Ok(read_number(&scale)?.map(|scale| LossScale {
        scale,
        is_dynamic: true,
        good_steps: count(&scaler, "growth_tracker"),
    }))
}

/// `optimizer` with `loss_scale` in its scaler, if it has a dynamic one. `scale` is that scale as a tensor.
pub fn write_loss_scale(optimizer: &Value, loss_scale: &LossScale, scale: Value) -> Value {
    let mut scaler = optimizer.get(GRAD_SCALER).unwrap_or_default();
    if scaler.get("scale").is_none() {
        return optimizer.clone();
    }
    scaler = scaler.with_entry("scale", scale);
    if let Some(good_steps) = loss_scale.good_steps {
        scaler = scaler.with_entry("growth_tracker", good_steps);
    }
    optimizer.with_entry(GRAD_SCALER, scaler)
}

/// Whether the job's Adam is AdamW. Older releases have no such setting, and always use AdamW.
pub fn has_decoupled_decay(args: &Value) -> Option<bool> {
    let is_adam = args.attr("optimizer")?.as_str()? == "adam";
    args.attr("tensor_model_parallel_size")
        .filter(|_| is_adam)?;
    args.attr("decoupled_weight_decay")
        .map_or(Some(true), |it| it.as_bool())
}

/// A whole number in an `argparse.Namespace` or a dict.
fn count(holder: &Value, name: &str) -> Option<u64> {
    holder.attr(name).or_else(|| holder.get(name))?.as_u64()
}

fn read_batch(args: &Value) -> Option<Batch> {
    let batch = Batch {
        global: count(args, "global_batch_size"),
        micro: count(args, "micro_batch_size"),
        accumulation: None,
    };
    (batch != Batch::default()).then_some(batch)
}

fn read_grid(args: &Value) -> Option<Grid> {
    let size = |name| Rank::try_from(count(args, name)?).ok();
    let mut grid = Grid::default();
    grid.tp = size("tensor_model_parallel_size").or_else(|| size("model_parallel_size"))?;
    grid.pp = size("pipeline_model_parallel_size").unwrap_or(1);
    grid.ep = size("expert_model_parallel_size").unwrap_or(1);
    grid.dp = size("data_parallel_size");
    Some(grid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shared_entries_are_saved_again_as_they_were() {
        let args = Value::dict([
            ("tensor_model_parallel_size", 2.into()),
            ("consumed_train_samples", 80.into()),
        ]);
        let shared: Vec<(String, Value)> = vec![
            (ARGS.into(), args.clone()),
            (VERSION.into(), 3.0.into()),
            (ITERATION.into(), 20.into()),
            (SCHEDULER.into(), Value::dict([("num_steps", 80.into())])),
            ("num_floating_point_operations_so_far".into(), 7.into()),
        ];
        let mut entries = shared.clone();
        entries.push(("model1".into(), Value::empty_dict()));
        let training = read_training(&entries);
        assert_eq!(training.progress.step, Some(20));
        assert_eq!(training.progress.samples, Some(80));
        assert_eq!(training.grid.as_ref().unwrap().tp, 2);
        assert_eq!(write_training(&training, args, 20), shared);
    }
}
