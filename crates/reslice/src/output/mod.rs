//! From a request to the files of its output: read, edit and describe. No tensor data is read or written.

pub(crate) mod average;
mod format;
mod like;
mod per_file;
mod root;

use std::fmt::Display;

use reslice_core::{Checkpoint, Error, Location, Output, Result, Segment, Setting, State, message};
use reslice_discovery::{Chosen, Save};
use reslice_frameworks::{Writer, check_rival_weights, check_side_file_links};
use reslice_handover::Origins;

pub(crate) use self::format::{Format, STRATEGY_FORMAT, Verb, format_by_extension};
pub(crate) use self::per_file::save_of_one_file;
pub(crate) use self::root::choose;
use crate::report::Averaged;
use crate::request::{Situation, WriteRequest};
use crate::source::framework_of;

/// The files that an output will have, and what they are made from.
pub(crate) struct OutputPlan {
    pub(crate) output: Output,
    pub(crate) writer: &'static Writer,
    /// Empty for tensors in memory, and many if each file is converted on its own.
    /// A merged adapter is followed by what else the model is made from.
    pub(crate) saves: Vec<Save>,
    /// The model that an adapter is merged into, unless the source holds it.
    pub(crate) base: Option<Location>,
    /// Empty unless it is an average.
    pub(crate) averaged: Vec<Averaged>,
    pub(crate) step: Option<u64>,
    pub(crate) tensors: usize,
    /// Empty unless a job's save was the template.
    pub(crate) origins: Origins,
}

impl OutputPlan {
    /// One that is made from no save.
    pub(crate) fn new(output: Output, writer: &'static Writer, tensors: usize) -> Self {
        Self {
            output,
            writer,
            saves: Vec::new(),
            base: None,
            averaged: Vec::new(),
            step: None,
            origins: Origins::default(),
            tensors,
        }
    }

    /// Where it goes if the caller names no target.
    pub(crate) fn default_target(&self) -> Result<Option<Location>> {
        let Some(save) = self.saves.first() else {
            return Ok(None);
        };
        let default = framework_of(save)?.default_output(save)?;
        let default = default.filter(|default| default.format == self.writer.name);
        Ok(default.map(|default| default.target))
    }
}

/// The output for `path`, and where it goes if that is given or has a default.
pub(crate) fn describe(
    request: &WriteRequest,
    path: &Location,
    target: Option<&Location>,
) -> Result<(OutputPlan, Option<Location>)> {
    if let Some(pattern) = &request.per_file {
        let (planned, folder) = per_file::describe(request, path, pattern)?;
        return Ok((planned, target.cloned().or(Some(folder))));
    }
    let chosen = choose(request, path)?;
    refuse_unpinned(request, path, &chosen)?;
    let mut planned = describe_save(request, chosen.save, target)?;
    if let Some(target) = target {
        root::name_step_for_verl(request, &mut planned, target)?;
    }
    let target = match target {
        Some(target) => Some(root::place(
            request,
            path,
            &chosen.candidate,
            &planned,
            target,
        )?),
        None => planned.default_target()?,
    };
    Ok((planned, target))
}

/// Workers that share a job must all take the same save under `path`, also while its run goes on.
fn refuse_unpinned(request: &WriteRequest, path: &Location, chosen: &Chosen) -> Result<()> {
    if request.commit.share.part.is_some() && !chosen.is_pinned {
        return Err(Error::invalid(message!(
            "{path} holds several saves; {} needs {} or {}, so that all workers take the same: {}",
            Setting::Part,
            Setting::Step,
            Setting::Tag,
            Setting::Tag.to(&chosen.candidate.tag)
        )));
    }
    Ok(())
}

/// Reads `save`, edits it and describes the files.
pub(crate) fn describe_save(
    request: &WriteRequest,
    save: Save,
    target: Option<&Location>,
) -> Result<OutputPlan> {
    if let Some(template) = &request.job_template {
        return like::describe(request, template, save, target);
    }
    let format = Format::for_save(request, &save, target)?;
    let state = state_to_write(request, &save, format.writer)?;
    if let Some(folder) = &save.weights_folder
        && state == State::All
    {
        return Err(save.weights_apart(folder));
    }
    let checkpoint = request.source.read_exactly(&save, state)?;
    let planned = describe_checkpoint(request, checkpoint, format, Some(save))?;
    // Other jobs clear the earlier checkpoint out of their folder, but one stage's does not.
    if let Some(target) = target
        && request.commit.share.stage.is_some()
    {
        check_rival_weights(&planned.output.files, target, |_| false)?;
    }
    Ok(planned)
}

fn state_to_write(request: &WriteRequest, save: &Save, writer: &Writer) -> Result<State> {
    if let Some(state) = request.source.state {
        return Ok(state);
    }
    if !request.write_options.has_edits && (writer.takes_all_of)(save)? {
        return Ok(State::All);
    }
    if request.verb == Verb::Convert || framework_of(save)?.reshards_to(save).is_some() {
        return Ok(request.default_state());
    }
    // Of a save that is no job's ranks, `reshard` takes the weights, unless that would drop an optimizer.
    if request.source.holds_optimizer(save)? == Some(true) {
        return Err(Error::invalid(message!(
            "{} holds an optimizer but no job's ranks; give {} to write the weights alone, or {} to carry the \
             optimizer if the format has a place for it",
            &save.path,
            Setting::State.to("model"),
            Setting::State.to("all")
        )));
    }
    Ok(State::Model)
}

/// Edits `checkpoint`, which was read from `save` or else is the caller's, and describes its files.
pub(crate) fn describe_checkpoint(
    request: &WriteRequest,
    checkpoint: Checkpoint,
    format: Format,
    save: Option<Save>,
) -> Result<OutputPlan> {
    let notes = &request.runtime.notes;
    let (model, merged) = request.edits.merge_lora(checkpoint, save.as_ref(), notes)?;
    let mut planned = describe_model(request, model, format, save.as_ref())?;
    planned.base = merged.base.as_ref().map(|base| base.path.clone());
    planned.saves = merged.after(save);
    Ok(planned)
}

/// The same, after any adapter has been merged. The caller says which saves the output is made from.
fn describe_model(
    request: &WriteRequest,
    checkpoint: Checkpoint,
    format: Format,
    save: Option<&Save>,
) -> Result<OutputPlan> {
    let notes = &request.runtime.notes;
    let writer = format.writer;
    request.given.check(Situation::Format(writer), notes)?;

    let had_tensors = !checkpoint.entries.is_empty();
    let names_for = if request.write_options.weights_only {
        None
    } else {
        Some(writer)
    };
    let (checkpoint, changes) = request.edits.apply(checkpoint, save, names_for, notes)?;
    if checkpoint.entries.is_empty() {
        return Err(match save {
            Some(save) => empty_output(&save.path, had_tensors),
            None => empty_output("the checkpoint", had_tensors),
        });
    }

    let format = format.for_tensors(request, &checkpoint)?;
    let writer = format.writer;
    let mut options = request.write_options.clone();
    options.source = save.cloned();
    options.changes = changes;
    if let Some(cast) = &request.edits.cast {
        options.dtype = Some(cast.dtype);
        options.keep_dtype = cast.keep.clone();
    }
    let mut output = (format.describe)(&checkpoint, &options, notes)?;
    check_side_file_links(&mut output, &checkpoint.extras, notes)?;
    notes.warn_of_losses();
    let is_file = output.is_single_file();
    request
        .given
        .check(Situation::Output { writer, is_file }, notes)?;
    let tensors = if writer.finishes_tensors {
        let segments = output.files.iter().flat_map(|file| &file.segments);
        let is_tensor = |segment: &&Segment| segment.name().is_some();
        segments.filter(is_tensor).count()
    } else {
        checkpoint.entries.len()
    };
    Ok(OutputPlan {
        step: checkpoint.extras.step,
        ..OutputPlan::new(output, writer, tensors)
    })
}

fn empty_output(source: impl Display, had_tensors: bool) -> Error {
    let why = if had_tensors {
        message!("the patterns and rules leave no tensor of {source}")
    } else {
        message!("there is no tensor of that {} in {source}", Setting::State)
    };
    Error::invalid(message!("the output would be empty: {}", why))
}
