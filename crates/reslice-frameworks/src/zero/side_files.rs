//! The files that a trainer keeps with DeepSpeed's.

use reslice_conventions::hf_trainer::{TRAINER_ARGUMENTS, TRAINER_STATE};
use reslice_core::{Error, Location, Optional, Result, SideFile};
use reslice_discovery::{Folder, Save, StepName};

use super::files::{Name, UNIVERSAL_FOLDER};
use super::find::{LATEST, LATEST_UNIVERSAL, UNIVERSAL_SUFFIX, list_tag, step_in};
use super::opened::Opened;
use crate::common::support::in_parallel;
use crate::common::trainer_files::check_progress;

/// The files that belong to the save but are not DeepSpeed's, by their paths from its root.
pub(super) fn of(run: &Opened, save: &Save) -> Result<Vec<SideFile>> {
    let tag = save.path.name();
    let mut paths = Vec::new();
    for entry in &run.files.folder.entries {
        if !entry.stat.is_folder {
            if Name::parse(&entry.name).is_none() {
                paths.push(format!("{tag}/{}", entry.name));
            }
        } else if entry.name != UNIVERSAL_FOLDER {
            let inner = save.path.join(&entry.name).walk()?;
            paths.extend(
                inner
                    .iter()
                    .map(|file| format!("{tag}/{}/{}", entry.name, file.name)),
            );
        }
    }
    let root = save.path.parent();
    // A root that may not be listed shows no sign of belonging to this save.
    if !is_shared(&root, &tag)?
        && let Some(folder) = Folder::list(&root).optional()?
    {
        paths.extend(files_beside(&folder, &tag)?);
    }
    // What starts with a dot may be an unfinished output.
    paths.retain(|path| {
        !path
            .split('/')
            .skip(usize::from(path.starts_with(&tag)))
            .any(|part| part.starts_with('.'))
    });
    Ok(paths
        .into_iter()
        .map(|path| SideFile {
            location: root.join(&path),
            path,
        })
        .collect())
}

/// What keeps Hugging Face's Trainer from resuming, if it made this save.
pub(super) fn check(save: &Save) -> Vec<Error> {
    match trainers_folder(&save.path.parent()) {
        Ok(Some(root)) => {
            let is_mid_run = StepName::parse(&root.location.name()).is_some();
            check_progress(&root, is_mid_run)
        }
        Ok(None) => Vec::new(),
        Err(outage) => vec![outage],
    }
}

/// Lists `root` only if it is Trainer's: any other may hold thousands of tags, each of which is checked.
fn trainers_folder(root: &Location) -> Result<Option<Folder>> {
    if root.join(TRAINER_ARGUMENTS).is_file().optional()? != Some(true) {
        return Ok(None);
    }
    Folder::list(root).optional()
}

/// Whether `root` is shown, without a listing, to hold other saves than `tag` and so to have no files of this one.
fn is_shared(root: &Location, tag: &str) -> Result<bool> {
    let has = |name: &str| root.join(name).is_file().optional();
    if has(TRAINER_STATE)? == Some(true) {
        return Ok(false);
    }
    let Some(text) = root.join(LATEST).read_text().optional()? else {
        return Ok(has(LATEST)? == Some(false) && has(LATEST_UNIVERSAL)? == Some(false));
    };
    let tracked = text.trim();
    if step_in(tracked).is_none() || is_twin(tracked, tag) {
        return Ok(false);
    }
    Ok(root.join(tracked).is_folder().optional()? == Some(true))
}

/// A trainer makes a root for each save, and keeps its own state there. A root of many tags belongs to none of them.
fn files_beside(root: &Folder, tag: &str) -> Result<Vec<String>> {
    let is_trainer = root.has_file(TRAINER_STATE);
    let folders: Vec<_> = root.folders().filter(|name| *name != tag).collect();
    if !(is_trainer || root.has_file(LATEST) || root.has_file(LATEST_UNIVERSAL)) {
        return Ok(Vec::new());
    }
    let holds_tag = in_parallel(&folders, |name| {
        Ok(step_in(name).is_some() || list_tag(root, name)?.is_some())
    });
    let holds_tag = holds_tag.into_iter().collect::<Result<Vec<bool>>>()?;
    if !is_trainer
        && folders
            .iter()
            .zip(&holds_tag)
            .any(|(name, &holds)| holds && !is_twin(name, tag))
    {
        return Ok(Vec::new());
    }
    let is_kept = |name: &&str| ![LATEST, LATEST_UNIVERSAL, "converted.ckpt"].contains(name);
    let mut paths: Vec<_> = root.files().filter(is_kept).map(str::to_owned).collect();
    for (name, holds_tag) in folders.iter().zip(holds_tag) {
        if !is_trainer || holds_tag || name.starts_with("checkpoint-") {
            continue;
        }
        let inner = root.location.join(name).walk()?;
        if !inner.iter().any(|file| file.name == LATEST) {
            paths.extend(inner.iter().map(|file| format!("{name}/{}", file.name)));
        }
    }
    Ok(paths)
}

/// Whether one tag is the other's Universal checkpoint.
fn is_twin(a: &str, b: &str) -> bool {
    a.trim_end_matches(UNIVERSAL_SUFFIX) == b.trim_end_matches(UNIVERSAL_SUFFIX)
}
