//! Llama-shaped models whose weights are noise.

use std::sync::LazyLock;

use reslice_core::{DType, Result, Span, Tensor};
use serde_json::{Value as Json, json};

/// Names and shapes, in the model's order.
pub(crate) type Shapes = Vec<(String, Vec<u64>)>;

/// Bytes that are small finite numbers in every float type.
static NOISE: LazyLock<Span> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    Span::memory(
        "noise",
        (0..1 << 23)
            .flat_map(|_| (random.u16(..) & 0x83FF | 0x3800).to_le_bytes())
            .collect::<Vec<_>>(),
    )
});

/// The widest Llama of about `parameters` that has at least eight layers.
pub(crate) fn llama(parameters: u64) -> Shapes {
    let layers = |width: u64| (parameters as f64 / (width * width) as f64 - 16.0) / 13.0;
    let width = [4096, 2048, 1024, 512]
        .into_iter()
        .find(|&width| layers(width) >= 8.0)
        .unwrap_or(256);
    let inner = width * 7 / 2;
    let keys = width / 4;
    let vocabulary = width * 8;
    let layer = [
        ("input_layernorm.weight", vec![width]),
        ("self_attn.q_proj.weight", vec![width, width]),
        ("self_attn.k_proj.weight", vec![keys, width]),
        ("self_attn.v_proj.weight", vec![keys, width]),
        ("self_attn.o_proj.weight", vec![width, width]),
        ("post_attention_layernorm.weight", vec![width]),
        ("mlp.gate_proj.weight", vec![inner, width]),
        ("mlp.up_proj.weight", vec![inner, width]),
        ("mlp.down_proj.weight", vec![width, inner]),
    ];
    decoder(
        &layer,
        layers(width).round().max(2.0) as u64,
        vocabulary,
        width,
    )
}

/// A Qwen3-MoE of about `parameters` as transformers 5 holds it in memory, and its config.
pub(crate) fn with_fused_experts(parameters: u64) -> (Shapes, Json) {
    let [width, expert_width, experts, vocabulary, head_size] = [1024, 512, 32, 8192, 128];
    let layers = (parameters / (3 * experts * expert_width * width + 4 * width * width)).max(1);
    let layer = [
        ("input_layernorm.weight", vec![width]),
        ("self_attn.q_proj.weight", vec![width, width]),
        ("self_attn.k_proj.weight", vec![width, width]),
        ("self_attn.v_proj.weight", vec![width, width]),
        ("self_attn.o_proj.weight", vec![width, width]),
        ("self_attn.q_norm.weight", vec![head_size]),
        ("self_attn.k_norm.weight", vec![head_size]),
        ("post_attention_layernorm.weight", vec![width]),
        ("mlp.gate.weight", vec![experts, width]),
        (
            "mlp.experts.gate_up_proj",
            vec![experts, 2 * expert_width, width],
        ),
        ("mlp.experts.down_proj", vec![experts, width, expert_width]),
    ];
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary,
        "num_attention_heads": width / head_size, "num_key_value_heads": width / head_size,
        "num_experts": experts, "moe_intermediate_size": expert_width,
    });
    (decoder(&layer, layers, vocabulary, width), config)
}

fn decoder(layer: &[(&str, Vec<u64>)], layers: u64, vocabulary: u64, width: u64) -> Shapes {
    let mut shapes = vec![("model.embed_tokens.weight".into(), vec![vocabulary, width])];
    for number in 0..layers {
        for (name, shape) in layer {
            shapes.push((format!("model.layers.{number}.{name}"), shape.clone()));
        }
    }
    shapes.push(("model.norm.weight".into(), vec![width]));
    shapes.push(("lm_head.weight".into(), vec![vocabulary, width]));
    shapes
}

/// A tensor of noise, which takes no memory of its own.
pub(crate) fn noise(dtype: DType, shape: &[u64]) -> Result<Tensor> {
    let len = shape.iter().product::<u64>() * dtype.size();
    let repeated = Span::chain(vec![NOISE.clone(); len.div_ceil(NOISE.len()) as usize]);
    Tensor::stored(repeated.slice(0, len)?, dtype, shape.to_vec())
}
