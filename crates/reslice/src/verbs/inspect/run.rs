//! What the headers say about the run that a save belongs to.

use reslice_core::{Result, Training};
use reslice_discovery::Chosen;
use serde::Serialize;

/// Where torch's schedulers keep each group's rate (`optim/lr_scheduler.py`, torch 2.13).
const LAST_RATES: &str = "_last_lr";

/// Another save of the same run, as its name shows it. It may be incomplete.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OtherSave {
    /// Its name within the run.
    pub tag: String,
    /// Its step, where that is known without opening it.
    pub step: Option<u64>,
}

pub(super) fn other_saves(chosen: &Chosen) -> Result<Vec<OtherSave>> {
    let names = chosen.other_saves()?.into_iter();
    let others = names.map(|name| OtherSave {
        tag: name.tag,
        step: name.step,
    });
    Ok(others.collect())
}

/// The rate of each parameter group, from the optimizer or else from the scheduler.
pub(super) fn learning_rates(training: &Training) -> Vec<f64> {
    let mut rates: Vec<_> = training.groups().filter_map(|group| group.lr()).collect();
    if rates.is_empty() {
        let schedulers = training.schedulers.iter();
        let lists = schedulers.filter_map(|scheduler| scheduler.state.get(LAST_RATES)?.items());
        rates.extend(lists.flatten().filter_map(|rate| rate.as_f64()));
    }
    rates.retain(|rate| rate.is_finite());
    rates
}
