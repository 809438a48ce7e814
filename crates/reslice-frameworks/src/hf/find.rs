//! Which folders are saves, and in what order.

use std::cmp::Reverse;

use reslice_core::{Location, Result};
use reslice_discovery::{Folder, Found, Save, Tracker};

use super::weights::{has_weights, is_index, is_weight_file};
use super::{NAME, components, epoch_shards, trainer};
use crate::common::trainer_files;

pub(super) fn find(folder: &Folder) -> Result<Option<Found>> {
    if let Some(save) = save_in(folder, &folder.location)? {
        return Ok(Some(save.into()));
    }
    if folder.entry("blobs").is_some()
        && let Some(snapshots) = folder.subfolder("snapshots")?
    {
        return find_in_hub_cache(&folder.location, &snapshots);
    }
    Ok(epoch_shards::find(folder))
}

/// A model's snapshots, newest first, of which `refs/main` names one.
fn find_in_hub_cache(model: &Location, snapshots: &Folder) -> Result<Option<Found>> {
    let mut saves = Vec::new();
    for name in snapshots.folders() {
        let snapshot = Folder::list(&snapshots.location.join(name))?;
        saves.extend(save_in(&snapshot, &snapshots.location)?);
    }
    if saves.is_empty() {
        return Ok(None);
    }
    saves.sort_by_key(|save| Reverse(save.modified));
    let file = model.join("refs/main");
    let tracker = if file.is_file()? {
        Some(Tracker {
            tag: file.read_text()?.trim().into(),
            file,
        })
    } else {
        None
    };
    Ok(Some(Found { saves, tracker }))
}

/// A weights file or an index stands for its folder, but is read in place of the weights that the folder would give.
pub(super) fn find_by_file(file: &Location) -> Option<Save> {
    let name = file.name();
    if !is_weight_file(&name) && !is_index(&name) {
        return None;
    }
    let mut save = Save::new(NAME, &file.parent(), file.parent());
    save.files = vec![file.clone()];
    Some(save)
}

/// The save that `folder` is, also if only what is written beside the weights shows that it was meant as one.
fn save_in(folder: &Folder, root: &Location) -> Result<Option<Save>> {
    let has_sign = folder.files().any(|name| trainer::SIGNS.contains(&name));
    if !has_sign && !has_weights(folder) && components::model_folder(folder)?.is_none() {
        return Ok(None);
    }
    let mut save = Save::new(NAME, root, folder.location.clone());
    save.step = trainer_files::recorded_step(folder)?;
    save.modified = folder
        .entries
        .iter()
        .filter_map(|entry| entry.stat.modified)
        .max();
    Ok(Some(save))
}
