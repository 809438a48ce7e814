//! From the keys of `torch_dist` and `fsdp_dtensor`, which stack some tensors and split others, to those of a model.

use reslice_core::{Checkpoint, Result, Tensor};
use reslice_plan::edit::{self, Joined, shapes, subject};
use reslice_plan::rules::{Fields, Pattern};

use super::experts;
use super::names::{self, CONV_PARTS, IN_PROJ_PARTS, MTP_LAYER, Numbered, OLD_MTP_LAYER};
use crate::common::tensor_parallel::sort_by_layer;

/// Stands in a name where the number of a layer or an expert will.
const SLOT: &str = "<index>";
/// What `torch_dist` has where a model has `.experts.local_experts.`.
pub(super) const EXPERTS: &str = ".experts.experts.";

/// The lists of layers that it may stack.
pub(super) const LAYER_STACKS: [&str; 2] = ["decoder.layers.", "encoder.layers."];

/// Leaves other checkpoints as they are, but for Transformer Engine's bookkeeping and an older name in MTP layers.
pub(super) fn unstack(checkpoint: &mut Checkpoint) -> Result<()> {
    checkpoint
        .entries
        .retain(|entry| !names::is_extra_state(subject(entry)));
    edit::rename_with(checkpoint, |name| {
        Some(names::unwrapped(name).replace(OLD_MTP_LAYER, MTP_LAYER))
    });

    // Layers that differ from each other are saved one by one, with their numbers.
    let was_stacked = edit::rename_with(checkpoint, |name| {
        if Numbered::layer(name).is_some() {
            return None;
        }
        let mut stacks = LAYER_STACKS.into_iter();
        let stack = stacks.find(|stack| name.contains(stack))?;
        Some(name.replacen(stack, &format!("{stack}{SLOT}."), 1))
    });
    fill_slots(checkpoint)?;
    // So are experts under `singleton_local_shards`.
    edit::rename_with(checkpoint, |name| {
        let (block, rest) = name.split_once(EXPERTS)?;
        Some(match Numbered::after(EXPERTS, name) {
            Some(_) => format!("{block}.experts.local_experts.{rest}"),
            None => format!("{block}.experts.local_experts.{SLOT}.{rest}"),
        })
    });
    fill_slots(checkpoint)?;

    edit::join_each(checkpoint, split_tensor, |parts| {
        Tensor::concat(parts.to_vec(), 0)
    })?;
    edit::rename_with(checkpoint, experts::sequential_name);
    if was_stacked {
        let entries = std::mem::take(&mut checkpoint.entries);
        checkpoint.entries = sort_by_layer(entries, |name| match Numbered::layer(name) {
            Some(layer) => Some(layer.number + 1),
            None if name.contains("embedding.") => Some(0),
            None => Some(u64::MAX),
        });
    }
    Ok(())
}

/// Unstacks each tensor that has a [`SLOT`] in its name.
fn fill_slots(checkpoint: &mut Checkpoint) -> Result<()> {
    let stacked = Pattern::new(&format!("{{before}}.{SLOT}.{{rest}}"))?;
    let name = |fields: &Fields, index: usize| {
        let before = fields.get("before").unwrap_or_default();
        let rest = fields.get("rest").unwrap_or_default();
        format!("{before}.{index}.{rest}")
    };
    edit::divide_each(checkpoint, &stacked, name, |it| shapes::unstack(it, 0))
}

/// The fused tensor that `name` is a part of, if it was saved in parts so that any number of ranks can load it.
///
/// See `apply_swiglu_sharded_factory` and `GatedDeltaNet.sharded_state_dict` in megatron-core 0.19.
pub(super) fn split_tensor(name: &str) -> Option<Joined> {
    let joined = |whole: &str, separator: char, ends: &[&str]| {
        let parts = ends.iter().map(|end| format!("{whole}{separator}{end}"));
        Some(Joined {
            parts: parts.collect(),
            whole: whole.into(),
        })
    };
    if let Some((whole, "w" | "v")) = name.rsplit_once('_')
        && whole.rsplit('.').nth(1) == Some("linear_fc1")
    {
        return joined(whole, '_', &["w", "v"]);
    }
    let (whole, end) = name.rsplit_once('.')?;
    let (module, _) = whole.rsplit_once('.')?;
    if module.ends_with(".self_attention.in_proj") && IN_PROJ_PARTS.contains(&end) {
        return joined(whole, '.', &IN_PROJ_PARTS);
    }
    if module.ends_with(".self_attention.conv1d") && CONV_PARTS.contains(&end) {
        return joined(whole, '.', &CONV_PARTS);
    }
    None
}
