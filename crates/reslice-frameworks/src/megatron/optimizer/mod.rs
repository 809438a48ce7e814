//! Megatron's optimizers, by the names of their parameters.
//!
//! The plain optimizer is torch's dict, which numbers its parameters. The distributed one keeps flat buffers, in one
//! of five forms:
//!
//! | form | where | read by |
//! | --- | --- | --- |
//! | `distrib_optim.pt` | beside each rank's file | [`rank_files`] |
//! | `dp_zero_gather_scatter` | the same dict, as a bytes item of `torch_dist` | [`buckets`] |
//! | `dp_reshardable` | a tensor of `torch_dist` for each bucket | [`buckets`] |
//! | `fully_reshardable`, `fully_sharded_model_space` | under the weights' keys | [`torch_dist`] |
//!
//! Either kind may be a [`chain`] of optimizers. A checkpoint has one, with the groups of all of them.

pub(super) mod buckets;
pub(super) mod buffers;
pub(super) mod chain;
pub(super) mod coalesced;
mod groups;
pub(super) mod rank_files;
pub(super) mod renewal;
pub(super) mod torch_dist;
pub(super) mod write;

use std::collections::HashSet;

use reslice_core::{Checkpoint, Member, Optimizer, Result, Value};

use super::{NAME, names};
use crate::common::tensor_parallel;

/// The key that names the distributed optimizer's form. The dict in a run's remainder has it if the optimizer is one.
const FORM_KEY: &str = "param_state_sharding_type";
/// What the buffers call a master.
pub(super) const STORED_MASTER: &str = "param";

/// Gives `checkpoint` one optimizer, joined from `parts`. `saved` is the dict of the first.
pub(super) fn record(
    checkpoint: &mut Checkpoint,
    parts: Vec<Optimizer>,
    saved: &Value,
) -> Result<()> {
    tensor_parallel::record_optimizer(checkpoint, NAME, parts, saved)?;
    let members = checkpoint
        .extras
        .training
        .groups()
        .flat_map(|it| &it.members);
    let mut trained: HashSet<String> = members.filter_map(Member::name).map(Into::into).collect();
    let state = checkpoint
        .entries
        .iter()
        .filter(|it| it.role.is_optimizer());
    trained.extend(state.map(|entry| reslice_plan::edit::subject(entry).to_owned()));
    for entry in &mut checkpoint.entries {
        if names::is_buffer(&entry.name) {
            entry.parameter = None;
        } else if let Some(parameter) = &mut entry.parameter {
            parameter.frozen = !trained.contains(&entry.name);
        }
    }
    Ok(())
}
