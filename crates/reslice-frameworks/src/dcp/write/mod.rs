//! The `dcp` writer.

pub(super) mod like;
mod losses;
mod restored;
mod wrapped;

use reslice_core::{
    Checkpoint, Entry, Error, KeyStyle, Nesting, Notes, Output, OutputFile, Rank, Result, Role,
    Setting, message,
};

use super::integrity;
use crate::WriteOptions;
use crate::common::dcp_folder::Shares;
use crate::common::distributed::{read_other_folder, side_files};
use wrapped::{Groups, Wrapped};

/// The most ranks that a result is cut for.
const WORLD_SIZE_LIMIT: Rank = 1 << 17;

/// One folder, whose keys are the entries' names under the keys of [`WriteOptions::wrap`].
pub(super) fn convert(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let shares = shares(options, options.world_size.unwrap_or(1))?;
    let mut folder = Wrapped::new(checkpoint, &options.wrap);
    if has_optimizer(checkpoint) && folder.add_groups(notes)? != Groups::Written {
        losses::lose_groups(notes);
    }
    if has_more_than_the_model(checkpoint) {
        folder.add_run(notes)?;
        losses::lose_the_rest(&checkpoint.extras, notes);
    }
    let files = folder.contents.describe(shares)?;
    Ok(Output { files })
}

/// All that a job resumes from, cut for another number of ranks.
pub(super) fn reshard(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let old_size = checkpoint.extras.world_size;
    let shares = shares(options, options.world_size.or(old_size).unwrap_or(1))?;
    let files = match &checkpoint.extras.nesting {
        Some(nesting) => with_own_keys(checkpoint, nesting, shares, options, notes)?,
        None => with_new_keys(checkpoint, shares, options, notes)?,
    };
    let new = shares.ranks;
    if let Some(old) = old_size.filter(|&old| old != new) {
        notes.warn(format!(
            "going from {old} ranks to {new}: if all are data-parallel, the global batch becomes {new}/{old} of what it \
             was unless the batch per rank or the accumulation steps change to match; the position in the data is \
             not converted, so samples may be repeated or skipped"
        ));
    }
    Ok(Output { files })
}

fn shares(options: &WriteOptions, ranks: Rank) -> Result<Shares> {
    let why = message!(
        "DCP, which loads into any mesh; give {}, or choose another format with {}",
        Setting::WorldSize.to("N"),
        Setting::To
    );
    options.refuse(WriteOptions::BEYOND_WORLD_SIZE, why)?;
    options.check_ranks(ranks, WORLD_SIZE_LIMIT)?;
    Ok(Shares::new(ranks, options.max_shard_size))
}

/// For a DCP or FSDP source: its folders, keys and side files.
fn with_own_keys(
    checkpoint: &Checkpoint,
    nesting: &Nesting,
    shares: Shares,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    if !options.wrap.is_empty() {
        return Err(Error::invalid(message!(
            "reshard keeps the keys of the source; to nest the model under others, use convert with {} {}",
            Setting::To.to(super::NAME),
            Setting::Wrap.to("KEY")
        )));
    }
    if let Some(why) = &nesting.listing_error {
        return Err(why.clone().within("the save's other files"));
    }
    if nesting.has_step_only_in_name && has_more_than_the_model(checkpoint) {
        losses::lose_named_step(&checkpoint.extras, notes);
    }
    let mut files = restore(checkpoint, shares, notes)?;
    for (prefix, location) in &nesting.other_folders {
        let other = read_other_folder(prefix, location, nesting.state, notes)?;
        if options.has_edits {
            notes.warn(format!(
                "{prefix} is resharded as it is: patterns and edits apply to the main model alone"
            ));
        }
        files.extend(restore(&other, shares, notes)?);
    }
    files.extend(side_files::describe(
        &checkpoint.extras,
        shares.ranks,
        notes,
    )?);
    if nesting.style == KeyStyle::Megatron {
        integrity::renew(&mut files, &nesting.main_folder.prefix);
    }
    Ok(files)
}

/// The folders of one model and its optimizer.
fn restore(checkpoint: &Checkpoint, shares: Shares, notes: &Notes) -> Result<Vec<OutputFile>> {
    let nesting = checkpoint.extras.nesting.clone().unwrap_or_default();
    for advice in &nesting.loader_advice {
        notes.warn(advice);
    }
    let mut files = Vec::new();
    for folder in restored::folders(checkpoint, &nesting)? {
        if checkpoint.extras.world_size != Some(shares.ranks) {
            losses::warn_of_rank_keys(&folder.values, notes);
        }
        files.extend(folder.describe(shares)?);
    }
    Ok(files)
}

/// For another family's save: one folder, written from its `Training`.
fn with_new_keys(
    checkpoint: &Checkpoint,
    shares: Shares,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Vec<OutputFile>> {
    let mut folder = Wrapped::new(checkpoint, &options.wrap);
    if has_optimizer(checkpoint) {
        match folder.add_groups(notes)? {
            Groups::Written => {}
            Groups::Unknown => losses::lose_groups(notes),
            Groups::Mismatched => {
                return Err(optimizer_refusal(
                    "its param_groups do not name their parameters as its state does",
                ));
            }
        }
    }
    // Whoever asks for the model alone does not expect the rest of the job's state.
    if options.best_effort || has_more_than_the_model(checkpoint) {
        folder.add_run(notes)?;
        losses::lose_the_rest(&checkpoint.extras, notes);
    }
    folder.contents.describe(shares)
}

fn has_optimizer(checkpoint: &Checkpoint) -> bool {
    checkpoint
        .entries
        .iter()
        .any(|entry| entry.role.is_optimizer())
}

fn has_more_than_the_model(checkpoint: &Checkpoint) -> bool {
    checkpoint
        .entries
        .iter()
        .any(|entry| !entry.role.is_model())
}

fn optimizer_refusal(why: &str) -> Error {
    Error::unsupported(message!(
        "cannot carry the optimizer: {why}; give {} to write the weights alone, or use convert with {} {} and set the \
         groups in the job",
        Setting::State.to("model"),
        Setting::To.to(super::NAME),
        Setting::State.to("all")
    ))
}

/// The parameter and key in the name of optimizer state, unless a rename has parted the name from them.
fn named_state(entry: &Entry) -> Option<(&str, &str)> {
    let Role::State { of, key } = &entry.role else {
        return None;
    };
    let parameter = entry
        .name
        .strip_prefix("optimizer.")?
        .strip_suffix(key)?
        .strip_suffix('.')?;
    // Once names are flattened, the state of the weight `model.P` is still called `optimizer.P.K`.
    let wrapper = of.strip_suffix(parameter)?;
    if !wrapper.is_empty() && !wrapper.ends_with('.') {
        return None;
    }
    Some((parameter, key))
}

/// The key, within the optimizer's state dict, of a tensor whose parameter is not known by name.
fn key_within_optimizer(entry: &Entry) -> String {
    match entry.name.strip_prefix("optimizer.") {
        Some(rest) if rest.starts_with(|first: char| first.is_ascii_digit()) => {
            format!("state.{rest}")
        }
        Some(rest) => rest.into(),
        None => entry.name.clone(),
    }
}
