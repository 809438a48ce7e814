//! Staging in a store with folders: write out of sight, sync, and rename.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::receipts::{Receipts, StagedFile};
use super::replace::{self, Former};
use super::tree::{self, under};
use super::work::{NEW, Work};
use super::{Layout, Manifest, about, leftovers};
use crate::{Error, Folders, Kind, Rename, Result, Sink, parallel};

/// How often to try for a work folder, which runs that start or fail at the same moment can take away.
const ATTEMPTS: usize = 16;

pub(super) struct Renamed {
    target: PathBuf,
    // Fields drop in this order: receipts go into the work folder, which lies in the folders that were made for it.
    receipts: Option<Receipts>,
    work: Work,
    made: Made,
}

/// Folders that did not exist before, each after its parent. Those still empty go again.
struct Made {
    store: Arc<dyn Folders>,
    folders: Vec<PathBuf>,
}

impl Drop for Made {
    fn drop(&mut self) {
        for folder in self.folders.iter().rev() {
            let _ = self.store.remove(folder, Kind::Folder);
        }
    }
}

impl Renamed {
    /// Adds to `kept` the files that an earlier run of the job finished.
    pub(super) fn begin(
        store: Arc<dyn Folders>,
        manifest: &mut Manifest,
        kept: &mut BTreeSet<String>,
    ) -> Result<Self> {
        let target = resolve(manifest);
        store.check_can_stage(&target)?;
        let parent = target.parent().unwrap_or(&target);
        let job = manifest
            .job
            .clone()
            .filter(|_| !manifest.resumable.is_empty());
        let mut earlier = Work::sweep(&store, parent, &target, job.as_deref());
        if manifest.layout != Layout::File {
            earlier.extend(Work::sweep(&store, &target, &target, job.as_deref()));
        }
        let found = store.kind(&target)?;
        let replaced = check_target(&*store, manifest, &target, found)?;
        let replaced: Vec<_> = replaced
            .iter()
            .map(|path| manifest.target.join(path))
            .collect();
        manifest.privacy.add(&replaced, &manifest.target)?;
        let works_inside = match manifest.layout {
            Layout::File => false,
            Layout::Folder => found.is_some() && store.is_pinned(&target),
            Layout::SharedFolder => true,
        };
        let home = if works_inside { &target } else { parent };
        let mut made = Made {
            store: store.clone(),
            folders: Vec::new(),
        };
        let work = create_work(&store, home, &target, &mut made).map_err(|error| match error {
            Error::Io { cause, .. } => Error::Io {
                action: "write",
                path: manifest.target.to_string(),
                cause,
            },
            other => other,
        })?;
        if found.is_some() && !works_inside {
            store.inherit_group(&target, work.path());
        }
        if made.folders.contains(&target) {
            manifest.keep_private(&*store, &target)?;
        }
        let mut staging = Self {
            target: target.clone(),
            receipts: None,
            work,
            made,
        };
        for folder in staging.new_folders(manifest) {
            store.create_folder(&folder)?;
            manifest.keep_private(&*store, &folder)?;
        }
        if let Some(job) = &job {
            let receipts = Receipts::begin(&staging.work, manifest, job)?;
            for folder in &earlier {
                leftovers::take(folder, job, &staging.work, manifest, &receipts, kept)?;
            }
            staging.receipts = Some(receipts);
        }
        check_room(manifest, kept, store.free_bytes(home))?;
        Ok(staging)
    }

    pub(super) fn folders(&self) -> &dyn Folders {
        &*self.work.store
    }

    pub(super) fn create(
        &self,
        manifest: &Manifest,
        path: &str,
        len: u64,
    ) -> Result<Box<dyn Sink>> {
        let sink = self
            .folders()
            .create(&self.staged(path), len, manifest.options.sync)?;
        manifest.keep_private(self.folders(), &self.staged(path))?;
        let (Some(receipts), Some(&number)) = (&self.receipts, manifest.resumable.get(path)) else {
            return Ok(sink);
        };
        let location = manifest.locate(&self.staged(path));
        Ok(receipts.issue_after(sink, StagedFile { number, location }))
    }

    pub(super) fn commit(mut self, manifest: &Manifest, markers: &[&str]) -> Result<()> {
        let about_target = |error| about(&manifest.target.to_string(), error);
        if let Some(receipts) = &mut self.receipts {
            receipts.stop_syncing().map_err(about_target)?;
        }
        // Syncs that wait together share one flush of the journal.
        let staged = manifest
            .files
            .keys()
            .map(|path| self.staged(path))
            .chain(self.new_folders(manifest));
        sync(self.folders(), manifest, staged).map_err(about_target)?;
        if let Some(receipts) = self.receipts.take() {
            receipts.void().map_err(about_target)?;
        }
        match manifest.layout {
            Layout::File => self.place(manifest, "", manifest.options.force)?,
            Layout::Folder => replace::commit(&mut self.work, manifest, &self.target, markers)?,
            Layout::SharedFolder => self.add_files(manifest, markers)?,
        }
        let made = std::mem::take(&mut self.made.folders);
        let parents = made
            .iter()
            .chain([&self.target])
            .filter_map(|path| path.parent());
        sync(self.folders(), manifest, parents.map(Path::to_owned))
    }

    fn staged(&self, path: &str) -> PathBuf {
        under(&self.work.join(NEW), path)
    }

    fn new_folders(&self, manifest: &Manifest) -> impl Iterator<Item = PathBuf> {
        let root = (manifest.layout != Layout::File).then_some("");
        root.into_iter()
            .chain(manifest.folders.iter().map(String::as_str))
            .map(|folder| self.staged(folder))
    }

    fn place(&self, manifest: &Manifest, path: &str, may_replace: bool) -> Result<()> {
        let mode = if may_replace {
            Rename::Replace
        } else {
            Rename::NoReplace
        };
        match self
            .folders()
            .rename(&self.staged(path), &under(&self.target, path), mode)
        {
            Err(Error::Exists { .. }) => Err(manifest.exists(path)),
            result => result,
        }
    }

    fn add_files(&mut self, manifest: &Manifest, markers: &[&str]) -> Result<()> {
        let folders: Vec<_> = manifest
            .folders
            .iter()
            .map(|folder| self.target.join(folder))
            .collect();
        for folder in &folders {
            tree::create_folders(&*self.work.store, folder, &mut self.made.folders)?;
            if self.made.folders.last() == Some(folder) {
                manifest.keep_private(&*self.work.store, folder)?;
            }
        }
        let (files, markers) = manifest.split(markers);
        for (paths, may_replace) in [(files, manifest.options.force), (markers, true)] {
            paths
                .iter()
                .try_for_each(|path| self.place(manifest, path, may_replace))?;
            if !paths.is_empty() {
                sync(
                    self.folders(),
                    manifest,
                    folders.iter().chain([&self.target]).cloned(),
                )?;
            }
        }
        Ok(())
    }
}

pub(super) fn sync(
    store: &dyn Folders,
    manifest: &Manifest,
    paths: impl Iterator<Item = PathBuf>,
) -> Result<()> {
    if !manifest.options.sync {
        return Ok(());
    }
    parallel::each(&paths.collect::<Vec<_>>(), |path| store.sync(path))
}

/// A link to a folder is followed. A link to a file is itself replaced, as it may point into a cache.
fn resolve(manifest: &Manifest) -> PathBuf {
    let target = &manifest.target;
    match target.path().file_name() {
        Some(name) if manifest.layout == Layout::File => {
            target.parent().canonical().path().join(name)
        }
        _ => target.canonical().path().to_owned(),
    }
}

/// Refuses a target that is in the way, and else returns the files that the output replaces, by relative path.
fn check_target(
    store: &dyn Folders,
    manifest: &Manifest,
    target: &Path,
    found: Option<Kind>,
) -> Result<Vec<PathBuf>> {
    let namesakes = || manifest.files.keys().map(PathBuf::from).collect();
    match (manifest.layout, found) {
        (_, None) => Ok(Vec::new()),
        (_, Some(Kind::Special)) => Err(Error::refused(
            &manifest.target,
            "it is not a regular file or a folder",
        )),
        (Layout::File, _) => manifest
            .check_file("", manifest.is_folder("")?.or(Some(false)))
            .map(|()| namesakes()),
        (_, Some(Kind::Link)) => Err(Error::refused(
            &manifest.target,
            "it is a link to a folder that does not exist",
        )),
        (_, Some(Kind::File)) => Err(manifest.file_in_the_way("")),
        (Layout::Folder, _) => match Former::survey(store, manifest, target) {
            // Another run is replacing it just now. The commit looks again.
            Err(Error::NotFound { .. }) => Ok(Vec::new()),
            result => result.map(|former| former.displaced),
        },
        (Layout::SharedFolder, _) => {
            for folder in &manifest.folders {
                if manifest.is_folder(folder)? == Some(false) {
                    return Err(manifest.file_in_the_way(folder));
                }
            }
            manifest
                .files
                .keys()
                .try_for_each(|path| manifest.check_file(path, manifest.is_folder(path)?))?;
            Ok(namesakes())
        }
    }
}

fn create_work(
    store: &Arc<dyn Folders>,
    home: &Path,
    target: &Path,
    made: &mut Made,
) -> Result<Work> {
    for _ in 0..ATTEMPTS {
        match tree::create_folders(&**store, home, &mut made.folders)
            .and_then(|()| Work::create(store, home, target))
        {
            Ok(Some(work)) => return Ok(work),
            Ok(None) | Err(Error::NotFound { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Err(Error::refused(home.display(), "no folder can be made here"))
}

fn check_room(manifest: &Manifest, kept: &BTreeSet<String>, free: Option<u64>) -> Result<()> {
    let needed = manifest.bytes_without(kept);
    match free {
        Some(free) if free < needed => Err(Error::refused(
            &manifest.target,
            format!(
                "not enough space: the output needs {needed} bytes, but the disk has {free} free"
            ),
        )),
        _ => Ok(()),
    }
}
