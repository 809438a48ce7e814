//! The few things that `prune` asks of a store. None of them follows a link.

use std::io::ErrorKind;

use reslice_core::{Error, Location, Optional, Result, Span};
use reslice_store::{Destination, Entry, Kind, Layout, Rename, Staging, StagingOptions, Writer};
use serde::Serialize;

/// How much of a file is copied at a time.
const BLOCK: u64 = 8 << 20;

/// What lies under a folder, by relative path.
#[derive(Default)]
pub(super) struct Tree {
    /// All that is no folder. A link has the size of its target.
    pub(super) files: Vec<Entry>,
    /// Which of the files are links.
    pub(super) links: Vec<String>,
    /// Each after its parent.
    pub(super) folders: Vec<String>,
}

impl Tree {
    /// A folder that cannot be listed counts as a file.
    pub(super) fn read(root: &Location) -> Result<Self> {
        let mut tree = Self::default();
        let mut pending = vec![(String::new(), root.list()?)];
        while let Some((prefix, entries)) = pending.pop() {
            let links = links_in(&root.join(&prefix))?;
            for Entry { name, stat } in entries {
                let is_link = links.binary_search(&name).is_ok();
                let name = format!("{prefix}{name}");
                if is_link {
                    tree.links.push(name.clone());
                } else if stat.is_folder
                    && let Some(inner) = root.join(&name).list().optional()?
                {
                    pending.push((format!("{name}/"), inner));
                    tree.folders.push(name);
                    continue;
                }
                tree.files.push(Entry { name, stat });
            }
        }
        tree.links.sort_unstable();
        Ok(tree)
    }
}

/// The names of the links right in `folder`, sorted.
pub(super) fn links_in(folder: &Location) -> Result<Vec<String>> {
    let Some(Writer::Folders(folders)) = folder.store().writer() else {
        return Ok(Vec::new());
    };
    let children = folders.children(folder.path())?.into_iter();
    let mut links: Vec<_> = children
        .filter(|(_, kind)| *kind == Kind::Link)
        .map(|(name, _)| name.to_string_lossy().into_owned())
        .collect();
    links.sort_unstable();
    Ok(links)
}

pub(super) fn is_link(place: &Location) -> Result<bool> {
    match place.store().writer() {
        Some(Writer::Folders(folders)) => Ok(folders.kind(place.path())? == Some(Kind::Link)),
        _ => Ok(false),
    }
}

/// Whether the way from `base` to the relative `path` leads through a link to a folder.
pub(super) fn is_behind_link(base: &Location, path: &str) -> Result<bool> {
    for (end, _) in path.match_indices('/') {
        if is_link(&base.join(&path[..end]))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes `folder`, if it is there and empty.
pub(super) fn remove_if_empty(folder: &Location) -> Result<()> {
    let Some(Writer::Folders(folders)) = folder.store().writer() else {
        return Ok(());
    };
    let path = folder.path();
    if folders.kind(path)? != Some(Kind::Folder) || !folders.children(path)?.is_empty() {
        return Ok(());
    }
    match folders.remove(path, Kind::Folder) {
        Err(reslice_store::Error::NotFound { .. }) => Ok(()),
        // A mount point stays.
        Err(reslice_store::Error::Io { cause, .. }) if cause.kind() == ErrorKind::ResourceBusy => {
            Ok(())
        }
        result => Ok(result?),
    }
}

/// Whether a note could not be written to `folder` for lack of room.
pub(super) fn is_full(folder: &Location, error: &Error) -> bool {
    if let Error::Store(reslice_store::Error::Io { cause, .. }) = error {
        return matches!(
            cause.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded
        );
    }
    // Staging refuses by itself what will not fit.
    let Some(Writer::Folders(folders)) = folder.store().writer() else {
        return false;
    };
    let free = folders.free_bytes(folder.path());
    free.is_some_and(|bytes| bytes < BLOCK)
}

/// Writes `note` as JSON, whole or not at all.
pub(super) fn write_note(file: &Location, note: &impl Serialize, sync: bool) -> Result<()> {
    let text = serde_json::to_vec(note).map_err(|cause| Error::damaged(file, cause))?;
    write(file, &Span::memory("a note", text), sync)
}

/// Puts the file `new` in the place of `old`, in one step.
pub(super) fn replace(old: &Location, new: &Location, sync: bool) -> Result<()> {
    if let Some(Writer::Folders(folders)) = old.store().writer() {
        return Ok(folders.rename(new.path(), old.path(), Rename::Replace)?);
    }
    write(old, &new.open()?, sync)?;
    Ok(new.remove_file()?)
}

fn write(file: &Location, content: &Span, sync: bool) -> Result<()> {
    let options = StagingOptions {
        force: true,
        sync,
        is_replaceable: |_| false,
    };
    let len = content.len();
    let staging = Staging::begin(file, Layout::File, &[(String::new(), len)], options)?;
    let sink = staging.create("", len)?;
    for start in (0..len).step_by(BLOCK as usize) {
        let block = content.slice(start, BLOCK.min(len - start))?;
        sink.write_at(start, &block.read_all()?)?;
    }
    sink.finish()?;
    Ok(staging.commit(&[])?)
}
