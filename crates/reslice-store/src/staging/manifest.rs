//! The files that an output will have, and what they may displace.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::{Layout, StagingOptions, is_staging_name};
use crate::{Error, Folders, Location, Privacy, Result};

/// A smaller file is written again about as fast as a note of it is kept.
const SMALLEST_RESUMABLE: u64 = 64 << 10;

pub(super) struct Manifest {
    pub(super) target: Location,
    pub(super) layout: Layout,
    pub(super) options: StagingOptions,
    pub(super) privacy: Privacy,
    /// Sizes by relative path.
    pub(super) files: BTreeMap<String, u64>,
    /// The folders that the files lie in, each after its parent.
    pub(super) folders: BTreeSet<String>,
    /// What tells this job from all others, if a later run may go on with it.
    pub(super) job: Option<String>,
    /// The files that such a run may keep, each with its place among `files`.
    pub(super) resumable: BTreeMap<String, usize>,
}

impl Manifest {
    pub(super) fn new(
        target: &Location,
        layout: Layout,
        all: &[(String, u64)],
        options: StagingOptions,
    ) -> Result<Self> {
        let mut files = BTreeMap::new();
        let mut folders = BTreeSet::new();
        if layout == Layout::File && !matches!(all, [(path, _)] if path.is_empty()) {
            return Err(Error::refused(
                target,
                "an output that is one file must have one empty path",
            ));
        }
        for (path, len) in all {
            if layout != Layout::File && !path.split('/').all(is_plain_name) {
                return Err(Error::Escapes {
                    folder: target.to_string(),
                    name: path.clone(),
                });
            }
            if files.insert(path.clone(), *len).is_some() {
                return Err(Error::refused(
                    target,
                    format!("two output files are named {path:?}"),
                ));
            }
            folders.extend(
                path.match_indices('/')
                    .map(|(end, _)| path[..end].to_owned()),
            );
        }
        if let Some(both) = folders.iter().find(|folder| files.contains_key(*folder)) {
            return Err(Error::refused(
                target,
                format!("the output has both a file and a folder named {both:?}"),
            ));
        }
        Ok(Self {
            target: target.clone(),
            layout,
            options,
            privacy: Privacy::default(),
            files,
            folders,
            job: None,
            resumable: BTreeMap::new(),
        })
    }

    pub(super) fn set_job(&mut self, job: String) -> Result<()> {
        // It becomes part of a path.
        if !job.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            let reason = format!("the job's digest {job:?} is not hexadecimal");
            return Err(Error::refused(&self.target, reason));
        }
        for (number, (path, &len)) in self.files.iter().enumerate() {
            if len >= SMALLEST_RESUMABLE {
                self.resumable.insert(path.clone(), number);
            }
        }
        self.job = Some(job);
        Ok(())
    }

    /// `path` in the target's store.
    pub(super) fn locate(&self, path: &Path) -> Location {
        Location::new(self.target.store().clone(), path)
    }

    /// Takes from a new file or folder the permissions that the output may not have.
    pub(super) fn keep_private(&self, store: &dyn Folders, path: &Path) -> Result<()> {
        if self.privacy.is_open() {
            return Ok(());
        }
        let Some(permissions) = self.target.store().permissions(path)? else {
            return Ok(());
        };
        store.remove_permissions(path, self.privacy.forbidden_bits(&permissions.group))
    }

    /// The size of all files but the `kept` ones.
    pub(super) fn bytes_without(&self, kept: &BTreeSet<String>) -> u64 {
        self.files
            .iter()
            .filter(|(path, _)| !kept.contains(*path))
            .fold(0, |sum, (_, len)| sum.saturating_add(*len))
    }

    /// The files that are no markers, and the markers in their given order.
    pub(super) fn split<'a>(&'a self, markers: &[&'a str]) -> (Vec<&'a str>, Vec<&'a str>) {
        let mut left: BTreeSet<&str> = self.files.keys().map(String::as_str).collect();
        let markers = markers
            .iter()
            .copied()
            .filter(|marker| left.remove(marker))
            .collect();
        (left.into_iter().collect(), markers)
    }

    /// Whether a file that the target has now goes when the folder is replaced.
    pub(super) fn displaces(&self, path: &Path) -> bool {
        path.to_str().is_some_and(|path| {
            self.files.contains_key(path) || (self.options.is_replaceable)(path)
        })
    }

    /// Refuses a file that has to stay, but lies where the output needs a folder, or under one of its files.
    pub(super) fn check_can_keep(&self, kept: &Path) -> Result<()> {
        let is_file = |path: &&Path| {
            path.to_str()
                .is_some_and(|path| self.files.contains_key(path))
        };
        match kept.ancestors().find(is_file) {
            Some(folder) => Err(self.folder_in_the_way(folder)),
            None if kept
                .to_str()
                .is_some_and(|path| self.folders.contains(path)) =>
            {
                Err(self.file_in_the_way(kept))
            }
            None => Ok(()),
        }
    }

    /// Whether `path` in the target is a folder now. `None` if nothing is there.
    pub(super) fn is_folder(&self, path: &str) -> Result<Option<bool>> {
        let found = self.target.join(path).stat()?;
        Ok(found.map(|stat| stat.is_folder))
    }

    pub(super) fn exists(&self, path: impl AsRef<Path>) -> Error {
        Error::Exists {
            path: self.target.join(path).to_string(),
        }
    }

    pub(super) fn folder_in_the_way(&self, path: impl AsRef<Path>) -> Error {
        Error::refused(
            self.target.join(path),
            "it is a folder, but the output is a file; move it, or choose another name",
        )
    }

    pub(super) fn file_in_the_way(&self, path: impl AsRef<Path>) -> Error {
        Error::refused(
            self.target.join(path),
            "it is a file, but the output is a folder; move it, or choose another name",
        )
    }

    /// Refuses a file of the output that something is in the way of.
    pub(super) fn check_file(&self, path: &str, is_folder: Option<bool>) -> Result<()> {
        match is_folder {
            Some(true) => Err(self.folder_in_the_way(path)),
            Some(false) if !self.options.force => Err(self.exists(path)),
            _ => Ok(()),
        }
    }
}

fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains('\0') && !is_staging_name(name)
}

/// Orders an earlier checkpoint's files so that those which call it complete come first.
///
/// Its format may differ from the output's, so its markers are not known; but they always lie nearest the top.
pub(super) fn eviction_order(path: &Path, markers: &[&str]) -> impl Ord + use<> {
    let name = path.to_string_lossy();
    let is_index = name.ends_with(".index.json") || name.ends_with(".metadata");
    (
        !markers.contains(&name.as_ref()),
        !is_index,
        path.components().count(),
    )
}
