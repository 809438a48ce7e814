//! verl (`verl/utils/checkpoint/fsdp_checkpoint_manager.py`, commit 020f9cb).
//!
//! A save is `global_step_STEP/`, with a folder for each role. That holds each rank's FSDP files, or Megatron's
//! `dist_ckpt/`. Later Megatron saves (`megatron_checkpoint_manager.py`, layout 2) have `optimizer/dist_ckpt/`, and the
//! weights in `model/dist_ckpt/` or `model/huggingface/`.

use reslice_core::LossKind;

use crate::{Convention, Folders, KnownFile, Saves};

/// The version of FSDP and the number of ranks, as JSON. Older runs lack it.
pub const FSDP_CONFIG: &str = "fsdp_config.json";
/// A rank's scheduler and random state.
pub const EXTRA_STATE: KnownFile = KnownFile::torch(
    "extra_state_world_size_{world_size}_rank_{rank}.pt",
    &[LossKind::Scheduler, LossKind::RandomState],
);
/// The folder of a role's config and tokenizer.
pub const ASSETS_FOLDER: &str = "huggingface";
/// The folder of a LoRA run's adapter and its config.
const ADAPTER_FOLDER: &str = "lora_adapter";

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
    ],
    in_every_save: &["data.pt", "extra_state"],
    saves: Saves {
        prefixes: &["global_step_"],
        ..Saves::NONE
    },
    ..Convention::named("verl")
};
