//! Converts the saves of a run while it trains.

mod exports;
mod pattern;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use reslice_core::{Error, Location, Notes, Optional, Result, message};
use reslice_discovery::{Candidate, Save, fail_on_outage};
use serde::Serialize;

use self::exports::Exports;
use crate::commit::Target;
use crate::commit::existing::{Existing, Stamps};
use crate::request::{WatchRequest, WriteRequest};
use crate::source::Source;
use crate::{Options, Report, output};

/// How soon a wait notices that it should stop.
const TICK: Duration = Duration::from_millis(20);
/// How soon a save that has not changed is tried again: what it lacked may lie outside its own files.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// What `watch` did with one save.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[expect(
    clippy::large_enum_variant,
    reason = "there is one at a time, and callers match on it"
)]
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
    target.check_writable()?;
    let request = WatchRequest::new(options)?;
    let mut watcher = Watcher {
        root,
        target,
        request: &request,
        tell: &mut tell,
        seen: HashMap::new(),
        exports: Exports::new(root, target, &request.fingerprint),
        newest: None,
        last_failure: None,
    };
    let is_stopped = || request.stop.load(Ordering::Relaxed);
    loop {
        let next_round = Instant::now().checked_add(request.interval);
        match watcher.round() {
            Err(Error::Interrupted) => return Ok(()),
            result => result?,
        }
        if request.once {
            return Ok(());
        }
        while !is_stopped() && next_round.is_none_or(|next| Instant::now() < next) {
            std::thread::sleep(TICK);
        }
        if is_stopped() {
            return Ok(());
        }
    }
}

struct Watcher<'a> {
    root: &'a Location,
    target: &'a Location,
    request: &'a WatchRequest<'a>,
    tell: &'a mut (dyn FnMut(&Watched) + Send),
    /// By the save's path.
    seen: HashMap<String, Seen>,
    exports: Exports,
    /// The save that a fixed target is known to hold.
    newest: Option<Candidate>,
    /// Why the run could not be listed. It is told once, and not in each round.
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
    /// Looks at the run once, and converts what is ready.
    fn round(&mut self) -> Result<()> {
        let conversion = self.request.conversion()?;
        let source = &conversion.source;
        conversion
            .runtime
            .run(&[self.root, self.target], |_| match self.list(source) {
                Ok(run) => self.convert_ready_saves(source, &run),
                Err(error) => self.tell_of_listing(error, &source.notes),
            })
    }

    /// The saves of the run, in the order in which they are tried.
    fn list(&self, source: &Source) -> Result<Vec<Candidate>> {
        let mut candidates = match source.finder_of_all_steps().list(self.root, true) {
            Ok(run) => run.candidates,
            Err(nothing @ Error::NoSave(_)) => {
                if self.request.once {
                    source.notes.warn(nothing);
                }
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        // An export may lie among the saves, and must not be taken for one.
        let exports = self.target.canonical();
        let had_saves = !candidates.is_empty();
        candidates.retain(|candidate| !pattern::is_instance(&exports, &candidate.path.canonical()));
        if had_saves && candidates.is_empty() {
            source.notes.warn(format!(
                "every save in {} matches the destination {}, so each is taken for an export and none is converted; choose another destination",
                self.root, self.target
            ));
        }
        if pattern::has_step(self.target) {
            candidates.reverse();
        }
        Ok(candidates)
    }

    fn tell_of_listing(&mut self, error: Error, notes: &Notes) -> Result<()> {
        if matches!(error, Error::Interrupted) {
            return Err(error);
        }
        let error = notes.spell(error);
        if self.last_failure.as_ref() != Some(&error) {
            self.last_failure = Some(error.clone());
            let source = self.root.to_string();
            (self.tell)(&Watched::Failed { source, error });
        }
        Ok(())
    }

    fn convert_ready_saves(&mut self, source: &Source, run: &[Candidate]) -> Result<()> {
        let mut before = std::mem::take(&mut self.seen);
        for candidate in run {
            // While the newest save changes, or once it is deleted, a fixed target must not go back to an older one.
            if self
                .newest
                .as_ref()
                .is_some_and(|newest| newest.is_later_than(candidate))
            {
                continue;
            }
            let fingerprint = match fingerprint(candidate).optional() {
                Ok(Some(fingerprint)) => fingerprint,
                // The trainer has just deleted it.
                Ok(None) => continue,
                Err(outage) => {
                    // What is known of the other saves still holds.
                    self.seen.extend(before);
                    return self.tell_of_listing(outage, &source.notes);
                }
            };
            let key = candidate.path.to_string();
            let known = match before.remove(&key) {
                Some(seen) if seen.fingerprint == fingerprint => Some(seen.outcome),
                _ => None,
            };
            let outcome = match known {
                None if !self.request.once => Outcome::Growing,
                Some(Outcome::Tried(when)) if when.elapsed() < RETRY_AFTER => Outcome::Tried(when),
                Some(settled @ (Outcome::Unwanted | Outcome::Done)) => settled,
                _ => self.attempt(source, candidate, run)?,
            };
            self.seen.insert(
                key,
                Seen {
                    fingerprint,
                    outcome,
                },
            );
            if outcome == Outcome::Done && !pattern::has_step(self.target) {
                self.newest = Some(candidate.clone());
                break;
            }
        }
        Ok(())
    }

    /// Converts `candidate`, and tells of a failure.
    fn attempt(
        &mut self,
        source: &Source,
        candidate: &Candidate,
        run: &[Candidate],
    ) -> Result<Outcome> {
        match self.convert(source, candidate, run) {
            Ok(outcome) => Ok(outcome),
            Err(Error::Interrupted) => Err(Error::Interrupted),
            Err(error) => {
                let failed = Watched::Failed {
                    source: candidate.path.to_string(),
                    error: source.notes.spell(error),
                };
                (self.tell)(&failed);
                Ok(Outcome::Tried(Instant::now()))
            }
        }
    }

    fn convert(
        &mut self,
        source: &Source,
        candidate: &Candidate,
        run: &[Candidate],
    ) -> Result<Outcome> {
        let Some(save) = self.complete_save(source, candidate)? else {
            return Ok(Outcome::Tried(Instant::now()));
        };
        let step = source.step_of(&save)?;
        if step.is_some_and(|step| !step.is_multiple_of(self.request.every)) {
            return Ok(Outcome::Unwanted);
        }
        let label = match step {
            Some(step) if candidate.is_told_by_step(&save) => step.to_string(),
            _ => candidate.tag.clone(),
        };
        let place = pattern::instance(self.target, &label);

        let mut conversion = self.request.conversion()?;
        let force = conversion.commit.force;
        // `Exports` decides what may be replaced. But a target that appears during the conversion is someone else's.
        conversion.commit.force = force || place.stat()?.is_some();
        let search = || find_export(self.request, self.root, run, &place);
        let report = conversion.runtime.run(&[self.root, &place], |context| {
            let planned = output::describe_save(&conversion, save, Some(&place))?;
            let target = Target::new(&place, context, &conversion);
            self.exports.export(target, planned, step, force, &search)
        })?;
        if let Some(report) = report {
            (self.tell)(&Watched::Converted(report));
        }
        Ok(Outcome::Done)
    }

    /// `None` if it lacks something.
    fn complete_save(&self, source: &Source, candidate: &Candidate) -> Result<Option<Save>> {
        let problems = match source.finder().complete(candidate, self.request.need) {
            Ok(save) => return Ok(Some(save)),
            Err(problems) => problems,
        };
        if self.request.once
            && let Some(problem) = problems.first()
        {
            source
                .notes
                .warn(message!("passed over {}: {}", &candidate.path, problem));
        }
        match problems.into_iter().find(Error::is_transient) {
            Some(error) => Err(error),
            None => Ok(None),
        }
    }
}

/// The files at `place`, if they are the export of one of the saves in `run`.
fn find_export(
    request: &WatchRequest,
    root: &Location,
    run: &[Candidate],
    place: &Location,
) -> Result<Option<Stamps>> {
    // Nobody asked to convert these saves, so their warnings and faults are of no interest.
    let conversion = request.quiet_conversion()?;
    conversion.runtime.run(&[root, place], |context| {
        let target = Target::new(place, context, &conversion);
        for candidate in run {
            let save = match conversion.source.finder().complete(candidate, request.need) {
                Ok(save) => save,
                Err(problems) => {
                    fail_on_outage(&problems)?;
                    continue;
                }
            };
            match export_of(&conversion, save, target) {
                Ok(Some(files)) => return Ok(Some(files)),
                Err(error) if error.is_transient() => return Err(error),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(None)
    })
}

/// The files at `target`, if they are the export of `save`.
fn export_of(conversion: &WriteRequest, save: Save, target: Target) -> Result<Option<Stamps>> {
    let planned = output::describe_save(conversion, save, Some(target.location))?;
    let mut existing = Existing::at(target, &planned.saves)?;
    if existing.any_missing(&planned.output.files)?.is_some() {
        return Ok(None);
    }
    Ok(Some(existing.proven().clone()))
}

/// Of the name, size and time of each file. Names count, since the last act of a save is often a rename.
fn fingerprint(candidate: &Candidate) -> Result<u64> {
    Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(candidate.files()?))
}
