//! What an adapter needs, or would lose, of the tensors that are not its own.

use std::collections::HashSet;

use reslice_conventions::peft::{self, PREFIX};
use reslice_core::{
    Allow, Checkpoint, Entry, Error, Location, Notes, Optional, Result, Role, Setting, State,
    message,
};
use reslice_plan::edit::{self, has_token_rows};
use serde_json::Value as Json;

use super::agreement::vocab_size;
use super::assets::{Assets, CONFIG};
use super::config::Config;
use crate::common::contents::Contents;
use crate::common::placeholders::refuse_placeholders;
use crate::common::support::some_of;
use crate::{ReadOptions, WriteOptions};

/// `name` as the base model has it.
pub(super) fn within_model(name: &str) -> &str {
    name.split_once(PREFIX).map_or(name, |(_, within)| within)
}

/// The same for the weight of a module that is adapted, and so has been moved.
fn unadapted(name: &str) -> String {
    within_model(name).replace(".base_layer.", ".")
}

fn is_embedding(name: &str) -> bool {
    has_token_rows(&unadapted(name))
}

/// The embedding and the output layer, if the base model's will not do: peft saves them if the vocabulary was resized.
///
/// `kept` is the adapter so far, and `rest` are the source's other tensors.
pub(super) fn resized_embeddings(
    kept: &[Entry],
    rest: &[Entry],
    config: &Config,
    assets: &Assets,
    options: &WriteOptions,
    notes: &Notes,
) -> Result<Vec<Entry>> {
    let mut embeddings = rest.to_vec();
    embeddings.retain(|entry| is_embedding(&entry.name));
    let saved = saved_embeddings(assets, notes)?;
    let is_resized = match (&saved, embeddings.first()) {
        (Some(saved), _) if !saved.is_empty() => true,
        (_, None) => false,
        (_, Some(embedding)) => match base_vocab_size(config, assets, notes)? {
            Some(size) => embedding.tensor.shape().first() != Some(&size),
            None => {
                if saved.is_none() && config.json["base_model_name_or_path"].is_string() {
                    notes.warn(message!(
                        "{} is left out, since it seems to be the base model's own; if the job resized it, give the base model's \
                         folder or hf:// URL with {}",
                        &embedding.name,
                        Setting::Assets
                    ));
                }
                false
            }
        },
    };
    if !is_resized {
        return Ok(Vec::new());
    }
    let Some(saved) = saved.filter(|saved| !saved.is_empty()) else {
        return Ok(embeddings);
    };
    let wanted: HashSet<String> = saved.iter().map(|entry| unadapted(&entry.name)).collect();
    embeddings.retain(|entry| wanted.contains(&unadapted(&entry.name)));

    // Trainer leaves frozen weights out of a ZeRO save, so only the adapter beside it has them.
    let present = kept.iter().chain(&embeddings).map(|entry| &entry.name);
    let settled: HashSet<String> = present
        .chain(&options.changes.left_out)
        .map(|name| unadapted(name))
        .collect();
    for entry in saved {
        if !settled.contains(&unadapted(&entry.name)) && !options.exclude_frozen {
            embeddings.push(entry);
        }
    }
    Ok(embeddings)
}

/// The embeddings in the adapter that peft saved beside the source. `None` if there is none, or it is damaged.
pub(super) fn saved_embeddings(assets: &Assets, notes: &Notes) -> Result<Option<Vec<Entry>>> {
    let Some(file) = assets.beside_source(&peft::WEIGHT_FILES) else {
        return Ok(None);
    };
    let read = Contents::open(&file).and_then(|contents| contents.into_checkpoint(State::Model));
    let Some(mut saved) = read.optional()? else {
        return Ok(None);
    };
    saved.entries.retain(|entry| is_embedding(&entry.name));
    refuse_placeholders(&mut saved, &file, notes);
    Ok(Some(saved.entries))
}

/// From the config that the user gave, the base model's own (a folder, or in the hub cache), or the one beside the source.
fn base_vocab_size(adapter: &Config, assets: &Assets, notes: &Notes) -> Result<Option<u64>> {
    let base = adapter.json["base_model_name_or_path"].as_str();
    let mut config = None;
    if let Some(base) = base.filter(|base| !base.is_empty())
        && !assets.is_given_file(CONFIG)
    {
        config = Config::read(&Location::local(base).join(CONFIG)).optional()?;
        let revision = adapter.json["revision"].as_str();
        if config.is_none()
            && let Some(cached) = Location::in_hub_cache(base, revision).optional()?.flatten()
        {
            config = Config::read(&cached.join(CONFIG)).optional()?;
        }
    }
    if config.is_none() {
        config = assets.read(CONFIG, notes).optional()?.flatten();
    }
    let json = config.map_or(Json::Null, |config| config.json);
    Ok(vocab_size(&json))
}

/// Refuses to leave out those of `dropped` that the job trained. `kept` is the adapter.
pub(super) fn check_nothing_trained_is_lost(
    kept: &[Entry],
    dropped: &[Entry],
    options: &WriteOptions,
    notes: &Notes,
) -> Result<()> {
    // A save that lacks the weights which LoRA freezes holds only what was trained.
    let is_base_layer = |name: &str| name.contains(".base_layer.");
    let mut names = options.changes.left_out.iter().map(String::as_str);
    let is_adapted = |entry: &Entry| {
        let module = entry.name.strip_suffix(".weight").unwrap_or(&entry.name);
        is_base_layer(&entry.name) || has_lora(kept, module)
    };
    let has_base = names.any(is_base_layer) || dropped.iter().any(is_adapted);

    let tied: HashSet<usize> = kept.iter().map(|entry| entry.tensor.identity()).collect();
    let mut suspects: Vec<&Entry> = dropped.iter().collect();
    suspects.retain(|entry| {
        entry.role == Role::Weight
            && !entry.name.contains(".original_module.")
            && !tied.contains(&entry.tensor.identity())
            && entry.parameter.is_none_or(|parameter| !parameter.frozen)
    });
    let has_master = |entry: &Entry| entry.parameter.is_some_and(|it| it.has_master);
    if kept.iter().any(has_master) {
        suspects.retain(|entry| has_master(entry));
    } else if has_base && !suspects.is_empty() {
        let state = optimizer_state(options, notes)?;
        suspects = with_state(suspects, kept, &state);
    }
    if suspects.is_empty() {
        return Ok(());
    }
    let names: Vec<&str> = suspects.iter().map(|entry| entry.name.as_str()).collect();
    let fault = message!(
        "the job also trained {}, which an adapter does not hold, so the base model with this adapter is not the \
         trained model; {} keeps every tensor",
        some_of(&names),
        Setting::To.to("safetensors")
    );
    notes.refuse(Allow::Missing, Error::incomplete(fault))
}

/// Before peft 0.6, an adapted module kept its weight under its own name. One adapted module is enough to tell.
fn has_lora(kept: &[Entry], module: &str) -> bool {
    let first = kept.iter().find_map(|it| it.name.rsplit_once(".lora_"));
    first.is_some_and(|(adapted, _)| within_model(adapted) == within_model(module))
}

/// The tensors of the source's optimizer, if it has one that can be read.
fn optimizer_state(options: &WriteOptions, notes: &Notes) -> Result<Vec<Entry>> {
    let Some(save) = &options.source else {
        return Ok(Vec::new());
    };
    let Some(framework) = crate::frameworks().find(|it| it.name() == save.family) else {
        return Ok(Vec::new());
    };
    let reading = ReadOptions {
        state: State::Optimizer,
        best_effort: true,
        ..ReadOptions::default()
    };
    let read = framework.read(save, &reading, &notes.quiet());
    let mut checkpoint: Checkpoint = read.optional()?.unwrap_or_default();
    edit::drop_wrappers(&mut checkpoint);
    Ok(checkpoint.entries)
}

/// Those of `weights` that the optimizer has `state` for. Where it only numbers its parameters, a matrix of a shape
/// that the adapter lacks must be another weight's.
fn with_state<'a>(mut weights: Vec<&'a Entry>, kept: &[Entry], state: &[Entry]) -> Vec<&'a Entry> {
    let mut names = HashSet::new();
    let mut shapes = HashSet::new();
    for entry in state {
        if let Role::State { of, .. } = &entry.role {
            names.insert(within_model(of));
        } else if entry.tensor.ndim() > 1 {
            shapes.insert(entry.tensor.shape());
        }
    }
    for entry in kept {
        shapes.remove(entry.tensor.shape());
    }
    weights.retain(|entry| {
        let has_shape = shapes.contains(entry.tensor.shape());
        names.contains(within_model(&entry.name))
            || (has_shape && !entry.name.contains(".base_layer."))
    });
    weights
}
