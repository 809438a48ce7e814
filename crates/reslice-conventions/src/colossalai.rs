//! The state dict of ColossalAI 0.0.1 to 0.1.1: `{epoch, model, optimizer, the job's own keys, lr_scheduler}`.
//!
//! Its fp16 optimizer wraps torch's dict as [Megatron's](crate::megatron) does.
//!
//! Later releases save through a `Booster`, as in [`BOOSTER`].

use reslice_core::{Entry, Group, Remainder, Training, Value};

use crate::{Convention, Folders, LastFile, Saves, torch};

/// The saves of Colossal-LLaMA and ColossalChat (`save_checkpoint` in their `utils/ckpt_io.py`): `epoch-E_step-S/`,
/// whose step starts anew in each epoch.
pub static BOOSTER: Convention = Convention {
    folders: Folders {
        pretrained: &["modeling"],
        unread_optimizers: &["optimizer/pytorch_optim.bin.index.json"],
        ..Folders::NONE
    },
    in_every_save: &["lr_scheduler", "running_states"],
    saves: Saves {
        last_file: Some(LastFile {
            name: "running_states.json",
            after: "modeling",
        }),
        ..Saves::NONE
    },
    ..Convention::named("ColossalAI")
};

/// The owner of the [`Remainder`] of a save that ColossalAI wrote.
pub const NAME: &str = "colossalai";
/// The key of the epoch.
pub const EPOCH: &str = "epoch";
/// The key of the model's state dict.
pub const MODEL: &str = "model";
/// The key of the optimizer.
pub const OPTIMIZER: &str = "optimizer";

const SCHEDULER: &str = "lr_scheduler";
/// The key of the job's top-level entries within the remainder.
const ENTRIES: &str = "entries";

/// The run that these top-level entries describe, but for its optimizer. `inert` joins them in the remainder.
pub fn read_training(entries: &[(String, Value)], mut inert: Vec<(String, Value)>) -> Training {
    let mut training = Training::default();
    let mut others = Vec::new();
    for (key, value) in entries {
        match (key.as_str(), torch::read_scheduler(value)) {
            (MODEL | OPTIMIZER, _) => {}
            (EPOCH, _) => training.progress.epoch = value.as_u64(),
            (SCHEDULER, Some(scheduler)) => {
                training.schedulers.push(scheduler);
                // The key stays, to keep its place among the others.
                others.push((key, Value::none()));
            }
            _ => others.push((key, value.clone())),
        }
    }
    inert.push((ENTRIES.into(), Value::dict(others)));
    training.remainder = Remainder::new(NAME, inert);
    training
}

/// The top-level entries that follow the optimizer in every rank's file. Another trainer's run has none.
pub fn write_training(training: &Training) -> Vec<(Value, Value)> {
    let Some(mut others) = training.remainder.get(NAME, ENTRIES).cloned() else {
        return Vec::new();
    };
    if let Some(scheduler) = training.schedulers.first() {
        others = others.with_entry(SCHEDULER, scheduler.state.clone());
    }
    others.entries().unwrap_or_default()
}

/// The group that holds a weight. The job makes its own groups, so that can be told only if there is just one.
pub fn group_of(groups: &[Group], _weight: &Entry) -> Option<usize> {
    (groups.len() == 1).then_some(0)
}
