//! Converts the saves of a run while it trains.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use reslice_core::{Error, Location, Notes, Result, State};
use reslice_discovery::{Candidate, Contents, Need, Save, Selection};
use serde::Serialize;

use crate::describe::{Format, Verb};
use crate::existing::{Existing, Stamps};
use crate::exports::Exports;
use crate::job::Job;
use crate::{Options, Report};

const STEP: &str = "{step}";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(2);
/// How soon a wait notices that it should stop.
const TICK: Duration = Duration::from_millis(20);
/// How soon a save that has not changed is tried again: what it lacked may lie outside its own files.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// What `watch` did with one save.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Watched {
    /// It was converted.
    Converted(Report),
    /// It could not be converted, or the run could not be listed. Watching goes on.
    #[non_exhaustive]
    Failed {
        /// The save, or the run.
        source: String,
        /// Why.
        error: String,
    },
}

/// Converts each save under `root` once it is complete, until [`Control::stop`](crate::Control::stop) is set or, with
/// `options.once`, for one round. What an earlier call converted is not converted again.
///
/// If `target` holds `{step}`, each save goes to a place of its own. Otherwise it always holds the newest.
pub fn watch(
    root: &Location,
    target: &Location,
    options: &Options,
    mut tell: impl FnMut(&Watched) + Send,
) -> Result<()> {
    let interval = options
        .interval
        .map_or(Ok(DEFAULT_INTERVAL), Duration::try_from_secs_f64);
    let interval =
        interval.map_err(|_| Error::invalid("--interval must be a number of seconds"))?;
    if options.step.is_some() || options.tag.is_some() || options.shares_the_output() {
        return Err(Error::invalid(
            "watch takes every save whole: --step, --tag, --rank, --part and the like do not apply",
        ));
    }
    options
        .to
        .as_deref()
        .map(|name| Format::named(name, Verb::Convert))
        .transpose()?;
    // A trainer may cut or replace a file at any time, and a mapping would not take that well.
    let options = Options {
        no_mmap: true,
        ..options.clone()
    };
    let (mut watcher, stop) = (
        Watcher {
            root,
            target,
            options: &options,
            seen: HashMap::new(),
            exports: Exports::new(
                root,
                before_step(target),
                !target.to_string().contains(STEP),
                &options,
            ),
            newest: None,
            last_failure: None,
        },
        &options.control.stop,
    );
    loop {
        let next_round = Instant::now().checked_add(interval);
        match Job::run(&options, &[root, target], |job| {
            watcher.round(job, &mut tell)
        }) {
            Err(Error::Interrupted) => return Ok(()),
            result if options.once || result.is_err() => return result,
            _ => {}
        }
        while !stop.load(Ordering::Relaxed) && next_round.is_none_or(|next| Instant::now() < next) {
            std::thread::sleep(TICK);
        }
        if stop.load(Ordering::Relaxed) {
            return Ok(());
        }
    }
}

struct Watcher<'a> {
    root: &'a Location,
    target: &'a Location,
    options: &'a Options,
    seen: HashMap<String, Seen>,
    exports: Exports,
    /// The save that a fixed target is known to hold.
    newest: Option<Candidate>,
    last_failure: Option<String>,
}

/// What is known of a save, for as long as its files stay as they are.
struct Seen {
    fingerprint: u64,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// Its files changed since the last round.
    Growing,
    /// Of a step that is not wanted.
    Unwanted,
    Done,
    /// It was incomplete, or its conversion failed.
    Tried(Instant),
}

impl Watcher<'_> {
    fn round(&mut self, job: &Job, tell: &mut impl FnMut(&Watched)) -> Result<()> {
        let selection = Selection::with_suffix(self.options.suffix.clone());
        let mut candidates = match job
            .finder_for(selection, Notes::default())
            .list(self.root, true)
        {
            Ok(run) => run.candidates,
            Err(nothing @ Error::NoSave(_)) => {
                if self.options.once {
                    job.notes().warn(nothing.to_string());
                }
                Vec::new()
            }
            Err(error) => {
                if self.last_failure.replace(error.to_string()) != Some(error.to_string()) {
                    tell(&Watched::Failed {
                        source: self.root.to_string(),
                        error: error.to_string(),
                    });
                }
                return Ok(());
            }
        };
        // An export may lie among the saves, and must not be taken for one.
        let exports = self.target.canonical();
        let had_saves = !candidates.is_empty();
        candidates.retain(|candidate| !is_instance(&exports, &candidate.path.canonical()));
        if had_saves && candidates.is_empty() {
            let (root, target) = (self.root, self.target);
            job.notes().warn(format!(
                "every save in {root} has the form of {target}, and is taken for an export"
            ));
        }
        let mut before = std::mem::take(&mut self.seen);
        let is_each = self.target.to_string().contains(STEP);
        if is_each {
            candidates.reverse();
        }
        for candidate in &candidates {
            // While the newest save changes, or once it is deleted, a fixed target must not go back to an older one.
            let is_later = |newest: &Candidate| match newest.position().zip(candidate.position()) {
                Some((theirs, ours)) => theirs > ours,
                None => candidate.step.is_some() && newest.step > candidate.step,
            };
            if self.newest.as_ref().is_some_and(is_later) {
                continue;
            }
            let (key, Ok(fingerprint)) = (candidate.path.to_string(), fingerprint(candidate))
            else {
                continue;
            };
            let known = before
                .remove(&key)
                .filter(|seen| seen.fingerprint == fingerprint)
                .map(|seen| seen.outcome);
            let outcome = match known {
                None if !self.options.once => Outcome::Growing,
                Some(Outcome::Tried(when)) if when.elapsed() < RETRY_AFTER => Outcome::Tried(when),
                Some(settled @ (Outcome::Unwanted | Outcome::Done)) => settled,
                _ => self.attempt(job, candidate, &candidates, tell)?,
            };
            self.seen.insert(
                key,
                Seen {
                    fingerprint,
                    outcome,
                },
            );
            if outcome == Outcome::Done && !is_each {
                self.newest = Some(candidate.clone());
                break;
            }
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        job: &Job,
        candidate: &Candidate,
        run: &[Candidate],
        tell: &mut impl FnMut(&Watched),
    ) -> Result<Outcome> {
        match self.convert(job, candidate, run) {
            Ok(Err(outcome)) => Ok(outcome),
            Ok(Ok(report)) => {
                tell(&Watched::Converted(report));
                Ok(Outcome::Done)
            }
            Err(Error::Interrupted) => Err(Error::Interrupted),
            Err(error) => {
                tell(&Watched::Failed {
                    source: candidate.path.to_string(),
                    error: error.to_string(),
                });
                Ok(Outcome::Tried(Instant::now()))
            }
        }
    }

    /// The report, or why there was nothing to do.
    fn convert(
        &mut self,
        job: &Job,
        candidate: &Candidate,
        run: &[Candidate],
    ) -> Result<Result<Report, Outcome>> {
        let save = match job.finder().complete(candidate, need(self.options)) {
            Ok(save) => save,
            Err(problems) => {
                if let Some(problem) = problems.first().filter(|_| self.options.once) {
                    job.notes()
                        .warn(format!("passed over {}: {problem}", candidate.path));
                }
                let incomplete = Outcome::Tried(Instant::now());
                return problems
                    .into_iter()
                    .find(Error::is_transient)
                    .map_or(Ok(Err(incomplete)), Err);
            }
        };
        let step = match save.step {
            Some(step) => Some(step),
            None => job.step(&save)?,
        };
        if step
            .is_some_and(|step| !step.is_multiple_of(self.options.every.map_or(1, NonZeroU64::get)))
        {
            return Ok(Err(Outcome::Unwanted));
        }
        let is_told_by_step = save.position.is_none() || save.step_folder.is_some();
        let label = step
            .filter(|_| is_told_by_step)
            .map_or(save.tag.clone(), |step| step.to_string());
        let target = instance(self.target, &label);
        let (root, options) = (self.root, self.options);
        // `Exports` decides what may be replaced. But a target that appears during the conversion is someone else's.
        let replacing = Options {
            force: options.force || target.stat()?.is_some(),
            ..options.clone()
        };
        let search = || find_export(root, run, &target, options);
        let report = Job::run(&replacing, &[root, &target], |job| {
            self.exports
                .export(job, save, step, &target, options.force, &search)
        })?;
        Ok(report.ok_or(Outcome::Done))
    }
}

fn need(options: &Options) -> Need {
    Need::Tensors(options.state.unwrap_or(State::Model))
}

/// The files at `target`, if they are the export of one of the saves in `run`.
fn find_export(
    root: &Location,
    run: &[Candidate],
    target: &Location,
    options: &Options,
) -> Result<Option<Stamps>> {
    // Nobody asked to convert these saves, so their warnings and faults are of no interest.
    let mut quiet = options.clone();
    quiet.control.notes = Notes::default();
    quiet.control.progress = None;
    Job::run(&quiet, &[root, target], |job| {
        for candidate in run {
            let Ok(save) = job.finder().complete(candidate, need(options)) else {
                continue;
            };
            match export_of(job, save, target) {
                Ok(Some(files)) => return Ok(Some(files)),
                Err(error) if error.is_transient() => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        job.check_stores()?;
        Ok(None)
    })
}

/// The files at `target`, if they are the export of `save`.
fn export_of(job: &Job, save: Save, target: &Location) -> Result<Option<Stamps>> {
    let described = job.describe_save(save, Some(target), Verb::Convert)?;
    let mut existing = Existing::at(target, job, &described.saves)?;
    let is_export = existing.any_missing(&described.output.files)?.is_none();
    Ok(is_export.then(|| existing.proven().clone()))
}

/// Of the name, size and time of each file. Names count, since the last act of a save is often a rename.
fn fingerprint(candidate: &Candidate) -> Result<u64> {
    Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(candidate.files()?))
}

/// The parts of `pattern` before the first that holds `{step}`.
fn before_step(pattern: &Location) -> Location {
    let parts = pattern
        .path()
        .iter()
        .take_while(|part| !part.to_string_lossy().contains(STEP));
    let path: PathBuf = parts.collect();
    Location::new(
        pattern.store().clone(),
        if path.as_os_str().is_empty() {
            ".".into()
        } else {
            path
        },
    )
}

/// `pattern` with `label` in the place of its `{step}`.
fn instance(pattern: &Location, label: &str) -> Location {
    let parts = pattern
        .path()
        .iter()
        .map(|part| match part.to_string_lossy() {
            text if text.contains(STEP) => text.replace(STEP, label).into(),
            _ => part.to_owned(),
        });
    Location::new(pattern.store().clone(), parts.collect::<PathBuf>())
}

/// Whether `path` is `pattern`, with anything in the place of its `{step}`.
fn is_instance(pattern: &Location, path: &Location) -> bool {
    let (pattern, path) = (pattern.to_string(), path.to_string());
    let Some((before, after)) = pattern.split_once(STEP) else {
        return pattern == path;
    };
    // `run/{step}` would else stand for every save of the run.
    let is_bare = before.ends_with('/') && after.is_empty();
    let fits = |c: char| {
        if is_bare {
            c.is_ascii_digit() || c == '_'
        } else {
            c != '/'
        }
    };
    path.strip_prefix(before)
        .and_then(|rest| rest.strip_suffix(after))
        .is_some_and(|label| label.chars().all(fits))
}
