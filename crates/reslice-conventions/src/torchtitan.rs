//! torchtitan (`torchtitan/components/checkpointer/`, torchtitan 0.4.0).
//!
//! A save is the DCP folder `checkpoint/step-STEP/`. The weights are its top-level keys, and the optimizer's state dict
//! is flattened to `state.NAME.KEY` and `param_groups.NAME.KEY`.
//!
//! Its `TorchCheckpointingManager` writes one `torch.save` file for each rank and each of the top-level keys instead.

use reslice_core::LossKind;

use crate::{Convention, Keys, KnownFile, Saves};

/// The file beside each rank's `model_R.pt` (`torch_checkpointing` 0.1.1).
pub const RANK_FILES_METADATA: &str = "metadata.pkl";

/// torchtitan's names.
pub static CONVENTION: Convention = Convention {
    keys: Keys {
        optimizer: &["optimizer"],
        step: &["step"],
        tokens: &["ntokens_seen"],
        progress: &["train_state"],
        scheduler: &["lr_scheduler"],
        data_position: &["dataloader"],
        ..Keys::NONE
    },
    files: &[
        KnownFile::torch("train_state_{rank}.pt", &[LossKind::Step]).generic(),
        KnownFile::torch("lr_scheduler_{rank}.pt", &[LossKind::Scheduler]).generic(),
        KnownFile::torch("dataloader_{rank}.pt", &[LossKind::DataPosition]).generic(),
    ],
    in_every_save: &["dataloader"],
    saves: Saves {
        prefixes: &["step-"],
        parents: &["checkpoint"],
        ..Saves::NONE
    },
    ..Convention::named("torchtitan")
};
