//! The presets `torchtitan-to-hf` and `hf-to-torchtitan`. torchtitan's names grew out of Meta's.
//!
//! The steps are in the model files. This tells the releases apart, and adds the copies that only one side has.

use reslice_core::{Checkpoint, Notes, Result};
use reslice_models::Ties;
use reslice_plan::edit::{derived, subject};

use super::is_release;
use crate::PresetOptions;
use crate::common::model::{self, Model};

pub(super) const TO_HF: &str = "torchtitan-to-hf";
pub(super) const FROM_HF: &str = "hf-to-torchtitan";
/// What the model files call the form of torchtitan 0.4.
const FORM: &str = "torchtitan";
/// The forms of 0.2 and 0.3, each with parts of names that no later release has.
const OLDER_FORMS: [(&str, &[&str]); 2] = [
    (
        "torchtitan_early",
        &["output.weight", ".attention.wk.", ".moe.experts."],
    ),
    ("torchtitan_unfused", &[".moe.", ".attention.wkv_b."]),
];
/// Parts of a layer's names that Meta's Llama does not have.
const SIGNS: [&str; 3] = [
    ".attention.qkv_linear.",
    ".attention.q_norm.",
    ".attention.wkv_a.",
];
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// False for the Llama of torchtitan 0.2 and before, which has just Meta's names.
pub(super) fn is_implied(checkpoint: &Checkpoint) -> bool {
    let is_telling =
        |name: &str| name.starts_with("layers.") && SIGNS.iter().any(|sign| name.contains(sign));
    !is_release(checkpoint) && checkpoint.entries.iter().map(subject).any(is_telling)
}

pub(super) fn to_hf(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    // Only the model's type says whether the rows of q and k are reordered.
    let config = model::required_config(TO_HF, &checkpoint, options)?;
    let form = form_of(&checkpoint);
    let model = Model::for_export(&config, options, form)?;
    model
        .file
        .import(&mut checkpoint, form, &config.json, notes)?;
    add_copies_for_prediction(&mut checkpoint);
    Ok(checkpoint)
}

pub(super) fn from_hf(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    let config = model::required_config(FROM_HF, &checkpoint, options)?;
    let model = Model::for_export(&config, options, FORM)?;
    model.publish(&mut checkpoint, options, notes)?;
    // torchtitan loads a tied weight under both of its names.
    if Ties::new(&config.json, Some(model.file)).ties_head() {
        add_copy(&mut checkpoint, EMBEDDING, HEAD);
    }
    model
        .file
        .export(&mut checkpoint, FORM, &config.json, notes)?;
    Ok(checkpoint)
}

fn form_of(checkpoint: &Checkpoint) -> &'static str {
    let names = || checkpoint.entries.iter().map(subject);
    for (form, signs) in OLDER_FORMS {
        if names().any(|name| signs.iter().any(|sign| name.contains(sign))) {
            return form;
        }
    }
    FORM
}

/// Published, a layer for multi-token prediction has copies of the embedding and the head. torchtitan 0.4.0 adds them
/// too (`deepseek_v3/state_dict_adapter.py`).
fn add_copies_for_prediction(checkpoint: &mut Checkpoint) {
    let layers: Vec<String> = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model())
        .filter_map(|entry| entry.name.strip_suffix("eh_proj.weight"))
        .map(String::from)
        .collect();
    for layer in layers {
        add_copy(
            checkpoint,
            EMBEDDING,
            &format!("{layer}embed_tokens.weight"),
        );
        add_copy(checkpoint, HEAD, &format!("{layer}shared_head.head.weight"));
    }
}

/// Gives the weight `of` a second name, unless that is taken.
fn add_copy(checkpoint: &mut Checkpoint, of: &str, copy: &str) {
    let named = |name: &str| checkpoint.entries.iter().find(|entry| entry.name == name);
    if named(copy).is_none()
        && let Some(original) = named(of)
    {
        let entry = derived(original, copy, original.tensor.clone());
        checkpoint.entries.push(entry);
    }
}
