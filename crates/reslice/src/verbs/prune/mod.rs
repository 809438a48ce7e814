//! Frees the disk of a run: the one call that changes a source.
//!
//! `survey` finds each save's files, and `fates` says which saves stay, asking `best` and `pointers`. Only then do
//! `delete` and `strip` touch anything. Each writes a [note](reslice_discovery::Pruning) before a save loses a file.

mod best;
mod delete;
mod disk;
mod fates;
mod pointers;
mod series;
mod strip;
mod survey;

use std::sync::atomic::Ordering;

use reslice_core::{Error, Location, Message, Result, message};
use reslice_discovery::Pruning;
use serde::Serialize;

use self::survey::{Run, Surveyed};
use crate::Options;
use crate::context::Context;
use crate::request::PruneRequest;
use crate::source::Source;

/// What `prune` did to a run, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// The run.
    pub root: String,
    /// Whether it was done, and not only planned.
    pub applied: bool,
    /// Every save, newest first.
    pub saves: Vec<PrunedSave>,
    /// How much smaller the run's files are after it.
    pub bytes_freed: u64,
    /// What the user may not expect.
    pub warnings: Vec<String>,
}

/// What becomes of one save.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PrunedSave {
    /// Its folder, or its lowest rank's file.
    pub path: String,
    /// Its name within the run.
    pub tag: String,
    /// Its step, where it has one.
    pub step: Option<u64>,
    /// What is done to it.
    pub fate: Fate,
    /// Why.
    pub reason: String,
    /// The size of its files before.
    pub bytes: u64,
    /// How much smaller they are after.
    pub bytes_freed: u64,
    /// The files in the folder of a deleted save that are no part of it, and stay.
    pub left: Vec<String>,
}

/// What `prune` does to a save.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fate {
    /// Nothing.
    Keep,
    /// Its optimizer state goes, and its weights stay.
    Strip,
    /// It goes.
    Delete,
}

/// Says which saves under `root` are older than the [`keep_last`](Options::keep_last) newest complete ones, and with
/// [`yes`](Options::yes) deletes them, or with [`strip_optimizer`](Options::strip_optimizer) all but their weights.
///
/// It never touches a save that a tracker, a link or the trainer's record of its best model names, one that may still
/// be in writing, or a file that is no part of a save. If it is cut off, the same call finishes the job.
pub fn prune(root: &Location, options: &Options) -> Result<Pruned> {
    let request = PruneRequest::new(options)?;
    if request.applies {
        root.check_writable()?;
    }
    request.resume.runtime.run(&[root], |context| {
        let job = Job {
            request: &request,
            source: &request.resume.source,
            context,
        };
        let run = Run::survey(job, root)?;
        let plan = Plan::new(job, &run)?;
        if request.applies {
            plan.apply(job, &run)?;
        }
        Ok(Pruned {
            root: root.to_string(),
            applied: request.applies,
            bytes_freed: plan.report.iter().map(|save| save.bytes_freed).sum(),
            saves: plan.report,
            warnings: context.notes.warnings(),
        })
    })
}

/// A `prune` that is under way.
#[derive(Clone, Copy)]
struct Job<'a> {
    request: &'a PruneRequest,
    source: &'a Source,
    context: &'a Context,
}

impl Job<'_> {
    fn check_stop(self) -> Result<()> {
        match self.context.stop.load(Ordering::Relaxed) {
            true => Err(Error::Interrupted),
            false => Ok(()),
        }
    }
}

/// All that is to be done.
#[derive(Default)]
struct Plan<'a> {
    report: Vec<PrunedSave>,
    deletions: Vec<Pruning>,
    to_strip: Vec<&'a Surveyed>,
}

impl<'a> Plan<'a> {
    fn new(job: Job, run: &'a Run) -> Result<Self> {
        let mut plan = Self::default();
        for (save, kept) in run.saves.iter().zip(fates::reasons_to_keep(job, run)?) {
            job.check_stop()?;
            let row = match kept {
                Some(reason) => save.row(Fate::Keep, reason),
                None if job.request.strips => plan.add_stripping(job, save)?,
                None => plan.add_deletion(save),
            };
            plan.report.push(row);
        }
        for pruning in &run.unfinished {
            let row = delete::row_of_unfinished(&run.folder, pruning)?;
            plan.report.push(row);
        }
        Ok(plan)
    }

    fn add_deletion(&mut self, save: &Surveyed) -> PrunedSave {
        self.deletions.push(delete::describe(save));
        let reason = if save.is_complete() {
            "it is older"
        } else if save.marker.is_some() {
            "it is older, and has only weights"
        } else {
            "it is older, and incomplete"
        };
        let mut row = save.row(Fate::Delete, reason.into());
        row.bytes_freed = row.bytes;
        row.left = save.others.clone();
        row
    }

    fn add_stripping(&mut self, job: Job, save: &'a Surveyed) -> Result<PrunedSave> {
        if !save.is_complete() && !save.has_weights && save.marker.is_none() {
            return Ok(self.add_deletion(save));
        }
        Ok(match strip::bytes_freed(job, save) {
            Ok(Some(bytes_freed)) => {
                self.to_strip.push(save);
                PrunedSave {
                    bytes_freed,
                    ..save.row(Fate::Strip, "it is older".into())
                }
            }
            Ok(None) if save.is_complete() || save.marker.is_some() => {
                save.row(Fate::Keep, "it has only weights".into())
            }
            Ok(None) => save.row(Fate::Keep, "it is incomplete, but has its weights".into()),
            Err(problem) => {
                let notes = &job.context.notes;
                let path = &save.candidate.path;
                let problem = problem.unless_outage()?;
                notes.warn(message!("{path} stays whole: {}", problem));
                save.row(Fate::Keep, "it cannot be stripped".into())
            }
        })
    }

    /// The oldest go first. Deleting makes room for the exports.
    fn apply(&self, job: Job, run: &Run) -> Result<()> {
        delete::finish(job, &run.folder, &run.unfinished)?;
        delete::all(job, &run.folder, self.deletions.iter().rev())?;
        // One damaged save must not keep the disk full.
        let mut failures = Vec::new();
        for save in self.to_strip.iter().rev() {
            job.check_stop()?;
            if let Err(problem) = strip::apply(job, save) {
                let path = &save.candidate.path;
                failures.push(message!("{path}: {}", problem.unless_outage()?));
            }
        }
        if failures.is_empty() {
            return Ok(());
        }
        Err(Error::incomplete(message!(
            "the other saves are pruned, but these were not stripped:\n  {}",
            Message::join(failures, "\n  ")
        )))
    }
}

impl Surveyed {
    fn row(&self, fate: Fate, reason: String) -> PrunedSave {
        PrunedSave {
            path: self.candidate.path.to_string(),
            tag: self.candidate.tag.clone(),
            step: self.step,
            fate,
            reason,
            bytes: self.parts.iter().map(|part| part.bytes()).sum(),
            bytes_freed: 0,
            left: Vec::new(),
        }
    }
}
