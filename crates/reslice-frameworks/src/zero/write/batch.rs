//! Telling the user what another number of ranks does to the global batch and the position in the data.

use reslice_conventions::deepspeed::{self, ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH};
use reslice_conventions::lightning;
use reslice_core::{Batch, Checkpoint, Notes};

use super::side_files::is_trainers;
use super::source::Source;
use super::target::Target;

pub(super) fn explain(checkpoint: &Checkpoint, source: &Source, target: &Target, notes: &Notes) {
    let new = u64::from(target.grid.dp);
    let old = source.dp.map_or(new, u64::from);
    if old == new {
        return;
    }
    let mut change = format!("the job goes from {old} to {new} data-parallel ranks");
    let mp = u64::from(target.grid.mp());
    if mp > 1 {
        change += &format!(", so from {} to {} processes", old * mp, new * mp);
    }
    let is_trainer = is_trainers(checkpoint);
    let is_lightning = checkpoint.extras.entry(lightning::VERSION_KEY).is_some();
    let settings = match (is_trainer, is_lightning) {
        (true, _) => ("per_device_train_batch_size", ACCUMULATION),
        (_, true) => ("the data loader's batch_size", "accumulate_grad_batches"),
        _ => (MICRO_BATCH, ACCUMULATION),
    };
    // What a trainer worked out for the old ranks, it works out again.
    let after = if source.given_config.is_none() && (is_trainer || is_lightning) {
        deepspeed::batch_per_rank(&target.config.0, new)
    } else {
        deepspeed::batch(&target.config.0, new)
    };
    let after = after.and_then(|batch| batch.global);
    let effect = match checkpoint.extras.training.batch.unwrap_or_default() {
        Batch {
            global: Some(global),
            ..
        } if after == Some(global) => return,
        Batch {
            global: Some(global),
            micro,
            ..
        } => {
            let remedy = remedy(global, micro.unwrap_or(1), new, settings);
            format!("{}. {remedy}", with_same_settings(global, after))
        }
        _ => format!(
            "The global batch changes with them, and so does a position in the data that is counted in steps; to keep \
             both, multiply {ACCUMULATION} by {old}/{new}"
        ),
    };
    notes.warn(format!("{change}. {effect}"));
}

fn with_same_settings(before: u64, after: Option<u64>) -> String {
    match after {
        Some(after) => {
            format!("With the same settings the global batch goes from {before} to {after} samples")
        }
        None => format!(
            "DeepSpeed will reject the config's {GLOBAL_BATCH}, the global batch of {before} samples, as it stands"
        ),
    }
}

/// The settings that keep a batch of `global` on `ranks` ranks, with no more than `micro` samples in a pass.
fn remedy(
    global: u64,
    micro: u64,
    ranks: u64,
    (micro_name, accumulation_name): (&str, &str),
) -> String {
    let position = "a position in the data that is counted in steps";
    if !global.is_multiple_of(ranks) {
        return format!(
            "No setting shares a batch of {global} among {ranks} ranks, so {position} will repeat or skip some"
        );
    }
    let micro = greatest_common_divisor(micro, global / ranks).max(1);
    let accumulation = global / ranks / micro;
    format!(
        "To keep it, and {position}, set {accumulation_name} to {accumulation} and {micro_name} to {micro}"
    )
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}
