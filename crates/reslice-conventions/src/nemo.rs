//! NeMo, and NeMo RL (`nemo_rl/utils/checkpoint.py`, commit 0034a72).
//!
//! NeMo keeps a DCP folder in `weights/`. A save of NeMo RL is `step_STEP/`, with the model in `policy/weights/` and
//! the optimizer in `policy/optimizer/`, each perhaps one folder further down.

use crate::{Convention, Folders, Saves};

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
        ..Saves::NONE
    },
    ..Convention::named("NeMo")
};
