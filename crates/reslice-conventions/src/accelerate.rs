//! Accelerate's `save_state` (`checkpointing.py` and `utils/constants.py`, accelerate 1.16).
//!
//! Under FSDP with sharded state dicts, each model and each optimizer is a DCP folder of its own.

use reslice_core::LossKind;

use crate::{Convention, Folders, KnownFile, decimal};

/// The DCP folder of the first model.
pub const MODEL_FOLDER: &str = "pytorch_model_fsdp_0";

/// Whether this is the file of a job's second model, or of a later one: `model_1.safetensors`.
pub fn is_later_model(name: &str) -> bool {
    let number = |(start, end): (&str, &str)| name.strip_prefix(start)?.strip_suffix(end);
    let patterns = [("model_", ".safetensors"), ("pytorch_model_", ".bin")];
    let mut numbers = patterns.into_iter().filter_map(number);
    numbers.any(|number| decimal::<u64>(number).is_some())
}

/// Accelerate's names. Its `scaler.pt` is [Trainer's](crate::hf_trainer).
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        model: &[MODEL_FOLDER],
        optimizer: &["optimizer_0"],
        ..Folders::NONE
    },
    files: &[
        KnownFile::torch("optimizer.bin", &[LossKind::Optimizer, LossKind::Groups]),
        KnownFile::torch("scheduler.bin", &[LossKind::Scheduler]),
        KnownFile::torch("sampler.bin", &[LossKind::DataPosition]).generic(),
        KnownFile::torch("dl_state_dict.bin", &[LossKind::DataPosition]),
        KnownFile::torch("random_states_{rank}.pkl", &[LossKind::RandomState]),
    ],
    in_every_save: &["random_states", "sampler", "scheduler"],
    ..Convention::named("Accelerate")
};
