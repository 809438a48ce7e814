//! Small objects beside a target that list a run's finished uploads, so that the run after a killed one can publish them.
//!
//! A note only ever saves work, so one that cannot be read or written is no error. Each is named
//! `MACHINE-PROCESS-RANDOM-JOB.NAME`, and holds paths and their [tickets](crate::Upload::ticket), each ended by a zero byte.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::work::uploads_folder_name;
use crate::local::system::{has_ended, machine};
use crate::{Entry, Existing, Location, Objects, Result, parallel};

const HEARTBEAT: Duration = Duration::from_secs(30);
/// After this long without a note, a run of the same job takes over. If it errs, the same output is still written once.
const MISSED_HEARTBEATS: Duration = Duration::from_secs(120);
/// For a run of another job, which aborts the uploads. Far above what the clocks of two machines differ by.
const SILENCE: Duration = Duration::from_secs(900);
const ALIVE: &str = "alive";

/// The notes of this run. Dropping it removes them.
pub(super) struct Journal {
    notebook: Arc<Notebook>,
    /// The thread that shows this run to be alive, which ends when the sender is dropped.
    heartbeat: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

pub(super) struct Notebook {
    store: Arc<dyn Objects>,
    folder: Location,
    run: String,
    /// The notes with tickets that have been written.
    written: Mutex<Vec<Location>>,
}

/// What a dead run left.
pub(super) struct DeadRun {
    pub(super) is_same_job: bool,
    /// By path within the target.
    pub(super) tickets: BTreeMap<String, String>,
    notes: Vec<Location>,
}

impl Journal {
    pub(super) fn begin(store: Arc<dyn Objects>, target: &Location, job: &str) -> Self {
        let target = target.canonical();
        // A whole bucket has its notes inside.
        let home = target.path().parent().unwrap_or(target.path());
        let folder = home.join(uploads_folder_name(home, target.path()));
        let process = std::process::id();
        let random = fastrand::u64(..);
        let notebook = Arc::new(Notebook {
            store,
            folder: Location::new(target.store().clone(), folder),
            run: format!("{}-{process}-{random:x}-{job}", machine_digest()),
            written: Mutex::default(),
        });
        let (sender, receiver) = mpsc::channel();
        let beating = notebook.clone();
        let thread = thread::Builder::new().spawn(move || beating.beat_until_closed(&receiver));
        Self {
            notebook,
            heartbeat: thread.ok().map(|thread| (sender, thread)),
        }
    }

    pub(super) fn notebook(&self) -> &Arc<Notebook> {
        &self.notebook
    }

    /// The runs to the same target that are dead.
    pub(super) fn dead_runs(&self, job: &str) -> Vec<DeadRun> {
        let folder = &self.notebook.folder;
        let mut runs = BTreeMap::<String, Vec<Entry>>::new();
        for entry in folder.list().unwrap_or_default() {
            if let Some((run, _)) = entry.name.split_once('.') {
                runs.entry(run.to_owned()).or_default().push(entry);
            }
        }
        let mut dead = Vec::new();
        for (run, entries) in runs {
            let is_same_job = run.rsplit('-').next() == Some(job);
            let patience = if is_same_job {
                MISSED_HEARTBEATS
            } else {
                SILENCE
            };
            if !has_ended_here(&run) && !is_silent_for(patience, &entries) {
                continue;
            }
            let notes: Vec<_> = entries.iter().map(|note| folder.join(&note.name)).collect();
            if let Ok(tickets) = parallel::map(&notes, read_tickets) {
                dead.push(DeadRun {
                    is_same_job,
                    tickets: tickets.into_iter().flatten().collect(),
                    notes,
                });
            }
        }
        dead
    }

    /// Whether another run has taken this one for dead, and so has its uploads now.
    pub(super) fn was_taken_over(&self) -> Result<bool> {
        let first = self.notebook.written().first().cloned();
        match first {
            Some(note) => Ok(note.stat()?.is_none()),
            None => Ok(false),
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.heartbeat.take() {
            drop(sender);
            let _ = thread.join();
        }
        remove(&self.notebook.written());
    }
}

impl Notebook {
    /// Writes the note `name`, which lists `tickets` by path.
    pub(super) fn note(&self, name: &str, tickets: &[(String, String)]) {
        if tickets.is_empty() {
            return;
        }
        let mut text = String::new();
        for (path, ticket) in tickets {
            text += &format!("{path}\0{ticket}\0");
        }
        match self.put(name, &text) {
            Ok(()) => self.written().push(self.place_of(name)),
            Err(error) => tracing::debug!(%error, "kept no note of an upload"),
        }
    }

    fn beat_until_closed(&self, channel: &mpsc::Receiver<()>) {
        let mut has_beaten = false;
        while channel.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
            has_beaten |= self.put(ALIVE, "").is_ok();
        }
        if has_beaten {
            remove(&[self.place_of(ALIVE)]);
        }
    }

    fn put(&self, name: &str, text: &str) -> Result<()> {
        let place = self.place_of(name);
        let upload = self
            .store
            .upload(place.path(), text.len() as u64, Existing::Replace)?;
        upload.write_at(0, text.as_bytes())?;
        upload.finish()?;
        upload.publish()
    }

    fn place_of(&self, name: &str) -> Location {
        self.folder.join(format!("{}.{name}", self.run))
    }

    fn written(&self) -> MutexGuard<'_, Vec<Location>> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DeadRun {
    pub(super) fn remove_notes(&self) {
        remove(&self.notes);
    }
}

fn machine_digest() -> String {
    format!("{:08x}", crc32fast::hash(machine().as_bytes()))
}

fn has_ended_here(run: &str) -> bool {
    let mut parts = run.split('-');
    parts.next() == Some(&machine_digest()) && parts.next().is_some_and(has_ended)
}

fn is_silent_for(time: Duration, notes: &[Entry]) -> bool {
    notes.iter().all(|note| {
        let age = note.stat.modified.and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > time)
    })
}

fn read_tickets(note: &Location) -> Result<Vec<(String, String)>> {
    let text = note.read_text()?;
    let fields: Vec<_> = text.split_terminator('\0').collect();
    let (pairs, _) = fields.as_chunks::<2>();
    Ok(pairs
        .iter()
        .map(|&[path, ticket]| (path.to_owned(), ticket.to_owned()))
        .collect())
}

fn remove(notes: &[Location]) {
    if let Err(error) = parallel::each(notes, Location::remove_file) {
        tracing::debug!(%error, "left a note of an upload");
    }
}
