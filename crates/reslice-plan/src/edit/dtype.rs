//! Casting weights to another dtype.

use std::collections::HashMap;

use reslice_core::{
    Checkpoint, DType, Entry, Error, Notes, Parameter, Result, Role, Setting, State, message,
};

use super::{Globs, Ties, is_scalar_state};

/// Casts the weights, or the optimizer's state if there are none: those [wide floats](DType::is_wide_float) that `keep`
/// does not match.
///
/// An optimizer's step counter stays as it is, since bfloat16 cannot count past 256. So do the scales of a weight that
/// is quantized to integers. Weights that are still in FP8 or MXFP4 are refused, since they would not become `dtype`.
pub fn cast(checkpoint: &mut Checkpoint, dtype: DType, keep: &Globs, notes: &Notes) -> Result<()> {
    cast_entries(checkpoint, dtype, keep, false, notes)
}

/// [`cast`] for an output that saves masters: a weight that may be trained keeps its tensor, and gets `dtype` as its
/// [working dtype](Parameter::working).
pub fn cast_working_copies(
    checkpoint: &mut Checkpoint,
    dtype: DType,
    keep: &Globs,
    notes: &Notes,
) -> Result<()> {
    cast_entries(checkpoint, dtype, keep, true, notes)
}

fn cast_entries(
    checkpoint: &mut Checkpoint,
    dtype: DType,
    keep: &Globs,
    keeps_masters: bool,
    notes: &Notes,
) -> Result<()> {
    let mut kept = keep.matches(&checkpoint.entries, notes);
    for (weight, scale) in scaled_weights(&checkpoint.entries) {
        if !kept[weight] && !kept[scale] && is_narrow_float(&checkpoint.entries[weight]) {
            let [weight, scale] = [weight, scale].map(|index| &checkpoint.entries[index].name);
            return Err(Error::unsupported(message!(
                "{weight} is quantized, with its scales in {scale}, and no config says how; give the folder of the \
                 model's config with {}, leave out {}, or keep such tensors with {}",
                Setting::Assets,
                Setting::Dtype,
                Setting::KeepDtype
            )));
        }
        kept[scale] = true;
    }
    let has_weights = checkpoint.entries.iter().any(|entry| entry.role.is_model());
    let state = if has_weights {
        State::Model
    } else {
        State::Optimizer
    };
    let mut ties = Ties::default();
    for (entry, is_kept) in checkpoint.entries.iter_mut().zip(kept) {
        if is_kept
            || !state.wants(&entry.role)
            || is_counter(entry)
            || !entry.tensor.dtype().is_wide_float()
        {
            continue;
        }
        let is_frozen = entry.parameter.is_some_and(|parameter| parameter.frozen);
        if keeps_masters && entry.role == Role::Weight && !is_frozen {
            entry.parameter = Some(Parameter {
                working: dtype,
                frozen: false,
                has_master: true,
            });
            continue;
        }
        let tensor = ties.once(std::slice::from_ref(&entry.tensor), || {
            entry.tensor.cast(dtype)
        });
        entry.tensor = tensor.map_err(|error| error.in_tensor(&entry.name))?;
    }
    Ok(())
}

fn is_counter(entry: &Entry) -> bool {
    let is_step = entry.tensor.element_count() == 1 && entry.name.ends_with(".step");
    is_scalar_state(entry) || (entry.role.is_optimizer() && is_step)
}

/// The index of each quantized weight, once with the index of each tensor that scales it.
///
/// Scales lie beside their weight (`q.weight_scale_inv`, `q.scales`) or, in bitsandbytes, below it (`q.weight.absmax`).
fn scaled_weights(entries: &[Entry]) -> Vec<(usize, usize)> {
    let mut by_module = HashMap::new();
    let mut by_name = HashMap::new();
    for (index, entry) in entries.iter().enumerate() {
        if is_quantized(entry) {
            by_module.entry(split_name(entry).0).or_insert(index);
            by_name.insert(entry.name.as_str(), index);
        }
    }
    let weight_of = |entry: &Entry| {
        let (module, last) = split_name(entry);
        let is_scale = last.contains("scale") || last == "SCB";
        by_name
            .get(module)
            .or(by_module.get(module).filter(|_| is_scale))
            .copied()
    };
    let model = entries
        .iter()
        .enumerate()
        .filter(|(_, entry)| entry.role.is_model());
    model
        .filter_map(|(index, entry)| Some((weight_of(entry)?, index)))
        .collect()
}

/// Whether it is a weight of the model whose numbers mean nothing without their scales.
pub fn is_quantized(entry: &Entry) -> bool {
    entry.role.is_model() && (is_narrow_float(entry) || is_integer_weight(entry))
}

/// Whether it is in FP8 or FP4. gpt-oss keeps the latter in bytes, under names that end in `_blocks`.
pub fn is_narrow_float(entry: &Entry) -> bool {
    match entry.tensor.dtype() {
        DType::F4x2 => true,
        DType::U8 => entry.name.ends_with("_blocks"),
        other => other.is_fp8(),
    }
}

fn is_integer_weight(entry: &Entry) -> bool {
    let is_integer = matches!(
        entry.tensor.dtype(),
        DType::I8 | DType::U8 | DType::I32 | DType::I4x2
    );
    let last = split_name(entry).1;
    is_integer && last.contains("weight") && !last.contains("scale")
}

/// The module that holds the tensor, and the tensor's name within it.
fn split_name(entry: &Entry) -> (&str, &str) {
    entry.name.rsplit_once('.').unwrap_or(("", &entry.name))
}
