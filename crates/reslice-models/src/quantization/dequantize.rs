//! From FP8 or MXFP4 weights and their scales to floats.

use std::collections::{HashMap, HashSet};

use reslice_core::{Checkpoint, DType, Entry, Error, Result, Setting, Tensor, message};
use reslice_plan::edit::{Globs, is_narrow_float, is_quantized, leave_out, rename_with};
use serde_json::Value as Json;

use super::{CONFIG_KEY, SCALE_SUFFIX, method};

/// What follows the name of an MXFP4 tensor in those of its two parts.
pub(super) const MXFP4_SUFFIXES: [&str; 2] = ["_blocks", "_scales"];
/// How the names of activations' scales end. They serve only a model that computes in FP8.
const ACTIVATION_SCALES: [&str; 3] = ["activation_scale", ".input_scale", ".qscale_act"];

/// Gives each quantized weight its values in `dtype` and drops the scales, if `config` says that there are such.
///
/// Nothing changes if `keep` matches every quantized weight. A weight that cannot be dequantized is refused, so it is
/// an error only if it is selected.
pub fn dequantize(
    checkpoint: &mut Checkpoint,
    config: &Json,
    dtype: DType,
    keep: &Globs,
) -> Result<()> {
    let quantization = &config[CONFIG_KEY];
    let of_tower = &config["text_config"][CONFIG_KEY];
    if (quantization.is_null() && of_tower.is_null()) || are_all_kept(checkpoint, keep)? {
        return Ok(());
    }
    if !of_tower.is_null() {
        return Err(Error::unsupported(message!(
            "reslice does not dequantize by a {CONFIG_KEY} within text_config; leave out {} to copy the model as it is",
            Setting::Dtype
        )));
    }
    match method(quantization) {
        Some("fp8") => from_fp8(checkpoint, block_size(quantization)?, dtype),
        Some("mxfp4") => from_mxfp4(checkpoint, dtype),
        other => {
            return Err(Error::unsupported(message!(
                "the model's quant_method is {}, and reslice dequantizes only fp8 and mxfp4; leave out {} to copy it \
                 as it is",
                other.unwrap_or("not stated"),
                Setting::Dtype
            )));
        }
    }
    checkpoint.check_names()
}

/// Fails if only some are, since the config could then describe neither part.
fn are_all_kept(checkpoint: &Checkpoint, keep: &Globs) -> Result<bool> {
    let quantized = model(checkpoint).filter(|entry| is_quantized(entry));
    let (kept, others): (Vec<_>, Vec<_>) = quantized.partition(|entry| keep.is_match(&entry.name));
    match (kept.first(), others.first()) {
        (Some(kept), Some(other)) => Err(Error::invalid(message!(
            "{} keeps {} quantized but not {}; it must match all quantized weights, or none",
            Setting::KeepDtype,
            &kept.name,
            &other.name
        ))),
        (kept, _) => Ok(kept.is_some()),
    }
}

/// `None` where each weight has one scale.
fn block_size(quantization: &Json) -> Result<Option<[u64; 2]>> {
    let stated = &quantization["weight_block_size"];
    match serde_json::from_value::<Option<[u64; 2]>>(stated.clone()) {
        Ok(block) if !block.is_some_and(|block| block.contains(&0)) => Ok(block),
        _ => Err(Error::mismatch(format!(
            "the config's weight_block_size is {stated}, and not two positive numbers"
        ))),
    }
}

fn from_fp8(checkpoint: &mut Checkpoint, block: Option<[u64; 2]>, dtype: DType) {
    let tensors = by_name(checkpoint);
    let mut used = HashSet::new();
    for entry in model_mut(checkpoint).filter(|entry| is_quantized(entry)) {
        let find = |name: String| tensors.get_key_value(&name);
        let scales = scale_names(&entry.name).into_iter().find_map(find);
        used.extend(scales.map(|(name, _)| name.as_str()));
        let values = match scales {
            Some((name, scales)) if entry.tensor.dtype().is_fp8() => {
                scaled(&entry.tensor, scales, block, dtype)
                    .map_err(|error| error.within(format!("its scales {name}")))
            }
            Some(_) => Err(Error::unsupported(format!(
                "it is {} with scales, as packed FP4 is, which reslice does not dequantize",
                entry.tensor.dtype()
            ))),
            None => Err(absent_scales(&format!("{}{SCALE_SUFFIX}", entry.name))),
        };
        replace(entry, values, dtype);
    }
    leave_out(checkpoint, |name| {
        used.contains(name) || is_activation_scale(name)
    });
    refuse_scales_without_weight(checkpoint, SCALE_SUFFIX);
}

pub(super) fn is_activation_scale(name: &str) -> bool {
    ACTIVATION_SCALES.iter().any(|end| name.ends_with(end))
}

/// Where the scales of `weight` may be: as in transformers, vLLM, DeepSeek-V4 and Mistral's own files.
fn scale_names(weight: &str) -> Vec<String> {
    let mut names = vec![format!("{weight}{SCALE_SUFFIX}"), format!("{weight}_scale")];
    if let Some(module) = weight.strip_suffix(".weight") {
        names.push(format!("{module}.scale"));
        names.push(format!("{module}.qscale_weight"));
    }
    names
}

/// `weight` is a matrix, or a stack of them.
fn scaled(
    weight: &Tensor,
    scales: &Tensor,
    block: Option<[u64; 2]>,
    dtype: DType,
) -> Result<Tensor> {
    match (weight.shape(), block) {
        (&[_, _], Some(block)) => weight.scaled_by_blocks(scales, block, dtype),
        (&[_, _], None) if scales.element_count() == 1 => {
            weight.scaled_by_blocks(&scales.reshape(vec![1, 1])?, [u64::MAX; 2], dtype)
        }
        (&[count, rows, columns], _) if scales.shape().first() == Some(&count) => {
            let slice = |stack: &Tensor, index: u64| {
                let shape = stack.shape()[1..].to_vec();
                stack.narrow(0, index..index + 1)?.reshape(shape)
            };
            let mut matrices = Vec::new();
            for index in 0..count {
                let matrix = slice(weight, index)?;
                matrices.push(scaled(&matrix, &slice(scales, index)?, block, dtype)?);
            }
            Tensor::concat(matrices, 0)?.reshape(vec![count, rows, columns])
        }
        (shape, _) => Err(Error::mismatch(format!(
            "{:?} does not fit a weight of {shape:?} and the config's weight_block_size",
            scales.shape()
        ))),
    }
}

fn from_mxfp4(checkpoint: &mut Checkpoint, dtype: DType) {
    let [blocks_suffix, scales_suffix] = MXFP4_SUFFIXES;
    let tensors = by_name(checkpoint);
    let mut used = HashSet::new();
    let mut new_names = HashMap::new();
    for entry in model_mut(checkpoint).filter(|entry| is_narrow_float(entry)) {
        let name = entry.name.strip_suffix(blocks_suffix);
        let name = name.unwrap_or(&entry.name).to_owned();
        let scales_name = format!("{name}{scales_suffix}");
        let values = match tensors.get(&scales_name) {
            Some(scales) => unpacked(&entry.tensor, scales, dtype)
                .map_err(|error| error.within(format!("its scales {scales_name}"))),
            None => Err(absent_scales(&scales_name)),
        };
        replace(entry, values, dtype);
        used.insert(scales_name);
        new_names.insert(entry.name.clone(), name);
    }
    leave_out(checkpoint, |name| used.contains(name));
    rename_with(checkpoint, |name| new_names.get(name).cloned());
    refuse_scales_without_weight(checkpoint, scales_suffix);
}

/// gpt-oss packs each expert as [out, in], and its model holds [in, out] (`integrations/mxfp4.py`, transformers 5.27).
fn unpacked(blocks: &Tensor, scales: &Tensor, dtype: DType) -> Result<Tensor> {
    let (&[experts, rows, groups], [leading @ .., 16]) = (scales.shape(), blocks.shape()) else {
        return Err(misfit(blocks, scales));
    };
    if leading != scales.shape() {
        return Err(misfit(blocks, scales));
    }
    let packed = blocks.reshape(vec![experts * rows, groups * 16])?;
    let values = Tensor::from_mxfp4(&packed, &scales.as_matrix()?, dtype)?;
    let columns = values.len_of(1)?;
    values
        .reshape(vec![experts, rows, columns])?
        .permute(vec![0, 2, 1])
}

fn misfit(blocks: &Tensor, scales: &Tensor) -> Error {
    Error::mismatch(format!("{scales} does not fit blocks of {blocks}"))
}

fn absent_scales(name: &str) -> Error {
    Error::incomplete(format!("it is quantized, but its scales {name} are absent"))
}

fn replace(entry: &mut Entry, values: Result<Tensor>, dtype: DType) {
    let shape = entry.tensor.shape().to_vec();
    entry.tensor = values.unwrap_or_else(|why| Tensor::refused(dtype, shape, why));
}

fn refuse_scales_without_weight(checkpoint: &mut Checkpoint, suffix: &str) {
    for entry in model_mut(checkpoint).filter(|entry| entry.name.ends_with(suffix)) {
        let why = Error::incomplete("it holds scales, but there is no quantized weight for them");
        replace(entry, Err(why), entry.tensor.dtype());
    }
}

fn by_name(checkpoint: &Checkpoint) -> HashMap<String, Tensor> {
    let pair = |entry: &Entry| (entry.name.clone(), entry.tensor.clone());
    model(checkpoint).map(pair).collect()
}

fn model(checkpoint: &Checkpoint) -> impl Iterator<Item = &Entry> {
    checkpoint.entries.iter().filter(|it| it.role.is_model())
}

fn model_mut(checkpoint: &mut Checkpoint) -> impl Iterator<Item = &mut Entry> {
    let entries = checkpoint.entries.iter_mut();
    entries.filter(|it| it.role.is_model())
}
