//! The files of one commit.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::address::is_plain_path;
use crate::{Entry, Stat};

const FOLDER: Stat = Stat {
    is_folder: true,
    len: 0,
    modified: None,
    etag: None,
};

/// Every path in it is relative, and has no `..`.
#[derive(Default)]
pub(super) struct Listing(BTreeMap<String, File>);

/// The fields are those of the cache's own listings (`_tree_cache.py`, huggingface_hub 2.8).
#[derive(Deserialize)]
pub(super) struct File {
    pub(super) size: u64,
    /// Git's hash of the file or, for a large file, of the pointer to it.
    pub(super) blob_id: Option<String>,
    pub(super) lfs_sha256: Option<String>,
}

impl Listing {
    pub(super) fn add(&mut self, path: String, file: File) -> Result<(), String> {
        if !is_plain_path(&path) {
            return Err(format!("the name {path:?} leaves the model's folder"));
        }
        self.0.insert(path, file);
        Ok(())
    }

    pub(super) fn file(&self, path: &str) -> Option<&File> {
        self.0.get(path)
    }

    /// The model's own folder has the empty path.
    pub(super) fn stat(&self, path: &str, commit: &str) -> Option<Stat> {
        if let Some(file) = self.file(path) {
            return Some(file.stat(commit));
        }
        (path.is_empty() || self.under(path).next().is_some()).then_some(FOLDER)
    }

    pub(super) fn entries(&self, folder: &str, commit: &str) -> Vec<Entry> {
        let mut found = BTreeMap::new();
        for (path, file) in self.under(folder) {
            match path.split_once('/') {
                Some((name, _)) => found.insert(name, FOLDER),
                None => found.insert(path, file.stat(commit)),
            };
        }
        let entry = |(name, stat): (&str, Stat)| Entry {
            name: name.into(),
            stat,
        };
        found.into_iter().map(entry).collect()
    }

    /// The files at any depth under `folder`, by their paths from there.
    fn under(&self, folder: &str) -> impl Iterator<Item = (&str, &File)> {
        let prefix = if folder.is_empty() {
            String::new()
        } else {
            format!("{folder}/")
        };
        self.0
            .range(prefix.clone()..)
            .map_while(move |(path, file)| Some((path.strip_prefix(&prefix)?, file)))
    }
}

impl File {
    fn stat(&self, commit: &str) -> Stat {
        let version = self.blob_id.as_deref().unwrap_or(commit);
        Stat {
            is_folder: false,
            len: self.size,
            modified: None,
            etag: Some(crc32fast::hash(version.as_bytes())),
        }
    }
}
