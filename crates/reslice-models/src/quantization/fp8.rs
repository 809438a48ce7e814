//! Which weights become block FP8, and the config that says so.
//!
//! transformers applies scales only in the modules that it replaces on loading: each plain `nn.Linear` and each
//! `experts` that the config does not exempt (`integrations/finegrained_fp8.py`, 5.27). An FP8 weight of any other module
//! would load without its scales. So a matrix is quantized only if it is known to be such a module's, and all others
//! are exempted by name.

use std::collections::{BTreeSet, HashMap, HashSet};

use reslice_core::{Checkpoint, DType, Entry, Error, Notes, Result, Setting, Tensor, message};
use reslice_plan::edit::{Globs, derived, is_narrow_float};
use serde_json::{Value as Json, json};

use super::SCALE_SUFFIX;
use crate::Architecture;

const BLOCK: [u64; 2] = [128, 128];

/// Model types whose layers multiply with modules of a class of their own.
const WITHOUT_LINEAR_LAYERS: [&str; 6] = [
    "gpt2",
    "openai-gpt",
    "imagegpt",
    "decision_transformer",
    "clvp",
    "falcon",
];
/// Model types that are published with stacked experts, but in FP8 with each expert's own matrices.
const UNSTACKED_TYPES: [&str; 2] = ["qwen3_5_moe", "qwen3_5_moe_text"];
/// A module stays as it is if one of these is a part of its name: routers, heads, and T5's `wo`, which loads in fp32.
const KEPT_PARTS: [&str; 7] = [
    "gate",
    "router",
    "shared_expert_gate",
    "shared_head",
    "lm_head",
    "wo",
    "relative_attention_bias",
];
/// The same if one of these is anywhere in its name.
const KEPT_WORDS: [&str; 5] = [
    "embed",
    "norm",
    "projector",
    "global_relative",
    "compressor",
];
/// The towers for images and sound stay too. They are small, and suffer most.
const TOWER_WORDS: [&str; 3] = ["vision", "visual", "audio"];

/// Quantizes the matrices of the model's layers in blocks of 128 x 128, and adds their scales.
///
/// As in transformers, a matrix that does not divide into such blocks stays as it is. So do those that `keep` matches.
pub fn quantize_to_fp8(
    checkpoint: &mut Checkpoint,
    config: &Json,
    keep: &Globs,
    notes: &Notes,
) -> Result<()> {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    if WITHOUT_LINEAR_LAYERS.contains(&model_type) {
        return Err(Error::unsupported(format!(
            "transformers cannot load a {model_type} model in FP8, since its layers are no nn.Linear"
        )));
    }
    if let Some(entry) = checkpoint.entries.iter().find(|it| is_narrow_float(it)) {
        return Err(Error::unsupported(message!(
            "{} is quantized already; leave out {}",
            &entry.name,
            Setting::Dtype
        )));
    }
    if UNSTACKED_TYPES.contains(&model_type) {
        checkpoint.entries = unstack_experts(std::mem::take(&mut checkpoint.entries))?;
    }
    let is_known = Architecture::of_type(model_type)?.is_some();
    let is_chosen = choose(&checkpoint.entries, is_known, keep, notes)?;
    let entries = std::mem::take(&mut checkpoint.entries);
    for (entry, is_chosen) in entries.into_iter().zip(is_chosen) {
        if !is_chosen {
            checkpoint.entries.push(entry);
            continue;
        }
        let name = &entry.name;
        let (values, scales) = entry.tensor.to_fp8(BLOCK)?;
        checkpoint.entries.push(derived(&entry, name, values));
        let scales_name = format!("{name}{SCALE_SUFFIX}");
        checkpoint
            .entries
            .push(derived(&entry, &scales_name, scales));
    }
    checkpoint.check_names()
}

/// For each entry, whether it is quantized.
fn choose(entries: &[Entry], is_known: bool, keep: &Globs, notes: &Notes) -> Result<Vec<bool>> {
    let kept = keep.matches(entries, notes);
    let mut candidates = Vec::new();
    // The experts of a layer are one module, so all of them are quantized or none.
    let mut exempt = HashSet::new();
    let mut unfit = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let Some(module) = module_of(entry).filter(|_| is_of_a_layer(&entry.name, is_known)) else {
            continue;
        };
        let fits = fits(&entry.tensor);
        if kept[index] || !fits {
            exempt.insert(module);
        }
        if !kept[index] && !fits {
            unfit.push(entry);
        }
        candidates.push((index, module));
    }
    candidates.retain(|(_, module)| !exempt.contains(module));
    let misfit = unfit.first().map(|entry| {
        let kind = match entry.tensor.ndim() {
            2 => "does not divide into blocks of 128 x 128",
            _ => "is a stack of experts, whose scales transformers would not always apply",
        };
        format!("{} {:?} {kind}", entry.name, entry.tensor.shape())
    });
    if candidates.is_empty() {
        let absence = match is_known {
            true => "there is no matrix of a layer among the tensors",
            false => {
                "in a model of an unknown type only a layer's `_proj` matrices are quantized, and it has none"
            }
        };
        let why = misfit.unwrap_or(absence.into());
        return Err(Error::unsupported(format!("nothing can become FP8: {why}")));
    }
    if let Some(why) = misfit {
        let count = unfit.len();
        notes.warn(format!(
            "{count} of the layers' matrices keep their dtype: {why}"
        ));
    }
    let mut is_chosen = vec![false; entries.len()];
    for (index, _) in candidates {
        is_chosen[index] = true;
    }
    Ok(is_chosen)
}

/// The module that transformers would replace for the sake of this tensor, if it is the matrix of one.
fn module_of(entry: &Entry) -> Option<&str> {
    const EXPERTS: &str = ".experts";
    let name = &entry.name;
    let ndim = entry.tensor.ndim();
    if !entry.role.is_model() || name.ends_with(SCALE_SUFFIX) || ndim < 2 {
        return None;
    }
    match name.find(&format!("{EXPERTS}.")) {
        Some(at) => Some(&name[..at + EXPERTS.len()]),
        None => name.strip_suffix(".weight").filter(|_| ndim == 2),
    }
}

/// Of a model of unknown type, only projections are taken to be `nn.Linear`.
fn is_of_a_layer(name: &str, is_known: bool) -> bool {
    let parts = || name.split('.');
    let is_numbered = parts().any(|part| part.parse::<u32>().is_ok());
    let is_kept = parts().any(|part| KEPT_PARTS.contains(&part))
        || KEPT_WORDS.iter().any(|word| name.contains(word));
    is_numbered && !is_kept && tower_of(name).is_none() && (is_known || name.contains("_proj"))
}

/// The first part of `name` that is a tower's.
fn tower_of(name: &str) -> Option<&str> {
    let is_tower = |part: &&str| TOWER_WORDS.iter().any(|word| part.contains(word));
    name.split('.').find(is_tower)
}

/// A stack does not: where transformers dequantizes on loading, it passes over the scales of stacked experts.
fn fits(tensor: &Tensor) -> bool {
    let divides = |(len, block): (&u64, u64)| len.is_multiple_of(block);
    let is_matrix = tensor.ndim() == 2 && tensor.dtype().is_wide_float();
    is_matrix && tensor.shape().iter().zip(BLOCK).all(divides)
}

/// Gives each expert its own gate, up and down matrices.
fn unstack_experts(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let mut result = Vec::new();
    for entry in entries {
        let stack = entry.name.rsplit_once(".experts.");
        let (layer, matrices) = match (stack, entry.tensor.ndim()) {
            (Some((layer, "gate_up_proj")), 3) => (layer, &["gate_proj", "up_proj"][..]),
            (Some((layer, "down_proj")), 3) => (layer, &["down_proj"][..]),
            _ => {
                result.push(entry);
                continue;
            }
        };
        let shape = entry.tensor.shape();
        let rows = shape[1] / matrices.len() as u64;
        let all_rows = entry.tensor.as_matrix()?;
        let mut start = 0;
        for expert in 0..shape[0] {
            for matrix in matrices {
                let name = format!("{layer}.experts.{expert}.{matrix}.weight");
                result.push(derived(
                    &entry,
                    &name,
                    all_rows.narrow(0, start..start + rows)?,
                ));
                start += rows;
            }
        }
    }
    Ok(result)
}

fn shape_of_scales(weight: &[u64]) -> Vec<u64> {
    let mut shape = weight.to_vec();
    for (len, block) in shape.iter_mut().rev().zip(BLOCK.iter().rev()) {
        *len = len.div_ceil(*block);
    }
    shape
}

/// The quantization config of `checkpoint`, if all its narrow weights are e4m3 with scales for our blocks.
pub(super) fn config_of(checkpoint: &Checkpoint) -> Option<Json> {
    let model = || checkpoint.entries.iter().filter(|it| it.role.is_model());
    let scales: HashMap<_, _> = model()
        .filter_map(|it| Some((it.name.strip_suffix(SCALE_SUFFIX)?, it.tensor.shape())))
        .collect();
    // A head that is tied has no tensor, but is a module all the same.
    let mut exempt = BTreeSet::from(["lm_head".to_owned()]);
    for entry in model() {
        let tensor = &entry.tensor;
        if !is_narrow_float(entry) {
            exempt.extend(module_of(entry).map(String::from));
            // transformers has other modules in memory for a tower's fused matrices, and for Granite's experts.
            exempt.extend(tower_of(&entry.name).map(|tower| format!(".*{tower}")));
            if entry.name.ends_with("_moe.input_linear.weight") {
                exempt.insert(".*_moe.experts".into());
            }
        } else if tensor.dtype() != DType::F8E4M3
            || *scales.get(entry.name.as_str())? != shape_of_scales(tensor.shape())
        {
            return None;
        }
    }
    Some(json!({
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": BLOCK,
        "modules_to_not_convert": exempt,
    }))
}
