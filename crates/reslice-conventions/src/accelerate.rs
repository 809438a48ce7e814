//! Accelerate's `save_state` (`checkpointing.py` and `utils/constants.py`, accelerate 1.16).
//!
//! Under FSDP with sharded state dicts, each model and each optimizer is a DCP folder of its own.

use reslice_core::LossKind;

use crate::{Convention, Folders, KnownFile};

/// The DCP folder of the first model.
pub const MODEL_FOLDER: &str = "pytorch_model_fsdp_0";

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
