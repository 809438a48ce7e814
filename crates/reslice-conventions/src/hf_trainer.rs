//! Hugging Face's Trainer (`trainer.py` and `trainer_utils.py`, transformers 5.27).
//!
//! A save is `checkpoint-STEP/`: the model as `save_pretrained` writes it, and a file for each other part of the run.
//! Under FSDP, [Accelerate](crate::accelerate) saves the model and the optimizer, and under DeepSpeed its engine does.

use reslice_core::{LossKind, Progress};

use crate::{Convention, KnownFile, LastFile, Saves, decimal};

/// The step, the epoch and the log, as JSON. Trainer writes it last.
pub const TRAINER_STATE: &str = "trainer_state.json";
/// The tokenizer's settings, which `save_pretrained` writes for every tokenizer.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The model's defaults for `generate`.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The key of the step in [`TRAINER_STATE`].
pub const STEP_KEY: &str = "global_step";
/// The key of the epochs done in [`TRAINER_STATE`]: a number with a fraction.
pub const EPOCH_KEY: &str = "epoch";
/// The key of the tokens seen in [`TRAINER_STATE`]. It stays 0 unless the job asks for the count.
pub const TOKENS_KEY: &str = "num_input_tokens_seen";
/// The keys that [`read_progress`] looks at.
pub const COUNTERS: [&str; 3] = [STEP_KEY, EPOCH_KEY, TOKENS_KEY];
/// The pickled `TrainingArguments`, which the final weights have beside them too.
pub const TRAINER_ARGUMENTS: &str = "training_args.bin";
/// The optimizer's state dict.
pub const OPTIMIZER_FILE: &str = "optimizer.pt";
/// The scheduler's state dict.
pub const SCHEDULER_FILE: &str = "scheduler.pt";
/// What the name of a save has before its step.
pub const SAVE_PREFIX: &str = "checkpoint-";

/// Trainer's names.
pub static CONVENTION: Convention = Convention {
    files: &[
        KnownFile::torch(OPTIMIZER_FILE, &[LossKind::Optimizer, LossKind::Groups]),
        KnownFile::torch(SCHEDULER_FILE, &[LossKind::Scheduler]),
        KnownFile::torch("scaler.pt", &[LossKind::LossScale]),
        KnownFile::torch(TRAINER_ARGUMENTS, &[LossKind::Files]),
        KnownFile::json(TRAINER_STATE, &[LossKind::Step]),
        KnownFile {
            name_if_alone: Some("rng_state.pth"),
            ..KnownFile::torch("rng_state_{rank}.pth", &[LossKind::RandomState])
        },
    ],
    in_every_save: &["rng_state", "scheduler", "trainer_state"],
    saves: Saves {
        prefixes: &[SAVE_PREFIX],
        last_file: Some(LastFile {
            name: TRAINER_STATE,
            after: TRAINER_ARGUMENTS,
        }),
        ..Saves::NONE
    },
    ..Convention::named("Trainer")
};

/// The step of the save called `name`, if Trainer would look into it.
pub fn step_of_save(name: &str) -> Option<u64> {
    decimal(name.strip_prefix(SAVE_PREFIX)?)
}

/// The counters among these top-level keys of [`TRAINER_STATE`], each with the JSON text of its value.
pub fn read_progress(values: &[(&str, &str)]) -> Progress {
    let mut progress = Progress::default();
    for &(key, text) in values {
        match key {
            STEP_KEY => progress.step = text.parse().ok(),
            EPOCH_KEY => progress.epoch = text.parse().ok().map(|epochs: f64| epochs as u64),
            TOKENS_KEY => progress.tokens = text.parse().ok().filter(|tokens| *tokens > 0),
            _ => {}
        }
    }
    progress
}

/// Whether Trainer puts the parameter `name` in its first group, which has weight decay (`get_decay_parameter_names`).
///
/// It also exempts the parameters of any `nn.LayerNorm`, which no name shows.
pub fn is_decayed(name: &str) -> bool {
    let name = name.to_lowercase();
    let has_word = ["bias", "layernorm", "rmsnorm"]
        .iter()
        .any(|word| name.contains(word));
    let is_in_norm = name
        .split('.')
        .any(|part| part == "norm" || part.ends_with("_norm"));
    !has_word && !is_in_norm
}
