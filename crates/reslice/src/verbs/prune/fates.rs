//! Which saves stay as they are, and why.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use reslice_conventions::hf_trainer::TRAINER_STATE;
use reslice_core::{Error, Optional, Result, Setting, State, message};
use reslice_frameworks::FileRole;

use super::series::{number_of, series_of};
use super::survey::{Run, Surveyed};
use super::{Job, best, pointers};
use crate::verbs::stats::finite::has_broken_sample;

/// A save in which nothing has changed for this long is not in writing.
const QUIET: Duration = Duration::from_secs(3600);
/// Saves that are written closer together than this may have been copied, in any order.
const LEAST_GAP: Duration = Duration::from_secs(60);

/// For each save of a run, the first reason to keep it that was found.
pub(super) struct Reasons(Vec<Option<String>>);

impl Reasons {
    pub(super) fn keep(&mut self, index: usize, reason: impl Into<String>) {
        self.0[index].get_or_insert_with(|| reason.into());
    }

    pub(super) fn is_kept(&self, index: usize) -> bool {
        self.0[index].is_some()
    }
}

/// For each save of `run`, why it stays. `None` if it need not.
pub(super) fn reasons_to_keep(job: Job, run: &Run) -> Result<Vec<Option<String>>> {
    let mut reasons = Reasons(vec![None; run.saves.len()]);
    let mut all_series = HashMap::<String, Vec<usize>>::new();
    for (index, save) in run.saves.iter().enumerate() {
        match (save.obstacle, series_of(save)) {
            (Some(obstacle), _) => reasons.keep(index, obstacle),
            (None, None) => reasons.keep(index, "it is not one of a numbered series"),
            (None, Some(series)) => all_series.entry(series).or_default().push(index),
        }
    }
    for series in all_series.values() {
        keep_last(job, run, series, &mut reasons);
        keep_unsure(run, series, &mut reasons);
    }
    pointers::keep_tracked(run, &mut reasons)?;
    best::keep_best(job, run, &mut reasons)?;
    if let Some(every) = job.request.keep_every {
        keep_every(run, every.get(), &mut reasons)?;
    }
    keep_an_optimizer(job, run, &all_series, &mut reasons)?;
    for series in all_series.values() {
        keep_a_finite_save(job, run, series, &mut reasons)?;
    }
    // Last, since it matters which saves stay.
    pointers::keep_linked(run, &mut reasons)?;
    Ok(reasons.0)
}

/// Keeps each save of `series` until enough newer ones are complete.
fn keep_last(job: Job, run: &Run, series: &[usize], reasons: &mut Reasons) {
    let wanted = job.request.keep_last;
    let newest = run.saves.iter().position(Surveyed::is_complete);
    let mut count = 0;
    for &index in series {
        let reason = match (run.saves[index].is_complete(), count) {
            _ if count == wanted => return,
            (true, 0) if newest == Some(index) => "it is the newest complete save".into(),
            (true, 0) => "it is the newest complete save of its series".into(),
            (true, _) => format!("it is one of the last {wanted}"),
            _ if run.saves[index].marker.is_some() => "it has only weights".into(),
            (false, 0) => "it is incomplete, and may still be in writing".into(),
            (false, _) => format!("it is incomplete, and newer than one of the last {wanted}"),
        };
        reasons.keep(index, reason);
        count += usize::from(run.saves[index].is_complete());
    }
}

/// Keeps the saves that a job may be at work on, and those that are not understood.
fn keep_unsure(run: &Run, series: &[usize], reasons: &mut Reasons) {
    let saves = || series.iter().map(|&index| (index, &run.saves[index]));
    let newest = saves().find(|(_, save)| save.is_complete());
    let newest_time = newest.and_then(|(_, save)| save.modified);
    for (index, save) in saves().filter(|(_, save)| save.marker.is_none()) {
        if !save.problems.iter().all(shows_incomplete_save) {
            reasons.keep(index, "it cannot be checked");
        } else if !is_recent(save.modified) {
            continue;
        } else if !save.is_complete() {
            reasons.keep(index, "it is incomplete, and may still be in writing");
        } else if newest_time.is_some_and(|time| written(save) > Some(time + LEAST_GAP)) {
            reasons.keep(index, "a job has just written it, after a later step");
        }
    }
}

fn is_recent(modified: Option<SystemTime>) -> bool {
    let age = modified.and_then(|time| time.elapsed().ok());
    age.is_none_or(|age| age < QUIET)
}

/// When its job wrote the last of its tensors.
fn written(save: &Surveyed) -> Option<SystemTime> {
    let parts = save.parts.iter().filter(|part| part.role != FileRole::Side);
    parts.filter_map(|part| part.stat.modified).max()
}

/// Whether `problem` shows a save to be incomplete, and not only that reslice cannot read it.
fn shows_incomplete_save(problem: &Error) -> bool {
    use reslice_store::Error::{NotFound, Short};
    matches!(
        problem.root_cause(),
        Error::Incomplete(_)
            | Error::Damaged { .. }
            | Error::Mismatch(_)
            | Error::Store(NotFound { .. } | Short { .. })
    )
}

fn keep_every(run: &Run, every: u64, reasons: &mut Reasons) -> Result<()> {
    for (index, save) in run.saves.iter().enumerate() {
        if reasons.is_kept(index) {
            continue;
        }
        let Some(number) = number_of(save) else {
            return Err(Error::invalid(message!(
                "{} needs the step of every save, but {} has no step",
                Setting::KeepEvery,
                &save.candidate.path
            )));
        };
        if number.is_multiple_of(every) {
            reasons.keep(index, format!("{number} is a multiple of {every}"));
        }
    }
    Ok(())
}

/// Weights alone count as complete where the save before has no more. They must not push out what a job resumes from.
///
/// And a series of weights alone, beside one that has optimizers, is someone's exports.
fn keep_an_optimizer(
    job: Job,
    run: &Run,
    all_series: &HashMap<String, Vec<usize>>,
    reasons: &mut Reasons,
) -> Result<()> {
    let mut without_optimizer = Vec::new();
    for series in all_series.values() {
        match newest_with_optimizer(job, run, series)? {
            Some(index) => reasons.keep(index, "it is the newest save with an optimizer"),
            None => without_optimizer.push(series),
        }
    }
    // With `save_only_model`, no save has an optimizer, but Trainer's own have its state.
    if without_optimizer.len() == all_series.len() {
        without_optimizer
            .retain(|series| !series.iter().any(|&index| is_trainers(&run.saves[index])));
    }
    if without_optimizer.len() < all_series.len() {
        for &index in without_optimizer.into_iter().flatten() {
            reasons.keep(
                index,
                "the saves named like it have only weights, so they look like exports",
            );
        }
    }
    Ok(())
}

fn is_trainers(save: &Surveyed) -> bool {
    save.parts
        .iter()
        .any(|part| part.path.ends_with(TRAINER_STATE))
}

fn newest_with_optimizer(job: Job, run: &Run, series: &[usize]) -> Result<Option<usize>> {
    for &index in series {
        job.check_stop()?;
        let surveyed = &run.saves[index];
        let Some(save) = surveyed.save.as_ref().filter(|_| surveyed.is_complete()) else {
            continue;
        };
        let mut roles = surveyed.parts.iter().map(|part| part.role);
        if roles.any(|role| role == FileRole::Optimizer)
            || job.source.holds_optimizer(save)? != Some(false)
        {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

/// A job may go on saving after its weights have become NaN. Those saves must not push out the last sound one.
fn keep_a_finite_save(job: Job, run: &Run, series: &[usize], reasons: &mut Reasons) -> Result<()> {
    if series.iter().all(|&index| reasons.is_kept(index)) {
        return Ok(());
    }
    for &index in series
        .iter()
        .filter(|&&index| run.saves[index].is_complete())
    {
        job.check_stop()?;
        if !is_broken(job, &run.saves[index])? {
            reasons.keep(index, "the newer saves have NaN or Inf in their weights");
            break;
        }
    }
    Ok(())
}

/// False also if the weights cannot be read.
fn is_broken(job: Job, surveyed: &Surveyed) -> Result<bool> {
    let Some(save) = &surveyed.save else {
        return Ok(false);
    };
    let Some(weights) = job.source.peek(save, State::Model)? else {
        return Ok(false);
    };
    Ok(has_broken_sample(job.context, &weights.entries).optional()? == Some(true))
}
