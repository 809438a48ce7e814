//! A Hugging Face `config.json` from Megatron's `args`. A model that differs in any known way gets none.

use reslice_core::Checkpoint;
use serde_json::{Value as Json, json};

use super::args::Args;

/// Settings that change what a model computes, and that none of the five architectures has.
const MUST_BE_OFF: [&str; 17] = [
    "quick_geglu",
    "no_rope_freq",
    "window_attn_skip_freq",
    "multi_latent_attention",
    "experimental_attention_variant",
    "qk_l2_norm",
    "softmax_scale",
    "apply_residual_connection_post_layernorm",
    "activation_func_clamp_value",
    "glu_linear_offset",
    "use_mup",
    "moe_shared_expert_intermediate_size",
    "moe_router_enable_expert_bias",
    "moe_router_topk_scaling_factor",
    "moe_router_group_topk",
    "moe_apply_probs_on_input",
    "moe_latent_size",
];
/// Settings that must have this value, if they are there.
const MUST_BE: [(&str, &str); 3] = [
    ("softmax_type", "vanilla"),
    ("rope_type", "rope"),
    ("moe_router_score_function", "softmax"),
];

/// The config for a checkpoint that has Hugging Face's names by now, or why there is none.
pub(super) fn derive(args: &Args, checkpoint: &Checkpoint) -> Result<Json, String> {
    check(args)?;
    let need = |name: &str| {
        args.count(name)
            .ok_or_else(|| format!("`args` lacks {name}"))
    };
    let heads = args
        .heads()
        .ok()
        .flatten()
        .ok_or("`args` lacks the head counts")?;
    let mut config = json!({
        "hidden_size": need("hidden_size")?,
        "intermediate_size": need("ffn_hidden_size")?,
        "num_hidden_layers": args.layer_count().ok_or("`args` lacks num_layers")?,
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.groups,
        "head_dim": heads.size,
        "hidden_act": "silu",
        "max_position_embeddings": need("max_position_embeddings")?,
        "rms_norm_eps": args.number("norm_epsilon").or(args.number("layernorm_epsilon")).ok_or("`args` lacks norm_epsilon")?,
        "rope_theta": args.number("rotary_base").or(args.number("rope_theta")).unwrap_or(10_000.0),
        "rope_scaling": rope_scaling(args)?,
        "tie_word_embeddings": args.is_tied(),
        "vocab_size": args.count("padded_vocab_size"),
    });
    let (class, own) = architecture(args, checkpoint)?;
    config["architectures"] = json!([format!("{class}ForCausalLM")]);
    for (key, value) in own.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    Ok(config)
}

fn check(args: &Args) -> Result<(), String> {
    let is = |name: &str, value: &str| args.text(name).is_some_and(|text| text == value);
    let has_rope =
        is("position_embedding_type", "rope") || args.is_on("use_rotary_position_embeddings");
    if !args.is_known() {
        return Err("the source has no `args`".into());
    }
    if !(is("normalization", "RMSNorm") && args.is_on("swiglu") && has_rope) {
        return Err("the model does not have all of RMSNorm, SwiGLU and rotary embeddings".into());
    }
    let has_other = |(name, value): &(&str, &str)| args.get(name).is_some() && !is(name, value);
    let is_not_one = |name: &&str| args.get(name).is_some() && args.number(name) != Some(1.0);
    let odd = (MUST_BE_OFF.into_iter().find(|name| args.is_on(name)))
        .or(MUST_BE.into_iter().find(has_other).map(|(name, _)| name))
        .or(["rotary_percent", "moe_layer_freq"]
            .into_iter()
            .find(is_not_one))
        .or(is("moe_router_load_balancing_type", "sinkhorn")
            .then_some("moe_router_load_balancing_type"));
    match odd {
        Some(name) => Err(format!("no known architecture has the model's {name}")),
        None => Ok(()),
    }
}

fn rope_scaling(args: &Args) -> Result<Json, String> {
    Ok(
        match (
            args.is_on("use_rope_scaling"),
            args.number("rotary_seq_len_interpolation_factor"),
        ) {
            (false, None) => Json::Null,
            (false, Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
            // Megatron fixes all but the factor at Llama 3.1's values.
            (true, None) => json!({
                "rope_type": "llama3",
                "factor": args.number("rope_scaling_factor").unwrap_or(8.0),
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            }),
            (true, Some(_)) => {
                return Err("the model scales its rotary embeddings in two ways".into());
            }
        },
    )
}

/// The class, and the settings that are its own. Biases are told by the tensors, as a flag may not show them.
fn architecture(args: &Args, checkpoint: &Checkpoint) -> Result<(&'static str, Json), String> {
    let has = |end: &str| {
        checkpoint
            .entries
            .iter()
            .any(|entry| entry.name.ends_with(end))
    };
    let has_mlp_bias = ["gate_proj.bias", "w1.bias"].into_iter().any(has);
    let biases = [has("q_proj.bias"), has("o_proj.bias"), has_mlp_bias];
    let has_qk_norms = args.is_on("qk_layernorm") || has("q_norm.weight");
    let experts = args.count("num_experts");
    let top_k = args.count("moe_router_topk").unwrap_or(2);
    let is_pre_softmax = args.is_on("moe_router_pre_softmax");
    let expert_size = args
        .count("moe_ffn_hidden_size")
        .or(args.count("ffn_hidden_size"));
    // Megatron counts the tokens before the present one, and Hugging Face that one too.
    let window = match args
        .get("window_size")
        .map(|it| [0, 1].map(|index| it.item(index)?.as_u64()))
    {
        None => None,
        Some([Some(before), Some(0)]) => Some(before.saturating_add(1)),
        Some(_) => return Err("no known architecture has the model's window_size".into()),
    };
    if ["norm.bias", "lm_head.bias", ".gate.bias"]
        .into_iter()
        .any(has)
    {
        return Err("no known architecture has a bias in its norms, router or head".into());
    }
    Ok(match (has_qk_norms, experts, biases, window) {
        (false, None, [false, false, false], Some(_)) => (
            "Mistral",
            json!({"model_type": "mistral", "sliding_window": window}),
        ),
        (false, None, [true, false, false], None) => ("Qwen2", json!({"model_type": "qwen2"})),
        (false, None, [qkv, out, mlp], None) if qkv == out => (
            "Llama",
            json!({"model_type": "llama", "attention_bias": qkv, "mlp_bias": mlp}),
        ),
        (true, None, [qkv, out, false], None) if qkv == out => (
            "Qwen3",
            json!({"model_type": "qwen3", "attention_bias": qkv}),
        ),
        (false, Some(experts), [false, false, false], _) if !is_pre_softmax => (
            "Mixtral",
            json!({"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": top_k,
                   "intermediate_size": expert_size, "sliding_window": window}),
        ),
        (true, Some(experts), [qkv, out, false], None) if qkv == out => (
            "Qwen3Moe",
            json!({"model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": top_k,
                   "moe_intermediate_size": expert_size, "norm_topk_prob": !is_pre_softmax, "attention_bias": qkv}),
        ),
        _ => {
            return Err(
                "no known architecture has the model's mix of biases, norms, window and routing"
                    .into(),
            );
        }
    })
}
