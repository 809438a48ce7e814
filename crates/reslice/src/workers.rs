//! What a driver settles before it hands out the [parts](crate::Options::part) of a job.

use reslice_core::{Location, Result};
use serde::Serialize;

use crate::describe::Verb;
use crate::job::Job;
use crate::{Options, Report, plan};

/// A job that is ready to be shared out.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prepared {
    /// The [`Options::tag`] that gives every worker the same save, unless the source's path does so alone.
    pub tag: Option<String>,
    /// What the workers will write between them.
    pub plan: Report,
}

/// Chooses the save for a [`convert`](crate::convert) in parts, and refuses a target that the parts would spoil.
pub fn prepare_convert(
    source: &Location,
    target: &Location,
    options: &Options,
) -> Result<Prepared> {
    if options.per_file {
        return Ok(Prepared {
            tag: None,
            plan: plan(source, Some(target), options)?,
        });
    }
    prepare(source, target, Verb::Convert, options)
}

/// The same for a [`reshard`](crate::reshard).
pub fn prepare_reshard(
    source: &Location,
    target: &Location,
    options: &Options,
) -> Result<Prepared> {
    prepare(source, target, Verb::Reshard, options)
}

fn prepare(
    source: &Location,
    target: &Location,
    verb: Verb,
    options: &Options,
) -> Result<Prepared> {
    let places = [source, target];
    let chosen = Job::run(options, &places, |job| {
        job.finder()
            .for_reading(source, job.wanted(job.usual_state(verb)?).state)
    })?;
    let is_the_save = chosen.save.path.path() == source.path() || source.is_file()?;
    let tag = options
        .tag
        .clone()
        .or((!is_the_save).then_some(chosen.candidate.tag));
    let pinned = Options {
        tag: tag.clone(),
        ..options.clone()
    };
    let is_whole_job = options.rank.is_none() && options.stage.is_none();
    let plan = Job::run(&pinned, &places, |job| {
        let described = job.describe(source, Some(target), verb)?;
        if is_whole_job && target.is_folder()? {
            // No worker can tell an earlier output from what the others have just written.
            if !(options.force || options.skip_existing || target.walk()?.is_empty()) {
                return Err(reslice_store::Error::Exists {
                    path: target.to_string(),
                }
                .into());
            }
            job.stale_files(&described.output.files, target)?;
        }
        job.preview(described, Some(target))
    })?;
    Ok(Prepared { tag, plan })
}
