//! VeOmni (`veomni/checkpoint/dcp_checkpointer.py`, commit 000bbdf), and ByteCheckpoint 0.0.2, whose layout it shares.
//!
//! A save is `checkpoints/global_step_STEP/`: one DCP folder, or one for the model and one for the optimizer. Each
//! rank keeps the rest of the run in a file in `extra_state/`.

use reslice_core::LossKind;

use crate::{Convention, Folders, KnownFile, Saves};

/// VeOmni's and ByteCheckpoint's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        model: &["model"],
        optimizer: &["optimizer"],
        side_files: &["extra_state"],
        filled_later: &["extra_state"],
        assets_of_run: &["model_assets"],
        ..Folders::NONE
    },
    files: &[KnownFile::torch(
        "extra_state_rank_{rank}.pt",
        &[
            LossKind::Step,
            LossKind::Scheduler,
            LossKind::DataPosition,
            LossKind::RandomState,
        ],
    )],
    in_every_save: &["extra_state"],
    saves: Saves {
        prefixes: &["global_step_"],
        parents: &["checkpoints"],
        ..Saves::NONE
    },
    ..Convention::named("VeOmni")
};
