//! Hugging Face folders: weights in one file or in shards with an index, and what Trainer keeps beside them.

mod adapter;
mod agreement;
mod assets;
mod code;
mod components;
mod config;
mod end_token;
mod epoch_shards;
mod find;
mod hub_cache;
mod like;
mod merging;
mod names;
mod peft;
mod rivals;
mod trainer;
mod weights;
mod write;

use reslice_core::{Checkpoint, Error, Location, Notes, Output, Result, State};
use reslice_discovery::{Family, Folder, Found, Need, Save, Selection};
use reslice_handover::Handover;
use serde_json::Value as Json;

use crate::common::contents::Contents;
use crate::common::trainer_files;
use crate::{Audit, Framework, Pretrained, ReadOptions, WriteOptions, Writer};
use assets::Assets;
pub use components::read_ema_folder;
pub use hub_cache::folder_of_assets;
pub use merging::{AdapterFiles, merged_config};
pub use rivals::{check_rival_assets, check_rival_weights};
use weights::Weights;

pub(crate) const FRAMEWORKS: &[&dyn Framework] = &[&Hf];

const NAME: &str = "hf";

/// The `config.json` of a checkpoint's model: the one in `assets`, or else its own.
pub fn model_config(
    checkpoint: &Checkpoint,
    assets: Option<&Location>,
    source: Option<&Save>,
) -> Result<Option<Json>> {
    let config = Assets::find(checkpoint, assets, source)?.config(checkpoint, &Notes::default())?;
    Ok(config.map(|config| config.json))
}

/// Those of the files `names` that the best folder with a tokenizer has, for an output that holds their content.
pub(crate) fn tokenizer_files(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    names: &[&str],
    notes: &Notes,
) -> Result<Vec<Location>> {
    let assets = Assets::find(checkpoint, options.assets.as_ref(), options.source.as_ref())?;
    assets.beside_tokenizer(names, notes)
}

struct Hf;

impl Family for Hf {
    fn name(&self) -> &'static str {
        NAME
    }

    fn find(&self, folder: &Folder, _: &Selection) -> Result<Option<Found>> {
        find::find(folder)
    }

    fn find_by_file(&self, file: &Location) -> Result<Option<Save>> {
        match find::find_by_file(file) {
            Some(save) => Ok(Some(save)),
            None => epoch_shards::find_by_file(file),
        }
    }

    fn check(&self, save: &Save, need: Need) -> Vec<Error> {
        let folder = match Folder::list(folder_of(save)) {
            Ok(folder) => folder,
            Err(problem) => return vec![problem],
        };
        let mut problems = match Weights::of(save, &folder) {
            Ok(weights) => weights.check(),
            Err(problem) => vec![problem],
        };
        if is_whole_folder(save) {
            problems.extend(trainer::check(&folder, need));
        }
        problems
    }
}

impl Framework for Hf {
    fn pretrained_weights(&self) -> Option<Pretrained> {
        Some(Pretrained::Own)
    }

    fn file_patterns(&self) -> &'static [&'static str] {
        &[
            r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?",
            r"diffusion_pytorch_model(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?",
            r"pytorch_model_fsdp\.bin|adapter_config\.json",
        ]
    }

    fn read(&self, save: &Save, options: &ReadOptions, notes: &Notes) -> Result<Checkpoint> {
        let folder = Folder::list(folder_of(save))?;
        let mut checkpoint = Weights::of(save, &folder)?.read(options.state, notes)?;
        if is_whole_folder(save) {
            trainer::add_run(&folder, options.state, &mut checkpoint)?;
            trainer::warn_of_later_models(&folder, notes);
        }
        let has_optimizer = checkpoint
            .entries
            .iter()
            .any(|entry| entry.role.is_optimizer());
        if options.state != State::Model && !has_optimizer {
            trainer::lose_unread_optimizer(save, notes)?;
        }
        let extras = &mut checkpoint.extras;
        extras.format = NAME;
        extras.asset_folders = vec![folder.location.clone()];
        if is_whole_folder(save)
            && let Some(model) = components::model_folder(&folder)?
        {
            components::check_others(&folder, &model, notes)?;
            extras.asset_folders.insert(0, model.location);
        }

        let recorded = trainer_files::read_progress(&folder)?;
        // An export may lie in another step's folder, whose name then says nothing of it.
        let is_nested = save
            .step_folder
            .as_ref()
            .is_some_and(|step| step.path() != save.path.path());
        let step = if is_nested {
            recorded.step.or(save.step)
        } else {
            save.step.or(recorded.step)
        };
        extras.step = step.or(extras.step);
        if recorded.step.is_some() {
            extras.training.progress = recorded;
        } else {
            extras.training.progress.step = extras.step;
        }
        Ok(checkpoint)
    }

    fn audit(&self, save: &Save) -> Audit {
        match files_of(save) {
            Ok(files) => Audit::of_files(&files, Contents::checksums),
            Err(problem) => Audit {
                problems: vec![problem],
                ..Audit::default()
            },
        }
    }

    fn is_piece_of_save(&self, file: &Location) -> Result<bool> {
        Ok(weights::is_shard(&file.name()))
    }

    fn write_like(&self, template: &Save, handover: &Handover, notes: &Notes) -> Result<Output> {
        like::write(template, handover, notes)
    }

    fn writers(&self) -> &'static [Writer] {
        &[write::WRITER, peft::WRITER]
    }
}

/// The folder that has the files of `save`.
fn folder_of(save: &Save) -> &Location {
    match epoch_shards::is_epoch(save) {
        true => &save.root,
        false => &save.path,
    }
}

/// False if the user named one file, which is then read alone.
fn is_whole_folder(save: &Save) -> bool {
    save.files.is_empty()
}

/// The files of `save` that hold tensors or pickles.
fn files_of(save: &Save) -> Result<Vec<Location>> {
    let folder = Folder::list(folder_of(save))?;
    let mut files = Weights::of(save, &folder)?.files();
    if is_whole_folder(save) {
        files.extend(trainer_files::torch_files(&folder));
    }
    Ok(files)
}
