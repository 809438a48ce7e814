//! The saves that the trainer found best, and the best by the caller's metric.

use std::collections::{BTreeMap, BTreeSet};

use reslice_core::{Error, Result, Setting, State, message};
use reslice_discovery::Folder;
use reslice_frameworks::{EVALUATION_PREFIX, Scores};
use reslice_plan::in_parallel;

use super::Job;
use super::fates::Reasons;
use super::pointers::keep_named;
use super::series::{metrics_in, series_of};
use super::survey::{Run, Surveyed};
use crate::request::Metric;

pub(super) fn keep_best(job: Job, run: &Run, reasons: &mut Reasons) -> Result<()> {
    // What a job may resume from, and Trainer's final state.
    let mut records = vec![Scores::in_folder(&Folder::list(&run.folder)?)?];
    let newest = run.saves.iter().position(Surveyed::is_complete);
    let mut series = BTreeSet::new();
    for (index, save) in run.saves.iter().enumerate() {
        let is_head = save.has_weights && series.insert(series_of(save));
        if Some(index) == newest || is_head || save.is_tracked && save.has_weights {
            records.push(scores_of(job, save)?);
        }
    }
    for scores in &records {
        for path in &scores.best {
            keep_named(run, path, "the trainer records it as the best", reasons);
        }
        if let Some(path) = &scores.base {
            keep_named(run, path, "it is the base of a later adapter", reasons);
        }
    }
    match &job.request.keep_best {
        Some(metric) => keep_by_metric(job, run, metric, reasons),
        None if records.iter().all(|it| it.best.is_empty()) => keep_extremes(job, run, reasons),
        None => Ok(()),
    }
}

/// With `save_weights_only`, Lightning records neither its best save nor whether more is better. Only the names have scores.
fn keep_extremes(job: Job, run: &Run, reasons: &mut Reasons) -> Result<()> {
    let mut by_metric = BTreeMap::<_, Vec<(usize, f64)>>::new();
    for (index, save) in run
        .saves
        .iter()
        .enumerate()
        .filter(|(_, it)| it.is_complete())
    {
        let name = save.candidate.path.name();
        let mut scores = Scores::default();
        scores.add_name(&name);
        for key in metrics_in(&name) {
            if let Some(&value) = scores.values.get(&key) {
                by_metric
                    .entry((series_of(save), key))
                    .or_default()
                    .push((index, value));
            }
        }
    }
    for ((_, key), mut values) in by_metric {
        if let Some(newest) = &run.saves[values[0].0].save
            && job.source.holds_optimizer(newest)? != Some(false)
        {
            continue;
        }
        values.sort_by(|a, b| a.1.total_cmp(&b.1));
        for ((index, _), end) in [(values[0], "lowest"), (values[values.len() - 1], "highest")] {
            reasons.keep(
                index,
                format!("it has the {end} {key}, and the job records no best save"),
            );
        }
    }
    Ok(())
}

fn keep_by_metric(job: Job, run: &Run, metric: &Metric, reasons: &mut Reasons) -> Result<()> {
    let all = in_parallel(&run.saves, |save| match save.has_weights {
        true => scores_of(job, save),
        false => Ok(Scores::default()),
    });
    let all = all.into_iter().collect::<Result<Vec<_>>>()?;
    let name = recorded_name(run, metric, &all)?;
    let recorded = all.iter().find_map(|it| it.is_more_better.get(&name));
    let Some(is_more_better) = metric.is_more_better.or(recorded.copied()) else {
        return Err(Error::invalid(message!(
            "the trainer has not recorded whether more or less {name} is better; give {} or {}",
            Setting::KeepBest.to(format!("{name}:min")),
            Setting::KeepBest.to(format!("{name}:max"))
        )));
    };
    let merit = |value: f64| if is_more_better { value } else { -value };
    // A stripped save competes too: its weights may be the best that there are. Of equals, the oldest wins, as in Trainer.
    let best = (all.iter().enumerate())
        .filter_map(|(index, scores)| Some((index, *scores.values.get(&name)?)))
        .max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)));
    if let Some((index, value)) = best {
        reasons.keep(index, format!("it has the best {name}, {value}"));
    }
    Ok(())
}

/// What the saves call `metric`. As for Trainer, `loss` means `eval_loss` where there is one.
fn recorded_name(run: &Run, metric: &Metric, all: &[Scores]) -> Result<String> {
    let known: BTreeSet<&String> = all.iter().flat_map(|it| it.values.keys()).collect();
    let plain = &metric.name;
    let mut names = [format!("{EVALUATION_PREFIX}{plain}"), plain.clone()].into_iter();
    names.find(|name| known.contains(name)).ok_or_else(|| {
        let known: Vec<_> = known.iter().map(|name| name.as_str()).collect();
        let advice = match known.is_empty() {
            true => "or any other metric".into(),
            false => format!("but they have {}", known.join(", ")),
        };
        Error::invalid(message!(
            "{}: no save in {} records it for its step, {advice}",
            Setting::KeepBest.to(plain),
            &run.root
        ))
    })
}

fn scores_of(job: Job, surveyed: &Surveyed) -> Result<Scores> {
    job.check_stop()?;
    let path = &surveyed.candidate.path;
    let mut scores = match surveyed.is_folder {
        true => Scores::in_folder(&Folder::list(path)?)?,
        false => Scores::default(),
    };
    scores.add_name(&path.name());
    if let Some(save) = &surveyed.save
        && let Some(checkpoint) = job.source.peek(save, State::All)?
        && let Some(callbacks) = checkpoint.extras.entry("callbacks")
    {
        scores.add_callbacks(callbacks)?;
    }
    if let Some(marker) = &surveyed.marker {
        scores.values.extend(marker.metrics.clone());
    }
    Ok(scores)
}

/// The finite metrics of a save, which its marker keeps when the files that had them are gone.
pub(super) fn metrics_of(job: Job, save: &Surveyed) -> Result<Vec<(String, f64)>> {
    let values = scores_of(job, save)?.values.into_iter();
    Ok(values.filter(|(_, value)| value.is_finite()).collect())
}
