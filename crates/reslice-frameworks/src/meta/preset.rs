//! The preset `meta-to-hf`. The steps are in the model files, and this finds the head counts for them.

use reslice_core::{Checkpoint, Error, Notes, Result, Setting, message};
use reslice_plan::edit::subject;
use serde_json::json;

use super::files::{PARAMS, Shape};
use super::{config, is_release, torchtitan};
use crate::PresetOptions;
use crate::common::model;
use crate::common::support::decimal;
use crate::common::tensor_parallel::config::{Config, derive_if_absent};

pub(super) const PRESET: &str = "meta-to-hf";
/// What the model files call Meta's form.
const FORM: &str = "meta";

pub(super) fn is_implied(checkpoint: &Checkpoint) -> bool {
    // Models of other makes share some of the names, but not those of the weights that are reordered.
    let is_telling = |name: &str| {
        let is_metas = ["layers.", "tok_embeddings.", "norm.", "output."]
            .iter()
            .any(|start| name.starts_with(start));
        is_metas && (is_release(checkpoint) || name.ends_with(".attention.wq.weight"))
    };
    checkpoint.entries.iter().map(subject).any(is_telling)
}

pub(super) fn apply(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    if torchtitan::is_implied(&checkpoint) {
        return torchtitan::to_hf(checkpoint, options, notes);
    }
    // Other head counts would fit the same shapes, so those that came with the weights go before any among the assets.
    let mut params = None;
    if is_release(&checkpoint) {
        params = Config::find(PARAMS, &checkpoint, &PresetOptions::default())?;
    }
    if params.is_none() {
        params = Config::find(PARAMS, &checkpoint, options)?;
    }
    let present = Config::find("config.json", &checkpoint, options)?;
    let names = || checkpoint.entries.iter().map(subject);
    let layers = names().filter_map(|name| name.split('.').find_map(decimal::<u32>));
    let mut sketch = json!({ "model_type": "llama", "num_hidden_layers": layers.max().map(|last| u64::from(last) + 1) });
    if let Some([queries, keys, size]) = heads(params.as_ref(), present.as_ref())? {
        sketch["num_attention_heads"] = queries.into();
        sketch["num_key_value_heads"] = keys.into();
        sketch["head_dim"] = size.into();
    } else if names().any(|name| name.ends_with(".wq.weight") || name.ends_with(".wk.weight")) {
        return Err(Error::invalid(message!(
            "{PRESET} needs the head counts; give {} a folder with the model's config.json or params.json",
            Setting::Assets
        )));
    }
    model::file_for(&sketch, options)?.import(&mut checkpoint, FORM, &sketch, notes)?;
    derive_if_absent(
        &mut checkpoint,
        present.as_ref(),
        |checkpoint| config::derive(params.as_ref(), checkpoint),
        notes,
    );
    Ok(checkpoint)
}

/// The counts of query heads and of key heads, and the size of a head.
fn heads(params: Option<&Config>, config: Option<&Config>) -> Result<Option<[u64; 3]>> {
    let own = params
        .map(Shape::of)
        .transpose()?
        .map(|shape| [shape.heads, shape.kv_heads, shape.head_size]);
    let Some(config) = config.filter(|config| config.get("num_attention_heads").is_some()) else {
        return Ok(own);
    };
    if let Some(other) = config
        .get("model_type")
        .filter(|it| *it != "llama" && *it != "mistral")
    {
        return Err(Error::unsupported(format!(
            "{} is for {other}, but {PRESET} makes a Llama",
            config.file
        )));
    }
    let theirs = config.heads()?;
    match own {
        Some(own) if own != theirs => Err(Error::mismatch(format!(
            "{} is another model's: its heads, key heads and head size are {theirs:?}, but {own:?} in {PARAMS}",
            config.file
        ))),
        _ => Ok(Some(theirs)),
    }
}
