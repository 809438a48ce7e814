//! PyTorch Lightning (`pytorch/trainer/connectors/checkpoint_connector.py`, lightning 2.6).
//!
//! A save is one `torch.save` file. With a sharded strategy it is a DCP folder of the same name, which has the model
//! and the optimizers, with the rest of the dict in [`META_FILE`].

use reslice_core::{LossKind, Scheduler, SchedulerKind, Value};

use crate::{Convention, Keys, KnownFile, Saves, StepName, decimal, torch};

/// The key of Lightning's version, which marks a dict as Lightning's.
pub const VERSION_KEY: &str = "pytorch-lightning_version";
/// The key of the model's state dict.
pub const MODEL_KEY: &str = "state_dict";
/// The key of the weights that are trained, if `WeightAveraging` has put their average under [`MODEL_KEY`].
pub const TRAINED_MODEL_KEY: &str = "current_model_state";
/// The key of the list of the optimizers' state dicts.
pub const OPTIMIZERS_KEY: &str = "optimizer_states";
/// The key of the list of the schedulers' state dicts. A job resumes only if it is there.
pub const SCHEDULERS_KEY: &str = "lr_schedulers";
/// The key of the step. Lightning only reports it, and resumes from [`LOOPS_KEY`].
pub const STEP_KEY: &str = "global_step";
/// The key of the loops' counters: the step, and the position in the data.
pub const LOOPS_KEY: &str = "loops";
/// All of a sharded save but the model and the optimizers (`fabric/utilities/load.py`).
pub const META_FILE: &str = "meta.pt";
/// The folder in which a job keeps a folder for each launch, unless it is given another.
pub const LOGS_FOLDER: &str = "lightning_logs";
/// How the name of a save ends, file or folder.
pub const EXTENSION: &str = ".ckpt";

/// Lightning's names.
pub static CONVENTION: Convention = Convention {
    keys: Keys {
        model: &[MODEL_KEY],
        optimizer: &[OPTIMIZERS_KEY],
        step: &[STEP_KEY],
        scheduler: &[SCHEDULERS_KEY],
        // The class of the precision plugin, and the key of old releases.
        loss_scale: &[
            "MixedPrecision",
            "MixedPrecisionPlugin",
            "FSDPPrecision",
            "native_amp_scaling_state",
        ],
        data_position: &[LOOPS_KEY],
        ..Keys::NONE
    },
    files: &[KnownFile::torch(
        META_FILE,
        &[LossKind::Step, LossKind::Scheduler, LossKind::DataPosition],
    )
    .generic()],
    in_every_save: &[META_FILE],
    saves: Saves {
        parse: Some(parse_save_name),
        parents: &["checkpoints"],
        ..Saves::NONE
    },
    ..Convention::named("Lightning")
};

/// What a name from `ModelCheckpoint` says: `epoch=1-step=4.ckpt`, or `last.ckpt`.
pub fn parse_save_name(name: &str) -> Option<StepName> {
    let stem = name.strip_suffix(EXTENSION)?;
    // Lightning adds `-v1` rather than overwrite, and users add metrics: `epoch=1-step=4-loss=0.3`.
    let mut fields = stem.split('-');
    if let Some(step) = fields.find_map(|field| decimal(field.strip_prefix("step=")?)) {
        return Some(StepName::Numbered(step));
    }
    let is_lightnings = stem == "last" || stem.starts_with("last-v") || stem.contains("epoch=");
    is_lightnings.then_some(StepName::Unnumbered)
}

/// What the module calls a weight. A flat copy of a save spells [`MODEL_KEY`] before each name, and under DeepSpeed
/// Lightning 1 wrapped the module.
pub fn weight_name(name: &str) -> &str {
    let name = name.strip_prefix("state_dict.").unwrap_or(name);
    name.strip_prefix("_forward_module.").unwrap_or(name)
}

/// The value of [`SCHEDULERS_KEY`], if each scheduler is one of torch's.
pub fn write_schedulers(schedulers: &[Scheduler]) -> Option<Value> {
    let is_torchs = |scheduler: &Scheduler| scheduler.kind == SchedulerKind::Torch;
    if !schedulers.iter().all(is_torchs) {
        return None;
    }
    let states = schedulers.iter().map(|scheduler| scheduler.state.clone());
    Some(Value::list(states))
}

/// The value of [`LOOPS_KEY`] at step `new`, from `loops` at step `old` (`loops/progress.py`).
///
/// `epoch` is the run's own count of epochs, if it has one.
pub fn loops_at(loops: &Value, old: u64, new: u64, epoch: Option<u64>) -> Value {
    const BATCHES: &str = "epoch_loop.batch_progress";
    const EPOCHS: &str = "epoch_progress";
    let Some(mut fit) = loops.get("fit_loop").filter(|_| old > 0) else {
        return loops.clone();
    };
    let count = |key: &str| fit.get(key)?.get("total")?.get("ready")?.as_i64();
    let is_at_end_of_epoch = fit
        .get(BATCHES)
        .and_then(|it| it.get("is_last_batch")?.as_bool())
        == Some(true);
    let old_epochs = count(EPOCHS).unwrap_or(1);
    let new_epochs = match epoch {
        Some(epoch) => epoch as i64 + 1,
        None if is_at_end_of_epoch => {
            (i128::from(old_epochs) * i128::from(new) / i128::from(old)).max(1) as i64
        }
        None => old_epochs,
    };
    // What a step adds to a counter is taken from the template. Within an epoch, counters move only in the first.
    let moves = |counted: i64| {
        ((i128::from(new) - i128::from(old)) * i128::from(counted) / i128::from(old)) as i64
    };
    let is_first_epoch = new_epochs == 1 && !is_at_end_of_epoch;
    for (key, progress) in torch::named_entries(&fit) {
        let moved = match key.as_str() {
            EPOCHS => shifted(&progress, &|_| new_epochs - old_epochs, true, 0),
            "epoch_loop.state_dict" => {
                with_moved(&progress, "_batches_that_stepped", new as i64 - old as i64)
            }
            _ if key.contains("val_loop") => continue,
            _ => shifted(&progress, &moves, is_first_epoch, 0),
        };
        fit = fit.with_entry(key, moved);
    }
    loops.with_entry("fit_loop", fit)
}

/// `progress` with each `total` moved by what `shift` gives for its count, and each `current` too if `moves_current`.
fn shifted(
    progress: &Value,
    shift: &dyn Fn(i64) -> i64,
    moves_current: bool,
    depth: usize,
) -> Value {
    const DEPTH_LIMIT: usize = 3;
    let mut moved = progress.clone();
    let Some(ready) = progress
        .get("total")
        .and_then(|total| total.get("ready")?.as_i64())
    else {
        for (key, inner) in torch::named_entries(progress)
            .into_iter()
            .filter(|_| depth < DEPTH_LIMIT)
        {
            moved = moved.with_entry(key, shifted(&inner, shift, moves_current, depth + 1));
        }
        return moved;
    };
    for part in ["total", "current"]
        .into_iter()
        .filter(|part| *part == "total" || moves_current)
    {
        let Some(mut tracker) = progress.get(part) else {
            continue;
        };
        for counter in ["ready", "started", "processed", "completed"] {
            tracker = with_moved(&tracker, counter, shift(ready));
        }
        moved = moved.with_entry(part, tracker);
    }
    moved
}

fn with_moved(counters: &Value, key: &str, shift: i64) -> Value {
    match counters.get(key).and_then(|count| count.as_i64()) {
        Some(count) => counters.with_entry(key, count.saturating_add(shift).max(0)),
        None => counters.clone(),
    }
}
