//! Which weights become block FP8, and the config that says so.
//!
//! transformers applies scales only in the modules that it replaces on loading: each plain `nn.Linear` and each
//! `experts` that the config does not exempt (`integrations/finegrained_fp8.py`, 5.27). An FP8 weight of any other module
//! would load without its scales. So a matrix is quantised only if it is known to be such a module's, and all others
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
/// The same if one of these is anywhere in its name. Towers for images and sound are small, and suffer most.
const KEPT_WORDS: [&str; 8] = [
    "embed",
    "norm",
    "vision",
    "visual",
    "audio",
    "projector",
    "global_relative",
    "compressor",
];

/// Quantises the matrices of the model's layers in blocks of 128 x 128, and adds their scales.
///
/// As in transformers, a matrix that does not divide into such blocks stays as it is. So do those that `keep` matches.
pub fn quantise_to_fp8(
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
    let is_known = Architecture::of_type(model_type)?.is_some();
    let is_chosen = choose(&checkpoint.entries, is_known, keep, notes)?;
    let entries = std::mem::take(&mut checkpoint.entries);
    for (entry, is_chosen) in entries.into_iter().zip(is_chosen) {
        if !is_chosen {
            checkpoint.entries.push(entry);
            continue;
        }
        let name = &entry.name;
        let (values, scales) = quantise(&entry.tensor).map_err(|error| error.in_tensor(name))?;
        checkpoint.entries.push(derived(&entry, name, values));
        let scales_name = format!("{name}{SCALE_SUFFIX}");
        checkpoint
            .entries
            .push(derived(&entry, &scales_name, scales));
    }
    checkpoint.check_names()
}

/// For each entry, whether it is quantised.
fn choose(entries: &[Entry], is_known: bool, keep: &Globs, notes: &Notes) -> Result<Vec<bool>> {
    let kept = keep.matches(entries, notes);
    let shapes: HashMap<_, _> = entries
        .iter()
        .map(|entry| (entry.name.as_str(), entry.tensor.shape()))
        .collect();
    let mut candidates = Vec::new();
    // The experts of a layer are one module, so all of them are quantised or none.
    let mut exempt = HashSet::new();
    let mut unfit = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let Some(module) = module_of(entry).filter(|_| is_of_a_layer(&entry.name, is_known)) else {
            continue;
        };
        let fits = fits(entry, &shapes);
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
            _ => "is no stack of experts that transformers loads in FP8",
        };
        format!("{} {:?} {kind}", entry.name, entry.tensor.shape())
    });
    if candidates.is_empty() {
        let why = misfit.unwrap_or("there is no matrix of a layer among the tensors".into());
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
    is_numbered && !is_kept && (is_known || name.contains("_proj"))
}

fn fits(entry: &Entry, shapes: &HashMap<&str, &[u64]>) -> bool {
    let divides =
        |rows: u64, columns: u64| rows.is_multiple_of(BLOCK[0]) && columns.is_multiple_of(BLOCK[1]);
    let has_layout = match (entry.tensor.shape(), entry.name.rsplit_once('.')) {
        (&[rows, columns], Some((_, "weight"))) => divides(rows, columns),
        (&[_, _, _], Some((experts, "gate_up_proj" | "down_proj"))) => {
            let shape_of = |last: &str| shapes.get(format!("{experts}.{last}").as_str()).copied();
            // Some models stack [in, out], and transformers' FP8 experts are always [out, in].
            matches!(
                (shape_of("gate_up_proj"), shape_of("down_proj")),
                (Some(&[_, both, hidden]), Some(&[_, rows, inner]))
                    if (both, hidden) == (2 * inner, rows) && divides(rows, inner)
            )
        }
        _ => false,
    };
    has_layout && entry.tensor.dtype().is_wide_float()
}

/// A matrix or a stack of them, and its scales.
fn quantise(weight: &Tensor) -> Result<(Tensor, Tensor)> {
    let (values, scales) = weight.as_matrix()?.to_fp8(BLOCK)?;
    let shape = weight.shape();
    Ok((
        values.reshape(shape.into())?,
        scales.reshape(shape_of_scales(shape))?,
    ))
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
    let mut exempt = BTreeSet::from(["lm_head"]);
    for entry in model() {
        let tensor = &entry.tensor;
        if !is_narrow_float(entry) {
            exempt.extend(module_of(entry));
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
