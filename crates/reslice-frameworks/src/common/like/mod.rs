//! What the families share when they write a template's files again with another run's values.

mod pickles;
mod side_files;
mod trainer_state;

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::{KnownFile, read_training, torch};
use reslice_core::{Checkpoint, Error, LossKind, Result, Value};
use reslice_discovery::Save;
use reslice_torch_zip::Archive;

use super::trainer_files::read_trainer_state;
pub(crate) use pickles::{
    plain_values, with_leaves, with_new_optimizer, with_new_state, with_new_values,
};
pub(crate) use side_files::side_files;

/// Adds to `checkpoint` the parts of its run that the trainer keeps apart from the container.
///
/// Under DeepSpeed, Trainer has its scheduler in a file of its own, and Lightning among the job's own values.
pub fn complete_run(checkpoint: &mut Checkpoint) -> Result<()> {
    let extras = &mut checkpoint.extras;
    let training = &mut extras.training;
    let own = read_training(&Value::dict(extras.entries.clone()));
    if training.schedulers.is_empty() {
        training.schedulers = own.schedulers;
    }
    for file in extras
        .side_files
        .iter()
        .filter(|file| !file.path.contains('/'))
    {
        let kind = KnownFile::named(&file.path);
        if file.path == TRAINER_STATE {
            let counted = read_trainer_state(&file.location)?;
            let progress = &mut training.progress;
            progress.step = counted.step.or(progress.step);
            progress.epoch = counted.epoch.or(progress.epoch);
            progress.tokens = counted.tokens.or(progress.tokens);
        } else if training.schedulers.is_empty()
            && kind.is_some_and(|kind| kind.holds == [LossKind::Scheduler])
        {
            let state = Archive::open(file.location.open()?)?.root();
            training.schedulers.extend(torch::read_scheduler(&state));
        }
    }
    Ok(())
}

/// The refusal of a template that cannot be written again.
pub(crate) fn unfit(template: &Save, why: &str) -> Error {
    Error::unsupported(format!(
        "{} cannot be the template of a run: {why}",
        template.path
    ))
}
