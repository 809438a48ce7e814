//! Makes a model stop at the end token of a tokenizer that comes from another folder than its config.
//!
//! A LoRA job saves its tokenizer, but no config. Trainer adds a new end token to the live model's
//! (`align_special_tokens` in `trainer_utils.py`, transformers 5.27), and without it `generate` would run on.

use reslice_conventions::hf_trainer::{GENERATION_CONFIG, TOKENIZER_CONFIG};
use reslice_core::{Location, Notes, OutputFile, Result};
use serde::Deserialize;
use serde_json::Value as Json;

use super::assets::{Assets, CONFIG};
use super::config::Config;
use crate::common::support::read_json;

const KEY: &str = "eos_token_id";

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u64,
    content: String,
}

/// Adds the tokenizer's end token to the generation config among `files`, or to `config` if there is none.
pub(super) fn add_to_config(
    assets: &Assets,
    config: &mut Config,
    files: &mut [OutputFile],
    notes: &Notes,
) -> Result<()> {
    let Some(model) = assets.locate(CONFIG).map(|file| file.parent()) else {
        return Ok(());
    };
    let Some(settings) = assets.beside_tokenizer(&[TOKENIZER_CONFIG], notes)?.pop() else {
        return Ok(());
    };
    if settings.parent().to_string() == model.to_string() {
        return Ok(());
    }
    let Some(id) = end_token(assets, &settings, notes)? else {
        return Ok(());
    };
    let Some(file) = files.iter_mut().find(|file| file.path == GENERATION_CONFIG) else {
        return add(id, config, notes);
    };
    let mut generation = Config::read(&model.join(GENERATION_CONFIG))?;
    add(id, &mut generation, notes)?;
    *file = OutputFile::literal(GENERATION_CONFIG, generation.text);
    Ok(())
}

/// The id of the `eos_token` in `settings`.
fn end_token(assets: &Assets, settings: &Location, notes: &Notes) -> Result<Option<u64>> {
    let settings = Config::read(settings)?.json;
    let token = &settings["eos_token"];
    let Some(text) = token.as_str().or(token["content"].as_str()) else {
        return Ok(None);
    };
    // transformers 4 lists the special tokens here too, and transformers 5 only in the large file.
    let mut listed = settings["added_tokens_decoder"]
        .as_object()
        .into_iter()
        .flatten();
    if let Some((id, _)) = listed.find(|(_, token)| token["content"] == text) {
        return Ok(id.parse().ok());
    }
    let Some(file) = assets.beside_tokenizer(&["tokenizer.json"], notes)?.pop() else {
        return Ok(None);
    };
    let added = read_json::<TokenizerFile>(&file)?.added_tokens;
    let found = added.iter().find(|token| token.content == text);
    Ok(found.map(|token| token.id))
}

/// A config that has no end token is of a model that does not generate, and stays as it is.
fn add(id: u64, config: &mut Config, notes: &Notes) -> Result<()> {
    let mut ids = match &config.json[KEY] {
        Json::Array(ids) => ids.clone(),
        Json::Number(only) => vec![only.clone().into()],
        _ => Vec::new(),
    };
    if ids.is_empty() || ids.contains(&id.into()) {
        return Ok(());
    }
    ids.insert(0, id.into());
    let ids = Json::Array(ids);
    match config.json[KEY].is_array() {
        true => config.prepend(KEY, &id.into())?,
        false => config.set(&[KEY], &ids)?,
    }
    notes.warn(format!(
        "the tokenizer ends a text with token {id}, which {} lacks; the output's {KEY} is {ids}",
        config.name
    ));
    Ok(())
}
