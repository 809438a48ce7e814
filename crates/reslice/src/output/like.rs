//! The output of `reshard` with a job's save as its template: what that job would have saved, had it trained the run.

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_conventions::{StepName, lightning, peft, with_other_step};
use reslice_core::{Checkpoint, Error, Location, Notes, Output, OutputFile, Result, State};
use reslice_discovery::{Save, Tracker};
use reslice_frameworks::{
    AdapterFiles, check_side_file_links, complete_run, prepare_handover, writers,
};
use reslice_handover::Handover;

use super::OutputPlan;
use crate::request::{JobTemplate, WriteRequest};
use crate::source::framework_of;

pub(super) fn describe(
    request: &WriteRequest,
    template: &JobTemplate,
    save: Save,
    target: Option<&Location>,
) -> Result<OutputPlan> {
    let notes = &request.runtime.notes;
    if let Some(folder) = &save.weights_folder {
        return Err(save.weights_apart(folder));
    }
    let mut source = request.source.read_exactly(&save, State::All)?;
    complete_run(&mut source)?;
    check_adapters(&source, &save, template)?;
    // The model's config may lie beside either save.
    source
        .extras
        .asset_folders
        .extend(template.checkpoint.extras.asset_folders.clone());
    let edits = &request.edits;
    let mut source = edits.apply_users_own(source, notes)?;

    let mut form = template.checkpoint.clone();
    let padding = prepare_handover(&mut source, &mut form, &edits.preset_options, notes)?;
    let forms = edits.forms_between(&source, &form, padding, &save)?;
    edits.forms.as_trainer_loads(&mut form, &template.save)?;
    let handover = Handover::new(
        source,
        form,
        &|checkpoint: &Checkpoint| forms(checkpoint),
        notes,
    )?;
    let mut output = framework_of(&template.save)?.write_like(&template.save, &handover, notes)?;
    check_side_file_links(&mut output, &template.checkpoint.extras, notes)?;
    handover.lose_unplaced_values(notes);
    notes.warn_of_losses();

    let step = handover.checkpoint.extras.step;
    if let Some((target, step)) = target.zip(step) {
        warn_of_other_step(target, step, notes);
        put_in_root(&mut output, template, target, step)?;
    }
    let family = template.save.family;
    let writer = writers().find(|writer| writer.name == family);
    Ok(OutputPlan {
        output,
        writer: writer
            .ok_or_else(|| Error::unsupported(format!("reslice does not write {family} saves")))?,
        saves: vec![save],
        base: None,
        averaged: Vec::new(),
        step,
        tensors: handover.checkpoint.entries.len(),
        origins: handover.origins(),
    })
}

/// The same matrices make another model if the new job scales them otherwise.
fn check_adapters(source: &Checkpoint, save: &Save, template: &JobTemplate) -> Result<()> {
    if !source.entries.iter().any(|it| peft::is_adapter(&it.name)) {
        return Ok(());
    }
    let ours = AdapterFiles::beside(source, save)?;
    let theirs = AdapterFiles::beside(&template.checkpoint, &template.save)?;
    match ours
        .zip(theirs)
        .and_then(|(ours, theirs)| ours.other_scale(&theirs))
    {
        Some(fault) => Err(Error::mismatch(format!(
            "{fault}; give the new job the old one's"
        ))),
        None => Ok(()),
    }
}

/// Trainer, verl and torchtitan go by the number in a save's name.
fn warn_of_other_step(target: &Location, step: u64, notes: &Notes) {
    let named = StepName::parse(&target.name()).and_then(StepName::step);
    if let Some(named) = named.filter(|named| *named != step) {
        notes.warn(format!("{target} is named for step {named}, but the run is at step {step}; rename it, or a trainer that takes the step from the name resumes at the wrong step"));
    }
}

/// A template that is a root of saves gives a root: the save under its own name, and the tracker.
///
/// DeepSpeed's and Megatron's writers always make one, and Trainer's has its place chosen later.
fn put_in_root(
    output: &mut Output,
    template: &JobTemplate,
    target: &Location,
    step: u64,
) -> Result<()> {
    let has_root = output
        .files
        .iter()
        .any(|file| Tracker::is_name(&file.path) || file.path == TRAINER_STATE);
    let names_a_save =
        StepName::parse(&target.name()).is_some() || target.name().ends_with(lightning::EXTENSION);
    let within = template
        .save
        .path
        .path()
        .strip_prefix(template.location.path());
    let within = within.ok().and_then(|path| path.to_str());
    let Some(within) = within.filter(|path| !path.is_empty() && !has_root && !names_a_save) else {
        return Ok(());
    };
    let folder = with_other_step(
        within,
        template.checkpoint.extras.step.unwrap_or(step),
        step,
    );
    for file in &mut output.files {
        file.path = if file.path.is_empty() {
            folder.clone()
        } else {
            format!("{folder}/{}", file.path)
        };
    }
    if template.location.join(Tracker::STEP_FILE).is_file()? {
        output
            .files
            .push(OutputFile::literal(Tracker::STEP_FILE, step.to_string()).marker());
    }
    Ok(())
}
