//! verl (`verl/utils/checkpoint/fsdp_checkpoint_manager.py`, commit 020f9cb).
//!
//! A save is `global_step_STEP/`, with a folder for each role. That holds each rank's FSDP files, or Megatron's
//! `dist_ckpt/`. Later Megatron saves (`megatron_checkpoint_manager.py`, layout 2) have `optimizer/dist_ckpt/`, and the
//! weights in `model/dist_ckpt/` or `model/huggingface/`.

use reslice_core::LossKind;

use crate::{Convention, Folders, KnownFile, Saves, decimal};

/// The version of FSDP and the number of ranks, as JSON. Older runs lack it.
pub const FSDP_CONFIG: &str = "fsdp_config.json";
/// The key of FSDP's version in [`FSDP_CONFIG`].
pub const FSDP_VERSION_KEY: &str = "FSDP_version";
/// The key of the random state in [`EXTRA_STATE`]. A job resumes without it.
pub const RANDOM_STATE_KEY: &str = "rng";
/// A rank's scheduler and random state.
pub const EXTRA_STATE: KnownFile = KnownFile::torch(
    "extra_state_world_size_{world_size}_rank_{rank}.pt",
    &[LossKind::Scheduler, LossKind::RandomState],
);
/// How the name of a save's folder begins. The rest is the step, which no file records.
pub const SAVE_PREFIX: &str = "global_step_";
/// The folder of a role's config and tokenizer.
pub const ASSETS_FOLDER: &str = "huggingface";
/// A LoRA run's `r`, `lora_alpha` and `task_type`, as JSON beside its rank files (verl 0.9.1).
pub const LORA_SETTINGS: &str = "lora_train_meta.json";
/// The folder of a LoRA run's adapter and its config.
const ADAPTER_FOLDER: &str = "lora_adapter";

/// Whether this is `data_R.pt`, a rank's place in the data of an SFT job (`utils/checkpoint/checkpoint_handler.py`).
pub fn is_data_of_rank(file_name: &str) -> bool {
    let rank = file_name.strip_prefix("data_");
    let rank = rank.and_then(|rest| rest.strip_suffix(".pt"));
    rank.and_then(decimal::<u32>).is_some()
}

/// verl's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        model: &["dist_ckpt", "actor"],
        within_optimizer: &["dist_ckpt"],
        roles: &["actor", "critic"],
        main_role: &["actor"],
        pretrained: &["model/huggingface", ASSETS_FOLDER],
        frozen_roles: &["ref", "reward"],
        filled_later: &["critic"],
        assets: &[ASSETS_FOLDER, ADAPTER_FOLDER],
        ..Folders::NONE
    },
    files: &[
        EXTRA_STATE,
        KnownFile::torch("data.pt", &[LossKind::DataPosition]).generic(),
        KnownFile::json(FSDP_CONFIG, &[LossKind::Files]).generic(),
        KnownFile::json(LORA_SETTINGS, &[LossKind::Files]),
    ],
    in_every_save: &["data.pt", "extra_state"],
    saves: Saves {
        prefixes: &[SAVE_PREFIX],
        ..Saves::NONE
    },
    ..Convention::named("verl")
};
