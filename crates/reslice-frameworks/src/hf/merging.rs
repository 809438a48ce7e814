//! The files around an adapter and its base, as merging the two needs them.

use reslice_conventions::peft::CONFIG_FILE;
use reslice_core::{Checkpoint, Entry, Error, Location, Notes, Optional, Result, Setting, message};
use reslice_discovery::Save;
use serde_json::Value as Json;

use super::adapter::saved_embeddings;
use super::agreement::{set_size, untie};
use super::assets::Assets;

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
    /// Looks in `assets`, and then beside `checkpoint`. `name` is the one that the adapter has in a training save.
    pub fn find(
        checkpoint: &Checkpoint,
        name: Option<&str>,
        assets: Option<&Location>,
        source: Option<&Save>,
        notes: &Notes,
    ) -> Result<Self> {
        // peft saves every adapter but `default` in a folder of its name.
        let mut around = Checkpoint::default();
        for folder in &checkpoint.extras.asset_folders {
            let own = name.and_then(|name| folder.inside(name).ok());
            around.extras.asset_folders.extend(own);
            around.extras.asset_folders.push(folder.clone());
        }
        let assets = Assets::find(&around, assets, source)?;
        let found = assets.locate(CONFIG_FILE);
        let Some((config_file, config)) = found.zip(assets.read(CONFIG_FILE, notes)?) else {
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
