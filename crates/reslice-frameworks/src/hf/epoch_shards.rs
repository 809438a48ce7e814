//! The saves of torchtune before 0.5: shards with no index, whose names end in their epoch.

use std::collections::BTreeMap;

use reslice_conventions::torchtune::EpochShard;
use reslice_core::{Location, Result};
use reslice_discovery::{Folder, Found, Save};

use super::NAME;

/// A save for each epoch, newest first. Each lists all the files that it should have.
pub(super) fn find(folder: &Folder) -> Option<Found> {
    let shards: Vec<_> = folder.files().filter_map(EpochShard::parse).collect();
    // Every epoch has as many shards, so an earlier one shows what an unfinished one lacks.
    let most = shards.iter().map(|shard| shard.number).max()?;
    let by_epoch: BTreeMap<_, _> = shards.iter().map(|shard| (shard.epoch, shard)).collect();
    let root = &folder.location;
    let mut saves = Vec::new();
    for (epoch, shard) in by_epoch.into_iter().rev() {
        let mut save = Save::new(NAME, root, root.join(shard.name_of(1)));
        save.tag = format!("epoch_{epoch}");
        let count = shard.count.unwrap_or(most).max(shard.number);
        for number in 1..=count {
            save.files.push(root.join(shard.name_of(number)));
        }
        saves.push(save);
    }
    Some(Found {
        saves,
        tracker: None,
    })
}

/// The save that `file` is a shard of.
pub(super) fn find_by_file(file: &Location) -> Result<Option<Save>> {
    if EpochShard::parse(&file.name()).is_none() {
        return Ok(None);
    }
    let Some(found) = find(&Folder::list(&file.parent())?) else {
        return Ok(None);
    };
    let has_file = |save: &Save| save.files.iter().any(|it| it.name() == file.name());
    Ok(found.saves.into_iter().find(has_file))
}

/// Whether `save` is one of these.
pub(super) fn is_epoch(save: &Save) -> bool {
    let is_shard = |file: &Location| EpochShard::parse(&file.name()).is_some();
    save.files.first().is_some_and(is_shard)
}
