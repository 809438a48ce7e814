//! Torch's optimizer dict in a rank's file, where parameters have numbers and no names.
//!
//! It is `{state: {number: {key: value}}, param_groups: [{params: [number]}]}`. Mixed precision wraps it as
//! `{optimizer: that, fp32_from_fp16_params: [[master]]}`, with a master for each 16-bit parameter of each group.

mod read;
mod write;

use reslice_conventions::megatron;
use reslice_core::{DType, Entry, Group, Value};

pub(super) use read::nameless_state;
pub(crate) use read::{name_state, record_optimizer, with_global_names};
pub(crate) use write::{OptimizerWriter, optimizer_dict, with_loss_scale};

/// Where the wrapper keeps its masters: Megatron's key, and that of ColossalAI's later `FP16Optimizer`.
const MASTER_LISTS: [&str; 2] = [megatron::MASTERS, "fp32_master_param_groups"];

/// Which of the optimizer's groups holds a weight, if that can be told.
pub(crate) type Grouping = fn(&[Group], &Entry) -> Option<usize>;

/// The key under which `saved` has masters, if it has any.
fn masters_key(saved: &Value) -> Option<&'static str> {
    MASTER_LISTS
        .into_iter()
        .find(|key| saved.get(key).is_some())
}

fn has_master(weight: &Entry) -> bool {
    matches!(weight.tensor.dtype(), DType::F16 | DType::BF16)
}

/// torch's own dict within `saved`.
fn unwrapped(saved: &Value) -> Value {
    saved
        .get(megatron::OPTIMIZER)
        .unwrap_or_else(|| saved.clone())
}

/// `saved` with this state, these groups and, if it has a place for them, these masters.
fn with_contents(saved: &Value, state: Value, groups: Value, masters: Value) -> Value {
    use reslice_conventions::torch::{PARAM_GROUPS, STATE};

    let inner = unwrapped(saved)
        .with_entry(STATE, state)
        .with_entry(PARAM_GROUPS, groups);
    if saved.get(megatron::OPTIMIZER).is_none() {
        return inner;
    }
    let wrapper = saved.with_entry(megatron::OPTIMIZER, inner);
    match masters_key(saved) {
        Some(key) => wrapper.with_entry(key, masters),
        None => wrapper,
    }
}
