//! The hidden folder in which a run works. What it holds tells the next run how far a killed commit came.
//!
//! | holds | meaning | mended by |
//! | --- | --- | --- |
//! | `new` | the output, or after a swap the former target | nothing |
//! | `new` and `finished-JOB` | the output was being written | nothing, but the same job keeps its finished files |
//! | `former` | the whole former target | putting it back, if the target is absent |
//! | `new` and `evicted` | the target's files were being moved out | moving them back |
//! | `ready` | the output's files were being moved in | moving in the rest |

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{receipts, tree};
use crate::{Claim, Error, Folders, Kind, Rename, Result};

pub(super) const NEW: &str = "new";
pub(super) const FORMER: &str = "former";
pub(super) const EVICTED: &str = "evicted";
pub(super) const READY: &str = "ready";
const LOCK: &str = "lock";

const PREFIX: &str = ".reslice-";
const SUFFIX: &str = ".partial";
/// How long a commit waits for another one to the same target.
const TURN_TIMEOUT: Duration = Duration::from_secs(120);

/// The folder in which a program may keep records about the outputs beside it. Listings and commits pass over it.
pub const RECORDS_FOLDER: &str = ".reslice-records";

/// Whether this is the name of unfinished output or of [records](RECORDS_FOLDER), which must never be taken for a save.
pub fn is_staging_name(name: &str) -> bool {
    name == RECORDS_FOLDER || (name.starts_with(PREFIX) && name.ends_with(SUFFIX))
}

pub(super) struct Work {
    pub(super) store: Arc<dyn Folders>,
    path: PathBuf,
    target: PathBuf,
    claim: Option<Claim>,
}

impl Work {
    /// Makes a work folder for `target` in `home`. `None` if another run took it away at once.
    pub(super) fn create(
        store: &Arc<dyn Folders>,
        home: &Path,
        target: &Path,
    ) -> Result<Option<Self>> {
        Self::create_at(store, unique_path(home, target), target)
    }

    fn create_at(store: &Arc<dyn Folders>, path: PathBuf, target: &Path) -> Result<Option<Self>> {
        if !store.create_folder(&path)? {
            return Ok(None);
        }
        // Nobody else may look in, so nobody can open a file before it has its final permissions.
        let claim = store
            .remove_permissions(&path, 0o077)
            .and_then(|()| store.claim(&path.join(LOCK)));
        let claim = claim.inspect_err(|_| drop(tree::remove_all(&**store, &path, Kind::Folder)))?;
        Ok(claim.map(|claim| Self {
            store: store.clone(),
            path,
            target: target.to_owned(),
            claim: Some(claim),
        }))
    }

    /// Mends and removes what dead runs for `target` left in `home`. The folders of `job` stay, and are returned.
    pub(super) fn sweep(
        store: &Arc<dyn Folders>,
        home: &Path,
        target: &Path,
        job: Option<&str>,
    ) -> Vec<PathBuf> {
        let stem = stem(home, target);
        let mut spared = Vec::new();
        let mut names = super::listing::work_folders(&**store, home);
        // The listing may be an earlier one, and a commit that was cut short must never be missed.
        let turn: std::ffi::OsString = format!("{stem}commit{SUFFIX}").into();
        if !names.contains(&turn) && matches!(store.kind(&home.join(&turn)), Ok(Some(Kind::Folder)))
        {
            names.push(turn);
        }
        for name in names {
            if !name.as_bytes().starts_with(stem.as_bytes()) {
                continue;
            }
            let path = home.join(name);
            let receipts = job.map(|job| store.kind(&receipts::folder_of(&path, job)));
            if matches!(receipts, Some(Ok(Some(Kind::Folder)))) {
                spared.push(path);
            } else if let Ok(claim @ Some(_)) = store.reclaim(&path.join(LOCK)) {
                tracing::debug!("clearing {}, which a killed run left", path.display());
                drop(Self {
                    store: store.clone(),
                    path,
                    target: target.to_owned(),
                    claim,
                });
            }
        }
        spared
    }

    /// The work folder at `path`, which is of the same job as this one, if its run is dead.
    pub(super) fn take_over(&self, path: &Path) -> Option<Self> {
        let lock = path.join(LOCK);
        let claim = self.store.reclaim(&lock).unwrap_or_default();
        if claim.is_none() && !self.store.has_missed_heartbeats(&lock) {
            return None;
        }
        Some(Self {
            store: self.store.clone(),
            path: path.to_owned(),
            target: self.target.clone(),
            claim,
        })
    }

    /// Gives the folder a new name, which no other run knows.
    pub(super) fn move_aside(&mut self) -> Result<()> {
        let aside = unique_path(self.home(), &self.target);
        self.store.rename(&self.path, &aside, Rename::NoReplace)?;
        self.path = aside;
        Ok(())
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn is_inside_target(&self) -> bool {
        self.path.starts_with(&self.target)
    }

    /// Waits until no other run commits to the target, by taking a name that only one work folder can have.
    pub(super) fn take_turn(&mut self) -> Result<()> {
        let home = self.home().to_owned();
        let turn = self.turn();
        let start = Instant::now();
        loop {
            match self.move_to(&turn) {
                Err(Error::Exists { path }) if start.elapsed() > TURN_TIMEOUT => {
                    return Err(Error::refused(
                        path,
                        "another run is replacing the same target; if none is running, remove this path and try again",
                    ));
                }
                Err(Error::Exists { .. }) => {
                    Self::sweep(&self.store, &home, &self.target, None);
                }
                result => return result,
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn move_to(&mut self, path: &Path) -> Result<()> {
        match self.store.rename(&self.path, path, Rename::NoReplace) {
            Ok(()) => self.path = path.to_owned(),
            // overlayfs without extended attributes renames no folder within one that comes from a lower layer.
            Err(error) if error.is(ErrorKind::CrossesDevices) => {
                let taken = || Error::Exists {
                    path: path.display().to_string(),
                };
                let moved = Self::create_at(&self.store, path.to_owned(), &self.target)?
                    .ok_or_else(taken)?;
                self.store
                    .rename(&self.join(NEW), &moved.join(NEW), Rename::NoReplace)?;
                *self = moved;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn home(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn turn(&self) -> PathBuf {
        self.home()
            .join(format!("{}commit{SUFFIX}", stem(self.home(), &self.target)))
    }

    fn mend(&self) -> Result<()> {
        let store = &*self.store;
        let children = store.children(&self.path)?;
        let has = |name: &str| children.iter().any(|(child, _)| child == name);
        if has(READY) {
            tree::move_files(store, &self.join(READY), &self.target, |_| true)?;
        } else if has(EVICTED) && has(NEW) {
            tree::move_files(store, &self.join(EVICTED), &self.target, |_| true)?;
        } else if has(FORMER) && has(NEW) && store.kind(&self.target)?.is_none() {
            store.rename(&self.join(FORMER), &self.target, Rename::NoReplace)?;
        }
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        self.mend()?;
        // Old files may be slow or impossible to remove, and must not keep the next commit waiting.
        if self.path == self.turn() {
            let _ = self.move_aside();
        }
        for (name, kind) in self
            .store
            .children(&self.path)?
            .into_iter()
            .filter(|(name, _)| name != LOCK)
        {
            tree::remove_all(&*self.store, &self.path.join(name), kind)?;
        }
        self.store.remove(&self.join(LOCK), Kind::File)?;
        // NFS keeps a removed file under another name for as long as it is open.
        self.claim = None;
        // If this fails, another run has begun to sweep the empty folder, and removes it.
        let _ = self.store.remove(&self.path, Kind::Folder);
        Ok(())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if let Err(error) = self.clear() {
            tracing::warn!(
                "{error}; the next run to the same target clears {}",
                self.path.display()
            );
        }
    }
}

/// The name of the folder in `home` where an object store has the [notes](super::journal) of all runs to `target`.
pub(super) fn uploads_folder_name(home: &Path, target: &Path) -> String {
    format!("{}uploads{SUFFIX}", stem(home, target))
}

fn unique_path(home: &Path, target: &Path) -> PathBuf {
    // A forked child draws the same numbers as its parent.
    let unique = fastrand::u64(..) ^ u64::from(std::process::id());
    home.join(format!("{}{unique:016x}{SUFFIX}", stem(home, target)))
}

/// How the names of `target`'s work folders in `home` begin. A hash keeps them short for any name.
fn stem(home: &Path, target: &Path) -> String {
    let name = target.strip_prefix(home).unwrap_or(target);
    format!(
        "{PREFIX}{:08x}-",
        crc32fast::hash(name.as_os_str().as_bytes())
    )
}
