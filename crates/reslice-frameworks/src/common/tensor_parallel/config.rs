//! The JSON files that describe a model, as presets need them.

use reslice_core::{Checkpoint, Error, Location, Notes, Result, Setting, message};
use reslice_plan::edit::has_token_rows;
use serde_json::Value as Json;

use crate::PresetOptions;
use crate::common::python_json;
use crate::common::support::read_json;

/// A `config.json` or a `params.json`.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) file: Location,
    pub(crate) json: Json,
}

impl Config {
    pub(crate) fn read(file: &Location) -> Result<Self> {
        Ok(Self {
            file: file.clone(),
            json: read_json(file)?,
        })
    }

    /// The file of this name in [`PresetOptions::assets`], or else beside the source.
    pub(crate) fn find(
        name: &str,
        checkpoint: &Checkpoint,
        options: &PresetOptions,
    ) -> Result<Option<Self>> {
        for folder in options
            .assets
            .iter()
            .chain(&checkpoint.extras.asset_folders)
        {
            if folder.join(name).is_file()? {
                let mut config = Self::read(&folder.join(name))?;
                if let Some(text) = &checkpoint.extras.edited_config
                    && name == "config.json"
                {
                    config.json = python_json::parse(text, &config.file)?;
                }
                return Ok(Some(config));
            }
        }
        Ok(None)
    }

    /// A value that is there and is not null.
    pub(crate) fn get(&self, key: &str) -> Option<&Json> {
        self.json.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn is_on(&self, key: &str) -> bool {
        self.get(key)
            .is_some_and(|value| value.as_bool() != Some(false))
    }

    /// A number above 0.
    pub(crate) fn count(&self, key: &str) -> Option<u64> {
        self.get(key)?
            .as_u64()
            .filter(|count| (1..1 << 32).contains(count))
    }

    pub(crate) fn required(&self, key: &str) -> Result<u64> {
        self.count(key).ok_or_else(|| {
            Error::damaged(&self.file, format!("it needs a number above 0 for `{key}`"))
        })
    }

    /// Hugging Face's counts of query heads and of key heads, and the size of a head.
    pub(crate) fn heads(&self) -> Result<[u64; 3]> {
        let queries = self.required("num_attention_heads")?;
        let size = match self.count("head_dim") {
            Some(size) => size,
            None => self.required("hidden_size")? / queries,
        };
        Ok([
            queries,
            self.count("num_key_value_heads").unwrap_or(queries),
            size,
        ])
    }
}

/// Gives a checkpoint with Hugging Face's names the config that `derive` works out, unless a folder has one.
pub(crate) fn derive_if_absent(
    checkpoint: &mut Checkpoint,
    present: Option<&Config>,
    derive: impl FnOnce(&Checkpoint) -> Result<Json, String>,
    notes: &Notes,
) {
    let by_token = checkpoint
        .entries
        .iter()
        .find(|entry| has_token_rows(&entry.name));
    let rows = by_token.and_then(|entry| entry.tensor.shape().first().copied());
    // What lies beside a run may be the config of its training script.
    if present.is_some_and(|config| config.get("model_type").is_some()) {
        return;
    }
    match derive(checkpoint) {
        Ok(mut json) => {
            if let Some(entry) = by_token {
                json["vocab_size"] = rows.into();
                json["torch_dtype"] = entry.tensor.dtype().name().into();
            }
            // Only a tokenizer knows these, and the defaults are another model's.
            json["bos_token_id"] = Json::Null;
            json["eos_token_id"] = Json::Null;
            checkpoint.extras.derived_config = Some(format!("{json:#}\n"));
        }
        Err(why) => notes.warn(message!(
            "no config.json is worked out, since {why}; {} needs one from {}",
            Setting::To.to("hf"),
            Setting::Assets
        )),
    }
}
