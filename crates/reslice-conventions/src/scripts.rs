//! Training scripts that call torch themselves. No one source fixes their keys: these are the usual ones.

mod series;

use reslice_core::LossKind;

pub use self::series::NumberedName;
use crate::{Convention, Folders, Keys, KnownFile, Saves};

/// `{"global_step": N}`, which some scripts save beside a Hugging Face model.
pub const STEP_FILE: &str = "global_step.pth";

/// Scripts that give one dict to `torch.save`.
pub static TORCH_SAVE: Convention = Convention {
    keys: Keys {
        model: &["state_dict", "model_state_dict", "model", "module"],
        optimizer: &["optim", "optimizer", "optimizers"],
        step: &["global_step", "iteration", "step", "iter_num"],
        epoch: &["epoch"],
        scheduler: &[
            "lr_scheduler",
            "scheduler",
            "lr_scheduler_state_dict",
            "scheduler_state_dict",
        ],
        loss_scale: &["scaler", "grad_scaler", "scaler_state_dict"],
        random_state: &["rng", "rng_state"],
        ..Keys::NONE
    },
    files: &[KnownFile::torch(STEP_FILE, &[LossKind::Step])],
    in_every_save: &["global_step"],
    saves: Saves {
        prefixes: &["step_"],
        parents: &["checkpoints"],
        ..Saves::NONE
    },
    ..Convention::named("torch.save")
};

/// The folder of unjoined shards from `HuggingFaceStorageWriter` (`distributed/checkpoint/_hf_utils.py`, torch 2.13).
pub const HF_SHARDS_FOLDER: &str = "sharded";

/// Scripts that give one dict to `torch.distributed.checkpoint.save`.
pub static DISTRIBUTED_SAVE: Convention = Convention {
    keys: Keys {
        model: &[
            "model",
            "state_dict",
            "module",
            "model_state_dict",
            "model_state",
        ],
        samples: &["consumed_samples"],
        progress: &["trainer", "app", "state"],
        ..Keys::NONE
    },
    folders: Folders {
        model: &[HF_SHARDS_FOLDER],
        ..Folders::NONE
    },
    ..Convention::named("torch.distributed.checkpoint")
};
