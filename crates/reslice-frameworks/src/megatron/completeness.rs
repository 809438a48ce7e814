//! Whether a model has every tensor that its job builds.
//!
//! Megatron's loader retries without `strict`, so a tensor that is not in the file keeps its random start.

use std::collections::HashSet;

use reslice_core::{Allow, Checkpoint, Error, Notes, Result};

use super::args::Args;
use super::core_names;
use super::names::{self, EMBEDDING, Numbered, OUTPUT};

/// Settings under which the layers are not those of `gpt_layer_specs.py`.
const OTHER_LAYERS: [&str; 5] = [
    "spec",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "heterogeneous_layers_config_path",
    "heterogeneous_layers_config_encoded_json",
];

/// Refuses a model that lacks a tensor which `args` call for, or has another trainer's under its name.
pub(super) fn check(checkpoint: &Checkpoint, args: &Args, notes: &Notes) -> Result<()> {
    reslice_conventions::mindformers::refuse_fused_mlp(checkpoint)?;
    if !args.is_known() {
        return Ok(());
    }
    let weights = checkpoint
        .entries
        .iter()
        .filter(|entry| entry.role.is_model());
    let present: HashSet<String> = weights
        .map(|entry| names::local(&names::modern(&entry.name)))
        .collect();
    let require = |name: &str| match present.contains(name) {
        true => Ok(()),
        false => Err(Error::incomplete(format!(
            "there is no {name}, and Megatron would start it from random values"
        ))),
    };
    let check_all = || {
        require(EMBEDDING)?;
        if !args.is_tied() {
            require(OUTPUT)?;
        }
        let variant = args.text("experimental_attention_variant");
        let has_other_layers = OTHER_LAYERS.into_iter().any(|name| args.is_on(name))
            || variant.is_some_and(|it| it != "gated_delta_net");
        if has_other_layers || core_names::is_legacy(checkpoint) {
            return Ok(());
        }
        require("decoder.final_layernorm.weight")?;
        let experts = present
            .iter()
            .filter(|name| Numbered::expert(name).is_some());
        let with_experts: HashSet<u64> = experts
            .filter_map(|name| Some(Numbered::staged_layer(name)?.number))
            .collect();
        for layer in 0..args.layer_count().unwrap_or(0) {
            let require_here = |name: &str| require(&format!("decoder.layers.{layer}.{name}"));
            check_layer(args, layer, with_experts.contains(&layer), require_here)?;
        }
        Ok(())
    };
    check_all().or_else(|fault| notes.refuse(Allow::Missing, fault))
}

fn check_layer(
    args: &Args,
    layer: u64,
    has_experts: bool,
    require: impl Fn(&str) -> Result<()>,
) -> Result<()> {
    let require_linear = |module: &str| {
        require(&format!("{module}.weight"))?;
        let has_bias = args.is_on("add_bias_linear")
            || (args.is_on("add_qkv_bias") && module.ends_with("qkv"));
        if has_bias {
            require(&format!("{module}.bias"))
        } else {
            Ok(())
        }
    };
    let require_mlp = |block: &str| {
        require_linear(&format!("{block}.linear_fc1"))?;
        require_linear(&format!("{block}.linear_fc2"))
    };
    require("input_layernorm.weight")?;
    require("pre_mlp_layernorm.weight")?;
    if is_delta_net(args, layer) {
        for name in [
            "in_proj.weight",
            "conv1d.weight",
            "A_log",
            "dt_bias",
            "out_norm.weight",
            "out_proj.weight",
        ] {
            require(&format!("self_attention.{name}"))?;
        }
    } else if args.is_on("multi_latent_attention") {
        let queries: &[&str] = match args.is_on("q_lora_rank") {
            true => &["q_down_proj", "q_up_proj"],
            false => &["q_proj"],
        };
        for module in queries
            .iter()
            .chain(&["kv_down_proj", "kv_up_proj", "proj"])
        {
            require(&format!("self_attention.linear_{module}.weight"))?;
        }
    } else {
        require_linear("self_attention.linear_qkv")?;
        require_linear("self_attention.linear_proj")?;
        if args.is_on("qk_layernorm") {
            require("self_attention.q_layernorm.weight")?;
            require("self_attention.k_layernorm.weight")?;
        }
        if args
            .text("softmax_type")
            .is_some_and(|it| it == "learnable")
        {
            require("self_attention.core_attention.softmax_offset")?;
        }
    }
    if !has_experts {
        return require_mlp("mlp");
    }
    require("mlp.router.weight")?;
    if args.is_on("moe_router_enable_expert_bias") {
        require("mlp.router.expert_bias")?;
    }
    if args.is_on("moe_shared_expert_intermediate_size") {
        require_mlp("mlp.shared_experts")?;
    }
    let mut experts = 0..args.count("num_experts").unwrap_or(0);
    experts.try_for_each(|expert| require_mlp(&format!("mlp.experts.local_experts.{expert}")))
}

/// `linear_attention_freq` is a list with 1 for each such layer, or says that every Nth layer has the usual attention.
fn is_delta_net(args: &Args, layer: u64) -> bool {
    let pattern = args.get("linear_attention_freq");
    let Some(pattern) = pattern.filter(|_| args.is_on("experimental_attention_variant")) else {
        return false;
    };
    match pattern.as_u64() {
        Some(period) => !(layer + 1).is_multiple_of(period),
        None => pattern.item(layer as usize).and_then(|it| it.as_u64()) == Some(1),
    }
}
