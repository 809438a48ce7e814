//! The files around an adapter and its base, as merging the two needs them.

use std::collections::BTreeSet;

use reslice_conventions::peft::CONFIG_FILE;
use reslice_conventions::verl::LORA_SETTINGS;
use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Optional, Result, Setting, message};
use reslice_discovery::Save;
use serde_json::Value as Json;

use super::adapter::{saved_embeddings, within_model};
use super::agreement::{set_size, untie};
use super::assets::Assets;
use super::config::Config;

/// What lies beside the weights of an adapter.
#[derive(Debug)]
#[non_exhaustive]
pub struct AdapterFiles {
    /// Its `adapter_config.json`.
    pub config_file: Location,
    /// The content of that.
    pub config: Json,
    /// The embedding and the output layer, if the adapter that peft saved there has them.
    pub saved_embeddings: Vec<Entry>,
}

impl AdapterFiles {
    /// Looks beside `checkpoint` and in `assets`. `name` is the one that the adapter has in a training save.
    pub fn find(
        checkpoint: &Checkpoint,
        name: Option<&str>,
        assets: Option<&Location>,
        source: Option<&Save>,
        notes: &Notes,
    ) -> Result<Self> {
        let assets = around_adapter(checkpoint, name, assets, source)?;
        let Some((config_file, config)) = adapter_config(checkpoint, &assets, notes)? else {
            return Err(Error::incomplete(message!(
                "found no {CONFIG_FILE}, and an adapter's tensors do not record its alpha; give the folder \
                 that has it with {}",
                Setting::Assets
            )));
        };
        Ok(Self {
            config_file,
            config: config.json,
            saved_embeddings: saved_embeddings(&assets, notes)?.unwrap_or_default(),
        })
    }

    /// Those that lie beside `checkpoint`, if it has a config there.
    pub fn beside(checkpoint: &Checkpoint, source: &Save) -> Result<Option<Self>> {
        Self::find(checkpoint, None, None, Some(source), &Notes::default()).optional()
    }

    /// The first setting by which `other` scales its matrices differently, in words.
    pub fn other_scale(&self, other: &Self) -> Option<String> {
        // Releases of peft differ in which defaults they write.
        let setting = |files: &Self, key: &str| match &files.config[key] {
            Json::Bool(false) => Json::Null,
            Json::Object(patterns) if patterns.is_empty() => Json::Null,
            Json::Number(number) => number.as_f64().into(),
            value => value.clone(),
        };
        let mut keys = ["lora_alpha", "alpha_pattern", "use_rslora"].into_iter();
        let key = keys.find(|key| setting(self, key) != setting(other, key))?;
        Some(format!(
            "{key} is {} in {}, but {} in {}",
            self.config[key], self.config_file, other.config[key], other.config_file
        ))
    }

    /// The text of `base_model_name_or_path`.
    pub fn base_name(&self) -> Option<&str> {
        let name = self.config["base_model_name_or_path"].as_str();
        name.filter(|name| !name.is_empty())
    }

    /// The local folder of that name, or else that model in the hub cache. A name in a file starts no download.
    pub fn named_base(&self) -> Result<Option<Location>> {
        let Some(name) = self.base_name() else {
            return Ok(None);
        };
        let folder = Location::local(name);
        if folder.is_folder().optional()? == Some(true) {
            return Ok(Some(folder));
        }
        let cached = Location::in_hub_cache(name, self.config["revision"].as_str());
        Ok(cached.optional()?.flatten())
    }
}

/// The folders in which to look for the config of the adapter `name`, or of a saved adapter, which has no name.
///
/// peft saves `default` in a job's folder, and every other adapter in a subfolder of its name. So the folder that is
/// `given` for its tokenizer may have another adapter's config.
pub(super) fn around_adapter(
    checkpoint: &Checkpoint,
    name: Option<&str>,
    given: Option<&Location>,
    source: Option<&Save>,
) -> Result<Assets> {
    let beside = &checkpoint.extras.asset_folders;
    let own_folders: Vec<Location> = match name {
        Some(name) => given
            .into_iter()
            .chain(beside)
            .filter_map(|it| it.inside(name).ok())
            .collect(),
        None => beside.iter().take(1).cloned().collect(),
    };
    for folder in own_folders {
        if folder.join(CONFIG_FILE).is_file().optional()? == Some(true) {
            return Assets::find(checkpoint, Some(&folder), source);
        }
    }
    Assets::find(checkpoint, given, source)
}

/// The config of the adapter in `checkpoint`, and the file that it is from.
///
/// verl saves only the rank and the alpha, and its merger takes the modules from the names (`base_model_merger.py`, 0.9.1).
pub(super) fn adapter_config(
    checkpoint: &Checkpoint,
    assets: &Assets,
    notes: &Notes,
) -> Result<Option<(Location, Config)>> {
    if let Some(file) = assets.locate(CONFIG_FILE) {
        return Ok(assets
            .read(CONFIG_FILE, notes)?
            .map(|config| (file, config)));
    }
    let Some((file, saved)) = assets
        .locate(LORA_SETTINGS)
        .zip(assets.read(LORA_SETTINGS, notes)?)
    else {
        return Ok(None);
    };
    // verl writes 0 for what the job did not set.
    if let Some(key) = ["r", "lora_alpha"]
        .iter()
        .find(|key| saved.json[**key].as_f64().is_none_or(|it| it <= 0.0))
    {
        return Err(Error::incomplete(message!(
            "{file} does not give the adapter's {key}; give a folder that has its {CONFIG_FILE} with {}",
            Setting::Assets
        )));
    }
    let names = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model());
    let modules: BTreeSet<_> = names
        .filter_map(|entry| Some(within_model(entry.name.split_once(".lora_")?.0)))
        .collect();
    let json = serde_json::json!({
        "peft_type": "LORA",
        "task_type": saved.json["task_type"],
        "r": saved.json["r"],
        "lora_alpha": saved.json["lora_alpha"],
        "target_modules": modules,
    });
    let config = Config::parse(file.to_string(), format!("{json:#}\n"))?;
    Ok(Some((file, config)))
}

/// The text of the config of `base`, for the model that merging made of it. `None` if it has no config.
pub fn merged_config(
    base: &Checkpoint,
    assets: Option<&Location>,
    unties_head: bool,
    vocab_size: Option<u64>,
    notes: &Notes,
) -> Result<Option<String>> {
    let Some(mut config) = Assets::find(base, assets, None)?.config(base, notes)? else {
        return Ok(None);
    };
    if unties_head {
        untie(&mut config)?;
    }
    if let Some(size) = vocab_size {
        set_size(&mut config, size)?;
    }
    Ok(Some(config.text))
}
