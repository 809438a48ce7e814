//! What a training loop keeps beside the weights: its optimizer, and the rest of the run.

use reslice_conventions::{accelerate, all, hf_trainer, scripts, torch};
use reslice_core::{
    Checkpoint, Entry, Error, Key, Location, Loss, LossKind, Notes, Optional, Result, Role,
    SideFile, State,
};
use reslice_discovery::{Folder, Need, Save};
use reslice_torch_zip::{Archive, named_tensors};

use crate::common::contents::Contents;
use crate::common::torch_optimizer::SavedOptimizer;
use crate::common::trainer_files::{self, check_progress, file_of, known_files, missing};

/// Files that show a folder to be a save, even if its weights are missing.
pub(super) const SIGNS: [&str; 2] = [scripts::STEP_FILE, hf_trainer::SCHEDULER_FILE];

/// What the paths of the optimizer's tensors begin with.
pub(super) const OPTIMIZER_KEY: &str = "optimizer";

/// What is wrong beside the weights.
pub(super) fn check(folder: &Folder, need: Need) -> Vec<Error> {
    match (need, file_of(folder, LossKind::Optimizer)) {
        (Need::Tensors(State::Model), _) | (Need::Tensors(State::All), None) => Vec::new(),
        (Need::Tensors(State::Optimizer), None) => {
            vec![missing(folder, hf_trainer::OPTIMIZER_FILE)]
        }
        (Need::Tensors(_), Some(optimizer)) => Contents::check(&optimizer),
        (Need::Resume, optimizer) => check_progress(folder, optimizer.is_some()),
    }
}

/// Adds the side files of `folder` and, unless only the model is wanted, its optimizer, scheduler and loss scale.
pub(super) fn add_run(folder: &Folder, state: State, checkpoint: &mut Checkpoint) -> Result<()> {
    checkpoint.extras.side_files = side_files(folder);
    if state == State::Model {
        return Ok(());
    }
    if let Some(file) = file_of(folder, LossKind::Optimizer) {
        add_optimizer(&file, checkpoint)?;
    }
    trainer_files::add_scheduler_and_scale(folder, &mut checkpoint.extras.training)
}

/// Names the models that Accelerate has saved in `folder` besides the first.
pub(super) fn warn_of_later_models(folder: &Folder, notes: &Notes) {
    for name in folder
        .files()
        .filter(|name| accelerate::is_later_model(name))
    {
        notes.warn(format!(
            "only the first model of {} is read; for another one, give {}",
            folder.location,
            folder.location.join(name)
        ));
    }
}

/// Reports an optimizer that lies with `save`, but cannot be read.
pub(super) fn lose_unread_optimizer(save: &Save, notes: &Notes) -> Result<()> {
    let around = save.path.parent();
    for path in all(|trainer| trainer.folders.unread_optimizers) {
        if around.join(path).is_file().optional()? == Some(true) {
            let reason = "reslice cannot read this trainer's optimizer files";
            notes.lose(Loss::new(LossKind::Optimizer, reason).of([path]));
        }
    }
    Ok(())
}

fn side_files(folder: &Folder) -> Vec<SideFile> {
    known_files(folder)
        .filter(|(_, kind)| !kind.has(LossKind::Optimizer))
        .map(|(name, _)| SideFile {
            path: name.into(),
            location: folder.location.join(name),
        })
        .collect()
}

/// The optimizer's tensors are called by their paths, as in `optimizer.state.0.exp_avg`.
fn add_optimizer(file: &Location, checkpoint: &mut Checkpoint) -> Result<()> {
    let state_dict = Archive::open(file.open()?)?.root();
    let outer_key = Key::Name(OPTIMIZER_KEY.into());
    let saved = SavedOptimizer::read(vec![outer_key.clone()], &state_dict)?;
    for mut named in named_tensors(&state_dict)? {
        named.path.insert(0, outer_key.clone());
        let role = saved.as_ref().and_then(|saved| saved.role_of(&named.path));
        let mut entry = Entry::new(named.name(), named.tensor, role.unwrap_or(Role::Optimizer));
        entry.path = Some(named.path);
        checkpoint.entries.push(entry);
    }
    let extras = &mut checkpoint.extras;
    extras
        .training
        .optimizers
        .extend(saved.map(|saved| saved.optimizer));
    if let Some(groups) = state_dict.get(torch::PARAM_GROUPS) {
        extras.entries.push((torch::PARAM_GROUPS.into(), groups));
    }
    checkpoint.check_names()
}
