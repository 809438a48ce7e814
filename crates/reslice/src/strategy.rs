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

use reslice_core::{Checkpoint, Entry, Error, Location, OutputFile, Rank, Result, State};
use reslice_frameworks::mindspore::strategy as mindspore;
pub use reslice_frameworks::mindspore::strategy::{
    Layout, Listed, Parallelism, Rows, Strategy, StrategyFile, open, summary,
};
use reslice_plan::Plan;
use reslice_store::{Privacy, Staging, StagingOptions};

use crate::Options;
use crate::job::Job;
use crate::privacy::files_of;

/// The fewest source ranks whose files make `rank` of `target`, ascending. No strategy means whole tensors in rank 0.
///
/// A de-duplicated save may need more, since any one of the replicas may have saved a block.
pub fn rank_list_for_transform(
    rank: Rank,
    source: Option<&Strategy>,
    target: Option<&Strategy>,
) -> Result<Vec<Rank>> {
    match target {
        Some(target) => target.stage_of(rank).map(|_| ())?,
        None if rank > 0 => {
            return Err(Error::invalid(format!(
                "there is no rank {rank} without a strategy"
            )));
        }
        None => {}
    }
    let ranks = source
        .map(|source| mindspore::ranks_among(source, target, rank, |_| true))
        .transpose()?;
    // Counters are in no strategy, and some file has to give them.
    Ok(ranks
        .filter(|ranks| !ranks.is_empty())
        .map_or(vec![0], Vec::from_iter))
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
            "{folder} is no folder; give the one with each rank's strategy file"
        )));
    }
    Job::run(options, &[folder, target], |job| {
        let real_target = target.canonical();
        if mindspore::files_in(folder)?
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
        job.write_strategy(&file, &mindspore::files_in(folder)?, target)
            .map(|()| strategy)
    })
}

/// Writes to `target` the strategy that cuts the tensors of `source` as the [rules](Options::rules) say.
pub fn make(
    source: &Location,
    target: &Location,
    sizes: Parallelism,
    options: &Options,
) -> Result<Strategy> {
    Job::run(options, &[source, target], |job| {
        let (save, checkpoint) = job.open(source, State::All)?;
        let strategy = mindspore::make(&checkpoint, job.edits.rules(), sizes, job.notes())?;
        job.write_strategy(&StrategyFile::new(&strategy), &files_of(&save)?, target)
            .map(|()| strategy)
    })
}

impl Job<'_> {
    fn write_strategy(
        &self,
        file: &StrategyFile,
        sources: &[Location],
        target: &Location,
    ) -> Result<()> {
        if target.stat()?.is_some() {
            // A strategy has the suffix of a checkpoint, so a slip of the hand must not cost one.
            let own = self
                .options
                .strategy
                .as_ref()
                .map(Location::parse)
                .transpose()?;
            if own.is_some_and(|own| own.canonical().contains(&target.canonical())) {
                return Err(Error::invalid(format!(
                    "{target} is the source's own strategy; choose another place"
                )));
            }
            if StrategyFile::open(target).is_err() {
                return Err(Error::invalid(format!(
                    "{target} exists and is no strategy file; choose another place"
                )));
            }
        }
        let bytes = if target.name().ends_with(".json") {
            file.to_json()?.into_bytes()
        } else {
            file.to_protobuf()
        };
        let options = StagingOptions {
            force: self.options.force,
            sync: !self.options.no_sync,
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
        self.executor.write(
            &Plan::new(
                vec![OutputFile::literal("", bytes)],
                &self.options.control.stop,
            )?,
            &staging,
        )?;
        Ok(staging.commit(&[])?)
    }
}
