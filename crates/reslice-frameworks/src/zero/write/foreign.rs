//! A run that another framework saved: the DeepSpeed job that takes it over, and what that job cannot take.

use reslice_conventions::deepspeed::{self, CONFIG, ENGINE_KEYS, SCHEDULER, STEP};
use reslice_conventions::torch::PARAM_GROUPS;
use reslice_core::{Checkpoint, DType, Loss, LossKind, Notes, Optimizer, Result, Role, Value};

use super::source::{self, Content, Source};
use crate::WriteOptions;
use crate::zero::config::Config;
use crate::zero::job::Job;

/// The job, and the config that the caller gave for it.
pub(super) fn job(
    checkpoint: &Checkpoint,
    optimizer: &Optimizer,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<(Job, Option<Config>)> {
    let training = &checkpoint.extras.training;
    let working = working_dtype(checkpoint, optimizer);
    let own = Config::for_precision(working);
    let own = Config(deepspeed::write_batch(
        &own.0,
        training.batch.unwrap_or_default(),
    ));
    let given = source::given_config(&own, options)?;
    let config = given.as_ref().unwrap_or(&own);
    // Under mixed precision the source has only the fp32 weights, so the config knows better.
    let precision = config.precision().unwrap_or(working);

    let scaler = if precision == DType::F16 {
        deepspeed::write_loss_scale(training.loss_scale, &config.0)
    } else {
        if training.loss_scale.is_some() {
            let reason =
                format!("DeepSpeed scales the loss only in float16, and the job is in {precision}");
            notes.lose(Loss::new(LossKind::LossScale, reason));
        }
        Value::empty_dict()
    };
    note_lost_schedulers(checkpoint, notes);

    let step = training.progress.step.or(checkpoint.extras.step);
    let step = step.unwrap_or_else(|| {
        let step = optimizer.groups.iter().filter_map(|group| group.step).max().unwrap_or(0);
        notes.warn(format!(
            "the source does not record the job's step, so the job resumes at the optimizer's, {step}"
        ));
        step
    });
    let engine = deepspeed::new_engine()
        .with_entry(STEP, step)
        .with_entry(CONFIG, &own.0);
    let engine = with_client_state(engine, checkpoint, notes);
    let job = Job::new(format!("global_step{step}"), precision, engine, scaler);
    Ok((job, given))
}

/// The working dtype of the first trained weight. The engine casts the whole model to one.
fn working_dtype(checkpoint: &Checkpoint, optimizer: &Optimizer) -> DType {
    let mut members = optimizer.groups.iter().flat_map(|group| &group.members);
    let first = members.find_map(|member| checkpoint.get(member.name()?));
    match first {
        Some(weight) => weight
            .parameter
            .map_or(weight.tensor.dtype(), |it| it.working),
        None => DType::F32,
    }
}

fn note_lost_schedulers(checkpoint: &Checkpoint, notes: &Notes) {
    let reason = match &checkpoint.extras.training.schedulers[..] {
        [first, ..] if !deepspeed::can_load(first.kind) => {
            "DeepSpeed's engine has no scheduler of that kind"
        }
        [_, _, ..] => "DeepSpeed's engine has one scheduler, and gets the first",
        _ => return,
    };
    notes.lose(Loss::new(LossKind::Scheduler, reason));
}

/// Adds the source's own numbers and texts, which `load_checkpoint` hands back to the job.
fn with_client_state(engine: Value, checkpoint: &Checkpoint, notes: &Notes) -> Value {
    let mut entries = engine.entries().unwrap_or_default();
    let mut lost = Vec::new();
    for (key, value) in &checkpoint.extras.entries {
        // `Training` has these.
        if [PARAM_GROUPS, SCHEDULER].contains(&&**key) {
            continue;
        }
        let is_plain =
            value.as_f64().is_some() || value.as_bool().is_some() || value.as_str().is_some();
        // The engine takes `num_experts` for a sign of its own MoE layers.
        let is_reserved =
            ENGINE_KEYS.contains(&&**key) || key == "num_experts" || engine.get(key).is_some();
        if is_plain && !is_reserved {
            entries.push((key.into(), value.clone()));
        } else {
            lost.push(key);
        }
    }
    let others = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role == Role::Other);
    lost.extend(others.map(|entry| &entry.name));
    if !lost.is_empty() {
        let reason =
            "of another framework's own state, a DeepSpeed job gets only numbers and texts";
        notes.lose(Loss::new(LossKind::Values, reason).of(lost));
    }
    Value::dict(entries)
}

/// Stage 3 saves a placeholder for a parameter and the whole of a buffer, and loads neither in place of the other.
/// Other frameworks do not tell an untrained parameter from a buffer, so this goes by torch's usual names.
pub(super) fn sort_out_buffers(source: &mut Source, notes: &Notes) {
    let mut parameters = Vec::new();
    let mut buffers = Vec::new();
    for item in source.shards[0].module.iter_mut().flatten() {
        let Content::Frozen(tensor) = &item.content else {
            continue;
        };
        if matches!(item.name.rsplit('.').next(), Some("weight" | "bias")) {
            parameters.push(&*item.name);
        } else {
            item.content = Content::Buffer(tensor.clone());
            buffers.push(&*item.name);
        }
    }
    for (names, kind) in [
        (parameters, "frozen or tied parameters"),
        (buffers, "buffers"),
    ] {
        let listed = match names[..] {
            [] => continue,
            [name] => name.to_owned(),
            [name, ..] => format!("{name} and {} more", names.len() - 1),
        };
        notes.warn(format!(
            "the source does not say which untrained tensors are buffers, which stage 3 needs to know; by their \
             names, these are taken for {kind}: {listed}"
        ));
    }
}
