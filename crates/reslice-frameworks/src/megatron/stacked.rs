//! From `torch_dist`, which stacks layers and experts on leading axes, to a tensor for each.

use reslice_core::{Checkpoint, Notes, Result};
use reslice_plan::edit::{self, subject};
use reslice_plan::rules::Rules;

use super::names::{Numbered, is_extra_state};

const LAYERS: &str = "[[unstack]]\nfrom = 'stacked.{rest}'\nto = 'decoder.layers.{n}.{rest}'\n";
const EXPERTS: &str = "[[unstack]]\nfrom = '{p}.experts.experts.{rest}'\nto = '{p}.experts.local_experts.{n}.{rest}'\n";

/// Leaves other checkpoints as they are, but for Transformer Engine's bookkeeping.
pub(super) fn unstack(checkpoint: &mut Checkpoint) -> Result<()> {
    checkpoint
        .entries
        .retain(|entry| !is_extra_state(subject(entry)));
    // Layers that differ from each other are saved one by one, with their numbers.
    let was_stacked = edit::rename_with(checkpoint, |name| {
        if Numbered::layer(name).is_some() {
            return None;
        }
        let rest = name.strip_prefix("decoder.layers.")?;
        Some(format!("stacked.{rest}"))
    });
    edit::apply_rules(
        checkpoint,
        &Rules::parse(&[LAYERS, EXPERTS].concat(), "torch_dist")?,
        &Notes::default(),
    )?;
    if was_stacked {
        let entries = std::mem::take(&mut checkpoint.entries);
        checkpoint.entries = crate::common::tensor_parallel::sort_by_layer(entries, |name| {
            match Numbered::layer(name) {
                Some(layer) => Some(layer.number + 1),
                None => Some(if name.starts_with("embedding.") {
                    0
                } else {
                    u64::MAX
                }),
            }
        });
    }
    Ok(())
}
