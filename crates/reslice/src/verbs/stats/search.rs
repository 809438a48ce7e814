//! Finds the first save of a run with a NaN or an infinity, by bisection.

use reslice_core::{Entry, Error, Location, Result, State, message};
use reslice_discovery::{Candidate, Need, Save};
use serde::Serialize;

use super::finite::{Verdict, is_fault_of_save, judge};
use super::{Stats, measure, selected};
use crate::context::Context;
use crate::request::ReadRequest;

/// How [`Options::first_bad`](crate::Options::first_bad) came to its save.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Search {
    /// The step of that save, where it has one.
    pub step: Option<u64>,
    /// The newest save that was found finite: the one before the first bad one, or else the newest of all.
    pub last_good: Option<String>,
    /// Its step.
    pub last_good_step: Option<u64>,
    /// How many saves there were to search, complete or not.
    pub saves: usize,
    /// How many of them had their values read.
    pub saves_read: usize,
}

/// A save whose values have been read.
struct Probe {
    path: String,
    step: Option<u64>,
    entries: Vec<Entry>,
    verdict: Verdict,
}

/// The statistics of the first bad save under `root`, or else of the newest.
///
/// Training does not recover from a NaN, so all saves after a bad one are taken to be bad.
pub(super) fn first_bad(
    request: &ReadRequest,
    context: &Context,
    root: &Location,
) -> Result<Stats> {
    // The saves that may still be the first bad one, oldest first.
    let mut suspects = request.source.finder().history(root)?;
    let saves = suspects.len();
    let mut saves_read = 0;
    let mut good = None;
    let mut bad = None;
    while !suspects.is_empty() {
        // The newest comes first, since a sound run needs no other.
        let index = match bad {
            None => suspects.len() - 1,
            Some(_) => suspects.len() / 2,
        };
        let probe = match probe(request, context, &suspects[index], bad.is_some()) {
            Ok(probe) => probe,
            Err(problem) if is_fault_of_save(&problem) => {
                let path = suspects.remove(index).path;
                context
                    .notes
                    .warn(message!("passed over {path}: {}", problem));
                continue;
            }
            Err(error) => return Err(error),
        };
        saves_read += 1;
        if let Verdict::Finite(_) = probe.verdict {
            suspects.drain(..=index);
            good = Some(probe);
        } else {
            suspects.truncate(index);
            bad = Some(probe);
        }
    }

    let last_good = good.as_ref().map(|probe| probe.path.clone());
    let last_good_step = good.as_ref().and_then(|probe| probe.step);
    let Some(found) = bad.or(good) else {
        return Err(Error::incomplete(format!(
            "{root} has no complete save that can be read"
        )));
    };
    let (ok, tensors) = match found.verdict {
        Verdict::Finite(tensors) => (true, tensors),
        Verdict::Broken(_) => (false, measure(context, &found.entries)?),
    };
    Ok(Stats {
        path: found.path,
        ok,
        tensors,
        search: Some(Search {
            step: found.step,
            last_good,
            last_good_step,
            saves,
            saves_read,
        }),
        warnings: context.notes.warnings(),
    })
}

/// `is_old` says that a later save is complete.
fn probe(
    request: &ReadRequest,
    context: &Context,
    candidate: &Candidate,
    is_old: bool,
) -> Result<Probe> {
    let (save, state) = complete_save(request, candidate, is_old)?;
    let checkpoint = request.edit(request.source.read(&save, state)?)?;
    let step = candidate.step.or(checkpoint.extras.step);
    let entries = selected(checkpoint, &save, context)?;
    Ok(Probe {
        path: candidate.path.to_string(),
        step,
        verdict: judge(context, &entries)?,
        entries,
    })
}

/// The save of `candidate`, and the state to read.
///
/// Users delete the optimizers of old saves, which are then judged by their weights. The newest may be unfinished.
fn complete_save(
    request: &ReadRequest,
    candidate: &Candidate,
    is_old: bool,
) -> Result<(Save, State)> {
    let finder = request.source.finder();
    let complete = |need| {
        finder.complete(candidate, need).map_err(|mut problems| {
            let outage = problems.iter().position(Error::is_transient);
            problems.swap_remove(outage.unwrap_or(0))
        })
    };
    let with = |state| Ok((complete(Need::Tensors(state))?, state));
    if let Some(state) = request.source.state {
        return with(state);
    }
    if !is_old {
        complete(Need::Resume)?;
    }
    match with(State::All) {
        Ok((save, state)) if save.weights_folder.is_none() => Ok((save, state)),
        Ok(_) => with(State::Model),
        Err(error) if error.is_transient() || !is_old => Err(error),
        Err(problem) => {
            let (save, state) = with(State::Model)?;
            request.source.notes.warn(message!(
                "only the weights of {} are read: {}",
                &candidate.path,
                problem
            ));
            Ok((save, state))
        }
    }
}
