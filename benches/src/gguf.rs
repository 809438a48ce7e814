//! A Hugging Face folder with all that a GGUF file needs.

use std::fs;

use anyhow::{Context, Result};
use reslice_core::DType;
use serde_json::{Map, json};

use crate::files::derive;
use crate::model::Shapes;

const HEAD_SIZE: u64 = 64;

/// `shapes` are those of a Llama. Its weights are in bf16, and its tokens are numbers.
pub(crate) fn make(shapes: &Shapes) -> Result<()> {
    let named = |end: &'static str| shapes.iter().filter(move |(name, _)| name.ends_with(end));
    let rows = |end| Some(named(end).next()?.1[0]);
    let rows = |end| rows(end).with_context(|| format!("the model has no {end}"));
    let token_count = rows("embed_tokens.weight")?;
    let config = json!({
        "model_type": "llama", "vocab_size": token_count, "eos_token_id": 0,
        "hidden_size": rows("model.norm.weight")?, "intermediate_size": rows("up_proj.weight")?,
        "num_hidden_layers": named("q_proj.weight").count(), "head_dim": HEAD_SIZE,
        "num_attention_heads": rows("q_proj.weight")? / HEAD_SIZE,
        "num_key_value_heads": rows("k_proj.weight")? / HEAD_SIZE,
    });
    let vocab: Map<_, _> = (0..token_count)
        .map(|id| (id.to_string(), id.into()))
        .collect();
    let merges: Vec<_> = (10..token_count)
        .map(|id| format!("{} {}", id / 10, id % 10))
        .collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
        "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    });
    derive(shapes, DType::BF16, &["convert WHOLE model.safetensors"])?;
    fs::write("config.json", config.to_string())?;
    Ok(fs::write("tokenizer.json", tokenizer.to_string())?)
}
