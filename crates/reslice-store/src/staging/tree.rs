//! Whole trees of files, walked without following links.

use std::path::{Path, PathBuf};

use super::is_staging_name;
use crate::{Error, Folders, Kind, Rename, Result};

/// What lies under a folder, by relative path. Work folders are left out.
#[derive(Default)]
pub(super) struct Tree {
    /// All that is not a folder.
    pub(super) files: Vec<PathBuf>,
    /// Each after its parent.
    pub(super) folders: Vec<PathBuf>,
    /// The folders that hold nothing.
    pub(super) empty: Vec<PathBuf>,
}

impl Tree {
    pub(super) fn read(store: &dyn Folders, root: &Path) -> Result<Self> {
        let mut tree = Self::default();
        let mut pending = vec![PathBuf::new()];
        while let Some(folder) = pending.pop() {
            let is_root = folder.as_os_str().is_empty();
            let children = match store.children(&under(root, &folder)) {
                // Such as `lost+found`. It counts as a file, and so is kept as it is.
                Err(error) if !is_root && error.is(std::io::ErrorKind::PermissionDenied) => {
                    tree.files.push(folder);
                    continue;
                }
                children => children?,
            };
            if !is_root {
                tree.empty
                    .extend(children.is_empty().then(|| folder.clone()));
                tree.folders.push(folder.clone());
            }
            for (name, kind) in children
                .into_iter()
                .filter(|(name, _)| !is_staging_name(&name.to_string_lossy()))
            {
                if kind == Kind::Folder {
                    &mut pending
                } else {
                    &mut tree.files
                }
                .push(folder.join(name));
            }
        }
        Ok(tree)
    }
}

/// Like `join`, but an empty path adds no slash.
pub(super) fn under(root: &Path, relative: impl AsRef<Path>) -> PathBuf {
    root.components()
        .chain(relative.as_ref().components())
        .collect()
}

/// Makes `folder` and its missing parents, and adds to `made` those that are new.
pub(super) fn create_folders(
    store: &dyn Folders,
    folder: &Path,
    made: &mut Vec<PathBuf>,
) -> Result<()> {
    let is_new = match (store.create_folder(folder), folder.parent()) {
        (Err(Error::NotFound { .. }), Some(parent)) => {
            create_folders(store, parent, made)?;
            store.create_folder(folder)?
        }
        (result, _) => result?,
    };
    made.extend(is_new.then(|| folder.to_owned()));
    Ok(())
}

/// Moves the file at `path` from one tree to the same place in another. It replaces nothing.
pub(super) fn move_file(store: &dyn Folders, from: &Path, to: &Path, path: &Path) -> Result<()> {
    let from = from.join(path);
    let to = to.join(path);
    match (store.rename(&from, &to, Rename::NoReplace), to.parent()) {
        (Err(Error::NotFound { .. }), Some(parent)) => {
            create_folders(store, parent, &mut Vec::new())?;
            store.rename(&from, &to, Rename::NoReplace)
        }
        (result, _) => result,
    }
}

/// Moves the files that `wanted` picks and `to` lacks, the deepest first, since markers lie at the top.
pub(super) fn move_files(
    store: &dyn Folders,
    from: &Path,
    to: &Path,
    wanted: impl Fn(&Path) -> bool,
) -> Result<()> {
    let mut files = Tree::read(store, from)?.files;
    files.sort_by_cached_key(|path| super::manifest::eviction_order(path, &[]));
    files
        .iter()
        .rev()
        .filter(|path| wanted(path))
        .try_for_each(|path| match move_file(store, from, to, path) {
            Err(Error::Exists { .. }) => Ok(()),
            result => result,
        })
}

pub(super) fn remove_all(store: &dyn Folders, path: &Path, kind: Kind) -> Result<()> {
    if kind == Kind::Folder {
        store
            .children(path)?
            .into_iter()
            .try_for_each(|(name, kind)| remove_all(store, &path.join(name), kind))?;
    }
    store.remove(path, kind)
}
