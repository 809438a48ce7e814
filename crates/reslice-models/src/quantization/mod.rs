//! Quantized models as transformers stores them: block FP8 both ways, and MXFP4 to floats.
//!
//! These functions change tensors alone. [`config_for`] then tells what the model's config must say of them.

mod dequantize;
mod fp8;

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, DType};
use reslice_plan::edit::is_narrow_float;
use serde_json::Value as Json;

pub use dequantize::dequantize;
pub use fp8::quantize_to_fp8;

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

/// The tensor `names` of a model, as they would be if it were quantized just as `checkpoint` is.
pub fn names_like(checkpoint: &Checkpoint, names: Vec<String>) -> Vec<String> {
    let entries = checkpoint.entries.iter();
    let dtypes: HashMap<_, _> = entries.map(|it| (&*it.name, it.tensor.dtype())).collect();
    let is_float = |name: &str| dtypes.get(name).is_some_and(|dtype| dtype.is_wide_float());
    let [blocks, scales] = dequantize::MXFP4_SUFFIXES;
    let mut result = Vec::new();
    for name in names {
        if let Some(weight) = name.strip_suffix(blocks).filter(|weight| is_float(weight)) {
            result.push(weight.to_owned());
        } else if name.strip_suffix(scales).is_some_and(is_float) || is_unused_scale(&name, &dtypes)
        {
            continue;
        } else {
            let own_scales = format!("{name}{SCALE_SUFFIX}");
            result.push(name);
            result.extend(dtypes.contains_key(&*own_scales).then_some(own_scales));
        }
    }
    let mut seen = HashSet::new();
    result.retain(|name| seen.insert(name.clone()));
    result
}

/// Whether `name` is that of an FP8 model's scales, which went when the tensors of `dtypes` were dequantized.
fn is_unused_scale(name: &str, dtypes: &HashMap<&str, DType>) -> bool {
    let weight = match name.strip_suffix(SCALE_SUFFIX) {
        Some(weight) => weight,
        None => return dequantize::is_activation_scale(name) && !dtypes.contains_key(name),
    };
    dtypes
        .get(weight)
        .is_some_and(|dtype| dtype.is_wide_float())
}

fn method(quantization: &Json) -> Option<&str> {
    quantization["quant_method"].as_str()
}
