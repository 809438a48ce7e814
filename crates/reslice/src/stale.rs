//! The files of an earlier checkpoint in a folder that workers add to.
//!
//! Left there they would pass for part of the output: `from_pretrained` prefers an old `model.safetensors` to a new index.

use std::collections::HashSet;

use reslice_core::{Error, Location, OutputFile, Result};
use reslice_frameworks::is_checkpoint_file;
use reslice_plan::in_parallel;

use crate::job::Job;

impl Job<'_> {
    /// Those that are to be removed once `files`, the whole output, go to `target`. Without `--force` they are an error.
    ///
    /// Saves in folders of their own, such as another tag, are in nobody's way and do not count.
    pub(crate) fn stale_files<'f>(
        &self,
        files: impl IntoIterator<Item = &'f OutputFile>,
        target: &Location,
    ) -> Result<Vec<Location>> {
        let files = Vec::from_iter(files);
        let options = self.options;
        let has_marker = files
            .iter()
            .any(|file| file.is_marker && file.rank.is_none());
        // These jobs do not know the files of the others.
        let is_partial =
            options.per_file || options.stage.is_some() || (options.rank.is_some() && !has_marker);
        if is_partial || !target.is_folder()? {
            return Ok(Vec::new());
        }
        let paths: HashSet<_> = files.iter().map(|file| file.path.as_str()).collect();
        let folders: HashSet<_> = paths.iter().map(|path| folder_of(path)).collect();
        let mut stale = Vec::new();
        for path in files_among(&paths, target)? {
            if paths.contains(path.as_str()) || !is_checkpoint_file(&path) {
                continue;
            }
            // A folder that is left empty would still count as a rank.
            let (file, is_removable) = (target.join(&path), folders.contains(folder_of(&path)));
            if !(options.force && is_removable) {
                let advice = if is_removable {
                    "use --force to replace it"
                } else {
                    "remove its folder first"
                };
                return Err(Error::invalid(format!(
                    "{file} is part of another checkpoint; {advice}"
                )));
            }
            stale.push(file);
        }
        Ok(stale)
    }
}

/// The files at the top of `target`, in the folders that `paths` lie in, and in those of other ranks.
fn files_among(paths: &HashSet<&str>, target: &Location) -> Result<Vec<String>> {
    let tops: HashSet<_> = paths.iter().map(|path| top_of(path)).collect();
    let has_ranks = tops.iter().any(|top| top.starts_with("rank_"));
    let (mut folders, files): (Vec<_>, Vec<_>) = target
        .list()?
        .into_iter()
        .partition(|entry| entry.stat.is_folder);
    folders.retain(|folder| {
        tops.contains(folder.name.as_str()) || (has_ranks && folder.name.starts_with("rank_"))
    });
    let mut found: Vec<_> = files.into_iter().map(|file| file.name).collect();
    for (folder, within) in folders.iter().zip(in_parallel(&folders, |folder| {
        target.join(&folder.name).walk()
    })) {
        found.extend(
            within?
                .into_iter()
                .map(|file| format!("{}/{}", folder.name, file.name)),
        );
    }
    Ok(found)
}

/// `a` of `a/b/c`.
pub(crate) fn top_of(path: &str) -> &str {
    path.split_once('/').map_or(path, |(top, _)| top)
}

/// `a/b` of `a/b/c`.
fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}
