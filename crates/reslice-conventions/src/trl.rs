//! TRL (`trainer/sft_trainer.py` and `dpo_trainer.py`, TRL 1.20).
//!
//! Its trainers save as [Trainer](crate::hf_trainer) does. DPO, GRPO, KTO and RLOO keep a frozen copy of the adapter
//! that they were given, which peft saves in `ref/`.

use crate::{Convention, Folders};

/// TRL's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        frozen_roles: &["ref"],
        ..Folders::NONE
    },
    ..Convention::named("TRL")
};
