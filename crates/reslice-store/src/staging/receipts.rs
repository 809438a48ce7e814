//! Empty files in a work folder whose names say which staged files are finished, for the run after a killed one.
//!
//! A receipt that is lost costs only work, so none is synced. A name cannot be half written, as a line of a log can.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, UNIX_EPOCH};

use super::Manifest;
use super::work::Work;
use crate::{Error, Folders, Kind, Location, Rename, Result, Sink, parallel};

/// Finished files are synced this often, beside the writing. A shorter job syncs only in its commit.
const SYNC_INTERVAL: Duration = Duration::from_secs(2);
/// Ends the name of a receipt that holds on any machine. The others end in the boot whose cache holds the bytes.
const SYNCED: &str = "synced";
/// What the folder of receipts is renamed to when the commit begins.
const VOID: &str = "void";

/// The folder of `job`'s receipts in the work folder `work`.
pub(super) fn folder_of(work: &Path, job: &str) -> PathBuf {
    work.join(format!("finished-{job}"))
}

/// A file of the output where it is staged.
#[derive(Clone)]
pub(super) struct StagedFile {
    /// Its place in the manifest, which is the same in each run of a job.
    pub(super) number: usize,
    pub(super) location: Location,
}

impl StagedFile {
    /// How the names of its receipts begin. This changes if the file is written to or replaced.
    fn stem(&self) -> Result<String> {
        let stat = self.location.stat()?.ok_or_else(|| Error::NotFound {
            path: self.location.to_string(),
        })?;
        let modified = stat.modified.unwrap_or(UNIX_EPOCH);
        let time = modified.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(format!("{}-{}-{}", self.number, stat.len, time.as_nanos()))
    }
}

/// The receipts that an earlier run wrote.
pub(super) struct EarlierReceipts {
    names: HashSet<OsString>,
    boot: Option<String>,
}

impl EarlierReceipts {
    pub(super) fn read(store: &dyn Folders, work: &Path, job: &str) -> Result<Self> {
        let children = store.children(&folder_of(work, job))?;
        Ok(Self {
            names: children.into_iter().map(|(name, _)| name).collect(),
            boot: store.boot(),
        })
    }

    /// Whether `file` is known to hold all its bytes.
    pub(super) fn prove(&self, file: &StagedFile) -> Result<bool> {
        let stem = file.stem()?;
        let has = |ending: &str| {
            let name = OsString::from(format!("{stem}-{ending}"));
            self.names.contains(&name)
        };
        Ok(has(SYNCED) || self.boot.as_deref().is_some_and(has))
    }
}

/// Writes the receipts of this run.
pub(super) struct Receipts {
    issuer: Arc<Issuer>,
    /// The thread that syncs, which ends when the sender is dropped.
    syncer: Option<(mpsc::Sender<()>, JoinHandle<Result<()>>)>,
}

struct Issuer {
    store: Arc<dyn Folders>,
    folder: PathBuf,
    boot: Option<String>,
    /// Finished files that wait for their sync, each with its stem.
    unsynced: Mutex<Vec<(PathBuf, String)>>,
}

impl Receipts {
    pub(super) fn begin(work: &Work, manifest: &Manifest, job: &str) -> Result<Self> {
        let issuer = Arc::new(Issuer {
            store: work.store.clone(),
            folder: folder_of(work.path(), job),
            boot: work.store.boot(),
            unsynced: Mutex::default(),
        });
        work.store.create_folder(&issuer.folder)?;
        let mut syncer = None;
        if manifest.options.sync {
            let (sender, receiver) = mpsc::channel();
            let issuer = issuer.clone();
            let thread = thread::Builder::new()
                .spawn(move || issuer.sync_until_closed(&receiver))
                .map_err(|cause| Error::io("sync", &manifest.target, cause))?;
            syncer = Some((sender, thread));
        }
        Ok(Self { issuer, syncer })
    }

    /// Notes that `file` is finished.
    pub(super) fn issue(&self, file: &StagedFile) -> Result<()> {
        self.issuer.issue(file)
    }

    /// The same sink, which notes `file` when it is finished.
    pub(super) fn issue_after(&self, sink: Box<dyn Sink>, file: StagedFile) -> Box<dyn Sink> {
        let issuer = self.issuer.clone();
        Box::new(NotedSink { sink, file, issuer })
    }

    /// Fails if a sync has failed. A system reports a lost write only once, so the commit's own sync would pass.
    pub(super) fn stop_syncing(&mut self) -> Result<()> {
        let Some((sender, thread)) = self.syncer.take() else {
            return Ok(());
        };
        drop(sender);
        let folder = self.issuer.folder.display();
        thread
            .join()
            .unwrap_or_else(|_| Err(Error::refused(folder, "syncing its files failed")))
    }

    /// Withdraws all receipts, since a commit may put the target's old files where the staged ones are.
    pub(super) fn void(self) -> Result<()> {
        let Issuer { store, folder, .. } = &*self.issuer;
        store.rename(folder, &folder.with_file_name(VOID), Rename::NoReplace)
    }
}

impl Drop for Receipts {
    fn drop(&mut self) {
        // The output is being abandoned, so a failed sync no longer matters.
        let _ = self.stop_syncing();
    }
}

impl Issuer {
    fn issue(&self, file: &StagedFile) -> Result<()> {
        let stem = file.stem()?;
        if let Some(boot) = &self.boot {
            self.write(&stem, boot)?;
        }
        let mut unsynced = self.unsynced.lock().unwrap_or_else(PoisonError::into_inner);
        unsynced.push((file.location.path().to_owned(), stem));
        Ok(())
    }

    fn write(&self, stem: &str, ending: &str) -> Result<()> {
        let path = self.folder.join(format!("{stem}-{ending}"));
        self.store.create(&path, 0, false)?.finish()
    }

    fn sync_until_closed(&self, channel: &mpsc::Receiver<()>) -> Result<()> {
        while channel.recv_timeout(SYNC_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let mut unsynced = self.unsynced.lock().unwrap_or_else(PoisonError::into_inner);
            let files = std::mem::take(&mut *unsynced);
            drop(unsynced);
            parallel::each(&files, |(path, stem)| self.sync(path, stem))?;
        }
        Ok(())
    }

    fn sync(&self, path: &Path, stem: &str) -> Result<()> {
        if let Err(error) = self.store.sync(path) {
            // Some of its bytes may be lost, so no later run may keep it.
            let _ = self.store.remove(path, Kind::File);
            return Err(error);
        }
        self.write(stem, SYNCED)
    }
}

struct NotedSink {
    sink: Box<dyn Sink>,
    file: StagedFile,
    issuer: Arc<Issuer>,
}

impl Sink for NotedSink {
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.sink.write_at(offset, bytes)
    }

    fn finish(&self) -> Result<()> {
        self.sink.finish()?;
        self.issuer.issue(&self.file)
    }
}
