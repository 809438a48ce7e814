"""Each model type goes from transformers' form in memory to its published form and back, and is known to be whole."""

import json
import re
from pathlib import Path

import pytest
import reslice
import tomllib
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

FILES = Path(__file__).parents[2] / "crates/reslice-models/models"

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
GPT2 = dict(n_embd=64, n_layer=2, n_head=4)
T5 = dict(d_model=64, d_kv=8, d_ff=80, num_layers=2, num_heads=4, num_decoder_layers=3)
GEMMA4 = dict(
    vocab_size_per_layer_input=131,
    hidden_size_per_layer_input=8,
    global_head_dim=32,
    enable_moe_block=True,
    top_k_experts=2,
)
CLIP = dict(model_type="clip_vision_model")
SIGLIP = dict(model_type="siglip_vision_model")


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
    "gemma": {},
    "gemma2": {},
    "phi": {},
    "glm": {},
    "olmo": {},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "stablelm": {},
    "cohere": {},
    "cohere2": {},
    "starcoder2": {},
    "smollm3": {},
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], num_layers=2),
    "bloom": {},
    "falcon": {},
    "t5": T5,
    "mt5": T5,
    "umt5": T5,
    "longt5": T5,
    "olmoe": {},
    "flex_olmo": {},
    "afmoe": {},
    "cohere2_moe": {},
    "dots1": dict(n_shared_experts=2),
    "glm4_moe": dict(head_dim=16),
    "solar_open": {},
    "hunyuan_v1_moe": {},
    "minimax": {},
    "minimax_m2": {},
    "lfm2_moe": dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    "granitemoeshared": dict(shared_intermediate_size=40),
    "granitemoehybrid": dict(**HYBRID, mamba_n_heads=8, mamba_d_state=8, shared_intermediate_size=40),
    "longcat_flash": dict(**LATENT, num_layers=2, expert_ffn_hidden_size=24, zero_expert_num=3, moe_topk=2),
    "deepseek_v32": LATENT,
    "glm4_moe_lite": LATENT,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "gemma4_text": GEMMA4,
    "llama4_text": dict(intermediate_size_mlp=96),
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
    "llava": dict(text=dict(model_type="llama"), vision=CLIP),
    "llava_next": dict(text=dict(model_type="mistral"), vision=CLIP),
    "llava_onevision": dict(text=dict(model_type="qwen2"), vision=SIGLIP),
    "vipllava": dict(text=dict(model_type="llama"), vision=CLIP),
    "paligemma": dict(text=dict(model_type="gemma"), vision=SIGLIP, projection_dim=64),
    "aya_vision": dict(text=dict(model_type="cohere2"), vision=SIGLIP),
    "mistral3": dict(text=dict(model_type="mistral"), vision=dict(model_type="pixtral")),
    "internvl": dict(text=dict(model_type="qwen2"), vision={}),
    "qwen2_vl": dict(text=mrope(2, 3, 3), vision=dict(embed_dim=32, hidden_size=64)),
    "gemma3": dict(text={}, vision=dict(vision_use_head=False), mm_tokens_per_image=4),
    "gemma4": dict(text=GEMMA4, vision=dict(position_embedding_size=16)),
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
# The switches of a config that add, drop or reshape tensors, each set the other way.
BIAS = dict(attention_bias=True)
SWITCHES = [
    ("llama", dict(**BIAS, mlp_bias=True, tie_word_embeddings=True)),
    ("phi", dict(qk_layernorm=True)),
    ("glm4", dict(attention_bias=False)),
    ("olmo2", BIAS),
    ("granite", dict(**BIAS, mlp_bias=True)),
    ("stablelm", dict(use_qkv_bias=True, qk_layernorm=True, use_parallel_residual=True)),
    ("cohere", dict(**BIAS, use_qk_norm=True)),
    ("starcoder2", dict(use_bias=False)),
    ("gpt2", dict(add_cross_attention=True, n_inner=80)),
    ("gpt_bigcode", dict(multi_query=False, add_cross_attention=True)),
    ("gpt_neox", dict(attention_bias=False, tie_word_embeddings=True)),
    ("falcon", dict(new_decoder_architecture=True, num_kv_heads=2, ffn_hidden_size=80)),
    ("falcon", dict(new_decoder_architecture=True, num_ln_in_parallel_attn=1)),
    ("falcon", dict(multi_query=False, parallel_attn=False, bias=True)),
    ("t5", dict(feed_forward_proj="gated-gelu")),
    ("longt5", dict(encoder_attention_type="transient-global")),
    ("qwen2_moe", dict(qkv_bias=False, mlp_only_layers=[1])),
    ("cohere2_moe", dict(num_shared_experts=2, first_k_dense_replace=1, prefix_dense_intermediate_size=96)),
    ("phimoe", dict(**BIAS, lm_head_bias=True)),
    ("ernie4_5_moe", dict(use_bias=True, moe_layer_start_index=0, moe_layer_end_index=0)),
    ("lfm2_moe", dict(conv_bias=True, use_expert_bias=False)),
    ("jamba", dict(mamba_conv_bias=False, mamba_proj_bias=True, mamba_dt_rank=5)),
    ("granitemoehybrid", dict(num_local_experts=0, mamba_conv_bias=False, mamba_proj_bias=True, mamba_n_groups=2)),
    ("nemotron_h", dict(moe_latent_size=32, mlp_bias=True, use_bias=True, use_conv_bias=False)),
    ("longcat_flash", dict(**BIAS, router_bias=True)),
    ("deepseek_v3", dict(**BIAS, q_lora_rank=None)),
    ("deepseek_v4", dict(mlp_bias=True)),
    ("glm_moe_dsa", dict(indexer_types=["full", "shared"])),
    ("gemma4_text", dict(**BIAS, attention_k_eq_v=True, num_global_key_value_heads=1, num_hidden_layers=12)),
    (
        "gemma4_text",
        dict(num_hidden_layers=8, num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=0),
    ),
    ("gemma4", dict(vision=dict(position_embedding_size=16, standardize=True, use_clipped_linears=True))),
    ("llama4_text", dict(interleave_moe_layer_step=2)),
    ("llava", dict(vision_feature_layer=[-1, -2], multimodal_projector_bias=False)),
    ("internvl", dict(vision=dict(**BIAS, use_qk_norm=True, norm_type="rms_norm", use_mean_pooling=False))),
]
# What published configs say in place of the keys that transformers 5 writes. None leaves a key out.
OLDER_KEYS = {
    "bloom": dict(hidden_size=None, n_embed=64, n_head=None, num_attention_heads=4),
    "nemotron_h": dict(layers_block_type=None, hybrid_override_pattern="ME*-"),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"]),
    "glm_moe_dsa": dict(mlp_layer_types=None, indexer_types=None),
    "glm4_moe_lite": dict(mlp_layer_types=None),
    "gemma4_text": dict(per_layer_config=None, global_head_dim=32),
    "deepseek_v4": dict(
        layer_types=None, mlp_layer_types=None, compress_rates=None, compress_ratios=[0, 4, 128], num_hash_layers=1
    ),
    "kimi_linear": dict(
        dict.fromkeys(["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"]),
        linear_attn_config=dict(full_attn_layers=[2], kda_layers=[1], head_dim=8, num_heads=4),
    ),
}
# From save_pretrained's names to the published ones.
NESTED = [(r"^vision_tower\.", "vision_tower.vision_model.")]
PUBLISHED = {
    **dict.fromkeys(["llava", "vipllava", "gemma3", "paligemma", "aya_vision"], NESTED),
    **dict.fromkeys(["llava_next", "llava_onevision"], [*NESTED, (r"^model\.image_newline", "image_newline")]),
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
    if model_type.endswith("t5"):
        auto = AutoModelForSeq2SeqLM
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
    if model_type.startswith("qwen3_5_moe"):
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
    cli("diff", folder / "save", folder / "theirs")
    (folder / "theirs/model.safetensors").unlink()
    cli("convert", folder / "save", folder / "ours", "--assets", folder / "theirs")
    assert_same(load_file(folder / "ours/model.safetensors"), published)
    assert_same(type(model).from_pretrained(folder / "ours").state_dict(), model.state_dict())
    cli("diff", folder / "save", folder / "ours")

    cli("convert", folder / "ours", folder / "back", "--to", "dcp")
    state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    dcp.load(state, checkpoint_id=folder / "back", no_dist=True)
    assert_same(state, model.state_dict())


def check_wholeness(cli, folder, published):
    """`verify` accepts the model, and names a tensor that is missing, one too many and one that is cut short."""
    cli("verify", folder)
    in_layers = sorted(name for name in published if ".1." in name and published[name].dim() > 1)
    in_layers = [name for name in in_layers if not name.endswith("_decay")]
    missing = in_layers[0]
    short = next((name for name in in_layers[1:] if re.search("experts|input_linear", name)), in_layers[-1])
    extra = missing.replace(".1.", ".1.surplus.", 1)
    changed = published | {extra: published[missing], short: published[short][:-1]}
    del changed[missing]
    save_file({name: it.contiguous().clone() for name, it in changed.items()}, folder / "model.safetensors")
    result = cli("verify", folder, status=1)
    for name in [missing, extra, short]:
        assert name in result.stdout + result.stderr


def check_older_keys(cli, folder, changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in changes}
    stated = {key: value for key, value in changes.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept | stated))
    cli("verify", folder)


def test_every_listed_type_is_built():
    files = [tomllib.loads(path.read_text()) for path in FILES.glob("*.toml")]
    listed = {model_type for file in files for model_type in file["model"]["types"]}
    # transformers builds Kimi K2 as DeepSeek-V3, and the two encoders are towers of other models here.
    assert listed - set(MODELS) == {"kimi_k2", "clip_vision_model", "siglip_vision_model"}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_training_save_becomes_the_published_form_and_back(cli, tmp_path, model_type):
    model = build(model_type)
    published = published_form(model_type, model, tmp_path / "theirs")
    check_both_ways(cli, tmp_path, model, published)
    if model_type in OLDER_KEYS:
        check_older_keys(cli, tmp_path / "ours", OLDER_KEYS[model_type])
    check_wholeness(cli, tmp_path / "ours", published)


@pytest.mark.parametrize("model_type", MODELS)
def test_the_published_form_loads_into_a_meta_model(tmp_path, model_type):
    truth = build(model_type)
    reslice.save(published_form(model_type, truth, tmp_path), tmp_path / "published.safetensors")
    with torch.device("meta"):
        model = type(truth)._from_config(truth.config, dtype=torch.bfloat16)
    reslice.load_into(model, tmp_path / "published.safetensors")
    assert_same(model.state_dict(), truth.state_dict())
    assert_same(dict(model.named_buffers()), dict(truth.named_buffers()))


@pytest.mark.parametrize(("model_type", "switches"), SWITCHES, ids=[model_type for model_type, _ in SWITCHES])
def test_the_switches_of_a_config_are_followed(cli, tmp_path, model_type, switches):
    model = build(model_type, **switches)
    published = published_form(model_type, model, tmp_path)
    save_file({name: it.contiguous().clone() for name, it in published.items()}, tmp_path / "model.safetensors")
    check_wholeness(cli, tmp_path, published)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "bloom", "minimax", "nemotron_h", "llava", "t5"])
def test_a_model_without_a_head_is_whole(cli, tmp_path, model_type):
    model = build(model_type)
    base = transformers.T5EncoderModel(model.config) if model_type == "t5" else model.base_model
    base.save_pretrained(tmp_path)
    cli("verify", tmp_path)


def test_a_head_with_values_of_its_own_is_kept_and_untied(cli, tmp_path):
    model = build("gemma3_text")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    check_both_ways(cli, tmp_path, model, published_form("gemma3_text", model, tmp_path / "theirs"))
    assert not transformers.AutoConfig.from_pretrained(tmp_path / "ours").tie_word_embeddings
