//! MindSpore strategies: which rank holds which block of each tensor.
//!
//! ```
//! use reslice::strategy::{StrategyFile, rank_list_for_transform};
//!
//! let rows = |ranks: u32| {
//!     let json = format!(r#"{{"parallel_layout_item": {{"w": {{"dev_matrix": [{ranks}], "tensor_map": [0]}}}}}}"#);
//!     StrategyFile::parse("strategy.json", json.as_bytes())?.strategy()
//! };
//! assert_eq!(rank_list_for_transform(1, Some(&rows(3)?), Some(&rows(2)?))?, [1, 2]);
//! # Ok::<(), reslice::Error>(())
//! ```

use reslice_core::{Checkpoint, Entry, Error, Location, Optional, OutputFile, Rank, Result, State};
use reslice_frameworks::mindspore::strategy as mindspore;
pub use reslice_frameworks::mindspore::strategy::{
    Layout, Listed, Parallelism, Rows, Strategy, StrategyFile, open, summary,
};

use reslice_store::{Privacy, Staging, StagingOptions};

use crate::Options;
use crate::commit::privacy::files_of;
use crate::context::Context;
use crate::request::StrategyRequest;

/// The fewest source ranks whose files make `rank` of `target`, ascending. No strategy means whole tensors in rank 0.
///
/// A de-duplicated save may need more, since any one of the replicas may have saved a block.
pub fn rank_list_for_transform(
    rank: Rank,
    source: Option<&Strategy>,
    target: Option<&Strategy>,
) -> Result<Vec<Rank>> {
    if let Some(target) = target {
        target.stage_of(rank)?;
    } else if rank > 0 {
        return Err(Error::invalid(format!(
            "there is no rank {rank} without a strategy"
        )));
    }
    let mut ranks = Vec::new();
    if let Some(source) = source {
        ranks.extend(mindspore::ranks_among(source, target, rank, |_| true)?);
    }
    // Counters are in no strategy, and some file has to give them.
    if ranks.is_empty() {
        ranks.push(0);
    }
    Ok(ranks)
}

/// What `rank` holds of `checkpoint` under `strategy`. Reads nothing.
pub fn rank_slices(checkpoint: &Checkpoint, strategy: &Strategy, rank: Rank) -> Result<Checkpoint> {
    let pieces = mindspore::pieces(&checkpoint.entries, strategy, rank)?.into_iter();
    let entries = pieces
        .map(|(entry, piece)| Entry::new(&entry.name, piece, entry.role.clone()))
        .collect();
    Ok(Checkpoint {
        entries,
        extras: checkpoint.extras.clone(),
    })
}

/// Merges the strategy files of all ranks, which `folder` holds, into `target`: JSON if that ends in `.json`.
pub fn merge(folder: &Location, target: &Location, options: &Options) -> Result<Strategy> {
    if !folder.is_folder()? {
        return Err(Error::invalid(format!(
            "{folder} is not a folder; give the one with each rank's strategy file"
        )));
    }
    let request = StrategyRequest::new(options)?;
    request.read.runtime.run(&[folder, target], |context| {
        let real_target = target.canonical();
        let sources = mindspore::files_in(folder)?;
        if sources
            .iter()
            .any(|file| real_target.contains(&file.canonical()))
        {
            return Err(Error::invalid(format!(
                "{target} is among the files to merge; choose another place"
            )));
        }
        let file = mindspore::merge(folder)?;
        let strategy = file.strategy()?;
        if let Some(stage) = (0..strategy.world_size() / strategy.width())
            .find(|stage| !strategy.stages().contains(stage))
        {
            let rank = strategy.ranks_of(stage).start;
            return Err(Error::incomplete(format!(
                "{folder} has no strategy of stage {stage}, such as rank {rank}'s"
            )));
        }
        write(context, &request, &file, &sources, target)?;
        Ok(strategy)
    })
}

/// Writes to `target` the strategy that cuts the tensors of `source` as the [rules](Options::rules) say.
pub fn make(
    source: &Location,
    target: &Location,
    sizes: Parallelism,
    options: &Options,
) -> Result<Strategy> {
    let request = StrategyRequest::new(options)?;
    request.read.runtime.run(&[source, target], |context| {
        let (save, checkpoint) = request.read.open(source, State::All)?;
        let strategy = mindspore::make(
            &checkpoint,
            &request.read.edits.rules,
            sizes,
            &context.notes,
        )?;
        let file = StrategyFile::new(&strategy);
        write(context, &request, &file, &files_of(&save)?, target)?;
        Ok(strategy)
    })
}

/// Writes `file`, which is no more public than the `sources` that it is made from.
fn write(
    context: &Context,
    request: &StrategyRequest,
    file: &StrategyFile,
    sources: &[Location],
    target: &Location,
) -> Result<()> {
    if target.stat()?.is_some() {
        check_is_replaceable(request, target)?;
    }
    let bytes = if target.name().ends_with(".json") {
        file.to_json()?.into_bytes()
    } else {
        file.to_protobuf()
    };
    let options = StagingOptions {
        force: request.force,
        sync: request.sync,
        is_replaceable: |_| true,
    };
    let mut privacy = Privacy::default();
    privacy.add(sources, target)?;
    let files = [(String::new(), bytes.len() as u64)];
    let staging = Staging::begin_within(
        privacy,
        target,
        reslice_store::Layout::File,
        &files,
        options,
    )?;
    let plan = context.plan(vec![OutputFile::literal("", bytes)])?;
    context.executor.write(&plan, &staging)?;
    Ok(staging.commit(&[])?)
}

/// A strategy has the suffix of a checkpoint, so a slip of the hand must not cost one.
fn check_is_replaceable(request: &StrategyRequest, target: &Location) -> Result<()> {
    if let Some(own) = &request.read.source.read_options.strategy
        && own.canonical().contains(&target.canonical())
    {
        return Err(Error::invalid(format!(
            "{target} is the source's own strategy; choose another place"
        )));
    }
    if target.is_folder()? || StrategyFile::open(target).optional()?.is_none() {
        return Err(Error::invalid(format!(
            "{target} exists and is no strategy file; choose another place"
        )));
    }
    Ok(())
}
