//! Lightning's `.ckpt` files: a folder of them as a run, and the writer `lightning`.

mod optimizers;
mod write;

use std::cmp::Reverse;

use reslice_conventions::{StepName, lightning, nemo};
use reslice_core::{Optional, Result};
use reslice_discovery::{Folder, Found, Save};

use crate::common::contents::Contents;
use crate::common::support::in_parallel;
pub(super) use write::WRITER;

/// The files that `ModelCheckpoint` names: `epoch=1-step=4.ckpt`, perhaps with metrics or `-v1`, and `last.ckpt`.
pub(super) fn find(family: &'static str, folder: &Folder) -> Result<Option<Found>> {
    let named: Vec<(&str, StepName)> = folder
        .files()
        .filter(|name| !name.starts_with('.') && !nemo::is_average(name))
        .filter_map(|name| Some((name, lightning::parse_save_name(name)?)))
        .collect();
    if named.is_empty() {
        return Ok(None);
    }
    let saves = in_parallel(&named, |&(name, step)| save_of(family, folder, name, step));
    let mut saves = saves.into_iter().collect::<Result<Vec<_>>>()?;
    // A file whose step cannot be read may be the newest, cut short: it goes first, so that it is named if passed over.
    saves.sort_by_key(|save| {
        let step = save.step.unwrap_or(u64::MAX);
        Reverse((step, nemo::is_last(&save.tag), save.modified))
    });
    Ok(Some(Found {
        saves,
        tracker: None,
    }))
}

fn save_of(family: &'static str, folder: &Folder, name: &str, step: StepName) -> Result<Save> {
    let mut save = Save::new(family, &folder.location, folder.location.join(name));
    save.modified = folder.entry(name).and_then(|entry| entry.stat.modified);
    save.step = step.step();
    if save.step.is_none()
        && let Some(contents) = Contents::open(&save.path).optional()?
    {
        save.step = contents.step();
    }
    Ok(save)
}
