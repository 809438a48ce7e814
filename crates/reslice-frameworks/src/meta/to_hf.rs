//! The preset `meta-to-hf`, which also serves torchtitan's Llama.

use std::collections::HashMap;

use reslice_core::{Checkpoint, Error, Notes, Result, Setting, Tensor, message};
use reslice_plan::edit::{self, is_scalar_state, subject};
use serde_json::{Value as Json, json};

use super::files::{PARAMS, Shape};
use super::is_release;
use crate::PresetOptions;
use crate::common::support::decimal;
use crate::common::tensor_parallel::config::{Config, belongs_to_model, derive_if_absent, no_name};

pub(super) const PRESET: &str = "meta-to-hf";

const OUTSIDE_LAYERS: [(&str, &str); 3] = [
    ("tok_embeddings", "model.embed_tokens"),
    ("norm", "model.norm"),
    ("output", "lm_head"),
];
const IN_LAYERS: [(&str, &str); 9] = [
    ("attention.wq", "self_attn.q_proj"),
    ("attention.wk", "self_attn.k_proj"),
    ("attention.wv", "self_attn.v_proj"),
    ("attention.wo", "self_attn.o_proj"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("attention_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
];
/// The keys of `params.json` whose meaning is known. `use_scaled_rope` is not one: its factor is 8 or 32, by release.
const KNOWN_PARAMS: [&str; 12] = [
    "dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "hidden_dim",
    "vocab_size",
    "multiple_of",
    "ffn_dim_multiplier",
    "norm_eps",
    "rope_theta",
    "max_seq_len",
];

pub(super) fn is_implied(checkpoint: &Checkpoint) -> bool {
    // Models of other makes share some of the names, but not those of the weights that are reordered.
    let is_telling = |name: &str| is_release(checkpoint) || name.ends_with(".attention.wq.weight");
    checkpoint
        .entries
        .iter()
        .map(subject)
        .any(|name| is_telling(name) && hf_name(name).is_some())
}

pub(super) fn apply(
    mut checkpoint: Checkpoint,
    options: &PresetOptions,
    notes: &Notes,
) -> Result<Checkpoint> {
    // Other head counts would fit the same shapes, so those that came with the weights go before any among the assets.
    let mut params = None;
    if is_release(&checkpoint) {
        params = Config::find(PARAMS, &checkpoint, &PresetOptions::default())?;
    }
    if params.is_none() {
        params = Config::find(PARAMS, &checkpoint, options)?;
    }
    let present = Config::find("config.json", &checkpoint, options)?;
    let heads = heads(params.as_ref(), present.as_ref())?;
    checkpoint
        .entries
        .retain(|entry| !entry.name.ends_with("rope.freqs") && entry.name != "freqs_cis");
    let mut successors = HashMap::new();
    for entry in checkpoint
        .entries
        .iter_mut()
        .filter(|entry| belongs_to_model(entry))
    {
        let name = hf_name(subject(entry)).ok_or_else(|| no_name(PRESET, subject(entry)))?;
        let which = ["q_proj.weight", "k_proj.weight"]
            .iter()
            .position(|end| name.ends_with(end));
        let mut tensor = entry.tensor.clone();
        if let Some(which) = which
            && !is_scalar_state(entry)
        {
            let Some(heads) = heads else {
                return Err(Error::invalid(message!(
                    "{PRESET} needs the head counts; give {} a folder with the model's config.json or params.json",
                    Setting::Assets
                )));
            };
            tensor = halves_from_pairs(&tensor, heads[which], heads[2])
                .map_err(|error| error.in_tensor(&entry.name))?;
        }
        successors.insert(subject(entry).to_owned(), vec![name.clone()]);
        *entry = edit::derived(entry, &name, tensor);
    }
    checkpoint.extras.training.follow(&successors);
    derive_if_absent(
        &mut checkpoint,
        present.as_ref(),
        |checkpoint| derive(params.as_ref(), checkpoint),
        notes,
    );
    Ok(checkpoint)
}

fn hf_name(name: &str) -> Option<String> {
    let module = name.strip_suffix(".weight")?;
    let look_up = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|it| it.0 == module).map(|it| it.1)
    };
    match module
        .strip_prefix("layers.")
        .and_then(|rest| rest.split_once('.'))
    {
        Some((layer, rest)) => Some(format!(
            "model.layers.{}.{}.weight",
            decimal::<u32>(layer)?,
            look_up(&IN_LAYERS, rest)?
        )),
        None => Some(format!("{}.weight", look_up(&OUTSIDE_LAYERS, module)?)),
    }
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

/// Meta rotates neighbouring rows of a head, and Hugging Face its two halves: rows `0 1 2 3 4 5` become `0 2 4 1 3 5`.
fn halves_from_pairs(weight: &Tensor, heads: u64, size: u64) -> Result<Tensor> {
    match *weight.shape() {
        [rows, columns] if rows == heads * size && size.is_multiple_of(2) => weight
            .reshape(vec![heads, size / 2, 2, columns])?
            .permute(vec![0, 2, 1, 3])?
            .reshape(vec![rows, columns]),
        _ => Err(Error::mismatch(format!(
            "it is {weight}, not {heads} heads of an even {size} rows"
        ))),
    }
}

fn derive(params: Option<&Config>, checkpoint: &Checkpoint) -> Result<Json, String> {
    let params = params.ok_or("there is no params.json")?;
    let mut keys = params
        .json
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, _)| key.as_str());
    if let Some(key) = keys
        .find(|key| params.is_on(key) && !KNOWN_PARAMS.contains(key) && *key != "max_batch_size")
    {
        return Err(format!("params.json does not say enough about its {key}"));
    }
    let shape = Shape::of(params).map_err(|error| error.to_string())?;
    let gate = checkpoint
        .entries
        .iter()
        .find(|entry| entry.name.ends_with("gate_proj.weight"));
    let number = |key: &str| params.get(key)?.as_f64();
    let theta = number("rope_theta").unwrap_or(10_000.0);
    // The releases' context lengths, which do not change what the model computes: Code Llama, Llama 3, Llama 2.
    let context = if theta >= 1e6 {
        16_384
    } else if theta > 1e4 {
        8192
    } else {
        4096
    };
    Ok(json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.dim,
        "intermediate_size": gate.and_then(|gate| gate.tensor.shape().first()).ok_or("no w1 is selected")?,
        "num_hidden_layers": params.count("n_layers").ok_or("params.json lacks n_layers")?,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": params.count("max_seq_len").unwrap_or(context),
        "rms_norm_eps": number("norm_eps").unwrap_or(1e-5),
        "rope_theta": theta,
        "tie_word_embeddings": false,
    }))
}
