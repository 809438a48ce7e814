//! What the headers and the config say about the model: its size, and its tied weights.

use std::collections::{BTreeMap, HashMap, HashSet};

use reslice_conventions::torch::is_usual_buffer;
use reslice_core::{Checkpoint, DType, Entry, Op, Role, Tensor};
use serde::Serialize;

use super::TensorInfo;

/// A weight that has a second name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Tie {
    /// The second name. A published model leaves it out, so it need not be among the tensors.
    pub name: String,
    /// The tensor whose values it has.
    pub of: String,
}

/// The weights that the save stores once, and those that the config ties, which are given as `(name, of)`.
pub(super) fn ties(checkpoint: &Checkpoint, by_config: Vec<(String, String)>) -> Vec<Tie> {
    let mut ties: Vec<_> = by_config
        .into_iter()
        .map(|(name, of)| Tie { name, of })
        .collect();
    let second_names: HashSet<_> = ties.iter().map(|tie| tie.name.clone()).collect();
    let mut first_names = HashMap::new();
    for entry in &checkpoint.entries {
        if !is_parameter(entry) || second_names.contains(&entry.name) {
            continue;
        }
        let first = *first_names
            .entry(entry.tensor.identity())
            .or_insert(&entry.name);
        if *first != entry.name {
            ties.push(Tie {
                name: entry.name.clone(),
                of: first.clone(),
            });
        }
    }
    ties
}

/// The number of parameters in each dtype, or nothing if a weight's shape is not known. `tensors` describe the entries.
pub(super) fn parameters_by_dtype(
    checkpoint: &Checkpoint,
    tensors: &[TensorInfo],
    ties: &[Tie],
) -> BTreeMap<&'static str, u64> {
    let second_names: HashSet<_> = ties.iter().map(|tie| &tie.name).collect();
    let mut by_dtype = BTreeMap::new();
    for (entry, info) in checkpoint.entries.iter().zip(tensors) {
        if !is_parameter(entry) || second_names.contains(&entry.name) {
            continue;
        }
        // The header of a GGUF file has the true shape of a tensor in a type that cannot be read.
        let is_quantized = info.dtype != entry.tensor.dtype().name();
        if (info.unreadable.is_some() && !is_quantized) || may_be_a_piece(&entry.tensor) {
            return BTreeMap::new();
        }
        let count: &mut u64 = by_dtype.entry(info.dtype).or_default();
        *count = count.saturating_add(entry.tensor.element_count());
    }
    by_dtype
}

fn is_parameter(entry: &Entry) -> bool {
    let own_name = entry.name.rsplit('.').next().unwrap_or_default();
    // Masks, positions and counters.
    let is_index = matches!(entry.tensor.dtype(), DType::Bool | DType::I64);
    // GPT-2 and its kin call their causal mask so.
    let is_mask = own_name == "bias" && matches!(entry.tensor.shape(), [1, 1, a, b] if a == b);
    entry.role == Role::Weight && !is_index && !is_mask && !is_usual_buffer(own_name)
}

/// Whether it has the shape of one rank's piece, for want of a strategy or a rule that joins them.
fn may_be_a_piece(tensor: &Tensor) -> bool {
    match tensor.op() {
        Op::Matching { complaint, .. } => !complaint.is_damage(),
        op => op.inputs().first().is_some_and(may_be_a_piece),
    }
}
