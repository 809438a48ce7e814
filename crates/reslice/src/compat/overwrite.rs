//! Writing as the frameworks' helpers do.

use reslice_core::{Error, Location, Output, Rank, Result};
use reslice_frameworks::check_rival_weights;

use crate::commit::Target;
use crate::commit::guard::{Overlap, protect_sources};
use crate::output::{self, OutputPlan, Verb};
use crate::request::WriteRequest;
use crate::{Options, Report};

/// What [`overwrite`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// Those of [`convert`](crate::convert).
    Converted,
    /// Those of [`reshard`](crate::reshard).
    Resharded,
    /// The one of [`Options::rank`], under the target's own name.
    OfOneRank,
}

/// Writes as the frameworks' helpers do: each file replaces its namesake, of whatever step, and no other is touched.
///
/// A file of the source is still never replaced.
pub fn overwrite(
    source: &Location,
    target: &Location,
    files: Files,
    options: &Options,
) -> Result<Report> {
    let verb = match files {
        Files::Converted => Verb::Convert,
        Files::Resharded | Files::OfOneRank => Verb::Reshard,
    };
    let mut request = WriteRequest::new(options, verb)?;
    request.commit.force = true;
    let context = request.runtime.start(&[source, target])?;
    context.executor.install(|| {
        let (mut planned, _) = output::describe(&request, source, Some(target))?;
        if files == Files::OfOneRank {
            // From here on the one file is the whole output, and no share of a larger one.
            let rank = request.commit.share.rank.take();
            planned.output = file_of_rank(planned.output, rank)?;
        }
        let target = Target::new(target, &context, &request);
        if planned.output.is_single_file() {
            // With no step of its own, the output is not held against that of the file that it replaces.
            let step = planned.step.take();
            let report = target.write(planned)?;
            return Ok(Report { step, ..report });
        }
        add_files(target, planned)
    })
}

/// Puts the files of `planned` into the target's folder, and leaves the others there alone.
pub(super) fn add_files(target: Target, mut planned: OutputPlan) -> Result<Report> {
    let files = std::mem::take(&mut planned.output.files);
    check_rival_weights(&files, target.location, |_| false)?;
    let plan = target.context.plan(files)?;
    protect_sources(target, &planned.saves, &plan, Overlap::SameFile)?;
    target.add_files(&planned, &plan)
}

fn file_of_rank(output: Output, rank: Option<Rank>) -> Result<Output> {
    let mut files = output.files.into_iter();
    match files.find(|file| file.rank == rank && !file.is_marker) {
        Some(file) => Ok(Output::single(file.segments)),
        None => Err(Error::invalid("the output has no file for that rank")),
    }
}
