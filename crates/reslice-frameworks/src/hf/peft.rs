//! The writer `peft`: a LoRA adapter, taken out of the state dict of the model that was trained with it.
//!
//! In training a name holds the adapter's own (`q_proj.lora_A.default.weight`), and in a saved adapter it does not
//! (`q_proj.lora_A.weight`). peft passes over names that it does not expect, as `from_pretrained` does.
//! What it saves is in `get_peft_model_state_dict` (`utils/save_and_load.py`, peft 0.22).

use std::collections::{BTreeMap, BTreeSet, HashSet};

use reslice_conventions::peft::{CONFIG_FILE as CONFIG, LORA_PARTS, PREFIX, is_adapter, is_lora};
use reslice_core::{Checkpoint, Entry, Error, Notes, Output, OutputFile, Result, Setting, message};

use super::adapter::{check_nothing_trained_is_lost, resized_embeddings, within_model};
use super::assets::Assets;
use super::merging::{adapter_config, around_adapter};
use super::names;
use crate::common::segments::safetensors_segments;
use crate::{WriteOptions, Writer};

pub(super) const WRITER: Writer = Writer {
    convert: Some(describe),
    ..Writer::named("peft")
};

fn describe(checkpoint: &Checkpoint, options: &WriteOptions, notes: &Notes) -> Result<Output> {
    let mut checkpoint = names::unwrapped(checkpoint)?;
    checkpoint.entries.retain(|entry| entry.role.is_model());
    if !checkpoint.entries.iter().any(|entry| is_lora(&entry.name)) {
        if let Some(entry) = checkpoint.entries.iter().find(|it| is_adapter(&it.name)) {
            return Err(Error::unsupported(message!(
                "{} belongs to an adapter that is no LoRA, and reslice writes only LoRA adapters; {} keeps the tensors as they are",
                &entry.name,
                Setting::To.to("safetensors")
            )));
        }
        return Err(Error::invalid(message!(
            "no tensor is a LoRA adapter's (lora_A, lora_B); for a whole model use {}",
            Setting::To.to("hf")
        )));
    }
    let assets = Assets::find(
        &checkpoint,
        options.assets.as_ref(),
        options.source.as_ref(),
    )?;
    let mut named = checkpoint
        .entries
        .iter()
        .filter_map(|it| split_adapter_name(&it.name));
    let name = named.next().map(|(adapter, _)| adapter);
    let own = around_adapter(
        &checkpoint,
        name,
        options.assets.as_ref(),
        options.source.as_ref(),
    )?;
    let (_, config) = adapter_config(&checkpoint, &own, notes)?.ok_or_else(|| {
        let why = "the tensors do not record the adapter's alpha and target modules";
        Error::incomplete(message!(
            "found no {CONFIG}, and {why}; give the folder that has it with {}",
            Setting::Assets
        ))
    })?;
    if config.json["peft_type"] != "LORA" {
        return Err(Error::unsupported(format!(
            "{} is not the config of a LoRA adapter: its peft_type is not LORA",
            config.name
        )));
    }

    let bias = config.json["bias"].as_str().unwrap_or("none");
    let (mut kept, mut rest) = split(checkpoint.entries, bias)?;
    for embedding in resized_embeddings(&kept, &rest, &config, &assets, options, notes)? {
        rest.retain(|entry| entry.name != embedding.name);
        kept.push(under_prefix(&embedding.name, &embedding));
    }
    check_nothing_trained_is_lost(&kept, &rest, options, notes)?;
    checkpoint.entries = kept;
    checkpoint.check_names()?;
    let weights = OutputFile::new(
        "adapter_model.safetensors",
        safetensors_segments(&checkpoint.entries, &BTreeMap::new())?,
    );
    let mut files = vec![weights, OutputFile::literal(CONFIG, config.text).marker()];
    files.extend(assets.companions(None, notes)?);
    Ok(Output { files })
}

/// The entries that peft would save, under the names that it would give them; and the others.
fn split(entries: Vec<Entry>, bias: &str) -> Result<(Vec<Entry>, Vec<Entry>)> {
    let adapters: BTreeSet<&str> = entries
        .iter()
        .filter_map(|entry| Some(split_adapter_name(&entry.name)?.0))
        .collect();
    if adapters.len() > 1 {
        let adapters = Vec::from_iter(adapters).join(", ");
        return Err(Error::invalid(message!(
            "the source has several adapters ({adapters}); leave all but one out with {} {}",
            Setting::Exclude.to("*.NAME.*"),
            Setting::Exclude.to("*.NAME")
        )));
    }
    let adapted: HashSet<&str> = entries
        .iter()
        .filter_map(|entry| Some(entry.name.rsplit_once(".lora_")?.0))
        .collect();
    let is_trained_too = |name: &str| match name.rsplit_once(".base_layer.") {
        Some((_, "bias")) => bias != "none",
        // The vocabulary may have grown, so peft keeps an adapted embedding's own weight.
        Some((module, _)) => {
            adapted.contains(module)
                && (module.ends_with("embed_tokens") || module.ends_with("lm_head"))
        }
        None => bias == "all" && name.ends_with(".bias") && !name.contains(".original_module."),
    };
    let is_frozen =
        |entry: &Entry| entry.name.ends_with(".base_layer.weight") && !is_trained_too(&entry.name);
    let is_saved_adapter = adapters.is_empty() && !entries.iter().any(is_frozen);
    let saved_name = |name: &str| match split_adapter_name(name) {
        Some((_, name)) => Some(name),
        None => (is_saved_adapter || is_lora(name) || is_trained_too(name)).then(|| name.into()),
    };
    let mut kept = Vec::new();
    let mut rest = Vec::new();
    for entry in &entries {
        match saved_name(&entry.name) {
            Some(name) => kept.push(under_prefix(&name, entry)),
            None => rest.push(entry.clone()),
        }
    }
    Ok((kept, rest))
}

/// `entry` as `name`, which gets the prefix that an adapter's names have.
fn under_prefix(name: &str, entry: &Entry) -> Entry {
    let name = format!("{PREFIX}{}", within_model(name));
    let mut renamed = Entry::new(name, entry.tensor.clone(), entry.role.clone());
    renamed.parameter = entry.parameter;
    renamed
}

/// The adapter that a tensor belongs to, and the tensor's name without the adapter's.
fn split_adapter_name(name: &str) -> Option<(&str, String)> {
    let parts: Vec<&str> = name.split('.').collect();
    let holds_adapters = |part: &&str| {
        LORA_PARTS.contains(part) || matches!(*part, "modules_to_save" | "trainable_tokens_delta")
    };
    let (module, rest) = parts.split_at(parts.iter().position(holds_adapters)?);
    let (adapter, kept) = match rest {
        ["modules_to_save", adapter, inner @ ..] => (adapter, [module, inner].concat()),
        [_, "weight" | "bias"] => return None,
        [holder @ "lora_magnitude_vector", adapter, ..] => (adapter, [module, &[holder]].concat()),
        [holder, adapter, inner @ ..] => (adapter, [module, &[holder], inner].concat()),
        _ => return None,
    };
    Some((adapter, kept.join(".")))
}
