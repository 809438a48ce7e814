//! A Hugging Face `config.json` from Meta's `params.json`.

use reslice_core::Checkpoint;
use serde_json::{Value as Json, json};

use super::files::Shape;
use crate::common::tensor_parallel::config::Config;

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

/// The config for a checkpoint that has Hugging Face's names by now, or why there is none.
pub(super) fn derive(params: Option<&Config>, checkpoint: &Checkpoint) -> Result<Json, String> {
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
