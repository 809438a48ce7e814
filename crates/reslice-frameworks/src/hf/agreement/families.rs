//! The few facts about common decoders that neither a config nor the tensors show (transformers 4.46 and 5.27).

/// Model types whose tensors have the same outline.
pub(super) struct Family {
    model_types: &'static [&'static str],
    /// What a model with a head calls its base model. A base model on its own has no prefix.
    pub(super) prefix: &'static str,
    /// The token embedding, within the base model.
    pub(super) embedding: &'static str,
    /// The list of layers, within the base model.
    pub(super) layers: &'static str,
    /// What `tie_word_embeddings` is where the config does not say.
    pub(super) is_tied: bool,
}

const LLAMA: Family = Family {
    model_types: &[
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "qwen3_next",
        "phi",
        "phi3",
        "olmo",
        "olmo2",
        "olmo3",
        "olmoe",
        "granite",
        "stablelm",
        "glm",
        "glm4",
        "glm4_moe",
        "deepseek_v2",
        "deepseek_v3",
        "gpt_oss",
    ],
    prefix: "model.",
    embedding: "embed_tokens.weight",
    layers: "layers.",
    is_tied: false,
};

const FAMILIES: [Family; 5] = [
    LLAMA,
    Family {
        model_types: &[
            "gemma",
            "gemma2",
            "gemma3_text",
            "cohere",
            "cohere2",
            "starcoder2",
            "smollm3",
        ],
        is_tied: true,
        ..LLAMA
    },
    Family {
        model_types: &["gpt2", "gpt_neo", "gpt_bigcode"],
        prefix: "transformer.",
        embedding: "wte.weight",
        layers: "h.",
        is_tied: true,
    },
    Family {
        model_types: &["bloom", "falcon"],
        prefix: "transformer.",
        embedding: "word_embeddings.weight",
        layers: "h.",
        is_tied: true,
    },
    Family {
        model_types: &["gpt_neox"],
        prefix: "gpt_neox.",
        embedding: "embed_in.weight",
        ..LLAMA
    },
];

impl Family {
    pub(super) fn of(model_type: &str) -> Option<&'static Self> {
        FAMILIES
            .iter()
            .find(|family| family.model_types.contains(&model_type))
    }

    /// `name` as the base model has it.
    pub(super) fn within_base<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.prefix).unwrap_or(name)
    }
}
