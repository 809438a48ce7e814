//! The `fsdp` writer: verl's files for each rank.
//!
//! A DTensor's pickle is tied to one version of torch, so none is made from nothing. Each is that of a real save, with
//! another local tensor in it: a template's in [`like`], and the source's own in [`resize`].

mod flat;
pub(super) mod like;
mod mesh;
mod nodes;
mod resize;
mod side_files;

use reslice_core::{Checkpoint, Error, Notes, Output, Rank, Result, Setting, message};
use reslice_discovery::Folder;

use super::NAME;
use super::files::{RankFiles, Scheme};
use crate::common::distributed::Form;
use crate::{WriteOptions, Writer};

/// The most ranks that a result is cut for. Each rank's file lists them all.
const WORLD_SIZE_LIMIT: Rank = 1 << 14;

pub(super) const WRITER: Writer = Writer {
    reshard: Some(reshard),
    ..Writer::named(NAME)
};

/// A verl save for another number of ranks, with all of its roles.
fn reshard(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let extras = &checkpoint.extras;
    let save = options.source.as_ref().filter(|save| save.family == NAME);
    let Some((save, nesting)) = save.zip(extras.nesting.as_ref()) else {
        return Err(needs_template());
    };
    let main = super::rank_files(save)?;
    if !matches!(main.scheme, Scheme::Verl(_)) {
        return Err(needs_template());
    }
    let ranks = options.world_size.unwrap_or(main.world_size);
    check_options(options, ranks)?;
    if let Some(why) = &nesting.listing_error {
        return Err(why.clone().within("the save's other files"));
    }

    let old_ranks = main.world_size;
    let mut roles = vec![(nesting.main_folder.prefix.as_str(), main)];
    for (prefix, location) in &nesting.other_folders {
        let folder = Folder::list(location)?;
        if Form::of(&folder) != Some(Form::RankFiles) {
            return Err(only_as_dcp(format!("{location} has no rank files")));
        }
        roles.push((prefix, RankFiles::list(&folder)?));
    }
    let mut files = Vec::new();
    for (prefix, role) in roles {
        let job = resize::Job {
            prefix,
            state: nesting.state,
            ranks,
            only_rank: options.rank,
        };
        files.extend(resize::describe(role, &job, notes)?);
    }
    files.extend(side_files::resized(extras, ranks, notes)?);
    if ranks != old_ranks {
        notes.warn(format!(
            "going from {old_ranks} ranks to {ranks}: verl's batch sizes are global, and must be divisible by the new \
             number of data-parallel ranks"
        ));
    }
    Ok(Output { files })
}

fn check_options(options: &WriteOptions, ranks: Rank) -> Result<()> {
    options.refuse(WriteOptions::BEYOND_WORLD_SIZE, "verl's FSDP files")?;
    if options.has_edits {
        return Err(only_as_dcp(
            "verl's files keep every tensor, under its name and in its dtype, so patterns and edits do not apply",
        ));
    }
    options.check_ranks(ranks, WORLD_SIZE_LIMIT)
}

fn needs_template() -> Error {
    Error::unsupported(message!(
        "only a verl save shows how its torch pickles a shard; give one save of the verl job as {}, and leave {} and \
         the layout out",
        Setting::Like,
        Setting::To
    ))
}

/// The refusal of what DCP can hold, and rank files cannot.
fn only_as_dcp(why: impl std::fmt::Display) -> Error {
    Error::unsupported(message!("{why}; {} writes DCP", Setting::To.to("dcp")))
}
