//! The preset `gguf-to-hf`. The steps are in the model files, and the file's own keys give the head counts for them.

use reslice_core::{Checkpoint, Error, Notes, Result, Setting, message};
use reslice_models::Architecture;
use serde_json::Value as Json;

use super::config::LEFT_OUT;
use super::{EMBEDDING, NAME};
use crate::common::tensor_parallel::config::Config;
use crate::{Preset, PresetOptions};

pub(super) const TO_HF: Preset = Preset {
    name: "gguf-to-hf",
    implied_by_hf: is_implied,
    apply,
};

fn is_implied(checkpoint: &Checkpoint) -> bool {
    let is_telling =
        |name: &str| name == EMBEDDING || name.starts_with("blk.") || name.starts_with("output");
    let mut entries = checkpoint.entries.iter();
    checkpoint.extras.format == NAME && entries.any(|entry| is_telling(&entry.name))
}

fn apply(mut checkpoint: Checkpoint, options: &PresetOptions, notes: &Notes) -> Result<Checkpoint> {
    let given = Config::find("config.json", &checkpoint, options)?.map(|config| config.json);
    let derived = checkpoint.extras.derived_config.as_deref();
    let derived: Option<Json> = derived.and_then(|text| serde_json::from_str(text).ok());
    if given.is_some() {
        checkpoint.extras.derived_config = None;
    } else if let Some(name) = derived.as_ref().and_then(|it| it[LEFT_OUT].as_str())
        && !options.is_part_of_model
    {
        return Err(Error::unsupported(message!(
            "the GGUF file has {name}, which reslice cannot put into a config; give {} a folder with the model's config.json",
            Setting::Assets
        )));
    }

    // Other head counts would fit the same shapes, so the file's own go first.
    let config = derived.or(given).unwrap_or_default();
    let file = Architecture::for_config(&config, options.model_file.as_ref())?;
    let Some(file) = file.filter(|file| file.forms().contains_key(NAME)) else {
        let architecture = checkpoint.extras.layout.as_deref().unwrap_or("(none)");
        return Err(Error::unsupported(message!(
            "reslice does not know the GGUF architecture {architecture}; give {} a model file for it, or {} to keep the names",
            Setting::Rules,
            Setting::To.to("safetensors")
        )));
    };
    file.import(&mut checkpoint, NAME, &config, notes)?;
    Ok(checkpoint)
}
