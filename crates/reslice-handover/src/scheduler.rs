//! The position of the learning-rate scheduler. A `LambdaLR`'s curve is code, and is in no save.

use std::collections::BTreeSet;

use reslice_conventions::torch;
use reslice_core::{
    Allow, Checkpoint, Error, Extras, Group, Loss, LossKind, Notes, Result, Scheduler,
    SchedulerKind, Value,
};

use crate::Handover;
use crate::optimizer::GroupMap;

const POSITION: &str = "last_epoch";
const CALLS: &str = "_step_count";
const BASE_RATES: &str = "base_lrs";
const MILESTONES: &str = "milestones";
const RATES: &str = "_last_lr";
/// The schedulers that `SequentialLR` and `ChainedScheduler` hold.
const INNER: &str = "_schedulers";
/// Lists with an item for each group (torch 2.13, `optim/lr_scheduler.py`).
const LISTS: [&str; 6] = [
    BASE_RATES,
    RATES,
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
];
/// Keys that depend on the release of torch, or hold the job's own functions.
const KEYS_OF_JOB: [&str; 5] = [
    "lr_lambdas",
    "verbose",
    "_get_lr_called_within_step",
    "_is_initial",
    "_initial_mode",
];

/// `template` is the template as it was saved, and `groups` leads from its groups to the source's.
pub(crate) fn carry(
    handover: &mut Handover,
    template: &Checkpoint,
    groups: &GroupMap,
    notes: &Notes,
) -> Result<()> {
    let source = &handover.source;
    let ours = &source.training.schedulers;
    let theirs = &template.extras.training.schedulers;
    if theirs.is_empty() && !ours.is_empty() {
        notes.lose(Loss::new(
            LossKind::Scheduler,
            "the new job saves no scheduler",
        ));
    }
    let new = &handover.checkpoint.extras;
    let carrier = Carrier {
        source,
        template: &template.extras,
        new,
        groups,
    };
    let mut states = Vec::new();
    for (index, scheduler) in theirs.iter().enumerate() {
        let own = ours.get(index).filter(|_| ours.len() == theirs.len());
        states.push(carrier.state(own, scheduler, notes)?);
    }
    for (scheduler, state) in handover
        .checkpoint
        .extras
        .training
        .schedulers
        .iter_mut()
        .zip(states)
    {
        scheduler.state = state;
    }
    Ok(())
}

struct Carrier<'a> {
    source: &'a Extras,
    template: &'a Extras,
    /// The template with the source's settings and step.
    new: &'a Extras,
    groups: &'a GroupMap,
}

impl Carrier<'_> {
    fn state(&self, ours: Option<&Scheduler>, theirs: &Scheduler, notes: &Notes) -> Result<Value> {
        let position = ours.and_then(|ours| position(ours, self.source));
        let is_megatrons = |scheduler: &Scheduler| scheduler.kind == SchedulerKind::Megatron;
        let why = match ours {
            Some(ours) if is_same_kind(&ours.state, &theirs.state) => {
                let state = self.merged(&ours.state, &theirs.state)?;
                // The two jobs may call their schedulers a different number of times for each step.
                let is_same_pace =
                    pace(ours, self.source) == pace(theirs, self.template) || is_megatrons(ours);
                return match position
                    .filter(|_| !is_same_pace || ours.state.entry_count() == Some(1))
                {
                    Some(position) => self.at_position(&state, theirs, position),
                    None => Ok(state),
                };
            }
            // No other framework has Megatron's kind, so no job could be made to fit.
            Some(ours) if is_megatrons(ours) || is_megatrons(theirs) => {
                "only its position carries over between Megatron and others, so the curve is the new job's"
            }
            _ => {
                let fault = match ours {
                    Some(ours) => format!(
                        "the schedulers are of different kinds: the source's has {:?}, and the template's {:?}",
                        own_keys(&ours.state),
                        own_keys(&theirs.state)
                    ),
                    None => format!(
                        "the template has {} schedulers, and the source {}",
                        self.template.training.schedulers.len(),
                        self.source.training.schedulers.len()
                    ),
                };
                notes.refuse(Allow::Missing, Error::mismatch(fault))?;
                "the new job's own is set to the source's step"
            }
        };
        notes.lose(Loss::new(LossKind::Scheduler, why));
        let position = position.or(self.new.training.progress.step);
        let position = position.ok_or_else(|| {
            Error::incomplete("the source records no step for the template's scheduler")
        })?;
        self.at_position(&theirs.state, theirs, position)
    }

    /// The template's state, with each value that the source has too.
    fn merged(&self, ours: &Value, theirs: &Value) -> Result<Value> {
        let mut state = theirs.clone();
        for (key, old) in torch::named_entries(theirs) {
            let Some(own) = ours
                .get(&key)
                .filter(|_| !KEYS_OF_JOB.contains(&key.as_str()))
            else {
                continue;
            };
            let new = match (own.items(), old.items()) {
                (Some(own), Some(old)) if key == INNER => {
                    let inner = own.iter().zip(&old).map(|(own, old)| self.merged(own, old));
                    Value::list(inner.collect::<Result<Vec<_>>>()?)
                }
                (Some(own), Some(_)) if LISTS.contains(&key.as_str()) => {
                    Value::list(self.reordered(&own, ours, theirs)?)
                }
                _ if key == MILESTONES => with_steps_as_keys(own, &old),
                _ => own,
            };
            state = state.with_entry(key, new);
        }
        Ok(state)
    }

    /// One of the source's lists, in the order of the template's groups.
    fn reordered(&self, list: &[Value], ours: &Value, theirs: &Value) -> Result<Vec<Value>> {
        let own_places = places(ours, self.source);
        let mut items = Vec::new();
        for groups in places(theirs, self.template) {
            let item_of = |group: &usize| {
                let own = self.groups[*group].unwrap_or(0);
                list.get(own_places.iter().position(|groups| groups.contains(&own))?)
            };
            items.push(only_value(
                groups.iter().map(|group| item_of(group).cloned()),
            )?);
        }
        Ok(items)
    }

    /// `state` as it is after `steps` steps, with the rates that the groups have now.
    fn at_position(&self, state: &Value, like: &Scheduler, steps: u64) -> Result<Value> {
        let calls = steps.saturating_mul(pace(like, self.template));
        let mut state = match like.kind {
            SchedulerKind::Torch => state.with_entry(POSITION, calls),
            SchedulerKind::DeepSpeed => state.with_entry("last_batch_iteration", calls as i64 - 1),
            SchedulerKind::Megatron => state.with_entry("num_steps", calls),
            _ => {
                return Err(Error::unsupported(
                    "the template's scheduler is its job's own, and nothing shows where it counts its steps",
                ));
            }
        };
        if state.get(INNER).is_some() {
            return Err(Error::unsupported(
                "the template's scheduler holds others, whose positions the source does not give",
            ));
        }
        if state.get(CALLS).is_some() {
            state = state.with_entry(CALLS, calls.saturating_add(1));
        }
        let groups: Vec<&Group> = self.new.training.groups().collect();
        for (key, setting) in [(BASE_RATES, "initial_lr"), (RATES, "lr")] {
            if state.get(key).is_some() {
                let rate = |place: Vec<usize>| {
                    only_value(
                        place
                            .iter()
                            .map(|group| groups[*group].setting(setting).cloned()),
                    )
                };
                let rates = places(&like.state, self.template).into_iter().map(rate);
                state = state.with_entry(key, Value::list(rates.collect::<Result<Vec<_>>>()?));
            }
        }
        Ok(state)
    }
}

/// `MultiStepLR`'s milestones, which DCP stores under their digits, as the `Counter` of steps that `like` is.
fn with_steps_as_keys(milestones: Value, like: &Value) -> Value {
    let step_of = |(key, count): (Value, Value)| Some((key.as_str()?.parse::<i64>().ok()?, count));
    let entries = milestones
        .entries()
        .filter(|_| like.class_name() == Some("Counter"));
    match entries.and_then(|all| all.into_iter().map(step_of).collect::<Option<Vec<_>>>()) {
        Some(steps) => Value::reduce(
            Value::new_global("collections", "Counter"),
            [Value::dict(steps)],
        ),
        None => milestones,
    }
}

/// The one value that the groups behind an item of the template's lists have.
fn only_value(mut values: impl Iterator<Item = Option<Value>>) -> Result<Value> {
    let first = values.next().flatten();
    match first {
        Some(first) if values.all(|value| value.as_ref() == Some(&first)) => Ok(first),
        _ => Err(Error::mismatch(
            "the source's groups differ in their rates, and the saves do not show which item of the scheduler's `base_lrs` \
             is which group's; give the groups of the template's job different rates too",
        )),
    }
}

/// For each item of a scheduler's lists, the groups that it may stand for.
///
/// A flattened save records no groups, and so no order of them. Then only the first rates tell.
fn places(state: &Value, extras: &Extras) -> Vec<Vec<usize>> {
    let groups: Vec<&Group> = extras.training.groups().collect();
    let is_flattened = extras
        .nesting
        .iter()
        .flat_map(|nesting| &nesting.optimizers)
        .any(|keys| keys.is_flattened);
    let (list, setting) = match state.get(BASE_RATES) {
        Some(list) => (list, "initial_lr"),
        None => (state.get(RATES).unwrap_or_default(), "lr"),
    };
    let rates = list.items().unwrap_or_default();
    if rates.is_empty() || (rates.len() == groups.len() && !is_flattened) {
        return (0..groups.len()).map(|group| vec![group]).collect();
    }
    let with_rate = |rate: &Value| {
        (0..groups.len())
            .filter(|group| {
                groups[*group].setting(setting).and_then(Value::as_f64) == rate.as_f64()
            })
            .collect()
    };
    rates.iter().map(with_rate).collect()
}

/// The steps that `scheduler` has taken.
fn position(scheduler: &Scheduler, extras: &Extras) -> Option<u64> {
    // Megatron's batch may have grown during the run, so only the job's own step is exact.
    if scheduler.kind == SchedulerKind::Megatron {
        return extras.training.progress.step;
    }
    Some(calls(scheduler)? / pace(scheduler, extras))
}

fn calls(scheduler: &Scheduler) -> Option<u64> {
    let count = |key| scheduler.state.get(key)?.as_i64();
    let calls = match scheduler.kind {
        SchedulerKind::DeepSpeed => count("last_batch_iteration")?.checked_add(1)?,
        SchedulerKind::Megatron => count("num_steps")?,
        _ => count(POSITION)?,
    };
    calls.try_into().ok()
}

/// How far `scheduler` counts in one step. Megatron's counts samples, and one that accelerate prepared counts ranks.
fn pace(scheduler: &Scheduler, extras: &Extras) -> u64 {
    let counted = calls(scheduler)
        .zip(extras.training.progress.step)
        .filter(|(_, step)| *step > 0);
    let ranks = u64::from(extras.world_size.unwrap_or(1));
    match counted {
        Some((calls, step)) if scheduler.kind == SchedulerKind::Megatron => extras
            .training
            .batch
            .and_then(|it| it.global)
            .unwrap_or(calls / step)
            .max(1),
        Some((calls, step)) if Some(calls) == step.checked_mul(ranks) => ranks.max(1),
        _ => 1,
    }
}

/// The keys that tell one class of scheduler from another.
fn own_keys(state: &Value) -> BTreeSet<String> {
    let keys = torch::named_entries(state).into_iter().map(|(key, _)| key);
    keys.filter(|key| {
        !KEYS_OF_JOB.contains(&key.as_str()) && ![CALLS, RATES].contains(&key.as_str())
    })
    .collect()
}

fn is_same_kind(ours: &Value, theirs: &Value) -> bool {
    // torchtitan keeps the position alone, which fits any of torch's.
    let is_position_alone = |state: &Value| state.entry_count() == Some(1);
    if ours.get(POSITION).is_some()
        && theirs.get(POSITION).is_some()
        && (is_position_alone(ours) || is_position_alone(theirs))
    {
        return true;
    }
    let [own, other] = [ours, theirs].map(|state| {
        state
            .get(INNER)
            .and_then(|inner| inner.items())
            .unwrap_or_default()
    });
    let keys_of = |states: &[Value]| states.iter().map(own_keys).collect::<Vec<_>>();
    own_keys(ours) == own_keys(theirs) && keys_of(&own) == keys_of(&other)
}
