//! The template that the option `like` names: weights to fit to, or the save of a job that is to take a run over.

use reslice_core::{Checkpoint, Error, Location, Result, Setting, State, message};
use reslice_discovery::Save;
use reslice_frameworks::complete_run;

use super::{Given, Options, location, plain_source};
use crate::context::Runtime;
use crate::edits::Template;

/// One save of the job that will resume the source's run.
pub(crate) struct JobTemplate {
    /// As the caller gave it: the save, or a root of saves.
    pub(crate) location: Location,
    pub(crate) save: Save,
    /// All of its state.
    pub(crate) checkpoint: Checkpoint,
}

/// For fitting weights.
pub(super) fn of_weights(
    options: &Options,
    state: Option<State>,
    runtime: &Runtime,
) -> Result<Option<Template>> {
    let Some(location) = location(&options.like)? else {
        return Ok(None);
    };
    let source = plain_source(state, &runtime.notes);
    let checkpoint = runtime.run(&[&location], |_| {
        let save = source.choose(&location, State::Model)?.save;
        source.read(&save, State::Model)
    });
    Ok(Some(Template {
        checkpoint: checkpoint.map_err(as_fault_of_option)?,
        location,
        is_strict: options.strict,
    }))
}

/// `None` unless `options` leave the whole form of the output to a template, and that is a job's save.
pub(super) fn of_job(options: &Options, runtime: &Runtime) -> Result<Option<JobTemplate>> {
    let leaves_form = options.to.is_none()
        && !options.merge_lora
        && !Given::of(options).has_layout()
        && matches!(options.state, None | Some(State::All));
    let Some(location) = location(&options.like)?.filter(|_| leaves_form) else {
        return Ok(None);
    };
    let source = plain_source(None, &runtime.notes.quiet());
    let read = runtime.run(&[&location], |_| {
        let save = source.choose(&location, State::All)?.save;
        let mut checkpoint = source.read_exactly(&save, State::All)?;
        complete_run(&mut checkpoint)?;
        Ok((save, checkpoint))
    });
    let (save, checkpoint) = read.map_err(as_fault_of_option)?;
    let template = JobTemplate {
        location,
        save,
        checkpoint,
    };
    if !template.has_optimizer() && template.checkpoint.extras.training.progress.step.is_none() {
        return Ok(None);
    }
    Ok(Some(template))
}

impl JobTemplate {
    pub(super) fn has_optimizer(&self) -> bool {
        self.checkpoint
            .entries
            .iter()
            .any(|entry| entry.role.is_optimizer())
    }
}

/// The options without those that a job's template takes the place of.
pub(super) fn other_options(options: &Options) -> Result<Options> {
    if options.dtype.is_some() {
        return Err(Error::invalid(message!(
            "{} names a job's save, and the output takes its dtypes from that job; leave {} out",
            Setting::Like,
            Setting::Dtype
        )));
    }
    Ok(Options {
        like: None,
        strict: false,
        ..options.clone()
    })
}

fn as_fault_of_option(error: Error) -> Error {
    if error.is_transient() {
        return error.within(Setting::Like);
    }
    // An absent template must not read as a run that has no saves yet.
    Error::invalid(error.within(Setting::Like))
}
