//! Telling the user what another number of ranks does to the global batch and the position in the data.

use reslice_core::{Checkpoint, Notes};

use super::target::Target;
use crate::file::LIGHTNING_VERSION;
use crate::hf::TRAINER_STATE;
use crate::zero::config::{ACCUMULATION, Config, GLOBAL_BATCH, MICRO_BATCH};
use crate::zero::opened::Opened;

pub(super) fn explain(checkpoint: &Checkpoint, run: &Opened, target: &Target, notes: &Notes) {
    let (old, new) = (u64::from(run.grid.dp), u64::from(target.grid.dp));
    if old == new {
        return;
    }
    let mut change = format!("the job goes from {old} to {new} data-parallel ranks");
    if run.grid.mp() > 1 {
        change += &format!(
            ", so from {} to {} processes",
            run.grid.world_size(),
            target.grid.world_size()
        );
    }
    let extras = &checkpoint.extras;
    let is_trainer = extras
        .side_files
        .iter()
        .any(|file| file.path == TRAINER_STATE);
    let is_lightning = extras.entry(LIGHTNING_VERSION).is_some();
    let settings = match (is_trainer, is_lightning) {
        (true, _) => ("per_device_train_batch_size", ACCUMULATION),
        (_, true) => ("the data loader's batch_size", "accumulate_grad_batches"),
        _ => (MICRO_BATCH, ACCUMULATION),
    };
    // What a trainer worked out for the old ranks, it works out again.
    let is_fixed = target.is_config_given || !(is_trainer || is_lightning);
    let after = Batch::intended(&target.config, new, is_fixed);
    let effect = match Batch::of(&run.config, old) {
        Some(before) if after.is_some_and(|after| after.global == before.global) => return,
        Some(before) => effect(before, after, new, settings),
        None => format!(
            "The global batch changes with them, and so does a position in the data that is counted in steps; to keep \
             both, multiply {ACCUMULATION} by {old}/{new}"
        ),
    };
    notes.warn(format!("{change}. {effect}"));
}

fn effect(
    before: Batch,
    after: Option<Batch>,
    ranks: u64,
    (micro_name, accumulation_name): (&str, &str),
) -> String {
    let global = before.global;
    let unchanged = after.map_or_else(
        || {
            format!(
                "DeepSpeed will reject the config's {GLOBAL_BATCH}, the global batch of {global} samples, as it stands"
            )
        },
        |after| format!("With the same settings the global batch goes from {global} to {} samples", after.global),
    );
    let position = "a position in the data that is counted in steps";
    if !global.is_multiple_of(ranks) {
        return format!(
            "{unchanged}. No setting shares a batch of {global} among {ranks} ranks, so {position} will repeat or skip some"
        );
    }
    let micro = greatest_common_divisor(before.micro, global / ranks);
    let accumulation = global / ranks / micro;
    format!(
        "{unchanged}. To keep it, and {position}, set {accumulation_name} to {accumulation} and {micro_name} to {micro}"
    )
}

/// Samples in one optimizer step, and in one forward pass of one rank.
#[derive(Clone, Copy)]
struct Batch {
    global: u64,
    micro: u64,
}

impl Batch {
    fn of(config: &Config, ranks: u64) -> Option<Self> {
        Self::intended(config, ranks, true).or_else(|| Self::intended(config, ranks, false))
    }

    /// What DeepSpeed makes of the three batch settings, of which any two give the third. `None` if it rejects them.
    fn intended(config: &Config, ranks: u64, global_is_fixed: bool) -> Option<Self> {
        let (micro, accumulation) = (config.count(MICRO_BATCH), config.count(ACCUMULATION));
        let Some(global) = config.count(GLOBAL_BATCH).filter(|_| global_is_fixed) else {
            return Some(Self {
                global: micro?
                    .checked_mul(accumulation.unwrap_or(1))?
                    .checked_mul(ranks)?,
                micro: micro?,
            });
        };
        let micro = micro.unwrap_or(global / ranks / accumulation.unwrap_or(1));
        let accumulation = accumulation.or_else(|| (global / ranks).checked_div(micro))?;
        (micro.checked_mul(accumulation)?.checked_mul(ranks)? == global)
            .then_some(Self { global, micro })
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}
