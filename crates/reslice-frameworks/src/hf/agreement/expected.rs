//! The tensors' names, held against those of the model among the user's assets, or else against its family's outline.

use std::collections::HashSet;

use reslice_core::{Result, Setting, message};
use reslice_plan::edit::has_token_rows;

use super::layers::layer_of;
use super::{Model, text_section};
use crate::common::support::{decimal, some_of};

/// What a model with a head commonly calls its base model, beside its own type. `from_pretrained` adds or removes it.
const BASE_PREFIXES: [&str; 5] = ["model", "transformer", "backbone", "roberta", "deberta"];
/// Buffers that older versions of transformers saved, and that every version computes.
const COMPUTED: [&str; 6] = [
    ".inv_freq",
    ".position_ids",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".causal_mask",
];
/// Model types that transformers 5.27 loads under two sets of names with none in common.
const RENAMED_WHOLLY: [&str; 9] = [
    "liquid_codec",
    "molmo2",
    "molmo3",
    "ovis2_5",
    "radio",
    "sam3_tracker",
    "sapiens2",
    "segformer",
    "tipsv2",
];

/// Refuses tensors of which `from_pretrained` would load none. Gives `false` if that was allowed.
pub(super) fn check_any_name_fits(model: &Model, expected: Option<&[String]>) -> Result<bool> {
    let wanted = if let Some(outline) = &model.outline {
        let fits = |name| {
            [&outline.embedding, &outline.layers]
                .iter()
                .any(|it| outline.within_base(name).starts_with(*it))
        };
        let is_part = model.options.stage.is_some() || model.left_out().any(fits);
        let is_nested = |name: &str| name.ends_with(&outline.embedding) || layer_of(name).is_some();
        if model.published_names().any(fits) || (is_part && !model.names().any(is_nested)) {
            return Ok(true);
        }
        format!("{}{}", outline.base, outline.embedding)
    } else if let Some(expected) = expected {
        let known: HashSet<_> = expected
            .iter()
            .map(|name| comparable(model, name))
            .collect();
        if model.is_one_of(&RENAMED_WHOLLY)
            || model
                .names()
                .any(|name| known.contains(&comparable(model, name)))
        {
            return Ok(true);
        }
        let embedding = expected
            .iter()
            .find(|name| has_token_rows(name) && !name.contains("head"));
        embedding.or(expected.first()).cloned().unwrap_or_default()
    } else {
        // As when a Lightning module holds the model in `self.model`. Only a model's own code would do the same.
        let is_nested = |name: &&str| {
            name.starts_with("model.model.layers.") || name.starts_with("model.transformer.h.")
        };
        let Some(nested) = model.names().find(is_nested) else {
            return Ok(true);
        };
        if model.config.json.get("auto_map").is_some()
            || !model.names().all(|name| name.starts_with("model."))
        {
            return Ok(true);
        }
        nested["model.".len()..].to_owned()
    };
    refuse_other_names(model, &wanted)?;
    Ok(false)
}

/// Refuses a model that has no name like `wanted`.
pub(super) fn refuse_other_names(model: &Model, wanted: &str) -> Result<()> {
    let first = model.names().next().unwrap_or_default();
    let advice = match model.names().find_map(|name| name.strip_suffix(wanted)) {
        Some(prefix) => message!("try {}", Setting::StripPrefix.to(prefix)),
        None => message!("see {} and {}", Setting::StripPrefix, Setting::Rename),
    };
    model.refuse(message!(
        "the model of {} has names such as {wanted}, and none such as {first}, so from_pretrained would give it \
         random weights; {}", &model.config.name, advice
    ))
}

pub(super) fn check_each_name(model: &Model, expected: Option<&[String]>) -> Result<()> {
    check_embedding(model)?;
    let Some(expected) = expected else {
        return Ok(());
    };
    let ours: Vec<&str> = model.names().collect();
    let theirs: Vec<&str> = expected.iter().map(String::as_str).collect();
    let mut absent = only_in(model, &theirs, &ours);
    let mut extra = only_in(model, &ours, &theirs);

    // If the model is whole, the assets have the same tensors in another form.
    let is_within = |name: &&str| is_in_base_model(model, name);
    if model.is_whole() && absent.iter().any(is_within) && extra.iter().any(is_within) {
        absent.retain(|name| !is_within(name));
        extra.retain(|name| !is_within(name));
    }

    // transformers 5 renames the tensors of many types as it loads them, so both spellings may be right.
    let may_be_renamed = model.outline.is_none() && !absent.is_empty() && !extra.is_empty();
    if may_be_renamed {
        model.notes.warn(message!(
            "the output has {} where the model in {} has {}; check that from_pretrained takes these names",
            some_of(&extra), Setting::Assets, some_of(&absent)));
        return Ok(());
    }
    let (needed, optional): (Vec<&str>, Vec<&str>) = absent
        .iter()
        .partition(|name| is_in_base_model(model, name));
    if !needed.is_empty() {
        let left_out: HashSet<_> = model.left_out().map(trace).collect();
        let fault = message!(
            "the output lacks {} of the model in {}, which from_pretrained would fill with random values",
            some_of(&needed),
            Setting::Assets
        );
        model.lacks(
            fault,
            needed.iter().all(|name| left_out.contains(&trace(name))),
        )?;
    }
    if !optional.is_empty() {
        model.notes.warn(message!(
            "the output lacks {} of the model in {}",
            some_of(&optional),
            Setting::Assets
        ));
    }
    let ignored = message!(
        "the model in {} has no {}; from_pretrained ignores such tensors",
        Setting::Assets,
        some_of(&extra)
    );
    if model.outline.is_some() && extra.iter().any(|name| is_in_base_model(model, name)) {
        model.refuse(ignored)?;
    } else if !extra.is_empty() {
        model.notes.warn(ignored);
    }
    Ok(())
}

fn check_embedding(model: &Model) -> Result<()> {
    let Some(outline) = &model.outline else {
        return Ok(());
    };
    let module = outline.embedding.trim_end_matches("weight");
    // Of two tied names, a save may keep either.
    let is_tied = model.text["tie_word_embeddings"]
        .as_bool()
        .unwrap_or(model.ties_head() == Some(true));
    if model.published_names().any(|name| {
        outline.within_base(name).starts_with(module) || (is_tied && has_token_rows(name))
    }) {
        return Ok(());
    }
    let fault = format!(
        "there is no {}{}, which from_pretrained would fill with random values",
        outline.base, outline.embedding
    );
    model.lacks(fault, model.left_out().any(has_token_rows))
}

pub(super) fn is_computed(name: &str) -> bool {
    COMPUTED.iter().any(|end| name.ends_with(end))
}

/// Those of `names` that `others` lack, where that may matter.
fn only_in<'a>(model: &Model, names: &[&'a str], others: &[&str]) -> Vec<&'a str> {
    let known: HashSet<_> = others.iter().map(|name| comparable(model, name)).collect();
    let has_tokens = others.iter().any(|name| has_token_rows(name));
    let count = match text_section(&model.config.json) {
        Some(_) => None,
        None => model.text["num_hidden_layers"].as_u64(),
    };
    let matters = |name: &str| {
        // A save leaves out all but one name of tied weights.
        let may_be_tied = has_tokens && has_token_rows(name);
        // `from_pretrained` does not load the layers for multi-token prediction.
        let is_uncounted = layer_of(name)
            .zip(count)
            .is_some_and(|((_, number), count)| number >= count);
        let predicts = is_uncounted || name.split('.').any(|part| part.starts_with("mtp"));
        !(is_computed(name) || may_be_tied || predicts)
    };
    names
        .iter()
        .copied()
        .filter(|name| matters(name) && !known.contains(&comparable(model, name)))
        .collect()
}

/// `name` without what differs between two sound saves of one model.
fn comparable(model: &Model, name: &str) -> String {
    let mut parts: Vec<&str> = name.split('.').collect();
    if let Some(outline) = &model.outline {
        parts = outline.within_base(name).split('.').collect();
    } else if text_section(&model.config.json).is_some()
        || model.config.json["vision_config"].is_object()
    {
        // transformers 4.52 moved the towers: `language_model.model.layers` became `model.language_model.layers`.
        parts.retain(|part| !matches!(*part, "model" | "language_model" | "vision_model"));
    } else if parts.len() > 1
        && (BASE_PREFIXES.contains(&parts[0]) || parts[0] == model.model_type().replace('-', "_"))
    {
        parts.remove(0);
    }
    // transformers 5 stacks a layer's experts in memory, and saves them one by one under their older names.
    if let Some(at) = parts.iter().position(|part| *part == "experts") {
        parts.truncate(at + 1);
    }
    let modern = |part| match part {
        "block_sparse_moe" => "mlp",
        "gamma" => "weight",
        "beta" => "bias",
        other => other,
    };
    parts.into_iter().map(modern).collect::<Vec<_>>().join(".")
}

/// Whether every class of the model has it. Heads and poolers differ from task to task.
fn is_in_base_model(model: &Model, name: &str) -> bool {
    layer_of(name).is_some()
        || model
            .outline
            .as_ref()
            .is_some_and(|outline| name.starts_with(&outline.base))
}

/// What stays of a name when it is renamed: its layer, and its last word.
fn trace(name: &str) -> (Option<u64>, Option<&str>) {
    (name.split('.').find_map(decimal), name.rsplit('.').next())
}
