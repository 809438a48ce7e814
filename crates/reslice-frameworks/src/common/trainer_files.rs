//! The files in which a trainer keeps each part of the run, beside the weights or beside another family's save.

use reslice_conventions::hf_trainer::{self, TRAINER_ARGUMENTS, TRAINER_STATE};
use reslice_conventions::{KnownFile, torch};
use reslice_core::{Error, Location, LossKind, Optional, Progress, Result, Training, Value};
use reslice_discovery::Folder;
use reslice_torch_zip::Archive;

use super::contents::Contents;
use super::python_json::scalars;

/// The files in `folder` whose names show them to be a trainer's.
pub(crate) fn known_files(folder: &Folder) -> impl Iterator<Item = (&str, &'static KnownFile)> {
    let known = folder
        .files()
        .filter_map(|name| Some((name, KnownFile::named(name)?)));
    known.filter(|(_, kind)| !kind.has_generic_name)
}

/// The file in `folder` that holds `part` for all ranks, as a state dict.
pub(crate) fn file_of(folder: &Folder, part: LossKind) -> Option<Location> {
    KnownFile::all()
        .filter(|kind| kind.has(part) && kind.is_torch && !kind.has_generic_name)
        .find(|kind| folder.has_file(kind.name))
        .map(|kind| folder.location.join(kind.name))
}

/// The `torch.save` files that a resumed job reads, apart from the weights.
pub(crate) fn torch_files(folder: &Folder) -> Vec<Location> {
    let mut files: Vec<Location> = known_files(folder)
        .filter(|(_, kind)| kind.is_torch && !kind.has(LossKind::Optimizer))
        .map(|(name, _)| folder.location.join(name))
        .collect();
    files.extend(file_of(folder, LossKind::Optimizer));
    files
}

/// What is wrong with the files that Trainer resumes from. `is_mid_run` is false for the final weights, which have few.
pub(crate) fn check_progress(folder: &Folder, is_mid_run: bool) -> Vec<Error> {
    let mut problems: Vec<Error> = torch_files(folder)
        .iter()
        .flat_map(Contents::check)
        .collect();
    if folder.has_file(TRAINER_STATE) {
        let progress = read_trainer_state(&folder.location.join(TRAINER_STATE));
        problems.extend(progress.err());
    } else if is_mid_run && folder.has_file(TRAINER_ARGUMENTS) {
        // Trainer writes it last.
        problems.push(missing(folder, TRAINER_STATE));
    }
    problems
}

pub(crate) fn missing(folder: &Folder, name: &str) -> Error {
    Error::incomplete(format!("{} has no {name}", folder.location))
}

/// The counters in a `trainer_state.json`.
pub(crate) fn read_trainer_state(file: &Location) -> Result<Progress> {
    let text = file.read_text()?;
    let mut numbers = Vec::new();
    for key in hf_trainer::COUNTERS {
        let mut found = scalars(&text, |path| path == [key])
            .ok_or_else(|| Error::damaged(file, "its JSON is cut short"))?;
        // Of a key that is given twice, Python takes the last.
        numbers.extend(found.pop().map(|range| (key, &text[range])));
    }
    Ok(hf_trainer::read_progress(&numbers))
}

/// The step in the file that a script keeps for it alone, if there is one and it can be read.
pub(crate) fn recorded_step(folder: &Folder) -> Result<Option<u64>> {
    let state = load(folder, LossKind::Step)?;
    Ok(state.and_then(|state| reslice_conventions::read_progress(&state).step))
}

/// The counters that the files in `folder` give. A damaged one gives none: `check_progress` reports it.
pub(crate) fn read_progress(folder: &Folder) -> Result<Progress> {
    let mut progress = Progress::default();
    if folder.has_file(TRAINER_STATE) {
        let saved = read_trainer_state(&folder.location.join(TRAINER_STATE));
        progress = saved.optional()?.unwrap_or_default();
    }
    progress.step = recorded_step(folder)?.or(progress.step);
    Ok(progress)
}

/// Adds the scheduler and the loss scale that `folder` has files for.
pub(crate) fn add_scheduler_and_scale(folder: &Folder, training: &mut Training) -> Result<()> {
    if let Some(state) = load(folder, LossKind::Scheduler)? {
        training.schedulers = Vec::from_iter(torch::read_scheduler(&state));
    }
    if let Some(state) = load(folder, LossKind::LossScale)? {
        training.loss_scale = torch::read_grad_scaler(&state);
    }
    Ok(())
}

fn load(folder: &Folder, part: LossKind) -> Result<Option<Value>> {
    let Some(file) = file_of(folder, part) else {
        return Ok(None);
    };
    let open = || Archive::open(file.open()?);
    Ok(open().optional()?.map(|archive| archive.root()))
}
