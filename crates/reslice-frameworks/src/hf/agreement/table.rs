//! The tensors, held against those that the model's file lists for the config.

use std::collections::HashSet;

use reslice_core::{Result, Setting, message};
use reslice_plan::edit::has_token_rows;

use super::expected::{is_computed, refuse_other_names};
use super::layers::layer_of;
use super::{Model, give_its_config};
use crate::common::support::{decimal, some_of};

/// Refuses tensors of which the file lists none, such as a language model under the config of one with vision. Gives
/// `false` if that was allowed.
pub(super) fn check_any_name_is_listed(model: &Model) -> Result<bool> {
    let json = &model.config.json;
    // An outline has been checked already, and a model's own code may name things as it likes.
    let is_open = model.outline.is_none() && json.get("auto_map").is_none();
    let (Some(file), Ok(None), true) = (model.file, &model.misfits, is_open) else {
        return Ok(true);
    };
    let listed = file.tensors(json, &model.published)?;
    let embedding = listed.iter().find(|it| has_token_rows(&it.name));
    let Some(wanted) = embedding.or(listed.first()) else {
        return Ok(true);
    };
    let names: HashSet<&str> = model.published_names().collect();
    // `from_pretrained` adds the prefix that a base model is saved without.
    let is_encoder = listed.iter().all(|it| it.name.starts_with("vision_model."));
    let base = if is_encoder {
        "vision_model."
    } else {
        "model."
    };
    let is_of_base_model = |name: &str| {
        name.strip_prefix(base)
            .is_some_and(|name| names.contains(name))
    };
    let is_part = model.is_a_part() || model.left_out().next().is_some();
    let has_layers = names.iter().any(|name| layer_of(name).is_some());
    if listed.iter().any(|it| is_of_base_model(&it.name)) || (is_part && !has_layers) {
        return Ok(true);
    }
    refuse_other_names(model, &wanted.name)?;
    Ok(false)
}

pub(super) fn check(model: &Model) -> Result<()> {
    let config = &model.config.name;
    let misfits = match &model.misfits {
        Ok(Some(misfits)) => misfits,
        Ok(None) => return Ok(()),
        Err(why) => {
            model.notes.warn(message!(
                "the tensors are not checked against {config}: {}",
                why.to_string()
            ));
            return Ok(());
        }
    };
    // `vocabulary` settles the number of tokens.
    let misshapen = misfits
        .misshapen
        .iter()
        .filter(|it| !it.is_other_vocabulary());
    let misshapen: Vec<String> = misshapen.map(ToString::to_string).collect();
    let (left_out, lost): (Vec<_>, Vec<_>) = misfits
        .missing
        .iter()
        .partition(|name| was_left_out(model, name));
    let lacks = |names: &[&String]| {
        format!(
            "there is no {}, which from_pretrained would fill with random values",
            some_of(names)
        )
    };

    let mut faults = Vec::new();
    if !lost.is_empty() {
        faults.push(lacks(&lost));
    }
    if !misfits.extra.is_empty() {
        faults.push(format!(
            "the model has no {}, which from_pretrained would ignore",
            some_of(&misfits.extra)
        ));
    }
    if !misshapen.is_empty() {
        faults.push(some_of(&misshapen));
    }
    if !faults.is_empty() {
        let faults = faults.join("; ");
        model.refuse(message!(
            "the tensors do not match the model of {config}: {faults}; {}",
            give_its_config()
        ))?;
    }
    if !left_out.is_empty() {
        model.notes.warn(lacks(&left_out));
    }
    let json = &model.config.json;
    let is_for_a_task = reslice_models::class_of(json).contains("For");
    if !misfits.beside.is_empty()
        && (is_for_a_task || reslice_models::class_has_head(json) == Some(true))
    {
        let beside = some_of(&misfits.beside);
        model.notes.warn(message!(
            "the model of {config} has no {beside}; from_pretrained ignores such tensors, and {} leaves them out", Setting::Exclude
        ));
    }
    Ok(())
}

/// Whether the user left out what `name` may have come from. That had the source's name, so only its layer tells.
fn was_left_out(model: &Model, name: &str) -> bool {
    let layer_of = |name: &str| name.split('.').find_map(decimal::<u64>);
    let layer = layer_of(name);
    let is_stack_of_layers = |other: &str| other.contains("layers.") && layer_of(other).is_none();
    let mut left_out = model.left_out().filter(|other| !is_computed(other));
    model.is_a_part() || left_out.any(|other| layer_of(other) == layer || is_stack_of_layers(other))
}
