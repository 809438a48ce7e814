"""Each model type goes from transformers' form in memory to its published form, and back."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

# Each config takes those of these that it has. Lengths differ, so a transpose shows; 11 experts sort wrongly as text.
TEXT = dict(
    vocab_size=131,
    hidden_size=64,
    intermediate_size=80,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    num_experts=11,
    num_local_experts=11,
    n_routed_experts=11,
    num_experts_per_tok=2,
    moe_intermediate_size=24,
    shared_expert_intermediate_size=40,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    q_lora_rank=40,
    kv_lora_rank=24,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=16,
    index_n_heads=2,
    index_head_dim=16,
    index_topk=4,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=12,
)
VISION = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    depth=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_heads=2,
    head_dim=16,
    image_size=16,
    patch_size=4,
    out_hidden_size=64,
    num_position_embeddings=16,
    fullatt_block_indexes=[1],
    deepstack_visual_indexes=[0],
)
LATENT = dict(num_key_value_heads=4, head_dim=8)
HYBRID = dict(layer_types=["linear_attention", "full_attention"])


def mrope(*sections, **more):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=list(sections), **more))


# What a model type needs besides. `text` and `vision` are the parts of a multimodal config.
MODELS = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "glm4": {},
    "gemma3_text": {},
    "gpt2": dict(n_embd=64, n_layer=2, n_head=4),
    "gpt_neox": {},
    "mixtral": {},
    "phimoe": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "qwen3_next": HYBRID,
    "glm_moe_dsa": LATENT,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v4": dict(
        num_key_value_heads=1,
        head_dim=32,
        o_groups=2,
        o_lora_rank=24,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        mlp_layer_types=["hash_moe", "moe", "moe"],
    ),
    "kimi_linear": dict(**LATENT, **HYBRID, linear_head_dim=8, linear_num_heads=4),
    "ernie4_5_moe": dict(moe_num_experts=11, moe_k=2),
    "gpt_oss": {},
    "granitemoe": {},
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    "nemotron_h": dict(
        layers_block_type=["mamba", "moe", "attention", "mlp"],
        num_hidden_layers=4,
        mamba_num_heads=8,
        mamba_head_dim=16,
        ssm_state_size=8,
        n_groups=2,
        chunk_size=8,
        moe_shared_expert_intermediate_size=40,
    ),
    "llava": dict(text=dict(model_type="llama"), vision=dict(model_type="clip_vision_model")),
    "gemma3": dict(text={}, vision=dict(vision_use_head=False), mm_tokens_per_image=4),
    "gemma4": dict(
        text=dict(
            vocab_size_per_layer_input=131,
            hidden_size_per_layer_input=8,
            global_head_dim=16,
            enable_moe_block=True,
            top_k_experts=2,
        ),
        vision=dict(position_embedding_size=16),
    ),
    "llama4": dict(
        text=dict(intermediate_size_mlp=96),
        vision=dict(vision_output_dim=40, projector_input_dim=40, projector_output_dim=40),
    ),
    "qwen2_5_vl": dict(text=mrope(2, 3, 3), vision={}),
    "qwen3_vl": dict(text=mrope(2, 3, 3), vision={}),
    "qwen3_vl_moe": dict(text=mrope(2, 3, 3) | dict(tie_word_embeddings=False), vision={}),
    "qwen3_5": dict(text=HYBRID | mrope(1, 1, 0), vision={}),
    "qwen3_5_moe": dict(text=HYBRID | mrope(1, 1, 0), vision={}),
    "glm4v_moe": dict(text=mrope(2, 1, 1, partial_rotary_factor=0.5), vision={}),
    "kimi_k25": dict(
        text=dict(model_type="deepseek_v3", **LATENT),
        vision=dict(pos_emb_height=4, pos_emb_width=4),
        projection_hidden_size=32,
        tie_word_embeddings=False,
    ),
}
# From save_pretrained's names to the published ones.
NESTED = [(r"^vision_tower\.", "vision_tower.vision_model.")]
PUBLISHED = {
    "llava": NESTED,
    "gemma3": NESTED,
    "deepseek_v4": [
        (r"^model\.", ""),
        ("embed_tokens", "embed"),
        (r"hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ],
    "kimi_linear": [(r"block_sparse_moe\.(?=\w+_proj)", "mlp.")],
    "kimi_k25": [(r"model\.blocks\.", "model.layers."), (r"^model\.", ""), (r"encoder\.patch_embed", "patch_embed")],
}


def small(default, sizes, special):
    return {
        key: value for key, value in sizes.items() if key in vars(default) or key in default.attribute_map
    } | special


def build(model_type, **more):
    special, kind = MODELS[model_type] | more, CONFIG_MAPPING[model_type]
    if "text" in special:
        default = kind() if kind().vision_config else kind(vision_config={})
        parts = {
            "text_config": small(default.text_config, TEXT, special.pop("text")),
            "vision_config": small(default.vision_config, VISION, special.pop("vision")),
        }
        config, auto = kind(**parts, **special), AutoModelForImageTextToText
    else:
        config, auto = kind(**small(kind(), TEXT, special)), AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.bfloat16).eval()
    # Norms and biases start out all alike, which would hide a swap.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn(tensor.shape) * 0.05)
    return model


def published_form(model_type, model, folder):
    """What save_pretrained writes, changed where the published checkpoints differ from that."""
    model.save_pretrained(folder)
    if model_type == "qwen3_5_moe":
        return model.state_dict()
    tensors = load_file(folder / "model.safetensors")
    for pattern, to in PUBLISHED.get(model_type, []):
        tensors = {re.sub(pattern, to, name): tensor for name, tensor in tensors.items()}
    if model_type == "qwen3_vl_moe":
        return {name: it.transpose(1, 2) if ".experts." in name else it for name, it in tensors.items()}
    return tensors


def assert_same(got, wanted):
    assert sorted(got) == sorted(wanted)
    torch.testing.assert_close(dict(got), dict(wanted), rtol=0, atol=0)


def check_both_ways(cli, folder, model, published):
    dcp.save(model.state_dict(), checkpoint_id=folder / "save", no_dist=True)
    (folder / "theirs/model.safetensors").unlink()
    cli("convert", folder / "save", folder / "ours", "--assets", folder / "theirs")
    assert_same(load_file(folder / "ours/model.safetensors"), published)
    assert_same(type(model).from_pretrained(folder / "ours").state_dict(), model.state_dict())
    cli("diff", folder / "save", folder / "ours")

    cli("convert", folder / "ours", folder / "back", "--to", "dcp")
    state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    dcp.load(state, checkpoint_id=folder / "back", no_dist=True)
    assert_same(state, model.state_dict())


@pytest.mark.parametrize("model_type", MODELS)
def test_a_training_save_becomes_the_published_form_and_back(cli, tmp_path, model_type):
    model = build(model_type)
    check_both_ways(cli, tmp_path, model, published_form(model_type, model, tmp_path / "theirs"))


def test_t5_has_its_embedding_once(cli, tmp_path):
    config = transformers.T5Config(vocab_size=31, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    check_both_ways(cli, tmp_path, model, published_form("t5", model, tmp_path / "theirs"))


def test_a_head_with_values_of_its_own_is_kept_and_untied(cli, tmp_path):
    model = build("gemma3_text")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    check_both_ways(cli, tmp_path, model, published_form("gemma3_text", model, tmp_path / "theirs"))
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "ours").tie_word_embeddings
