//! Where `reshard` puts a save whose trainer goes by the folder's name: Hugging Face's Trainer, or verl.

use reslice_conventions::hf_trainer::{SAVE_PREFIX, TRAINER_STATE, step_of_save};
use reslice_conventions::verl;
use reslice_core::{Error, Location, Optional, OutputFile, Result, State};
use reslice_discovery::{Candidate, Chosen, Folder, Selection, StepName, Tracker};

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

/// verl has its step only in the folder's name, so a `target` that names no step becomes a root with a tracker.
pub(super) fn name_step_for_verl(
    request: &WriteRequest,
    planned: &mut OutputPlan,
    target: &Location,
) -> Result<()> {
    let template = request.job_template.as_ref().map(|template| &template.save);
    let Some((form, step)) = template.or(planned.saves.first()).zip(planned.step) else {
        return Ok(());
    };
    let step_in = |place: &Location| StepName::parse(&place.name())?.step();
    let files = &mut planned.output.files;
    let folder = format!("{}{step}", verl::SAVE_PREFIX);
    // A role's folder may be written on its own.
    let is_whole_save = step_in(&form.path).is_some();
    let has_root = files.iter().any(|file| file.path.starts_with(&folder));
    if planned.writer.name != form.family || form.family != "fsdp" || !is_whole_save || has_root {
        return Ok(());
    }
    match step_in(target) {
        Some(named) if named == step => return Ok(()),
        Some(named) => {
            return Err(Error::invalid(format!(
                "{target} is named for step {named}, at which verl would resume, but the run is at step {step}; name it {folder}"
            )));
        }
        None => refuse_later_save(target, step)?,
    }
    for file in files.iter_mut() {
        file.path = format!("{folder}/{}", file.path);
    }
    files.push(OutputFile::literal(Tracker::STEP_FILE, step.to_string()).marker());
    Ok(())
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

/// The job would resume from that one, and not from the output.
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
