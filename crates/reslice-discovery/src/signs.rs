//! What looks like a checkpoint, in a layout that no family knows.

use reslice_conventions::StepName;
use reslice_conventions::hf_trainer::{TRAINER_ARGUMENTS, TRAINER_STATE};
use reslice_core::{Location, Optional, Result};

use crate::series::names_a_save;
use crate::{Folder, Tracker};

/// How the names of files end that may be checkpoints on their own.
const READABLE_ENDINGS: &[&str] = &[".pt", ".pth", ".bin", ".ckpt", ".safetensors"];
/// Those of pieces of checkpoints, and of formats that cannot be read.
const OTHER_ENDINGS: &[&str] = &[
    ".distcp",
    ".metadata",
    ".pth.tar",
    ".pt.tar",
    ".nemo",
    ".gguf",
    ".h5",
    ".keras",
    ".msgpack",
    ".pdparams",
    ".pdopt",
    ".ocdbt",
    ".ckpt.index",
    "_METADATA",
];
/// Files with these endings hold anything, and count only if their names have one of [`STATE_WORDS`].
const GENERAL_ENDINGS: &[&str] = &[".pkl", ".pickle", ".npz", ".tar", ".index"];
const STATE_WORDS: &[&str] = &["model", "weight", "state", "checkpoint", "ckpt"];
/// Deeper than `outputs/DATE/TIME/lightning_logs/version_0/checkpoints/`.
const DEPTH_LIMIT: usize = 8;

/// Whether a file of this name may be a checkpoint on its own.
pub(crate) fn is_weights_file(name: &str) -> bool {
    name != TRAINER_ARGUMENTS && READABLE_ENDINGS.iter().any(|end| name.ends_with(end))
}

/// A file or folder under `root` that is named like a checkpoint or a piece of one: the nearest.
pub(crate) fn sign_of_checkpoint(root: &Location) -> Result<Option<Location>> {
    let mut level = vec![root.clone()];
    for _ in 0..DEPTH_LIMIT {
        for location in std::mem::take(&mut level) {
            let Some(folder) = Folder::list(&location).optional()? else {
                continue;
            };
            if let Some(name) = folder.files().find(|name| is_sign_file(name)) {
                return Ok(Some(location.join(name)));
            }
            for name in folder.folders().filter(|name| !name.starts_with('.')) {
                if is_sign_folder(name) {
                    return Ok(Some(location.join(name)));
                }
                level.push(location.join(name));
            }
        }
    }
    Ok(None)
}

fn is_sign_file(name: &str) -> bool {
    let name = name.strip_suffix(".tmp").unwrap_or(name);
    let ends_with = |endings: &[&str]| endings.iter().any(|end| name.ends_with(end));
    let shows_state = names_a_save(name) || STATE_WORDS.iter().any(|word| name.contains(word));
    is_weights_file(name)
        || ends_with(OTHER_ENDINGS)
        || (ends_with(GENERAL_ENDINGS) && shows_state)
        || Tracker::is_name(name)
        || name == TRAINER_STATE
}

fn is_sign_folder(name: &str) -> bool {
    // An experiment may be called `lr3e-4-epoch3`. A save's name starts with its counter.
    let first_number = name.find(|c: char| c.is_ascii_digit());
    let starts_as_save = first_number.is_some_and(|start| names_a_save(&name[..=start]));
    starts_as_save || matches!(StepName::parse(name), Some(StepName::Unnumbered))
}
