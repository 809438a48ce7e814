//! Files in an output's folder that `from_pretrained` would load in place of the new ones, or along with them.

use reslice_conventions::hf_trainer::TOKENIZER_CONFIG;
use reslice_core::{Error, Location, Optional, OutputFile, Result, Segment};
use reslice_discovery::Folder;
use serde_json::Value as Json;

use super::assets::{CONFIG, MODEL_FILES, TEMPLATES, tokenizer_names};
use super::config::Config;
use crate::common::support::some_of;

/// The first of these that a folder has is loaded (`modeling_utils.py`, transformers 4.46 and 5.27).
const MODELS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
/// The same for diffusers (`models/modeling_utils.py`, diffusers 0.43).
const DIFFUSERS_MODELS: [&str; 4] = [
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
];
/// With peft installed, `from_pretrained` follows this file to a base model and puts the adapter on top.
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The keys of a config that may differ between two exports of one model.
const KEYS_OF_EXPORT: [&str; 5] = [
    "dtype",
    "torch_dtype",
    "quantization_config",
    "transformers_version",
    "_name_or_path",
];

/// Fails if the folder `target` keeps weights that `from_pretrained` prefers to those among `files`.
///
/// `is_removed` tells the files that the job deletes.
pub fn check_rival_weights(
    files: &[OutputFile],
    target: &Location,
    is_removed: impl Fn(&str) -> bool,
) -> Result<()> {
    let writes = |name: &str| files.iter().any(|file| file.path == name);
    let models = if DIFFUSERS_MODELS.iter().any(|name| writes(name)) {
        DIFFUSERS_MODELS
    } else {
        MODELS
    };
    let Some(place) = models.iter().position(|name| writes(name)) else {
        return Ok(());
    };
    let mut rivals = models[..place].to_vec();
    // A folder without a config is no model to `from_pretrained`, and its weights are for `torch.load`.
    if writes(CONFIG) {
        rivals.push(ADAPTER_CONFIG);
    }
    for name in rivals.into_iter().filter(|name| !is_removed(name)) {
        let rival = target.join(name);
        if rival.is_file()? {
            return Err(Error::invalid(format!(
                "from_pretrained would load {rival} in place of the new {}; move it, or choose another place",
                models[place]
            )));
        }
    }
    Ok(())
}

/// Fails if `files` replace another model in `target`, and would inherit its tokenizer, template or generation config.
///
/// Those are not deleted, since users add their own. For the same reason they may stay with a new export of one model.
pub fn check_rival_assets(files: &[OutputFile], target: &Location) -> Result<()> {
    if !target.is_folder()? {
        return Ok(());
    }
    let folder = Folder::list(target)?;
    let mut left = tokenizer_names(&folder)?;
    left.extend(MODEL_FILES.into_iter().filter(|name| folder.has_file(name)));
    left.extend(folder.folders().filter(|name| *name == TEMPLATES));
    left.retain(|name| {
        files
            .iter()
            .all(|file| file.path.split('/').next() != Some(name))
    });
    if left.is_empty() {
        return Ok(());
    }
    for file in files {
        let is_config = [CONFIG, TOKENIZER_CONFIG].contains(&file.path.as_str());
        if is_config && folder.has_file(&file.path) && !has_same_settings(file, target)? {
            return Err(Error::invalid(format!(
                "{target} holds a model with another {}, and the new model would inherit its {}; remove those \
                 files, or choose another place",
                file.path,
                some_of(&left)
            )));
        }
    }
    Ok(())
}

/// Whether the config `file` says the same about its model as its namesake in `target`.
fn has_same_settings(file: &OutputFile, target: &Location) -> Result<bool> {
    let [Segment::Literal(text)] = file.segments.as_slice() else {
        return Ok(false);
    };
    let Some(old) = Config::read(&target.join(&file.path)).optional()? else {
        return Ok(false);
    };
    let new = Config::parse(file.path.clone(), String::from_utf8_lossy(text).into())?;
    Ok(settings(old.json) == settings(new.json))
}

fn settings(config: Json) -> Json {
    let Json::Object(keys) = config else {
        return config;
    };
    let kept = keys
        .into_iter()
        .filter(|(key, _)| !KEYS_OF_EXPORT.contains(&key.as_str()));
    Json::Object(kept.map(|(key, value)| (key, settings(value))).collect())
}
