//! Turns [`Options`] into a request for one verb: paths parsed, files loaded, and settings that do not apply caught.
//!
//! No other module reads a field of `Options`. Each verb makes its request first, and goes on with that.

mod applicability;
mod average;
mod edits;
mod fingerprint;
mod options;
mod prune;
mod read;
mod template;
mod values;
mod watch;
mod write;

use std::path::PathBuf;

use reslice_core::{Location, Notes, Result, Setting, State};
use reslice_discovery::Selection;
use reslice_frameworks::{ReadOptions, folder_of_assets};
use reslice_plan::rules::Rules;

pub(crate) use self::applicability::{Given, Situation};
pub(crate) use self::average::AverageRequest;
pub use self::options::{Control, Options};
pub(crate) use self::prune::{Metric, PruneRequest};
pub(crate) use self::read::{
    DiffRequest, FiniteWeights, FitRequest, ReadRequest, ResumeRequest, StatsRequest,
    StrategyRequest, Tolerance,
};
pub(crate) use self::template::JobTemplate;
pub use self::values::{ByteSize, Part, parse_dtype, parse_state};
pub(crate) use self::watch::WatchRequest;
pub(crate) use self::write::{CommitRequest, Share, WriteRequest};
use crate::context::Runtime;
use crate::source::Source;

/// How one call runs.
pub(crate) fn runtime(options: &Options) -> Runtime {
    // A report lists the warnings of its own call, also where the caller uses one `Options` for many.
    let notes = options.control.notes.for_one_job();
    Runtime {
        threads: options.threads,
        reads: options.reads,
        block_size: options.block_size.map(|size| size.0),
        base: location(&options.base).ok().flatten(),
        map: !options.no_mmap,
        compare_replicas: options.rank.is_none(),
        notes: notes.allowing(&options.allow),
        progress: options.control.progress.clone(),
        stop: options.control.stop.clone(),
    }
}

/// The call's own source.
fn source(options: &Options, state: Option<State>, rules: &Rules, notes: &Notes) -> Result<Source> {
    let mut selection = Selection::with_suffix(options.suffix.clone());
    selection.step = options.step;
    selection.tag = options.tag.clone();
    selection.only_tracked = options.only_tracked;

    let mut read_options = ReadOptions::default();
    read_options.rules = rules.clone();
    read_options.strategy = location(&options.strategy)?;
    read_options.stage = options.stage;
    read_options.exclude_frozen = options.exclude_frozen;
    read_options.per_file = options.per_file;
    read_options.rank = options.rank;
    read_options.to_strategy = location(&options.to_strategy)?;
    for (rank, path) in &options.source_files {
        read_options
            .source_files
            .push((*rank, Location::parse(path)?));
    }
    Ok(Source {
        selection,
        state: options.merge_lora.then_some(State::Model).or(state),
        takes_ema: options.ema,
        read_options,
        given: Given::of(options).without(Setting::StrategyB),
        notes: notes.clone(),
    })
}

/// A second source, such as a template, which the settings for the first do not concern.
fn plain_source(state: Option<State>, notes: &Notes) -> Source {
    Source {
        selection: Selection::default(),
        state,
        takes_ema: false,
        read_options: ReadOptions::default(),
        given: Given::default(),
        notes: notes.clone(),
    }
}

/// The folder that has the files which the caller means by `assets`.
fn assets(options: &Options) -> Result<Option<Location>> {
    let given = location(&options.assets)?;
    given.as_ref().map(folder_of_assets).transpose()
}

/// The place that an optional path or URL names.
fn location(path: &Option<PathBuf>) -> Result<Option<Location>> {
    Ok(path.as_ref().map(Location::parse).transpose()?)
}
