//! How Megatron-LM names its saves and their side files.

use reslice_core::LossKind;

use crate::{Convention, Folders, Keys, KnownFile, Saves, StepName};

const RELEASE: &str = "release";

pub(crate) static CONVENTION: Convention = Convention {
    keys: Keys {
        step: &["iteration"],
        scheduler: &["opt_param_scheduler"],
        random_state: &["rng_state"],
        ..Keys::NONE
    },
    folders: Folders {
        // A Megatron save is written with its tracker, so its step folder is within the output.
        side_files: &["iter_0", RELEASE],
        ..Folders::NONE
    },
    files: &[KnownFile::torch("common.pt", &[LossKind::Step, LossKind::Scheduler]).generic()],
    in_every_save: &["common.pt"],
    saves: Saves {
        prefixes: &["iter_"],
        parse: Some(|name| (name == RELEASE).then_some(StepName::Release)),
        ..Saves::NONE
    },
    ..Convention::named("Megatron-LM")
};
