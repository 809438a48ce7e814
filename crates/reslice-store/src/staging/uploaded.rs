//! Staging in a store with no rename: upload everything unseen, then publish it, markers last.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::journal::{DeadRun, Journal, Notebook};
use super::manifest::eviction_order;
use super::{Layout, Manifest};
use crate::{Error, Existing, Objects, Result, Sink, Standing, Upload, parallel};

pub(super) struct Uploaded {
    store: Arc<dyn Objects>,
    largest: u64,
    uploads: Mutex<BTreeMap<String, Arc<dyn Upload>>>,
    /// The paths of those that a dead run finished.
    adopted: Vec<String>,
    journal: Option<Journal>,
    is_committed: bool,
}

impl Uploaded {
    /// Adds to `kept` the files that a dead run of the job finished.
    pub(super) fn begin(
        store: Arc<dyn Objects>,
        manifest: &Manifest,
        kept: &mut BTreeSet<String>,
    ) -> Result<Self> {
        let mut staging = Self {
            store: store.clone(),
            largest: manifest.files.values().copied().max().unwrap_or(0),
            uploads: Mutex::default(),
            adopted: Vec::new(),
            journal: None,
            is_committed: false,
        };
        // A single file is published as soon as it is finished.
        if let (Some(job), Layout::Folder) = (&manifest.job, manifest.layout) {
            let journal = Journal::begin(store, &manifest.target, job);
            for (number, run) in journal.dead_runs(job).iter().enumerate() {
                let tickets = staging.adopt(manifest, run)?;
                journal
                    .notebook()
                    .note(&format!("adopted{number}"), &tickets);
                run.remove_notes();
            }
            staging.journal = Some(journal);
        }
        check_target(manifest, &[], &staging.published_already(manifest)?)?;
        kept.extend(staging.adopted.iter().cloned());
        Ok(staging)
    }

    /// Takes the uploads of `run` that this job can use, and returns their tickets. The others are aborted.
    fn adopt(&mut self, manifest: &Manifest, run: &DeadRun) -> Result<Vec<(String, String)>> {
        let tickets: Vec<_> = run.tickets.iter().collect();
        let found = parallel::map(&tickets, |&(path, ticket)| {
            let upload = self
                .store
                .adopt(manifest.target.inside(path)?.path(), ticket)?;
            let is_usable = run.is_same_job
                && manifest.files.contains_key(path)
                && upload.standing().is_ok_and(|it| it != Standing::Gone);
            Ok(is_usable.then_some(upload))
        })?;
        let uploads = self
            .uploads
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        let mut adopted = Vec::new();
        for ((path, ticket), upload) in tickets.into_iter().zip(found) {
            let Some(upload) = upload else { continue };
            match uploads.get(path) {
                None => {
                    uploads.insert(path.clone(), upload);
                    self.adopted.push(path.clone());
                    adopted.push((path.clone(), ticket.clone()));
                }
                // A run that was killed while it adopted leaves one upload in two notes. Dropping would abort it.
                Some(known) if known.ticket().as_ref() == Some(ticket) => std::mem::forget(upload),
                Some(_) => {}
            }
        }
        Ok(adopted)
    }

    /// The adopted files that are in the target now. Fails if one can no longer be published.
    fn published_already(&self, manifest: &Manifest) -> Result<BTreeSet<PathBuf>> {
        let uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        let uploads = &*uploads;
        let standings = parallel::map(&self.adopted, |path| uploads[path].standing())?;
        let mut published = BTreeSet::new();
        for (path, standing) in self.adopted.iter().zip(standings) {
            match standing {
                Standing::Waiting => {}
                Standing::Published => {
                    published.insert(path.into());
                }
                Standing::Gone => {
                    let reason = "its upload was aborted while this job ran; run the job again";
                    return Err(Error::refused(manifest.target.join(path), reason));
                }
            }
        }
        Ok(published)
    }

    fn was_taken_over(&self) -> Result<bool> {
        self.journal
            .as_ref()
            .map_or(Ok(false), Journal::was_taken_over)
    }

    /// Lists every upload, so that the run after a commit that is cut off knows which objects are its own.
    fn note_all(&self) {
        let Some(journal) = &self.journal else { return };
        let uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        let tickets: Vec<_> = uploads
            .iter()
            .filter_map(|(path, upload)| Some((path.clone(), upload.ticket()?)))
            .collect();
        journal.notebook().note("all", &tickets);
    }

    pub(super) fn files_at_once(&self) -> usize {
        self.store.files_at_once(self.largest)
    }

    pub(super) fn create(
        &self,
        manifest: &Manifest,
        path: &str,
        len: u64,
    ) -> Result<Box<dyn Sink>> {
        let existing = match manifest.layout {
            // The commit deletes the old files first, so one that is there after that is another job's.
            Layout::Folder => Existing::Keep,
            Layout::File if !manifest.options.force => Existing::Keep,
            // Each of a folder's workers may write its markers.
            _ => Existing::Replace,
        };
        let target = manifest.target.join(path);
        let upload = self.store.upload(target.path(), len, existing)?;
        self.uploads
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.into(), upload.clone());
        let mut note = None;
        if let (Some(journal), Some(&number)) = (&self.journal, manifest.resumable.get(path)) {
            note = Some(Note {
                notebook: journal.notebook().clone(),
                number,
                path: path.into(),
            });
        }
        Ok(Box::new(UploadSink { upload, note }))
    }

    pub(super) fn commit(mut self, manifest: &Manifest, markers: &[&str]) -> Result<()> {
        let delete = |path: &Path| self.store.delete(manifest.target.join(path).path());
        if self.was_taken_over()? {
            let reason = "this run stalled for so long that another has taken over its uploads; let that run finish, or run the job again";
            return Err(Error::refused(&manifest.target, reason));
        }
        let there = self.published_already(manifest)?;
        // Old files all go before a new one comes, so that a commit that is cut off never leaves a mix of two saves.
        let mut displaced = check_target(manifest, markers, &there)?;
        self.note_all();
        displaced.sort_by_cached_key(|path| eviction_order(path, markers));
        for batch in
            displaced.chunk_by(|a, b| eviction_order(a, markers) == eviction_order(b, markers))
        {
            parallel::each(batch, |path| delete(path))?;
        }
        let published = Mutex::new(Vec::new());
        let result = self.publish(manifest, markers, &there, &published);
        // Half a folder is worth nothing, unless it is all that is left.
        if result.is_err() && manifest.layout == Layout::Folder && displaced.is_empty() {
            let published = published
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner);
            let _ = published
                .iter()
                .rev()
                .try_for_each(|path| delete(Path::new(path)));
        }
        self.is_committed = result.is_ok();
        result
    }

    fn publish(
        &self,
        manifest: &Manifest,
        markers: &[&str],
        there: &BTreeSet<PathBuf>,
        published: &Mutex<Vec<String>>,
    ) -> Result<()> {
        let uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        let uploads = &*uploads;
        let publish = |path: &&str| {
            if there.contains(Path::new(path)) {
                return Ok(());
            }
            uploads
                .get(*path)
                .ok_or_else(|| Error::refused(manifest.target.join(path), "it was not written"))?
                .publish()?;
            published
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((*path).to_owned());
            Ok(())
        };
        let (files, markers) = manifest.split(markers);
        parallel::each(&files, publish)?;
        markers.iter().try_for_each(publish)
    }
}

impl Drop for Uploaded {
    fn drop(&mut self) {
        // Each abort is a request of its own.
        let uploads = std::mem::take(
            self.uploads
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner),
        );
        if !self.is_committed && self.was_taken_over().unwrap_or(false) {
            // They are another run's now, and must not be aborted.
            return std::mem::forget(uploads);
        }
        let uploads: Vec<_> = uploads
            .into_values()
            .map(|upload| Mutex::new(Some(upload)))
            .collect();
        let _ = parallel::each(&uploads, |upload| {
            drop(upload.lock().map(|mut upload| upload.take()));
            Ok(())
        });
    }
}

/// Refuses a target that may not be replaced, and else returns the files that must go first.
///
/// `own` are the files in it that a dead run of this job published.
fn check_target(
    manifest: &Manifest,
    markers: &[&str],
    own: &BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>> {
    match (manifest.layout, manifest.is_folder("")?) {
        (_, None) => {}
        (Layout::File, found) => manifest.check_file("", found)?,
        (_, Some(false)) => return Err(manifest.file_in_the_way("")),
        (Layout::SharedFolder, _) if manifest.options.force => {}
        (Layout::SharedFolder, _) => {
            parallel::each(&manifest.split(markers).0, |path| {
                manifest.check_file(path, manifest.is_folder(path)?)
            })?;
        }
        (Layout::Folder, _) => {
            let force = manifest.options.force;
            if !force && own.is_empty() && !manifest.target.list()?.is_empty() {
                return Err(manifest.exists(""));
            }
            let files: Vec<_> = manifest
                .target
                .walk()?
                .into_iter()
                .map(|entry| PathBuf::from(entry.name))
                .filter(|path| !own.contains(path))
                .collect();
            if !force && !files.is_empty() {
                return Err(manifest.exists(""));
            }
            let (displaced, kept): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|path| manifest.displaces(path));
            kept.iter()
                .try_for_each(|path| manifest.check_can_keep(path))?;
            return Ok(displaced);
        }
    }
    Ok(Vec::new())
}

struct UploadSink {
    upload: Arc<dyn Upload>,
    note: Option<Note>,
}

/// Where the ticket of an upload goes when it is finished.
struct Note {
    notebook: Arc<Notebook>,
    number: usize,
    path: String,
}

impl Sink for UploadSink {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.upload.write_at(offset, bytes)
    }

    fn finish(&self) -> Result<()> {
        self.upload.finish()?;
        if let Some(note) = &self.note
            && let Some(ticket) = self.upload.ticket()
        {
            let tickets = [(note.path.clone(), ticket)];
            note.notebook.note(&note.number.to_string(), &tickets);
        }
        Ok(())
    }
}
