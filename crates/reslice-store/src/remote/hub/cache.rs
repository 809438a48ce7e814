//! A model's folder in huggingface_hub's cache, which is only read.
//!
//! `refs/BRANCH` holds a commit, `snapshots/COMMIT/PATH` is a link to `blobs/HASH` for each file that was downloaded,
//! and `trees/COMMIT.json` may list all that the commit has (`file_download.py` and `_tree_cache.py`, version 2.8).

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::address::{Address, is_commit, is_hash};
use super::listing::{File, Listing};
use crate::{Error, Location, Result};

pub(super) struct Cache {
    model: Location,
}

#[derive(Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, File>,
}

impl Cache {
    pub(super) fn new(folder: &Path, address: &Address) -> Self {
        let name = format!("models--{}", address.model.replace('/', "--"));
        Self {
            model: Location::local(folder.join(name)),
        }
    }

    pub(super) fn folder(&self) -> Location {
        self.model.parent()
    }

    /// The commit that `revision` stood for at the last download, if there was one.
    pub(super) fn commit(&self, revision: &str) -> Result<Option<String>> {
        let mut commit = revision.to_owned();
        let reference = self.model.join("refs").join(revision);
        if !is_commit(revision) && reference.is_file()? {
            commit = reference.read_text()?.trim().into();
        }
        let is_cached = is_commit(&commit) && self.snapshot(&commit).is_folder()?;
        Ok(is_cached.then_some(commit))
    }

    /// All files of the commit, downloaded or not. As in huggingface_hub, a damaged record counts as none.
    pub(super) fn recorded_listing(&self, commit: &str) -> Option<Listing> {
        let record = self.model.join(format!("trees/{commit}.json"));
        let tree: Tree = serde_json::from_str(&record.read_text().ok()?).ok()?;
        let mut listing = Listing::default();
        for (path, file) in tree.files {
            listing.add(path, file).ok()?;
        }
        (tree.format_version == 1).then_some(listing)
    }

    /// The files of the commit that were downloaded, which need not be all.
    pub(super) fn downloaded_files(&self, commit: &str) -> Result<Listing> {
        let snapshot = self.snapshot(commit);
        let mut listing = Listing::default();
        for entry in snapshot.walk()? {
            let file = File {
                size: entry.stat.len,
                blob_id: None,
                lfs_sha256: None,
            };
            listing
                .add(entry.name, file)
                .map_err(|reason| Error::refused(&snapshot, reason))?;
        }
        Ok(listing)
    }

    /// A whole copy of the file. One that came with another commit will do, if it has the same hash.
    pub(super) fn find(&self, commit: &str, path: &str, file: &File) -> Option<Location> {
        let mut places = vec![self.snapshot(commit).join(path)];
        if let Some(hash) = file.lfs_sha256.as_ref().or(file.blob_id.as_ref())
            && is_hash(hash)
        {
            places.push(self.model.join("blobs").join(hash));
        }
        // A copy that cannot be looked at is no copy, and the hub still has the file.
        let is_whole = |place: &Location| matches!(place.stat(), Ok(Some(stat)) if !stat.is_folder && stat.len == file.size);
        places
            .into_iter()
            .find(|place| is_whole(place) && self.holds(place))
    }

    /// Whether `file` is no link out of the cache, which could put any of the user's files into an output.
    fn holds(&self, file: &Location) -> bool {
        let real = file.canonical();
        // Each of these may have been moved to another disk.
        let folders = [
            self.model.clone(),
            self.model.join("blobs"),
            self.folder().join("blobs"),
        ];
        folders
            .iter()
            .any(|folder| folder.canonical().contains(&real))
    }

    fn snapshot(&self, commit: &str) -> Location {
        self.model.join("snapshots").join(commit)
    }
}
