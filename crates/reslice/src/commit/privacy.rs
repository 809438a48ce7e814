//! Finds the files whose permissions an output has to stay within.

use reslice_core::{Location, Optional, Result, Segment};
use reslice_discovery::Save;
use reslice_frameworks::is_checkpoint_file;
use reslice_plan::Plan;
use reslice_store::Privacy;

use super::Target;

/// The limits within which what `plan` makes of `saves` may be written to `target`.
pub(super) fn limits(target: Target, saves: &[Save], plan: &Plan) -> Result<Privacy> {
    let request = target.request;
    let mut files: Vec<_> = plan
        .sources()
        .iter()
        .filter_map(|source| source.location())
        .collect();
    let mut folders: Vec<_> = request.assets.iter().cloned().collect();
    for save in saves {
        if !has_permissions(&save.path)? {
            continue;
        }
        files.extend(files_of(save)?);
        if save.path.is_folder()? {
            folders.push(save.path.clone());
            folders.push(save.path.join("huggingface"));
        }
        folders.push(save.root.clone());
        folders.push(save.root.parent());
    }
    // A config or a tracker is edited in memory, so no plan shows that it is read.
    for planned in &plan.files {
        let file = &planned.file;
        if file.path.is_empty() || !matches!(file.segments[..], [Segment::Literal(_)]) {
            continue;
        }
        for folder in &folders {
            let namesake = folder.join(&file.path);
            if has_permissions(&namesake)? {
                files.push(namesake);
            }
        }
    }
    files.extend(request.ds_config.clone());
    // An earlier output's shards may have other names than ours.
    let place = target.location;
    if request.force && !request.share.per_file && has_permissions(place)? && place.is_folder()? {
        files.extend(checkpoint_files_in(place)?);
    }
    let mut privacy = Privacy::default();
    privacy.add(&files, place)?;
    Ok(privacy)
}

/// The save's own path, and its files as far as they are known without reading it.
pub(crate) fn files_of(save: &Save) -> Result<Vec<Location>> {
    let mut files = vec![save.path.clone()];
    files.extend(save.files.iter().cloned());
    if save.files.is_empty() && save.path.is_folder()? {
        for file in save.path.walk()? {
            if is_checkpoint_file(&file.name) {
                files.push(save.path.join(file.name));
            }
        }
    }
    Ok(files)
}

fn checkpoint_files_in(folder: &Location) -> Result<Vec<Location>> {
    let mut entries = folder.list()?;
    entries.retain(|entry| is_checkpoint_file(&entry.name));
    Ok(entries
        .iter()
        .map(|entry| folder.join(&entry.name))
        .collect())
}

fn has_permissions(place: &Location) -> Result<bool> {
    let permissions = place.store().permissions(place.path()).optional()?;
    Ok(permissions.flatten().is_some())
}
