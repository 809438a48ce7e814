//! The calls that write, and the one that says what they would write.

use reslice_core::{Checkpoint, Error, Location, Result};
use reslice_discovery::Save;

use crate::describe::{Described, Format, Verb, format_by_name};
use crate::job::Job;
use crate::zero_to_fp32::default_target;
use crate::{Options, Report};

/// Writes the whole tensors of `source` in another format: `options.to`, or else the one that `target`'s name implies.
///
/// Without a target, a ZeRO save goes to `converted.ckpt` in its root, and `per_file` writes beside each input.
pub fn convert(source: &Location, target: Option<&Location>, options: &Options) -> Result<Report> {
    if options.names_a_layout() {
        return Err(Error::invalid(
            "convert writes whole tensors; for another layout, use reshard",
        ));
    }
    Job::run(options, &[source, target.unwrap_or(source)], |job| {
        let (described, target) = described(job, source, target, Verb::Convert)?;
        let unsaid = || {
            Error::invalid(format!(
                "say where to write {source}: DST has a default only for ZeRO and --per-file"
            ))
        };
        job.deliver(described, &target.ok_or_else(unsaid)?)
    })
}

/// Writes the files of `source` for the layout that `options` give, with all that its job needs to resume.
pub fn reshard(source: &Location, target: &Location, options: &Options) -> Result<Report> {
    Job::run(options, &[source, target], |job| {
        job.deliver(
            described(job, source, Some(target), Verb::Reshard)?.0,
            target,
        )
    })
}

/// What [`reshard`] would write if `options` name a layout, and else what [`convert`] would. Writes nothing.
pub fn plan(source: &Location, target: Option<&Location>, options: &Options) -> Result<Report> {
    let is_for_reshard = |format| {
        Format::named(format, Verb::Convert).is_err()
            && Format::named(format, Verb::Reshard).is_ok()
    };
    let is_reshard = options.names_a_layout()
        || options
            .to
            .as_deref()
            .map_or(options.rank.is_some(), is_for_reshard);
    Job::run(options, &[source], |job| {
        let (described, target) = described(
            job,
            source,
            target,
            if is_reshard {
                Verb::Reshard
            } else {
                Verb::Convert
            },
        )?;
        job.preview(described, target.as_ref())
    })
}

/// Edits and writes a checkpoint that the caller holds, as [`convert`] or, if `options` name a layout, [`reshard`] does.
pub fn write(checkpoint: Checkpoint, target: &Location, options: &Options) -> Result<Report> {
    Job::run(options, &[target], |job| {
        let verb = if options.names_a_layout() {
            Verb::Reshard
        } else {
            Verb::Convert
        };
        let implied = if verb == Verb::Reshard {
            "safetensors"
        } else {
            format_by_name(Some(target), checkpoint.extras.format)
        };
        let format = Format::named(options.to.as_deref().unwrap_or(implied), verb)?;
        job.deliver(
            job.describe_checkpoint(checkpoint, format, &"the checkpoint", &job.write_options()?)?,
            target,
        )
    })
}

/// The output, and where it goes if that is given or has a default.
fn described(
    job: &Job,
    source: &Location,
    target: Option<&Location>,
    verb: Verb,
) -> Result<(Described, Option<Location>)> {
    match (job.options.per_file, &job.options.matching, verb) {
        (true, _, Verb::Convert) => {
            let (described, target) = job.describe_each_file(source, target)?;
            return Ok((described, Some(target)));
        }
        (true, _, Verb::Reshard) => {
            return Err(Error::invalid("--per-file changes no layout; use convert"));
        }
        (false, Some(_), _) => return Err(Error::invalid("--match needs --per-file")),
        (false, None, _) => {}
    }
    let described = job.describe(source, target, verb)?;
    let has_default = |save: &Save| save.family == "zero";
    let default = described
        .saves
        .first()
        .filter(|save| described.format == "lightning" && has_default(save));
    let target = target.cloned().or(default.map(default_target));
    Ok((described, target))
}
