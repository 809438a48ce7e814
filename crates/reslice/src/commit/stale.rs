//! The files of an earlier checkpoint in a folder that workers add to.
//!
//! Left there they would pass for part of the output: `from_pretrained` prefers an old `model.safetensors` to a new index.

use std::collections::HashSet;

use reslice_core::{Error, Location, OutputFile, Result, Setting, message};
use reslice_frameworks::{is_checkpoint_file, is_rank_folder};
use reslice_plan::in_parallel;

use super::Target;

/// Those that are to be removed once `files`, the whole output, go to `target`. Unless it is forced, they are an error.
///
/// Saves in folders of their own, such as another tag, are in nobody's way and do not count.
pub(crate) fn stale_files<'f>(
    target: Target,
    files: impl IntoIterator<Item = &'f OutputFile>,
) -> Result<Vec<Location>> {
    let files = Vec::from_iter(files);
    let share = target.request.share;
    let has_marker = files
        .iter()
        .any(|file| file.is_marker && file.rank.is_none());
    // These jobs do not know the files of the others.
    let is_partial =
        share.per_file || share.stage.is_some() || (share.rank.is_some() && !has_marker);
    if is_partial || !target.location.is_folder()? {
        return Ok(Vec::new());
    }
    let paths: HashSet<_> = files.iter().map(|file| file.path.as_str()).collect();
    let folders: HashSet<_> = paths.iter().map(|path| folder_of(path)).collect();
    let mut stale = Vec::new();
    for path in files_among(&paths, target.location)? {
        if paths.contains(path.as_str()) || !is_checkpoint_file(&path) {
            continue;
        }
        let file = target.location.join(&path);
        // A folder that is left empty would still count as a rank.
        if !folders.contains(folder_of(&path)) {
            return Err(Error::invalid(format!(
                "{file} is part of another checkpoint; remove its folder first"
            )));
        }
        if !target.request.force {
            return Err(Error::invalid(message!(
                "{file} is part of another checkpoint; use {} to replace it",
                Setting::Force
            )));
        }
        stale.push(file);
    }
    Ok(stale)
}

/// The files at the top of `target`, in the folders that `paths` lie in, and in those of other ranks.
fn files_among(paths: &HashSet<&str>, target: &Location) -> Result<Vec<String>> {
    let tops: HashSet<_> = paths.iter().map(|path| top_of(path)).collect();
    let has_ranks = tops.iter().any(|top| is_rank_folder(top));
    let mut found = Vec::new();
    let mut folders = Vec::new();
    for entry in target.list()? {
        let name = entry.name;
        if !entry.stat.is_folder {
            found.push(name);
        } else if tops.contains(name.as_str()) || (has_ranks && is_rank_folder(&name)) {
            folders.push(name);
        }
    }
    let listings = in_parallel(&folders, |folder| target.join(folder).walk());
    for (folder, files) in folders.iter().zip(listings) {
        found.extend(files?.iter().map(|file| format!("{folder}/{}", file.name)));
    }
    Ok(found)
}

/// `a` of `a/b/c`.
pub(super) fn top_of(path: &str) -> &str {
    path.split_once('/').map_or(path, |(top, _)| top)
}

/// `a/b` of `a/b/c`.
fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}
