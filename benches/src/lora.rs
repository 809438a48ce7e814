//! A base model, and a LoRA adapter for all of its linear layers.

use std::fs;

use anyhow::Result;
use reslice_core::DType;
use serde_json::json;

use crate::files::derive;
use crate::model::Shapes;

const RANK: u64 = 16;

/// Makes `base` in bf16, and `adapter` in fp32 as peft saves it.
pub(crate) fn make(shapes: &Shapes) -> Result<()> {
    let mut pairs = Shapes::new();
    for (name, shape) in shapes {
        if let (Some(module), &[outputs, inputs]) = (name.strip_suffix("_proj.weight"), &shape[..])
        {
            let name = |factor| format!("base_model.model.{module}_proj.lora_{factor}.weight");
            pairs.push((name("A"), vec![RANK, inputs]));
            pairs.push((name("B"), vec![outputs, RANK]));
        }
    }
    fs::create_dir("base")?;
    derive(
        shapes,
        DType::BF16,
        &["convert WHOLE base/model.safetensors"],
    )?;
    fs::create_dir("adapter")?;
    derive(
        &pairs,
        DType::F32,
        &["convert WHOLE adapter/adapter_model.safetensors"],
    )?;
    let config = json!({ "peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK });
    Ok(fs::write(
        "adapter/adapter_config.json",
        config.to_string(),
    )?)
}
