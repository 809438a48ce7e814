//! What a driver settles before it hands out the [parts](crate::Options::part) of a job.

use reslice_core::{Location, Result};
use serde::Serialize;

use crate::commit::{self, Target, stale};
use crate::output::{self, OutputPlan, Verb};
use crate::request::WriteRequest;
use crate::{Options, Report};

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
    prepare(WriteRequest::new(options, Verb::Convert)?, source, target)
}

/// The same for a [`reshard`](crate::reshard).
pub fn prepare_reshard(
    source: &Location,
    target: &Location,
    options: &Options,
) -> Result<Prepared> {
    prepare(WriteRequest::new(options, Verb::Reshard)?, source, target)
}

fn prepare(mut request: WriteRequest, source: &Location, target: &Location) -> Result<Prepared> {
    super::convert::check_places(&request, Some(target))?;
    let context = request.runtime.start(&[source, target])?;
    context.executor.install(|| {
        let is_one_save = request.per_file.is_none();
        if is_one_save {
            pin_save(&mut request, source)?;
        }
        let (planned, _) = output::describe(&request, source, Some(target))?;
        let share = request.commit.share;
        if is_one_save && share.rank.is_none() && share.stage.is_none() {
            check_target(Target::new(target, &context, &request), &planned)?;
        }
        Ok(Prepared {
            tag: request.source.selection.tag.clone(),
            plan: commit::preview(&context, &request.commit, planned, Some(target))?,
        })
    })
}

/// Gives `request` the tag of the save that it means now, unless the path of `source` is that of one save.
fn pin_save(request: &mut WriteRequest, source: &Location) -> Result<()> {
    let chosen = crate::output::choose(request, source)?;
    let is_the_save = chosen.save.path.path() == source.path() || source.is_file()?;
    let selection = &mut request.source.selection;
    if selection.tag.is_none() && !is_the_save {
        selection.tag = Some(chosen.candidate.tag);
    }
    Ok(())
}

/// No worker can tell an earlier output from what the others have just written, so the driver has to.
fn check_target(target: Target, planned: &OutputPlan) -> Result<()> {
    let folder = target.location;
    if !folder.is_folder()? {
        return Ok(());
    }
    let may_hold_files = target.request.force || target.request.share.skip_existing;
    if !may_hold_files && !folder.walk()?.is_empty() {
        let path = folder.to_string();
        return Err(reslice_store::Error::Exists { path }.into());
    }
    stale::stale_files(target, &planned.output.files)?;
    Ok(())
}
