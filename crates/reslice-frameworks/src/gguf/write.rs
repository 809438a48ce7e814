//! The writer `gguf`.

use std::collections::HashSet;

use reslice_conventions::peft;
use reslice_core::{Allow, Checkpoint, Error, Location, Notes, Output, Result, Setting, message};
use reslice_gguf::Value;
use reslice_models::{Form, TIE_KEY, Ties};
use reslice_plan::edit::{Globs, rename_with, select};

use super::{EMBEDDING, HEAD, NAME, dtypes, keys, tokenizer};
use crate::common::model::Model;
use crate::common::support::some_of;
use crate::common::tensor_parallel::config::Config;
use crate::{PresetOptions, WriteOptions};

/// The layout of Q8_0 that llama.cpp has had since May 2023.
const QUANTIZATION_VERSION: u32 = 2;

pub(super) fn describe(
    checkpoint: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Output> {
    let config = config_of(checkpoint, options)?;
    let with_model_file = PresetOptions {
        model_file: options.model_file.clone(),
        ..PresetOptions::default()
    };
    let model = Model::for_export(&config, &with_model_file, NAME)?;
    check_entries(checkpoint)?;
    let mut published = checkpoint.clone();
    model
        .file
        .convert(&mut published, Form::Published, &config.json, notes)?;

    let mut weights = exported(&model, published.clone(), notes)?;
    check_wholeness(&model, &published, notes)?;
    settle_head(&model, &mut weights, notes)?;
    let token_count = token_count(&model, &weights, options, notes)?;
    let kept = kept_names(&model, &published, &options.keep_dtype, notes)?;
    for entry in &mut weights.entries {
        let dtype = options.dtype.filter(|_| !kept.contains(&entry.name));
        entry.tensor =
            dtypes::stored(entry, dtype).map_err(|error| error.in_tensor(&entry.name))?;
    }
    let mut entries = keys::computed_tensors(&model, &published)?;
    entries.extend(weights.entries);

    let mut keys = keys::of_model(&model, &published)?;
    let file_type = dtypes::file_type(&entries, options.dtype);
    keys.push(("general.file_type".into(), Value::U32(file_type)));
    keys.push((
        "general.quantization_version".into(),
        Value::U32(QUANTIZATION_VERSION),
    ));
    keys.extend(tokenizer::keys(
        checkpoint,
        &config,
        token_count,
        options,
        notes,
    )?);
    let tensors = entries.into_iter().map(|entry| (entry.name, entry.tensor));
    Ok(Output::single(reslice_gguf::describe(&keys, tensors)?))
}

fn config_of(checkpoint: &Checkpoint, options: &WriteOptions) -> Result<Config> {
    let found = crate::model_config(checkpoint, options.assets.as_ref(), options.source.as_ref())?;
    let Some(mut json) = found else {
        return Err(Error::incomplete(message!(
            "a GGUF file needs the model's config.json and tokenizer; give their folder with {}",
            Setting::Assets
        )));
    };
    // No quantized weight is written, so each tensor must have its full shape.
    json["quantization_config"].take();
    Ok(Config {
        file: Location::local("config.json"),
        json,
    })
}

/// Only weights with plain values have a place.
fn check_entries(checkpoint: &Checkpoint) -> Result<()> {
    for entry in &checkpoint.entries {
        let name = &entry.name;
        if !entry.role.is_model() {
            return Err(Error::unsupported(message!(
                "a GGUF file has no place for {name}, which is no weight; give {}",
                Setting::State.to("model")
            )));
        }
        if peft::is_adapter(name) {
            return Err(Error::unsupported(message!(
                "{name} is an adapter's, and a GGUF file holds a whole model; {} folds a LoRA into its base",
                Setting::MergeLora
            )));
        }
        if let Some(why) = entry.tensor.refusal() {
            return Err(why.clone().in_tensor(name));
        }
        let dtype = entry.tensor.dtype();
        if !dtype.is_wide_float() {
            return Err(Error::unsupported(message!(
                "{name} is {dtype}, which llama.cpp does not run; {} dequantizes FP8",
                Setting::Dtype
            )));
        }
    }
    Ok(())
}

fn exported(model: &Model, mut weights: Checkpoint, notes: &Notes) -> Result<Checkpoint> {
    let config = &model.config.json;
    model.file.export(&mut weights, NAME, config, notes)?;
    Ok(weights)
}

/// llama.cpp runs without a bias that is absent, and with one that transformers would ignore.
fn check_wholeness(model: &Model, published: &Checkpoint, notes: &Notes) -> Result<()> {
    let file = &model.config.file;
    // A model's own code could excuse other tensors, but llama.cpp runs none.
    let mut config = model.config.json.clone();
    config["auto_map"].take();
    let Some(misfits) = model.file.misfits(published, &config)? else {
        return Err(Error::mismatch(message!(
            "the tensors cannot be held against {file}; give {} a folder with this model's config",
            Setting::Assets
        )));
    };
    if !misfits.extra.is_empty() {
        return Err(Error::mismatch(message!(
            "the model of {file} has no {}; give {} a folder with this model's config",
            some_of(&misfits.extra),
            Setting::Assets
        )));
    }
    if misfits.missing.is_empty() {
        return Ok(());
    }
    let missing = some_of(&misfits.missing);
    let fault = format!("the model of {file} has {missing}, which the GGUF file would lack");
    notes.refuse(Allow::Missing, Error::incomplete(fault))
}

/// llama.cpp takes the embedding for an output layer that is absent, whatever the config said.
fn settle_head(model: &Model, weights: &mut Checkpoint, notes: &Notes) -> Result<()> {
    let is_tied = Ties::new(&model.config.json, Some(model.file)).ties_head();
    if is_tied && weights.get(EMBEDDING).is_none() {
        // Of two tied names, a save may keep either.
        rename_with(weights, |name| (name == HEAD).then(|| EMBEDDING.into()));
    }
    if is_tied || weights.get(HEAD).is_some() {
        return Ok(());
    }
    let fault = format!(
        "there is no lm_head.weight, and without {TIE_KEY} in {} the embedding cannot take its place",
        model.config.file
    );
    notes.refuse(Allow::Missing, Error::incomplete(fault))
}

/// The rows of the embedding, each of which needs a token.
fn token_count(
    model: &Model,
    weights: &Checkpoint,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<u64> {
    let rows_of = |name| weights.get(name)?.tensor.shape().first().copied();
    let rows = rows_of(EMBEDDING)
        .ok_or_else(|| Error::incomplete("the model has no embedding for its tokens"))?;
    if let Some(head_rows) = rows_of(HEAD).filter(|head_rows| *head_rows != rows) {
        return Err(Error::mismatch(message!(
            "the embedding has {rows} rows and the output layer {head_rows}; {} crops them alike",
            Setting::VocabSize
        )));
    }
    let file = &model.config.file;
    let is_asked = options.vocab_size.is_some();
    match model.config.count("vocab_size").filter(|_| !is_asked) {
        Some(stated) if stated > rows => {
            return Err(Error::mismatch(message!(
                "{file} has a vocab_size of {stated}, but the embedding has {rows} rows; give {} if the rows are right",
                Setting::VocabSize.to(rows)
            )));
        }
        Some(stated) if stated < rows => notes.warn(message!(
            "{file} has a vocab_size of {stated}, but the embedding has {rows} rows; if the last are padding, {} removes them",
            Setting::VocabSize.to(stated)
        )),
        _ => {}
    }
    Ok(rows)
}

/// GGUF's names for the `published` tensors that `keep` matches.
fn kept_names(
    model: &Model,
    published: &Checkpoint,
    keep: &Globs,
    notes: &Notes,
) -> Result<HashSet<String>> {
    if keep.is_empty() {
        return Ok(HashSet::new());
    }
    let mut kept = published.clone();
    select(&mut kept, keep, &Globs::default(), notes);
    let kept = exported(model, kept, notes).map_err(|error| error.within(Setting::KeepDtype))?;
    Ok(kept.entries.into_iter().map(|entry| entry.name).collect())
}
