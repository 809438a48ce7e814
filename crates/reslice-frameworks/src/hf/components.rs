//! Folders that hold a diffusers model in a folder of its own, as `checkpoint-5/unet/`.

use reslice_conventions::{diffusers, ema};
use reslice_core::{Entry, Error, Extras, Notes, Optional, Result, State};
use reslice_discovery::Folder;

use super::weights::{Weights, has_weights};

/// The folder within `folder` that has the model, unless `folder` has weights of its own.
pub(super) fn model_folder(folder: &Folder) -> Result<Option<Folder>> {
    if has_weights(folder) {
        return Ok(None);
    }
    for name in diffusers::MODEL_FOLDERS {
        let Some(inner) = folder.subfolder(name)? else {
            continue;
        };
        let is_diffusers = |name: &str| name.starts_with(diffusers::WEIGHTS_STEM);
        if inner.files().any(is_diffusers) {
            return Ok(Some(inner));
        }
    }
    Ok(None)
}

/// Refuses a pipeline, of which `model` is only one part, and names the other models of a training save.
pub(super) fn check_others(folder: &Folder, model: &Folder, notes: &Notes) -> Result<()> {
    if folder.has_file(diffusers::PIPELINE_INDEX) {
        return Err(Error::invalid(format!(
            "{} is a diffusers pipeline; give the folder of one of its models, such as {}",
            folder.location, model.location
        )));
    }
    for name in folder.visible_folders() {
        if name == model.location.name() || ema::is_key(name) {
            continue;
        }
        let other = Folder::list(&folder.location.join(name))?;
        if has_weights(&other) {
            notes.warn(format!(
                "the model is {}; for the other one, give {}",
                model.location, other.location
            ));
        }
    }
    Ok(())
}

/// The tensors of the folder, such as `unet_ema`, that holds a moving average of the model with these `extras`.
/// Each name begins with the folder's. There are none if there is no such folder.
pub fn read_ema_folder(extras: &Extras, notes: &Notes) -> Result<Vec<Entry>> {
    let Some(nearest) = extras.asset_folders.first() else {
        return Ok(Vec::new());
    };
    let own_name = nearest.canonical().name();
    let is_model_folder = diffusers::MODEL_FOLDERS.contains(&own_name.as_str());
    let save = if is_model_folder {
        nearest.canonical().parent()
    } else {
        nearest.clone()
    };
    let Some(save) = Folder::list(&save).optional()? else {
        return Ok(Vec::new());
    };
    for model in diffusers::MODEL_FOLDERS {
        if is_model_folder && model != own_name {
            continue;
        }
        let name = format!("{model}{}", ema::FOLDER_SUFFIX);
        let Some(folder) = save.subfolder(&name)? else {
            continue;
        };
        let mut entries = Weights::in_folder(&folder)?
            .read(State::Model, notes)?
            .entries;
        for entry in &mut entries {
            entry.name = format!("{name}.{}", entry.name);
        }
        return Ok(entries);
    }
    Ok(Vec::new())
}
