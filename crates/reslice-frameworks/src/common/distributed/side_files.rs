//! The side files of a resharded save.

use reslice_conventions::verl::FSDP_CONFIG;
use reslice_core::{Extras, Notes, OutputFile, Rank, Result, SideFile};

use crate::common::per_rank::{Sorted, mentions_rank};
use crate::common::support::{carry, read_json};

/// Copies of a save's side files for a job of `ranks` ranks.
pub(crate) fn describe(extras: &Extras, ranks: Rank, notes: &Notes) -> Result<Vec<OutputFile>> {
    let sorted = Sorted::of_ranks(&extras.side_files, extras.world_size);
    let mut described = sorted
        .shared
        .iter()
        .map(|file| shared(file, ranks))
        .collect::<Result<Vec<_>>>()?;
    if let Some(file) = sorted
        .shared
        .iter()
        .find(|file| mentions_rank(&file.location.name()))
    {
        notes.warn(format!(
            "files such as {} seem to belong to one rank, and are copied as they are",
            file.path
        ));
    }
    described.extend(sorted.describe_for(ranks, notes)?);
    Ok(described)
}

fn shared(file: &SideFile, ranks: Rank) -> Result<OutputFile> {
    if file.location.name() != FSDP_CONFIG {
        return carry(file);
    }
    let mut config: serde_json::Value = read_json(&file.location)?;
    if let Some(world_size) = config.get_mut("world_size") {
        *world_size = ranks.into();
    }
    Ok(OutputFile::literal(&file.path, format!("{config:#}\n")))
}
