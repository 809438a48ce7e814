//! OpenRLHF's PPO (`openrlhf/trainer/ray/ppo_actor.py` and `ppo_critic.py`, commit 3c3be62).
//!
//! The run's root has a folder for each role, and each of those is a DeepSpeed root. One step has one tag in both.

use crate::{Convention, Folders};

/// OpenRLHF's names.
pub static CONVENTION: Convention = Convention {
    folders: Folders {
        roles: &["_actor", "_critic"],
        main_role: &["_actor"],
        ..Folders::NONE
    },
    ..Convention::named("OpenRLHF")
};
