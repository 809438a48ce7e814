//! The calls that write, and the one that says what they would write.

use reslice_core::{Checkpoint, Error, Location, Result, Setting, message};

use crate::commit::{self, Target};
use crate::output::{self, Format, STRATEGY_FORMAT, Verb, format_by_extension};
use crate::request::WriteRequest;
use crate::source::framework_named;
use crate::{Options, Report};

/// Writes the whole tensors of `source` in another format: `options.to`, or else the one that `target`'s name implies.
///
/// Without a target, a ZeRO save that is not Trainer's goes to `converted.ckpt` in its root, and `per_file` writes beside each input.
pub fn convert(source: &Location, target: Option<&Location>, options: &Options) -> Result<Report> {
    let request = WriteRequest::new(options, Verb::Convert)?;
    write_save(&request, source, target)
}

/// Writes the files of `source` for the layout that `options` give, with all that its job needs to resume.
///
/// With only [`Options::like`], and a job's save there, it writes what that job would have saved had it trained the run.
pub fn reshard(source: &Location, target: &Location, options: &Options) -> Result<Report> {
    let request = WriteRequest::new(options, Verb::Reshard)?;
    write_save(&request, source, Some(target))
}

/// What [`reshard`] would write if `options` name a layout or another job's save, and else what [`convert`] would. Writes nothing.
pub fn plan(source: &Location, target: Option<&Location>, options: &Options) -> Result<Report> {
    let request = WriteRequest::plan(options, source, target)?;
    check_places(&request, target)?;
    request.runtime.run(&[source], |context| {
        let (planned, target) = output::describe(&request, source, target)?;
        commit::preview(context, &request.commit, planned, target.as_ref())
    })
}

/// Edits and writes a checkpoint that the caller holds, as [`convert`] or, if `options` name a layout, [`reshard`] does.
pub fn write(checkpoint: Checkpoint, target: &Location, options: &Options) -> Result<Report> {
    let request = WriteRequest::in_memory(options)?;
    write_checkpoint(&request, checkpoint, target)
}

/// What can be said of the target and the assets before the source is read.
pub(super) fn check_places(request: &WriteRequest, target: Option<&Location>) -> Result<()> {
    if let Some(target) = target {
        target.check_writable()?;
    }
    let Some(assets) = &request.commit.assets else {
        return Ok(());
    };
    if assets.as_hub_url().is_some() {
        let absence = assets.describe_absence();
        return Err(Error::invalid(message!("{}: {absence}", Setting::Assets)));
    }
    if let Some(reason) = assets.store().why_partial()? {
        request.runtime.notes.warn(reason);
    }
    Ok(())
}

fn write_save(
    request: &WriteRequest,
    source: &Location,
    target: Option<&Location>,
) -> Result<Report> {
    check_places(request, target)?;
    request.runtime.run(&[source, target.unwrap_or(source)], |context| {
        let (planned, target) = output::describe(request, source, target)?;
        let Some(target) = target else {
            return Err(Error::invalid(message!("say where to write {source}: give a destination. It may be left out only for a ZeRO save that Trainer did not write, or with {}", Setting::PerFile)));
        };
        Target::new(&target, context, request).write(planned)
    })
}

pub(super) fn write_checkpoint(
    request: &WriteRequest,
    checkpoint: Checkpoint,
    target: &Location,
) -> Result<Report> {
    let format = match (request.format, request.verb) {
        (Some(format), _) => format,
        (None, Verb::Reshard) => Format::named(STRATEGY_FORMAT, Verb::Reshard)?,
        (None, Verb::Convert) => {
            let framework = framework_named(checkpoint.extras.format);
            Format::named(format_by_extension(target, framework), Verb::Convert)?
        }
    };
    check_places(request, Some(target))?;
    request.runtime.run(&[target], |context| {
        let planned = output::describe_checkpoint(request, checkpoint, format, None)?;
        Target::new(target, context, request).write(planned)
    })
}
