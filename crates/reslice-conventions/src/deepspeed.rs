//! DeepSpeed's engine: the dict of a model file, the loss scaler, and the batch settings of `ds_config`.
//!
//! The dict is made by `DeepSpeedEngine._save_checkpoint` in `runtime/engine.py`, and the scaler's classes are in
//! `runtime/fp16/loss_scaler.py` (DeepSpeed 0.20.3).

use reslice_core::{Batch, LossScale, SchedulerKind, Training, Value};

use crate::torch;

/// The entries of a model file that only DeepSpeed's engine can use.
pub const ENGINE_KEYS: [&str; 8] = [
    "module",
    "optimizer",
    SCHEDULER,
    "csr_tensor_module_names",
    SKIPPED_STEPS,
    STEP,
    "dp_world_size",
    "mp_world_size",
];
/// The entries that the neutral form says all of, so that no output loses anything with them.
pub const ABSORBED_KEYS: [&str; 9] = [
    "param_shapes",
    "buffer_names",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
    SAMPLES,
    VERSION,
];
/// The key of the job's step.
pub const STEP: &str = "global_steps";
/// The key of the scheduler's state dict.
pub const SCHEDULER: &str = "lr_scheduler";
/// The key of the job's config.
pub const CONFIG: &str = "ds_config";
/// The key of the release that made the save.
pub const VERSION: &str = "ds_version";
/// The config's samples in one step, on all ranks together.
pub const GLOBAL_BATCH: &str = "train_batch_size";
/// The config's samples in one forward pass of one rank.
pub const MICRO_BATCH: &str = "train_micro_batch_size_per_gpu";
/// The config's forward passes in one step.
pub const ACCUMULATION: &str = "gradient_accumulation_steps";
/// The entries of a ZeRO optimizer's state dict that scale the loss.
pub const SCALER_KEYS: [&str; 3] = [SCALER, IS_DYNAMIC, OVERFLOW];

const SAMPLES: &str = "global_samples";
const SKIPPED_STEPS: &str = "skipped_steps";
const SCALER: &str = "loss_scaler";
const IS_DYNAMIC: &str = "dynamic_loss_scale";
const OVERFLOW: &str = "overflow";
const SCALER_MODULE: &str = "deepspeed.runtime.fp16.loss_scaler";
/// The release whose files a new dict follows.
const RELEASE: &str = "0.20.3";

/// The counters, the scheduler and the batch in the dict of a job with `dp` data-parallel ranks.
pub fn read_engine(engine: &Value, dp: u64) -> Training {
    let counter = |key| engine.get(key).and_then(|count| count.as_u64());
    let mut training = Training::default();
    training.progress.step = counter(STEP);
    training.progress.samples = counter(SAMPLES);
    training.progress.skipped_steps = counter(SKIPPED_STEPS);
    // Lightning adds this, and so do many jobs of their own.
    training.progress.epoch = counter("epoch");

    let scheduler = engine.get(SCHEDULER).unwrap_or_default();
    training
        .schedulers
        .extend(torch::read_scheduler(&scheduler));

    let config = engine.get(CONFIG).unwrap_or_default();
    // A trainer may have left the global batch of another number of ranks in the config.
    training.batch = batch(&config, dp).or_else(|| batch_per_rank(&config, dp));
    training
}

/// The dict of a job that has not begun, with all that the loader demands.
pub fn new_engine() -> Value {
    Value::dict([
        ("module", Value::ordered_dict::<Value>([])),
        ("buffer_names", Value::list([])),
        ("optimizer", Value::none()),
        ("param_shapes", Value::none()),
        ("frozen_param_shapes", Value::none()),
        ("shared_params", Value::empty_dict()),
        ("frozen_param_fragments", Value::none()),
        (SCHEDULER, Value::none()),
        (SKIPPED_STEPS, 0.into()),
        (STEP, 0.into()),
        ("dp_world_size", 1.into()),
        ("mp_world_size", 1.into()),
        (CONFIG, Value::empty_dict()),
        (VERSION, RELEASE.into()),
    ])
}

/// `engine` with the counters and the scheduler of `training`, as far as it has them.
pub fn write_engine(engine: &Value, training: &Training) -> Value {
    let progress = &training.progress;
    let counters = [
        (STEP, progress.step),
        (SAMPLES, progress.samples),
        (SKIPPED_STEPS, progress.skipped_steps),
    ];
    let mut engine = engine.clone();
    for (key, count) in counters {
        if let Some(count) = count {
            engine = engine.with_entry(key, count);
        }
    }
    match training.schedulers.first() {
        Some(scheduler) if can_load(scheduler.kind) => {
            engine.with_entry(SCHEDULER, &scheduler.state)
        }
        _ => engine,
    }
}

/// Whether the engine can have a scheduler of this kind. It steps one with no count of samples, which Megatron's needs.
pub fn can_load(kind: SchedulerKind) -> bool {
    kind != SchedulerKind::Megatron
}

/// The loss scale in a ZeRO optimizer's state dict. `None` if the loss is not scaled.
pub fn read_loss_scale(optimizer: &Value) -> Option<LossScale> {
    let scaler = optimizer.get(SCALER)?;
    let scale = scaler.attr("cur_scale")?.as_f64()?;
    let is_dynamic = scaler.class_name() == Some("DynamicLossScaler");
    if !is_dynamic && scale == 1.0 {
        return None;
    }
    Some(LossScale {
        scale,
        is_dynamic,
        good_steps: good_steps(&scaler),
    })
}

/// The scale grows each time that the steps since the last overflow fill a window.
fn good_steps(scaler: &Value) -> Option<u64> {
    let now = scaler.attr("cur_iter")?.as_i64()?;
    let last_overflow = scaler.attr("last_overflow_iter")?.as_i64()?;
    let window = scaler.attr("scale_window")?.as_u64()?;
    let since = now.checked_sub(last_overflow)?.checked_sub(1)?;
    u64::try_from(since).ok()?.checked_rem(window)
}

/// The [scaler's entries](SCALER_KEYS) of `optimizer`, or those of a job that does not scale its loss.
///
/// The saved scaler replaces the live one, so there must be a real object even if the source has none.
pub fn scaler_entries(optimizer: &Value) -> [(&'static str, Value); 3] {
    let defaults = [
        (SCALER, static_scaler(1.0)),
        (IS_DYNAMIC, false.into()),
        (OVERFLOW, false.into()),
    ];
    defaults.map(|(key, default)| (key, optimizer.get(key).unwrap_or(default)))
}

/// The [scaler's entries](SCALER_KEYS) for an fp16 job with this config, which goes on from `saved` if there is one.
pub fn write_loss_scale(saved: Option<LossScale>, config: &Value) -> Value {
    let fp16 = config.get("fp16").unwrap_or_default();
    let number = |key| fp16.get(key).and_then(|value| value.as_f64());
    let fixed_scale = match (number("loss_scale"), saved) {
        // 0 asks for a dynamic scale.
        (Some(scale), _) => Some(scale).filter(|scale| *scale != 0.0),
        (None, Some(saved)) if !saved.is_dynamic => Some(saved.scale),
        (None, _) => None,
    };
    if let Some(scale) = fixed_scale {
        return Value::dict([(SCALER, static_scaler(scale))]);
    }

    let initial_scale = number("initial_scale_power").unwrap_or(16.0).exp2();
    let scale = saved.map_or(initial_scale, |saved| saved.scale);
    let good_steps = saved.and_then(|saved| saved.good_steps).unwrap_or(0);
    let hysteresis = count(&fp16, "hysteresis").unwrap_or(2);
    let window = count(&fp16, "loss_scale_window").unwrap_or(1000);
    let is_consecutive = is_on(fp16.get("consecutive_hysteresis"));
    let state = Value::dict([
        ("cur_scale", scale.into()),
        ("dynamic", true.into()),
        ("cur_iter", good_steps.into()),
        ("last_overflow_iter", (-1).into()),
        ("scale_factor", 2.0.into()),
        ("scale_window", window.into()),
        ("min_scale", number("min_loss_scale").unwrap_or(1.0).into()),
        ("delayed_shift", hysteresis.into()),
        ("cur_hysteresis", hysteresis.into()),
        ("consecutive_hysteresis", is_consecutive.into()),
        ("raise_error_at_min_scale", true.into()),
        ("dtype", Value::new_global("torch", "float16")),
    ]);
    let class = Value::new_global(SCALER_MODULE, "DynamicLossScaler");
    Value::dict([
        (SCALER, Value::new_object(class, state)),
        (IS_DYNAMIC, true.into()),
    ])
}

fn static_scaler(scale: f64) -> Value {
    let state = Value::dict([("cur_scale", scale.into()), ("dynamic", false.into())]);
    Value::new_object(Value::new_global(SCALER_MODULE, "LossScaler"), state)
}

/// What DeepSpeed makes of the three batch settings on `dp` ranks. `None` if it rejects them.
///
/// Any two give the third (`runtime/config.py`, 0.20.3).
pub fn batch(config: &Value, dp: u64) -> Option<Batch> {
    let Some(global) = count(config, GLOBAL_BATCH) else {
        return batch_per_rank(config, dp);
    };
    let per_rank = global.checked_div(dp)?;
    let accumulation = count(config, ACCUMULATION);
    let micro = count(config, MICRO_BATCH).unwrap_or(per_rank / accumulation.unwrap_or(1));
    let accumulation = accumulation.or(per_rank.checked_div(micro))?;
    batch_of(micro, accumulation, dp).filter(|batch| batch.global == Some(global))
}

/// The batch on `dp` ranks if the config's global batch is worked out anew, as trainers do.
pub fn batch_per_rank(config: &Value, dp: u64) -> Option<Batch> {
    let accumulation = count(config, ACCUMULATION).unwrap_or(1);
    batch_of(count(config, MICRO_BATCH)?, accumulation, dp)
}

fn batch_of(micro: u64, accumulation: u64, dp: u64) -> Option<Batch> {
    let global = micro.checked_mul(accumulation)?.checked_mul(dp)?;
    Some(Batch {
        global: Some(global),
        micro: Some(micro),
        accumulation: Some(accumulation),
    })
}

/// `config` with the settings of `batch`, as far as it has them.
pub fn write_batch(config: &Value, batch: Batch) -> Value {
    let settings = [
        (GLOBAL_BATCH, batch.global),
        (MICRO_BATCH, batch.micro),
        (ACCUMULATION, batch.accumulation),
    ];
    let mut config = config.clone();
    for (key, size) in settings {
        if let Some(size) = size {
            config = config.with_entry(key, size);
        }
    }
    config
}

/// `config` with a global batch that agrees with `dp` ranks, if it has all three settings.
pub fn config_for_ranks(config: &Value, dp: u64) -> Value {
    let has_all = count(config, GLOBAL_BATCH).is_some() && count(config, ACCUMULATION).is_some();
    match batch_per_rank(config, dp) {
        Some(batch) if has_all => config.with_entry(GLOBAL_BATCH, batch.global),
        _ => config.clone(),
    }
}

/// A setting that counts something.
fn count(section: &Value, key: &str) -> Option<u64> {
    whole_number(&section.get(key)?).filter(|&count| count > 0)
}

/// An integer of a config. DeepSpeed also takes `1e9` and `"1e9"` for one.
pub fn whole_number(value: &Value) -> Option<u64> {
    if let Some(number) = value.as_u64() {
        return Some(number);
    }
    let number: f64 = match value.as_str() {
        Some(text) => text.trim().parse().ok()?,
        None => value.as_f64()?,
    };
    if number >= 0.0 {
        Some(number as u64)
    } else {
        None
    }
}

/// A switch of a config. DeepSpeed also takes `1` and `"true"` for one.
pub fn is_on(value: Option<Value>) -> bool {
    let value = value.unwrap_or_default();
    let word = value.as_str().map(str::to_ascii_lowercase);
    value.as_bool() == Some(true)
        || value.as_i64() == Some(1)
        || matches!(word.as_deref(), Some("true" | "1" | "yes" | "on"))
}

/// Whether the engine itself puts `key` in a model file. The other keys are the job's own.
pub fn is_engines(key: &str) -> bool {
    const OTHERS: [&str; 5] = [
        CONFIG,
        "sparse_tensor_module_names",
        "data_sampler",
        "random_ltd",
        "ds_autotp_partitioned_params",
    ];
    ENGINE_KEYS.contains(&key) || ABSORBED_KEYS.contains(&key) || OTHERS.contains(&key)
}

/// Whether the optimizer that `config` names decays its weights as AdamW does. `None` if it names no Adam.
///
/// DeepSpeed's `Adam` is AdamW unless `adam_w_mode` is off (`runtime/engine.py`, 0.20.3).
pub fn has_decoupled_decay(config: &Value) -> Option<bool> {
    let optimizer = config.get("optimizer")?;
    let mode = optimizer
        .get("params")
        .and_then(|params| params.get("adam_w_mode"));
    match optimizer.get("type")?.as_str()?.to_lowercase().as_str() {
        "adamw" => Some(true),
        "adam" => Some(mode.is_none() || is_on(mode)),
        _ => None,
    }
}

/// The [scaler's entries](SCALER_KEYS) in `optimizer`, going on from `scale` if that job scales dynamically.
pub fn with_loss_scale(optimizer: &Value, scale: LossScale) -> Value {
    let Some(scaler) = optimizer.get(SCALER).filter(|_| scale.is_dynamic) else {
        return optimizer.clone();
    };
    let scaler = scaler
        .with_attr("cur_scale", scale.scale)
        .with_attr("last_overflow_iter", -1);
    optimizer.with_entry(
        SCALER,
        scaler.with_attr("cur_iter", scale.good_steps.unwrap_or(0)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_scale_goes_on_unless_the_config_fixes_another() {
        let saved = LossScale {
            scale: 512.0,
            is_dynamic: true,
            good_steps: Some(7),
        };
        let written = |saved, fp16| {
            read_loss_scale(&write_loss_scale(saved, &Value::dict([("fp16", fp16)]))).unwrap()
        };
        assert_eq!(written(Some(saved), Value::empty_dict()), saved);
        assert_eq!(written(None, Value::empty_dict()).scale, 65536.0);
        let fixed = written(Some(saved), Value::dict([("loss_scale", 128.into())]));
        assert_eq!((fixed.scale, fixed.is_dynamic), (128.0, false));
    }

    #[test]
    fn two_batch_settings_give_the_third() {
        let config = Value::dict([(GLOBAL_BATCH, 24.into()), (MICRO_BATCH, "2".into())]);
        assert_eq!(batch(&config, 4).unwrap().accumulation, Some(3));
        assert_eq!(batch(&config, 5), None);
        assert_eq!(batch_per_rank(&config, 5).unwrap().global, Some(10));
    }
}
