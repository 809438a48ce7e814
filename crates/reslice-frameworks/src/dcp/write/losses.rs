//! What a DCP folder cannot carry.

use reslice_conventions::{deepspeed, losses_of_files, losses_of_keys};
use reslice_core::{Extras, KeyedValue, Loss, LossKind, Notes};

use crate::common::distributed::run;
use crate::common::per_rank::mentions_rank;

pub(super) fn lose_groups(notes: &Notes) {
    let why = "the source has no param_groups that fit its optimizer state: set them in the job, and load with \
               DefaultLoadPlanner(allow_partial_load=True)";
    notes.lose(Loss::new(LossKind::Groups, why));
}

/// The output keeps the source's keys, and none of them holds the step.
pub(super) fn lose_named_step(extras: &Extras, notes: &Notes) {
    if let Some(step) = extras.step {
        let why = format!(
            "only the name of the save's folder says {step}, so the job needs the output under such a name"
        );
        notes.lose(Loss::new(LossKind::Step, why));
    }
}

/// Another trainer's settings and side files mean nothing to a DCP job, but for what `Training` has of them.
pub(super) fn lose_the_rest(extras: &Extras, notes: &Notes) {
    let written = run::values(extras);
    let with_values = extras.entries.iter().filter(|(_, value)| !value.is_none());
    let keys = with_values.map(|(key, _)| key.as_str());
    let keys = keys.filter(|key| !deepspeed::ABSORBED_KEYS.contains(key));
    let keys = keys.filter(|key| written.iter().all(|(_, written, _)| written != key));
    let files = extras.side_files.iter().map(|file| file.path.as_str());
    let why = format!("DCP has no place for this part of a {} save", extras.format);
    let mut losses = losses_of_keys(keys, &why);
    losses.extend(losses_of_files(files, &why));
    for loss in losses {
        let is_accounted_for = match loss.kind {
            // Its tensors are entries, and `lose_groups` speaks of its groups.
            LossKind::Optimizer | LossKind::Groups => true,
            LossKind::LossScale => extras.training.loss_scale.is_some(),
            LossKind::Step | LossKind::Scheduler => {
                written.iter().any(|(part, ..)| *part == loss.kind)
            }
            _ => false,
        };
        if !is_accounted_for {
            notes.lose(loss);
        }
    }
}

/// For a save that goes to another number of ranks.
pub(super) fn warn_of_rank_keys(values: &[KeyedValue], notes: &Notes) {
    let mut keys = values.iter().map(|value| &value.key);
    if let Some(key) = keys.find(|key| mentions_rank(key) || key.starts_with("rng_state/")) {
        notes.warn(format!(
            "keys that belong to one rank, such as {key}, are kept as they are: on another number of ranks, the job \
             may have to leave them out when it loads"
        ));
    }
}
