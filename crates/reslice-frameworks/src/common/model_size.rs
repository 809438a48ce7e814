//! Signs that a model is smaller than it should be: the `config.json` beside the save, and the model's own shapes.
//!
//! Some formats record neither whole shapes nor the number of ranks. Without its highest ranks, such a save looks like
//! that of a smaller model.

use reslice_core::{Allow, Checkpoint, Entry, Error, Notes, Result};
use reslice_plan::edit::has_token_rows;
use reslice_plan::rules::Rules;

use super::tensor_parallel::config::Config;
use crate::PresetOptions;
use crate::common::support::decimal;

/// In each list, the first key that the config has counts. ALBERT stores one layer for each of its groups.
const LAYER_KEYS: [&str; 5] = [
    "num_hidden_groups",
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
];
const EMBEDDING_WIDTH_KEYS: [&str; 5] = [
    "word_embed_proj_dim",
    "embedding_size",
    "hidden_size",
    "n_embd",
    "d_model",
];
/// Names of the token embedding, beyond those that [`has_token_rows`] knows.
const EMBEDDING_MODULES: [&str; 4] = ["embed", "embed_in", "embedding", "word_embedding"];

/// Refuses a model that is smaller than its config says. Returns whether the config confirms the embedding's size.
pub(crate) fn check(checkpoint: &Checkpoint, notes: &Notes) -> Result<bool> {
    let Some(config) = find_config(checkpoint)? else {
        return Ok(false);
    };
    let weights: Vec<&Entry> = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
        .collect();
    let embedding = largest_embedding(&weights);
    let shortfall = embedding.and_then(|embedding| small_embedding(embedding, &config));
    let Some(shortfall) = shortfall.or_else(|| lacking_layers(&weights, &config)) else {
        return Ok(embedding.is_some() && config.count("vocab_size").is_some());
    };
    let fault = format!("{shortfall}, so the files of the highest ranks seem to be missing");
    notes.refuse(Allow::Missing, Error::incomplete(fault))?;
    Ok(false)
}

/// Refuses an embedding that `rules` cut over `tp` ranks, and that is narrower than the norm right after it.
///
/// Every rank holds the norm whole, so it keeps the model's true width.
pub(crate) fn check_width(
    checkpoint: &Checkpoint,
    rules: &Rules,
    tp: u32,
    notes: &Notes,
) -> Result<()> {
    let weights: Vec<&Entry> = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
        .collect();
    let Some(embedding) = largest_embedding(&weights) else {
        return Ok(());
    };
    let mut after = weights
        .iter()
        .skip_while(|entry| entry.name != embedding.name);
    let Some(norm) = after.find(|entry| !entry.name.contains("embed") || entry.tensor.ndim() == 1)
    else {
        return Ok(());
    };
    let (&[rows, width], &[len]) = (embedding.tensor.shape(), norm.tensor.shape()) else {
        return Ok(());
    };
    let is_cut = rules
        .cut(&embedding.name, 2, tp)
        .is_ok_and(|cut| cut.is_some());
    // A linear layer may have such a name too. Its width is its number of rows.
    if !is_cut || !norm.name.ends_with("weight") || len <= width || len == rows {
        return Ok(());
    }
    let fault = format!(
        "{} has {width} columns, but {} after it has {len} elements, so the files of the tensor-parallel ranks from \
         tp{tp} on seem to be missing",
        embedding.name, norm.name
    );
    notes.refuse(Allow::Missing, Error::incomplete(fault))
}

fn find_config(checkpoint: &Checkpoint) -> Result<Option<Config>> {
    let mut config = match Config::find("config.json", checkpoint, &PresetOptions::default()) {
        Ok(Some(config)) => config,
        // A file that is no JSON says nothing of the save. The writers that need it refuse it.
        Ok(None) | Err(Error::Damaged { .. }) => return Ok(None),
        Err(error) => return Err(error),
    };
    if let Some(text_model) = config.get("text_config").cloned() {
        config.json = text_model;
    }
    Ok(Some(config))
}

fn first_count(config: &Config, keys: &[&'static str]) -> Option<(&'static str, u64)> {
    keys.iter().find_map(|&key| Some((key, config.count(key)?)))
}

/// A model may have smaller tables under such names too, for positions or classes.
fn largest_embedding<'a>(weights: &[&'a Entry]) -> Option<&'a Entry> {
    let is_embedding = |entry: &&Entry| {
        let module = entry.name.rsplit('.').nth(1).unwrap_or_default();
        let is_named_so = has_token_rows(&entry.name) || EMBEDDING_MODULES.contains(&module);
        is_named_so && entry.tensor.ndim() == 2 && entry.tensor.refusal().is_none()
    };
    weights
        .iter()
        .copied()
        .filter(is_embedding)
        .max_by_key(|entry| entry.tensor.element_count())
}

fn small_embedding(embedding: &Entry, config: &Config) -> Option<String> {
    let shape = embedding.tensor.shape();
    let stated = [
        first_count(config, &["vocab_size"]),
        first_count(config, &EMBEDDING_WIDTH_KEYS),
    ];
    let (key, size) = shape
        .iter()
        .zip(stated)
        .find_map(|(len, stated)| stated.filter(|(_, size)| len < size))?;
    Some(format!(
        "{} has the shape {shape:?}, but {} gives {key} as {size}",
        embedding.name, config.file
    ))
}

fn lacking_layers(weights: &[&Entry], config: &Config) -> Option<String> {
    // An adapter may cover only some of the layers.
    if weights.iter().any(|entry| entry.name.contains("lora_")) {
        return None;
    }
    let (key, stated) = first_count(config, &LAYER_KEYS)?;
    let last = weights
        .iter()
        .filter_map(|entry| entry.name.split('.').find_map(decimal::<u64>))
        .max()?;
    if last >= stated - 1 {
        return None;
    }
    Some(format!(
        "the layers end at number {last}, but {} gives {key} as {stated}",
        config.file
    ))
}
