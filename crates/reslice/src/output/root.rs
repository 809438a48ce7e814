//! Where `reshard` puts a save of Hugging Face's Trainer: a root gives a root, and one save a save.

use reslice_conventions::hf_trainer::{SAVE_PREFIX, TRAINER_STATE, step_of_save};
use reslice_core::{Error, Location, Optional, Result, State};
use reslice_discovery::{Candidate, Chosen, Folder, Selection, StepName};

use super::{OutputPlan, Verb};
use crate::request::WriteRequest;

/// The save under `path` that `request` means.
pub(crate) fn choose(request: &WriteRequest, path: &Location) -> Result<Chosen> {
    let mut source = request.source.clone();
    // With no other format named, the output is for the same job to go on from.
    let keeps_format = request.format.is_none() && request.write_options.to_strategy.is_none();
    source.selection.only_resumable =
        request.verb == Verb::Reshard && keeps_format && source.state != Some(State::Model);
    source.choose(path, request.default_state())
}

/// The folder for `planned`: `target`, or a `checkpoint-N` in it. It was made from `save`, which was found under `path`.
pub(super) fn place(
    request: &WriteRequest,
    path: &Location,
    save: &Candidate,
    planned: &OutputPlan,
    target: &Location,
) -> Result<Location> {
    let files = &planned.output.files;
    let is_trainers = files.iter().any(|file| file.path == TRAINER_STATE);
    let names_a_save = step_of_save(&target.name()).is_some();
    if request.verb != Verb::Reshard || !is_trainers || names_a_save {
        return Ok(target.clone());
    }
    let wants_root = match &request.commit.template {
        Some(template) => is_root(request, template)?,
        None => lies_in_root(save, path),
    };
    let step = step_of_folder(planned).or(planned.step);
    let Some(step) = step.filter(|_| wants_root) else {
        return Ok(target.clone());
    };
    refuse_later_save(target, step)?;
    Ok(target.join(format!("{SAVE_PREFIX}{step}")))
}

/// Trainer's own count, which DeepSpeed's may differ from.
fn step_of_folder(planned: &OutputPlan) -> Option<u64> {
    step_of_save(&planned.saves.first()?.step_folder.as_ref()?.name())
}

fn lies_in_root(save: &Candidate, path: &Location) -> bool {
    step_of_save(&save.tag).is_some()
        && save.path.path() != path.path()
        && path.contains(&save.path)
}

fn is_root(request: &WriteRequest, template: &Location) -> Result<bool> {
    let finder = request.source.quiet_finder(Selection::default());
    let Some(run) = finder.list(template, true).optional()? else {
        return Ok(false);
    };
    let mut saves = run.candidates.iter();
    Ok(saves.any(|save| lies_in_root(save, template)))
}

/// Trainer would resume from that one, and not from the output.
fn refuse_later_save(root: &Location, step: u64) -> Result<()> {
    let Some(folder) = Folder::list(root).optional()? else {
        return Ok(());
    };
    let step_in = |name| StepName::parse(name)?.step();
    match folder.folders().filter_map(step_in).max() {
        Some(theirs) if theirs > step => Err(Error::invalid(format!(
            "{root} holds step {theirs}, which is later than step {step}; choose another place"
        ))),
        _ => Ok(()),
    }
}
