//! torchtitan (`torchtitan/components/checkpoint.py`, commit 006d4ed).
//!
//! A save is the DCP folder `checkpoint/step-STEP/`. The weights are its top-level keys, and the optimizer's state dict
//! is flattened to `state.NAME.KEY` and `param_groups.NAME.KEY`.

use crate::{Convention, Keys, Saves};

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
    in_every_save: &["dataloader"],
    saves: Saves {
        prefixes: &["step-"],
        parents: &["checkpoint"],
        ..Saves::NONE
    },
    ..Convention::named("torchtitan")
};
