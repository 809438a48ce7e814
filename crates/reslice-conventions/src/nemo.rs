//! NeMo (`lightning/pytorch/callbacks/model_checkpoint.py` of 2.5, `utils/callbacks/nemo_model_checkpoint.py` of 3.0),
//! and NeMo RL (`nemo_rl/utils/checkpoint.py`, commit 0034a72).
//!
//! NeMo keeps a DCP folder in `weights/`. A save of NeMo RL is `step_STEP/`, with the model in `policy/weights/` and
//! the optimizer in `policy/optimizer/`, each perhaps one folder further down.

use crate::{Convention, Folders, Saves, StepName, lightning};

/// NeMo's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        model: &["weights", "policy"],
        optimizer: &["optimizer"],
        within_optimizer: &["optim"],
        roles: &["policy"],
        main_role: &["policy"],
        ..Folders::NONE
    },
    saves: Saves {
        prefixes: &["step_"],
        parse: Some(parse_folder_name),
        unfinished_marker: Some(unfinished_marker),
        ..Saves::NONE
    },
    ..Convention::named("NeMo")
};

/// Whether `name` is the twin of a save that has the average of the weights. No job resumes from that.
pub fn is_average(name: &str) -> bool {
    stem(name).ends_with("-EMA")
}

/// Whether `name` is the one of a step's two saves that NeMo resumes from.
pub fn is_last(name: &str) -> bool {
    stem(name).ends_with("-last")
}

/// `NAME--val_loss=0.5-epoch=0-consumed_samples=80.0-last`. Its numbers are metrics, so only its contents tell the step.
fn parse_folder_name(name: &str) -> Option<StepName> {
    let (_, metrics) = name.split_once("--")?;
    let counters = ["epoch=", "step=", "consumed_samples="];
    let has_counter = counters.iter().any(|counter| metrics.contains(counter));
    (has_counter && !is_average(name)).then_some(StepName::Unnumbered)
}

/// NeMo makes this empty file before a save, and removes it when all ranks are done.
fn unfinished_marker(name: &str) -> Option<String> {
    // Lightning spells each metric in a name as `KEY=VALUE`.
    let is_lightnings = name.contains('=');
    is_lightnings.then(|| format!("{}-unfinished", stem(name)))
}

fn stem(name: &str) -> &str {
    name.strip_suffix(lightning::EXTENSION).unwrap_or(name)
}
