//! What Megatron's tensor names mean: their layers, and their older spellings.

use crate::common::support::decimal;

pub(super) const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub(super) const OUTPUT: &str = "output_layer.weight";
pub(super) const LEGACY_EMBEDDING: &str = "language_model.embedding.word_embeddings.weight";
pub(super) const LEGACY_HEAD: &str = "word_embeddings_for_head.weight";
/// The norms of a layer without Transformer Engine, and with it.
pub(super) const ENGINE_NORMS: [(&str, &str); 5] = [
    (
        ".input_layernorm.",
        ".self_attention.linear_qkv.layer_norm_",
    ),
    (".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"),
    (".input_layernorm.", ".self_attention.in_proj.layer_norm_"),
    (".q_layernorm.", ".linear_q_up_proj.layer_norm_"),
    (".kv_layernorm.", ".linear_kv_up_proj.layer_norm_"),
];
/// The layer within a layer of multi-token prediction (MTP).
pub(super) const MTP_LAYER: &str = ".mtp_model_layer.";
/// Its name up to release 0.16, and in `torch_dist` to this day.
pub(super) const OLD_MTP_LAYER: &str = ".transformer_layer.";
/// The parts of a gated delta net's `in_proj`, in their order.
pub(super) const IN_PROJ_PARTS: [&str; 6] = ["query", "key", "value", "z", "beta", "alpha"];
/// The same for its `conv1d`.
pub(super) const CONV_PARTS: [&str; 3] = ["query", "key", "value"];

/// A name around a number in it: `decoder.layers.`, 3 and `mlp.router.weight`.
#[derive(Clone, Copy)]
pub(super) struct Numbered<'a> {
    pub(super) before: &'a str,
    pub(super) number: u64,
    pub(super) rest: &'a str,
}

impl<'a> Numbered<'a> {
    /// The number that follows the first `marker` in `name`.
    pub(super) fn after(marker: &str, name: &'a str) -> Option<Self> {
        let (before, after) = name.split_at(name.find(marker)? + marker.len());
        let (number, rest) = after.split_once('.')?;
        Some(Self {
            before,
            number: decimal::<u32>(number)?.into(),
            rest,
        })
    }

    /// The layer of the pipeline that `name` is in.
    pub(super) fn layer(name: &'a str) -> Option<Self> {
        ["decoder.layers.", "encoder.layers.", "transformer.layers."]
            .iter()
            .find_map(|it| Self::after(it, name))
    }

    /// The same, but not in a vision tower, which the first stage holds whole.
    pub(super) fn staged_layer(name: &'a str) -> Option<Self> {
        Self::layer(name).filter(|_| !is_tower(name))
    }

    pub(super) fn expert(name: &'a str) -> Option<Self> {
        Self::after(".local_experts.", name)
    }

    pub(super) fn with(self, number: u64) -> String {
        format!("{}{number}.{}", self.before, self.rest)
    }
}

/// Transformer Engine's bookkeeping, which is no weight.
pub(super) fn is_extra_state(name: &str) -> bool {
    name.split(['.', '/']).any(|part| part == "_extra_state")
}

/// Whether a tensor of the model is no parameter, so that no optimizer has it.
pub(super) fn is_buffer(name: &str) -> bool {
    const BUFFERS: [&str; 3] = ["expert_bias", "local_tokens_per_expert", "inv_freq"];
    is_extra_state(name)
        || name
            .rsplit('.')
            .next()
            .is_some_and(|it| BUFFERS.contains(&it))
}

/// Whether it is of routed experts, in any of their forms.
pub(super) fn is_of_experts(name: &str) -> bool {
    name.contains(".experts.")
}

/// The name without the wrappers for mixed precision and data parallelism, which `fsdp_dtensor` keeps.
pub(super) fn unwrapped(name: &str) -> &str {
    name.trim_start_matches("module.")
}

/// The name within the language model, for a model that has a vision tower beside it.
pub(super) fn in_language_model(name: &str) -> &str {
    name.strip_prefix("language_model.").unwrap_or(name)
}

/// Whether only a model from before Megatron Core has such a name.
pub(super) fn is_legacy(name: &str) -> bool {
    name.starts_with("language_model.encoder.") || name.starts_with("language_model.transformer.")
}

/// Whether the tensor is of a vision tower, or of the projection that follows one.
pub(super) fn is_tower(name: &str) -> bool {
    name.starts_with("vision_model.")
        || name.starts_with("vision_projection.")
        || is_copied_tower(name)
}

/// Whether it is of a tower that Megatron-Bridge takes from transformers as it is, so that no rank cuts it.
pub(super) fn is_copied_tower(name: &str) -> bool {
    ["visual.", "vision_tower.", "multi_modal_projector."]
        .iter()
        .any(|tower| name.starts_with(tower))
}

/// The name without Transformer Engine.
pub(super) fn local(name: &str) -> String {
    ENGINE_NORMS
        .iter()
        .fold(name.into(), |name, (local, engine)| {
            name.replace(engine, local)
        })
}

/// The name that a legacy model's tensor has in Megatron Core.
pub(super) fn modern(name: &str) -> String {
    let Some(name) = name.strip_prefix("language_model.") else {
        return name.into();
    };
    let part = |part| match part {
        "encoder" | "transformer" => "decoder",
        "attention" => "self_attention",
        "query_key_value" => "linear_qkv",
        "dense" => "linear_proj",
        "dense_h_to_4h" => "linear_fc1",
        "dense_4h_to_h" => "linear_fc2",
        "input_norm" => "input_layernorm",
        "post_attention_norm" | "post_attention_layernorm" => "pre_mlp_layernorm",
        "final_norm" => "final_layernorm",
        other => other,
    };
    name.split('.').map(part).collect::<Vec<_>>().join(".")
}
