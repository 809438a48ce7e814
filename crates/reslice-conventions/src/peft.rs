//! peft (`tuners/*/layer.py` and `utils/save_and_load.py`, peft 0.22).
//!
//! An adapter's tensors lie within the modules that it adapts, under names that tell its method.

/// Where a `PeftModel` holds the model.
pub const PREFIX: &str = "base_model.model.";
/// An adapter's config.
pub const CONFIG_FILE: &str = "adapter_config.json";
/// An adapter's weights. Of the two, the first is loaded.
pub const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The parts of a name that show a LoRA or DoRA tensor.
pub const LORA_PARTS: [&str; 5] = [
    "lora_A",
    "lora_B",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
];
/// How such a part begins in each of the other methods.
const OTHER_METHODS: &[&str] = &[
    "adamss_",
    "beft_bias",
    "boft_",
    "bone_block",
    "c3a_kernel",
    "deft_",
    "delora_",
    "fourierft_",
    "frod_lambda",
    "glora_",
    "gralora_",
    "hada_",
    "hira_",
    "hra_u",
    "ia3_l",
    "lily_",
    "ln_tuning_",
    "lokr_",
    "miss_block",
    "oft_",
    "osf_svd",
    "paca_",
    "peanut_",
    "poly_lora_",
    "psoft_",
    "pvera_",
    "randlora_",
    "road_alpha",
    "road_theta",
    "shira_",
    "supertuning_",
    "tinylora_",
    "trainable_tokens_delta",
    "unilora_",
    "vblora_",
    "vera_",
    "waveft_",
    "adaption_prompt",
];

/// Whether the tensor `name` is a LoRA adapter's.
pub fn is_lora(name: &str) -> bool {
    name.split('.').any(|part| LORA_PARTS.contains(&part))
}

/// Whether the tensor `name` is an adapter's of any method.
pub fn is_adapter(name: &str) -> bool {
    let parts: Vec<&str> = name.split('.').collect();
    let is_prompt = matches!(
        parts[..],
        ["prompt_embeddings"] | ["prompt_encoder", _, "embedding", "weight"]
    );
    let is_methods = |part: &&str| OTHER_METHODS.iter().any(|start| part.starts_with(start));
    is_prompt || is_lora(name) || parts.iter().any(is_methods)
}
