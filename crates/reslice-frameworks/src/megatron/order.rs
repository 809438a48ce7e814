//! The order in which a job builds its parameters. An optimizer's state goes by it, and `torch_dist` does not record it.

use std::collections::HashMap;

use reslice_core::{Error, Result};

use super::names::Numbered;
use crate::common::support::decimal;
use crate::common::tensor_parallel::Param;

/// The parts of names. Of two that can follow the same parts, the earlier is built first: a module's own parameters
/// come before its children, and those in the order of its `__init__` (megatron-core 0.19).
const PARTS: [&str; 47] = [
    "layer_norm_weight",
    "layer_norm_bias",
    "weight",
    "bias",
    "expert_bias",
    "gate_weight",
    "softmax_offset",
    "dt_bias",
    "A_log",
    // GPTModel, its blocks, and a layer of multi-token prediction
    "embedding",
    "word_embeddings",
    "position_embeddings",
    "decoder",
    "mtp",
    "layers",
    "enorm",
    "hnorm",
    "eh_proj",
    "mtp_model_layer",
    "final_layernorm",
    "output_layer",
    // TransformerLayer
    "input_layernorm",
    "self_attention",
    "pre_mlp_layernorm",
    "mlp",
    // SelfAttention, MLASelfAttention and GatedDeltaNet
    "core_attention",
    "linear_proj",
    "linear_qkv",
    "linear_q_proj",
    "linear_q_down_proj",
    "linear_q_up_proj",
    "linear_kv_down_proj",
    "linear_kv_up_proj",
    "q_layernorm",
    "k_layernorm",
    "kv_layernorm",
    "in_proj",
    "conv1d",
    "out_norm",
    "out_proj",
    // MoELayer and MLP
    "router",
    "experts",
    "local_experts",
    "shared_experts",
    "linear_fc1",
    "linear_fc2",
    "language_model",
];

/// Puts `params` in the job's order. It fails if one is of a module whose place is not known.
pub(super) fn sort(params: &mut [Param]) -> Result<()> {
    if let Some(unknown) = params.iter().find(|it| position(&it.local).is_none()) {
        return Err(Error::unsupported(format!(
            "torch_dist records no order of parameters, and the place of {} in it is not known",
            unknown.local
        )));
    }
    params.sort_by_cached_key(|param| position(&param.local));
    Ok(())
}

fn position(name: &str) -> Option<Vec<usize>> {
    let of_part = |part: &str| decimal(part).or_else(|| PARTS.iter().position(|it| *it == part));
    name.split('.').map(of_part).collect()
}

/// Puts the experts of each layer right behind its router. Merged rank files list those of later ranks further on.
pub(super) fn gather_experts(params: &mut [Param]) {
    let mut routers = HashMap::new();
    let mut indices = HashMap::new();
    for (index, param) in params.iter().enumerate() {
        indices.insert(param.local.clone(), index);
        if let Some((block, _)) = param.local.split_once(".router.") {
            routers.insert(format!("{block}.experts.local_experts."), index);
        }
    }
    params.sort_by_cached_key(|param| {
        let own = indices[&param.local];
        let router = Numbered::expert(&param.local).and_then(|expert| routers.get(expert.before));
        match router {
            Some(&router) => (router, Some(own)),
            None => (own, None),
        }
    });
}
