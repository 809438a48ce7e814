//! Quantized models as transformers stores them: block FP8 both ways, and MXFP4 to floats.
//!
//! These functions change tensors alone. [`config_for`] then tells what the model's config must say of them.

mod dequantise;
mod fp8;

use reslice_core::Checkpoint;
use reslice_plan::edit::is_narrow_float;
use serde_json::Value as Json;

pub use dequantise::dequantise;
pub use fp8::quantise_to_fp8;

/// The key of a model's config that says how it is quantized.
pub const CONFIG_KEY: &str = "quantization_config";

/// What follows the name of an FP8 weight in that of its scales. In spite of it, they multiply.
const SCALE_SUFFIX: &str = "_scale_inv";

/// The quantization config that goes with the tensors of `checkpoint`, whose own config has `stated` there.
pub fn config_for(checkpoint: &Checkpoint, stated: &Json) -> Option<Json> {
    let mut model = checkpoint.entries.iter().filter(|it| it.role.is_model());
    let narrow = model.find(|it| is_narrow_float(it) || it.name.ends_with(SCALE_SUFFIX));
    let is_readable = matches!(method(stated), Some("fp8" | "mxfp4"));
    match narrow {
        None if is_readable => None,
        Some(entry) if entry.tensor.is_computed() || stated.is_null() => fp8::config_of(checkpoint),
        _ => Some(stated.clone()).filter(|stated| !stated.is_null()),
    }
}

fn method(quantization: &Json) -> Option<&str> {
    quantization["quant_method"].as_str()
}
