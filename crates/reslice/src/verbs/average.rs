//! The weighted mean of several checkpoints.

use reslice_core::{Location, Result};

use super::convert::check_places;
use crate::commit::{self, Target};
use crate::output::average::describe;
use crate::request::AverageRequest;
use crate::{Options, Report};

/// Writes the mean of the weights of `sources`, by [`Options::weights`], as [`convert`](crate::convert) writes one save.
///
/// The sources may differ in format and layout. With [`Options::last`], the only source is a run, and its newest saves
/// are averaged. Dtypes, integer tensors, the config and the tokenizer are those of the last source.
pub fn average(sources: &[Location], target: &Location, options: &Options) -> Result<Report> {
    let request = AverageRequest::new(options)?;
    let write = &request.write;
    check_places(write, Some(target))?;
    let places: Vec<_> = sources.iter().chain([target]).collect();
    write.runtime.run(&places, |context| {
        let planned = describe(&request, sources, Some(target))?;
        Target::new(target, context, write).write(planned)
    })
}

/// What [`average`] would write. Writes nothing.
pub fn plan_average(
    sources: &[Location],
    target: Option<&Location>,
    options: &Options,
) -> Result<Report> {
    let request = AverageRequest::new(options)?;
    let write = &request.write;
    check_places(write, target)?;
    let places: Vec<_> = sources.iter().collect();
    write.runtime.run(&places, |context| {
        let planned = describe(&request, sources, target)?;
        commit::preview(context, &write.commit, planned, target)
    })
}
