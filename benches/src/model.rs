//! Llama-shaped models whose weights are noise.

use std::sync::LazyLock;

use reslice_core::{DType, Result, Span, Tensor};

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
        ("input_layernorm", vec![width]),
        ("self_attn.q_proj", vec![width, width]),
        ("self_attn.k_proj", vec![keys, width]),
        ("self_attn.v_proj", vec![keys, width]),
        ("self_attn.o_proj", vec![width, width]),
        ("post_attention_layernorm", vec![width]),
        ("mlp.gate_proj", vec![inner, width]),
        ("mlp.up_proj", vec![inner, width]),
        ("mlp.down_proj", vec![width, inner]),
    ];
    let mut shapes = vec![("model.embed_tokens.weight".into(), vec![vocabulary, width])];
    for number in 0..layers(width).round().max(2.0) as u64 {
        shapes.extend(layer.iter().map(|(name, shape)| {
            (
                format!("model.layers.{number}.{name}.weight"),
                shape.clone(),
            )
        }));
    }
    shapes.extend([
        ("model.norm.weight".into(), vec![width]),
        ("lm_head.weight".into(), vec![vocabulary, width]),
    ]);
    shapes
}

/// A tensor of noise, which takes no memory of its own.
pub(crate) fn noise(dtype: DType, shape: &[u64]) -> Result<Tensor> {
    let len = shape.iter().product::<u64>() * dtype.size();
    let repeated = Span::chain(vec![NOISE.clone(); len.div_ceil(NOISE.len()) as usize]);
    Tensor::stored(repeated.slice(0, len)?, dtype, shape.to_vec())
}
