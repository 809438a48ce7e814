//! The `dcp` writer.

mod cut;
mod folder;
mod keys;
mod metadata;
mod side_files;

use reslice_core::{Checkpoint, Error, Notes, Output, OutputFile, Rank, Result, Setting, message};

use super::blueprint::{Blueprint, BytesItem};
use super::integrity;
use super::read::read_parts;
use crate::common::per_rank::mentions_rank;
use crate::{ReadOptions, WriteOptions};
use folder::{Contents, Shares};

/// The most ranks that a result is cut for.
const WORLD_SIZE_LIMIT: Rank = 1 << 17;
const DEFAULT_FILE_BYTES: u64 = 5_000_000_000;

/// One folder, whose keys are the entries' names under the keys of `--wrap`.
pub(super) fn convert(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let shares = shares(options, options.world_size.unwrap_or(1))?;
    let contents = keys::wrapped(checkpoint, &options.wrap)?;
    if let Some(why) = lost_groups(checkpoint, &contents) {
        notes.warn(why);
    }
    if let Some(why) = stale_groups(checkpoint) {
        notes.warn(format!("{why}; set the groups in the job"));
    }
    Ok(Output {
        files: contents.describe(shares)?,
    })
}

/// The source's folders, keys and side files, cut for another number of ranks.
pub(super) fn reshard(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    if let Some(why) = stale_groups(checkpoint) {
        return Err(optimizer_refusal(&why));
    }
    let old_size = checkpoint.extras.world_size;
    let shares = shares(options, options.world_size.or(old_size).unwrap_or(1))?;
    let files = match checkpoint.extras.native::<Blueprint>() {
        Some(_) if !options.wrap.is_empty() => {
            let advice =
                "to nest the model under others, use `reslice convert --to dcp --wrap KEY`";
            return Err(Error::invalid(format!(
                "reshard keeps the keys of the source; {advice}"
            )));
        }
        Some(blueprint) => {
            let mut files = restore(checkpoint, blueprint, shares, notes)?;
            files.extend(restore_siblings(blueprint, shares, options, notes)?);
            files.extend(side_files::describe(
                &checkpoint.extras,
                shares.ranks,
                notes,
            )?);
            if blueprint.main.is_megatron {
                integrity::renew(&mut files, &blueprint.main.prefix);
            }
            files
        }
        None => {
            let contents = keys::wrapped(checkpoint, &options.wrap)?;
            match lost_groups(checkpoint, &contents) {
                Some(_) if checkpoint.extras.entry("param_groups").is_some() => {
                    return Err(optimizer_refusal(
                        "its param_groups do not name their parameters as its state does",
                    ));
                }
                Some(why) => notes.warn(why),
                None => {}
            }
            report_foreign_losses(checkpoint, options, notes)?;
            contents.describe(shares)?
        }
    };
    if let Some(old) = old_size.filter(|&old| old != shares.ranks) {
        let new = shares.ranks;
        notes.warn(format!(
            "going from {old} ranks to {new}: if all are data-parallel, the global batch becomes {new}/{old} of what it \
             was unless the batch per rank or the accumulation steps change to match; the position in the data is \
             not converted, so samples may be repeated or skipped"
        ));
    }
    Ok(Output { files })
}

fn shares(options: &WriteOptions, ranks: Rank) -> Result<Shares> {
    options.refuse(
        &[
            Setting::Tp,
            Setting::Pp,
            Setting::ZeroStage,
            Setting::DsConfig,
            Setting::ToStrategy,
            Setting::Name,
        ],
        message!(
            "DCP, which loads into any mesh; give {}, or choose another format with {}",
            Setting::WorldSize.to("N"),
            Setting::To
        ),
    )?;
    if !(1..=WORLD_SIZE_LIMIT).contains(&ranks) {
        return Err(Error::invalid(format!(
            "--world-size must be from 1 to {WORLD_SIZE_LIMIT}, not {ranks}"
        )));
    }
    if let Some(rank) = options.rank.filter(|&rank| rank >= ranks) {
        return Err(Error::invalid(format!(
            "--rank {rank} is not among the {ranks} ranks of the result"
        )));
    }
    Ok(Shares {
        ranks,
        file_bytes: options.max_shard_size.unwrap_or(DEFAULT_FILE_BYTES),
    })
}

fn restore(
    checkpoint: &Checkpoint,
    blueprint: &Blueprint,
    shares: Shares,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    if let Some(why) = blueprint.losses.first() {
        return Err(why.clone());
    }
    blueprint
        .advice
        .iter()
        .for_each(|advice| notes.warn(advice));
    let mut files = Vec::new();
    for folder in keys::restored(checkpoint, blueprint)? {
        warn_of_rank_items(
            &folder.items,
            checkpoint.extras.world_size != Some(shares.ranks),
            notes,
        );
        files.extend(folder.describe(shares)?);
    }
    Ok(files)
}

fn restore_siblings(
    blueprint: &Blueprint,
    shares: Shares,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let read = ReadOptions {
        state: blueprint.state,
        ..ReadOptions::default()
    };
    let mut files = Vec::new();
    for sibling in &blueprint.siblings {
        let (checkpoint, blueprint) = read_parts(sibling, None, &read, notes)?;
        if options.has_edits {
            let folder = &blueprint.main.prefix;
            notes.warn(format!(
                "{folder} is resharded as it is: patterns and edits apply to the main model alone"
            ));
        }
        files.extend(restore(&checkpoint, &blueprint, shares, notes)?);
    }
    Ok(files)
}

/// Groups follow a rename, but not an edit that fuses or splits parameters.
fn stale_groups(checkpoint: &Checkpoint) -> Option<String> {
    let name = keys::renamed_within_groups(checkpoint)?;
    Some(format!(
        "the edits make parameters such as {name}, which the optimizer's param_groups do not list"
    ))
}

fn optimizer_refusal(why: &str) -> Error {
    Error::unsupported(format!(
        "cannot carry the optimizer: {why}; give --state model to write the weights alone, or use \
         `reslice convert --to dcp --state all` and set the groups in the job"
    ))
}

fn warn_of_rank_items(items: &[BytesItem], is_resized: bool, notes: &Notes) {
    let is_ranked =
        |item: &&BytesItem| mentions_rank(&item.fqn) || item.fqn.starts_with("rng_state/");
    if let Some(BytesItem { fqn, .. }) = items.iter().find(is_ranked).filter(|_| is_resized) {
        notes.warn(format!(
            "keys that belong to one rank, such as {fqn}, are kept as they are: on another number of ranks, the job \
             may have to leave them out when it loads"
        ));
    }
}

/// Another family's settings and side files mean nothing to a DCP job.
fn report_foreign_losses(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    const NAMED: usize = 12;
    let extras = &checkpoint.extras;
    let entries = extras
        .entries
        .iter()
        .map(|(key, _)| key.as_str())
        .filter(|key| *key != "param_groups");
    let lost: Vec<&str> = entries
        .chain(extras.side_files.iter().map(|file| file.path.as_str()))
        .collect();
    // With the model alone, the rest of the job's state is not expected.
    if lost.is_empty()
        || !(options.best_effort
            || checkpoint
                .entries
                .iter()
                .any(|entry| !entry.role.is_model()))
    {
        return Ok(());
    }
    let more = if lost.len() > NAMED { ", and more" } else { "" };
    let names = lost[..lost.len().min(NAMED)].join(", ");
    let why = format!(
        "DCP has no place for these parts of a {} save: {names}{more}",
        extras.format
    );
    if !options.best_effort {
        return Err(Error::unsupported(why).within("cannot carry all that --state asks for"));
    }
    notes.warn(format!("not carried: {why}"));
    Ok(())
}

fn lost_groups(checkpoint: &Checkpoint, contents: &Contents) -> Option<&'static str> {
    let why = "the source has no param_groups that fit its optimizer state: set them in the job, and load with \
               DefaultLoadPlanner(allow_partial_load=True)";
    let has_optimizer = checkpoint
        .entries
        .iter()
        .any(|entry| entry.role.is_optimizer());
    (has_optimizer && contents.items.is_empty()).then_some(why)
}
