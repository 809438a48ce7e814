//! Puts a finished folder where another may be, and keeps the files there that are no part of a checkpoint.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::manifest::eviction_order;
use super::renamed::sync;
use super::tree::{self, Tree, under};
use super::work::{EVICTED, FORMER, NEW, READY, Work};
use super::{Manifest, is_staging_name};
use crate::{Error, Folders, Kind, Rename, Result};

/// What the target holds now, by relative path.
#[derive(Default)]
pub(super) struct Former {
    pub(super) displaced: Vec<PathBuf>,
    emptied_folders: Vec<PathBuf>,
    kept: Vec<PathBuf>,
    kept_folders: BTreeSet<PathBuf>,
}

impl Former {
    /// Looks through the target, and refuses it if it may not be replaced.
    pub(super) fn survey(store: &dyn Folders, manifest: &Manifest, target: &Path) -> Result<Self> {
        // The root of a fresh ext4 disk is empty to its user.
        let counts = |name: &str| !is_staging_name(name) && name != "lost+found";
        if !manifest.options.force
            && store
                .children(target)?
                .iter()
                .any(|(name, _)| counts(&name.to_string_lossy()))
        {
            return Err(manifest.exists(""));
        }
        let Tree {
            files,
            mut folders,
            empty,
        } = Tree::read(store, target)?;
        let (displaced, kept): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|path| manifest.displaces(path));
        kept.iter()
            .try_for_each(|path| manifest.check_can_keep(path))?;
        let is_free = |path: &&Path| manifest.check_can_keep(&path.join("*")).is_ok();
        let leaves = kept
            .iter()
            .filter_map(|path| path.parent())
            .chain(empty.iter().map(PathBuf::as_path).filter(is_free));
        let kept_folders: BTreeSet<_> = leaves
            .flat_map(Path::ancestors)
            .chain([Path::new("")])
            .map(Path::to_owned)
            .collect();
        folders.retain(|folder| !kept_folders.contains(folder));
        Ok(Self {
            displaced,
            emptied_folders: folders,
            kept,
            kept_folders,
        })
    }
}

pub(super) fn commit(
    work: &mut Work,
    manifest: &Manifest,
    target: &Path,
    markers: &[&str],
) -> Result<()> {
    work.take_turn()?;
    let store = &*work.store;
    if !work.is_inside_target() {
        match store.rename(&work.join(NEW), target, Rename::NoReplace) {
            Err(Error::Exists { .. }) => {}
            // overlayfs without extended attributes moves no folder into one that comes from a lower layer.
            Err(error) if error.is(ErrorKind::CrossesDevices) => {
                if store.create_folder(target)? {
                    manifest.keep_private(store, target)?;
                }
            }
            result => return result,
        }
    }
    if store.kind(target)? != Some(Kind::Folder) {
        return Err(manifest.file_in_the_way(""));
    }
    let former = Former::survey(store, manifest, target)?;
    if !work.is_inside_target() && link_kept(work, manifest, target, &former)? {
        match swap(work, manifest, target) {
            // overlayfs does not move a folder that comes from a lower layer, such as a container's image.
            Err(error) if error.is(ErrorKind::CrossesDevices) => unlink_kept(work, &former.kept)?,
            result => return result,
        }
    }
    file_by_file(work, manifest, target, former, markers)
}

/// Gives each kept file a second name in the new folder, so that it is never absent. `false` if that cannot be done.
fn link_kept(work: &Work, manifest: &Manifest, target: &Path, former: &Former) -> Result<bool> {
    let store = &*work.store;
    let new = work.join(NEW);
    former
        .kept_folders
        .iter()
        .try_for_each(|folder| store.create_folder(&under(&new, folder)).map(drop))?;
    for (linked, path) in former.kept.iter().enumerate() {
        if store.link(&target.join(path), &new.join(path)).is_err() {
            unlink_kept(work, &former.kept[..linked])?;
            return Ok(false);
        }
    }
    for folder in &former.kept_folders {
        store.copy_permissions(&under(target, folder), &under(&new, folder));
    }
    sync(
        store,
        manifest,
        former.kept_folders.iter().map(|folder| under(&new, folder)),
    )?;
    Ok(true)
}

fn unlink_kept(work: &Work, linked: &[PathBuf]) -> Result<()> {
    linked
        .iter()
        .try_for_each(|path| work.store.remove(&work.join(NEW).join(path), Kind::File))
}

fn swap(work: &Work, manifest: &Manifest, target: &Path) -> Result<()> {
    let store = &*work.store;
    let new = work.join(NEW);
    let former = match store.rename(&new, target, Rename::Exchange) {
        Err(error) if error.is(ErrorKind::Unsupported) => {
            store.rename(target, &work.join(FORMER), Rename::NoReplace)?;
            store.rename(&new, target, Rename::NoReplace)?;
            work.join(FORMER)
        }
        result => result.map(|()| new)?,
    };
    // Someone may have added a file since the survey.
    tree::move_files(store, &former, target, |path| !manifest.displaces(path))
}

/// For a folder that has to stay. All old files leave before a new one comes, so the two never mix.
fn file_by_file(
    work: &Work,
    manifest: &Manifest,
    target: &Path,
    mut former: Former,
    markers: &[&str],
) -> Result<()> {
    let store = &*work.store;
    former
        .displaced
        .sort_by_cached_key(|path| eviction_order(path, markers));
    former
        .displaced
        .iter()
        .try_for_each(|path| tree::move_file(store, target, &work.join(EVICTED), path))?;
    remove_if_empty(
        store,
        former
            .emptied_folders
            .iter()
            .map(|folder| target.join(folder)),
    );
    store.rename(&work.join(NEW), &work.join(READY), Rename::NoReplace)?;
    let mut placed = Vec::new();
    let result = move_in(work, manifest, target, markers, &mut placed);
    if result.is_err() {
        for path in placed.iter().rev() {
            store.rename(
                &target.join(path),
                &work.join(READY).join(path),
                Rename::NoReplace,
            )?;
        }
        let made = manifest
            .folders
            .iter()
            .filter(|folder| !former.kept_folders.contains(Path::new(folder)));
        remove_if_empty(store, made.map(|folder| target.join(folder)));
        // Dropping the work folder now brings the evicted files back.
        store.rename(&work.join(READY), &work.join(NEW), Rename::NoReplace)?;
    }
    result
}

fn move_in(
    work: &Work,
    manifest: &Manifest,
    target: &Path,
    markers: &[&str],
    placed: &mut Vec<PathBuf>,
) -> Result<()> {
    for folder in manifest.folders.iter().map(|folder| target.join(folder)) {
        if work.store.create_folder(&folder)? {
            manifest.keep_private(&*work.store, &folder)?;
        }
    }
    let (files, markers) = manifest.split(markers);
    for paths in [files, markers] {
        for path in paths.into_iter().map(Path::new) {
            tree::move_file(&*work.store, &work.join(READY), target, path)?;
            placed.push(path.to_owned());
        }
        let folders = manifest.folders.iter().map(|folder| target.join(folder));
        sync(&*work.store, manifest, folders.chain([target.to_owned()]))?;
    }
    Ok(())
}

fn remove_if_empty(store: &dyn Folders, parents_first: impl DoubleEndedIterator<Item = PathBuf>) {
    for folder in parents_first.rev() {
        let _ = store.remove(&folder, Kind::Folder);
    }
}
