//! The run that a job's state dict describes, by the keys of all trainers.

use std::collections::BTreeMap;

use reslice_core::{Loss, LossKind, Message, Progress, Scheduler, Training, Value};

use crate::{Convention, KnownFile, all, names, torch};

/// No job has more optimizers or schedulers, so a longer list is something else.
const MAX_LISTED: usize = 1024;

/// The counters in `state`, or in a dict that it keeps them in.
pub fn read_progress(state: &Value) -> Progress {
    let mut holders = vec![state.clone()];
    holders.extend(all(|trainer| trainer.keys.progress).filter_map(|key| state.get(key)));
    let counter = |keys: fn(&Convention) -> &'static [&'static str]| {
        let in_holder = |holder: &Value| all(keys).find_map(|key| holder.get(key)?.as_u64());
        holders.iter().find_map(in_holder)
    };
    let mut progress = Progress::default();
    progress.step = counter(|trainer| trainer.keys.step);
    progress.epoch = counter(|trainer| trainer.keys.epoch);
    progress.samples = counter(|trainer| trainer.keys.samples);
    progress.tokens = counter(|trainer| trainer.keys.tokens);
    progress
}

/// The counters, the schedulers and the loss scale in `state`. Its optimizers are for the container to find.
pub fn read_training(state: &Value) -> Training {
    let mut training = Training::default();
    training.progress = read_progress(state);
    training.schedulers = all(|trainer| trainer.keys.scheduler)
        .filter_map(|key| state.get(key))
        .map(|saved| read_schedulers(&saved))
        .find(|schedulers| !schedulers.is_empty())
        .unwrap_or_default();
    training.loss_scale = all(|trainer| trainer.keys.loss_scale)
        .find_map(|key| torch::read_grad_scaler(&state.get(key)?));
    training
}

fn read_schedulers(saved: &Value) -> Vec<Scheduler> {
    let states = one_or_list(saved);
    states.iter().filter_map(torch::read_scheduler).collect()
}

/// The items of a short list, or else the value itself.
pub(crate) fn one_or_list(value: &Value) -> Vec<Value> {
    match value.item_count() {
        Some(..=MAX_LISTED) => value.items().unwrap_or_default(),
        _ => vec![value.clone()],
    }
}

/// The part of a run that lies under a top-level `key`.
pub fn part_under_key(key: &str) -> LossKind {
    let is_among = |keys: fn(&Convention) -> &'static [&'static str]| all(keys).any(|it| it == key);
    if names::is_optimizer_key(key) {
        LossKind::Optimizer
    } else if key == torch::PARAM_GROUPS {
        LossKind::Groups
    } else if is_among(|trainer| trainer.keys.step) {
        LossKind::Step
    } else if is_among(|trainer| trainer.keys.scheduler) {
        LossKind::Scheduler
    } else if is_among(|trainer| trainer.keys.loss_scale) {
        LossKind::LossScale
    } else if is_among(|trainer| trainer.keys.data_position) {
        LossKind::DataPosition
    } else if is_among(|trainer| trainer.keys.random_state) {
        LossKind::RandomState
    } else {
        LossKind::Values
    }
}

/// What an output loses with these top-level keys: one loss for each part of the run.
pub fn losses_of_keys<'a>(
    keys: impl IntoIterator<Item = &'a str>,
    reason: impl Into<Message>,
) -> Vec<Loss> {
    let parts = keys.into_iter().map(|key| (part_under_key(key), key));
    losses(parts, &reason.into())
}

/// What an output loses with the side files at these paths: one loss for each part of the run.
pub fn losses_of_files<'a>(
    paths: impl IntoIterator<Item = &'a str>,
    reason: impl Into<Message>,
) -> Vec<Loss> {
    let mut parts = Vec::new();
    for path in paths {
        let name = path.rsplit('/').next().unwrap_or(path);
        let holds = KnownFile::named(name).map_or(&[LossKind::Files][..], |file| file.holds);
        parts.extend(holds.iter().map(|&part| (part, path)));
    }
    losses(parts, &reason.into())
}

fn losses<'a>(parts: impl IntoIterator<Item = (LossKind, &'a str)>, reason: &Message) -> Vec<Loss> {
    let mut names = BTreeMap::<LossKind, Vec<&str>>::new();
    for (part, name) in parts {
        names.entry(part).or_default().push(name);
    }
    let loss = |(part, names): (LossKind, Vec<&str>)| Loss::new(part, reason).of(names);
    names.into_iter().map(loss).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_trainers_keys_give_the_same_run() {
        let scheduler = Value::dict([("last_epoch", 7.into())]);
        let scaler = Value::dict([("scale", 1024.0.into())]);
        let lightning = Value::dict([
            ("global_step", 7.into()),
            ("lr_schedulers", Value::list([scheduler.clone()])),
            ("MixedPrecision", scaler.clone()),
        ]);
        let torchtitan = Value::dict([
            ("train_state", Value::dict([("step", 7.into())])),
            ("lr_scheduler", scheduler.clone()),
            ("scaler", scaler),
        ]);
        for state in [lightning, torchtitan] {
            let training = read_training(&state);
            assert_eq!(training.progress.step, Some(7));
            assert_eq!(training.schedulers[0].state, scheduler);
            assert_eq!(training.loss_scale.unwrap().scale, 1024.0);
        }
    }

    #[test]
    fn losses_are_sorted_by_what_a_file_holds() {
        let losses = losses_of_files(["notes.txt", "a/rng_state_1.pth", "scheduler.pt"], "why");
        let found: Vec<_> = losses.iter().map(|it| (it.kind, &*it.names[0])).collect();
        let expected = [
            (LossKind::Scheduler, "scheduler.pt"),
            (LossKind::RandomState, "a/rng_state_1.pth"),
            (LossKind::Files, "notes.txt"),
        ];
        assert_eq!(found, expected);
    }
}
