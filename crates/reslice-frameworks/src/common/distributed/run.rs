//! The counters, the scheduler and the loss scale of a run: from a save's values and side files, and back to values.

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::names::text;
use reslice_conventions::{
    KnownFile, RankFile, all, megatron, read_progress, read_training, torch, verl,
};
use reslice_core::{
    Extras, Key, KeyStyle, LossKind, LossScale, Nesting, Optional, Progress, Result, SideFile,
    State, Training, Value,
};
use reslice_torch_zip::{Archive, tensor_of};

use crate::common::support::read_number;
use crate::common::trainer_files::read_trainer_state;

const SCHEDULER: &str = "lr_scheduler";
/// `GradScaler.state_dict` (torch 2.13, `amp/grad_scaler.py`) counts its steps without an overflow under this key.
const GOOD_STEPS: &str = "_growth_tracker";

/// Whether `path` leads to the job's step, in a state dict whose model lies under `wrapper`.
pub(crate) fn is_step_path(path: &[Key], wrapper: &[Key]) -> bool {
    let Some((last, outer)) = path.split_last() else {
        return false;
    };
    let is_in_holder = match outer {
        [] => true,
        [only] if all(|trainer| trainer.keys.progress).any(|key| key == text(only)) => true,
        _ => outer == around(wrapper),
    };
    is_in_holder && all(|trainer| trainer.keys.step).any(|key| key == text(last))
}

/// The keys of the dict that holds the model, and the rest of the run beside it.
pub(crate) fn around(wrapper: &[Key]) -> &[Key] {
    &wrapper[..wrapper.len().saturating_sub(1)]
}

/// Fills in all of `extras.training` but torch's optimizers. `named_step` is what the save's name says.
pub(super) fn read(
    extras: &mut Extras,
    nesting: &mut Nesting,
    named_step: Option<u64>,
) -> Result<()> {
    if nesting.style == KeyStyle::Megatron {
        extras.training = read_megatron(extras, nesting.state)?;
    } else {
        let top = Value::dict(extras.entries.clone());
        let mut holder = top.clone();
        for key in around(&nesting.model_path) {
            holder = holder.get(text(key)).unwrap_or_default();
        }
        fill_gaps(&mut extras.training, read_dict(&holder));
        fill_gaps(&mut extras.training, read_dict(&top));
    }
    // With the model alone, a side file is opened only for the step.
    if nesting.state != State::Model || extras.training.progress.step.or(named_step).is_none() {
        read_side_files(extras, nesting)?;
    }
    let progress = &mut extras.training.progress;
    nesting.has_step_only_in_name = progress.step.is_none() && named_step.is_some();
    progress.step = progress.step.or(named_step);
    Ok(())
}

fn read_megatron(extras: &Extras, state: State) -> Result<Training> {
    let mut training = megatron::read_training(&extras.entries);
    // NeMo saves Lightning's counters in Megatron's format.
    if training.progress.step.is_none() {
        let counters = read_progress(&Value::dict(extras.entries.clone()));
        training.progress.step = counters.step;
    }
    if let Some(optimizer) = extras.entry(megatron::OPTIMIZER)
        && state != State::Model
    {
        training.loss_scale =
            megatron::read_loss_scale(optimizer, |scale| match tensor_of(scale) {
                Some(tensor) => read_number(&tensor),
                None => Ok(scale.as_f64()),
            })?;
    }
    Ok(training)
}

fn read_dict(state: &Value) -> Training {
    let mut training = read_training(state);
    if let Some(scale) = &mut training.loss_scale {
        // See `scaler_state`.
        scale.is_dynamic = scale.good_steps.is_some();
    }
    training
}

fn read_side_files(extras: &mut Extras, nesting: &Nesting) -> Result<()> {
    for file in &extras.side_files {
        let Some(kind) = kind_of(file, nesting) else {
            continue;
        };
        let is_wanted = match nesting.state {
            State::Model => kind.has(LossKind::Step),
            _ => [LossKind::Step, LossKind::Scheduler, LossKind::LossScale]
                .iter()
                .any(|&part| kind.has(part)),
        };
        if !is_wanted {
            continue;
        }
        let Some(found) = read_side_file(file, kind).optional()? else {
            continue;
        };
        if let Some(scheduler) = found.schedulers.first()
            && *kind == verl::EXTRA_STATE
        {
            extras
                .entries
                .push((SCHEDULER.into(), scheduler.state.clone()));
        }
        fill_gaps(&mut extras.training, found);
    }
    Ok(())
}

/// Which trainer's file this is, unless it is another role's or a higher rank's.
fn kind_of(file: &SideFile, nesting: &Nesting) -> Option<&'static KnownFile> {
    let name = file.location.name();
    let folder = file.path.strip_suffix(&name)?;
    let is_for_side_files = all(|trainer| trainer.folders.side_files)
        .any(|known| folder.strip_suffix('/') == Some(known));
    let is_main_roles = nesting.main_folder.prefix.starts_with(folder) || is_for_side_files;
    let is_higher_ranks = RankFile::parse(&name).is_some_and(|file| file.rank > 0);
    if !is_main_roles || is_higher_ranks {
        return None;
    }
    KnownFile::named(&name).filter(|kind| !kind.has_generic_name)
}

fn read_side_file(file: &SideFile, kind: &KnownFile) -> Result<Training> {
    let mut training = Training::default();
    if kind.name == TRAINER_STATE {
        training.progress = read_trainer_state(&file.location)?;
        return Ok(training);
    }
    let state = Archive::open(file.location.open()?)?.root();
    match kind.holds {
        [LossKind::Scheduler] => training.schedulers.extend(torch::read_scheduler(&state)),
        [LossKind::LossScale] => training.loss_scale = torch::read_grad_scaler(&state),
        _ => training = read_training(&state),
    }
    Ok(training)
}

/// Takes from `found` what `training` lacks.
fn fill_gaps(training: &mut Training, found: Training) {
    let progress = &mut training.progress;
    progress.step = progress.step.or(found.progress.step);
    progress.epoch = progress.epoch.or(found.progress.epoch);
    progress.samples = progress.samples.or(found.progress.samples);
    progress.tokens = progress.tokens.or(found.progress.tokens);
    training.loss_scale = training.loss_scale.or(found.loss_scale);
    if training.schedulers.is_empty() {
        training.schedulers = found.schedulers;
    }
}

/// The run as entries of a job's state dict, which [`read`] finds again. Each comes with the part that it is.
pub(crate) fn values(extras: &Extras) -> Vec<(LossKind, &'static str, Value)> {
    let training = &extras.training;
    let Progress {
        mut step,
        epoch,
        samples,
        tokens,
        ..
    } = training.progress;
    // Where a family counts epochs, the number of its save is no step.
    if step.is_none() && epoch.is_none() {
        step = extras.step;
    }
    let counters = [
        (LossKind::Step, "step", step),
        (LossKind::Values, "epoch", epoch),
        (LossKind::Values, "consumed_samples", samples),
        (LossKind::Values, "ntokens_seen", tokens),
    ];
    let mut values = Vec::new();
    for (part, key, count) in counters {
        if let Some(count) = count {
            values.push((part, key, count.into()));
        }
    }
    match training.schedulers.as_slice() {
        [] => {}
        [only] => values.push((LossKind::Scheduler, SCHEDULER, only.state.clone())),
        several => {
            let states = several.iter().map(|scheduler| scheduler.state.clone());
            values.push((LossKind::Scheduler, "lr_schedulers", Value::list(states)));
        }
    }
    if let Some(scale) = training.loss_scale
        && (scale.is_dynamic || scale.scale != 1.0)
    {
        values.push((LossKind::LossScale, "scaler", scaler_state(scale)));
    }
    values
}

/// What training changes of a `GradScaler`'s state dict. A constant scale counts no steps.
fn scaler_state(scale: LossScale) -> Value {
    let mut state = vec![("scale", scale.scale.into())];
    if scale.is_dynamic {
        state.push((GOOD_STEPS, scale.good_steps.unwrap_or(0).into()));
    }
    Value::dict(state)
}
