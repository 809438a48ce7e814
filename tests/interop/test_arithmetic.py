"""transformers judges averages, and FP8 in both directions."""

import json
from types import SimpleNamespace

import pytest
import test_models
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from test_models import assert_same, build
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

# Most matrices then divide into blocks of 128 x 128.
WIDE = dict(
    hidden_size=128,
    intermediate_size=256,
    head_dim=64,
    num_attention_heads=2,
    num_key_value_heads=2,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=128,
    num_experts=4,
    num_local_experts=4,
    n_routed_experts=4,
    q_lora_rank=128,
)
FP8_TYPES = ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "qwen3_next", "qwen3_5_moe_text", "gpt_neox", "qwen2_5_vl"]
FP8_TYPES += ["t5", "granitemoe", "gemma4_text", "kimi_k25"]


def build_wide(monkeypatch, model_type):
    monkeypatch.setattr(test_models, "TEXT", test_models.TEXT | WIDE)
    changes = {
        "deepseek_v3": dict(num_key_value_heads=2),
        "t5": dict(d_model=128, d_kv=32, d_ff=256),
        "kimi_k25": dict(text=dict(model_type="deepseek_v3", head_dim=8)),
    }
    return build(model_type, **changes.get(model_type, {}))


def modules_that_take_scales(model, folder):
    """Those that transformers runs in FP8 on a GPU, by the folder's config."""
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    with torch.device("meta"):
        empty = type(model)(model.config)
    FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**stated))._process_model_before_weight_loading(empty)
    return {name for name, module in empty.named_modules() if isinstance(module, FP8Linear | FP8Experts)}


def check_fp8(cli, folder, model):
    dcp.save(model.state_dict(), checkpoint_id=folder / "save", no_dist=True)
    model.config.save_pretrained(folder / "save")
    if model.config.model_type.startswith("qwen3_5_moe"):
        # It writes each expert's own matrices, as the FP8 releases have them.
        model.save_pretrained(folder / "plain")
    else:
        cli("convert", folder / "save", folder / "plain")
    cli("convert", folder / "save", folder / "fp8", "--dtype", "fp8")
    plain, ours = (load_file(folder / name / "model.safetensors") for name in ["plain", "fp8"])
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config()))
    theirs = plain | quantizer.convert({name: it for name, it in plain.items() if f"{name}_scale_inv" in ours})
    assert {name: it.dtype for name, it in ours.items()} == {name: it.dtype for name, it in theirs.items()}
    assert_same(*({name: it.flatten().view(torch.uint8) for name, it in side.items()} for side in [ours, theirs]))

    loaded, report = type(model).from_pretrained(folder / "fp8", output_loading_info=True)
    assert not any(report.values()), report
    state = loaded.state_dict()
    changed = {name for name, it in model.state_dict().items() if not torch.equal(it, state[name])}
    assert {name.rsplit(".", 1)[0] for name in changed} == modules_that_take_scales(model, folder / "fp8")
    assert not [name for name in changed if "embed" in name or "lm_head" in name or ".gate." in name]
    torch.testing.assert_close(state, model.state_dict(), rtol=0.07, atol=0.002)

    cli("convert", folder / "fp8", folder / "back", "--dtype", "bf16", "--keep-dtype", "*.gate.weight")
    assert_same(type(model).from_pretrained(folder / "back").state_dict(), state)


@pytest.mark.parametrize("model_type", FP8_TYPES)
def test_fp8_has_the_bits_of_transformers_both_ways(cli, tmp_path, monkeypatch, model_type):
    check_fp8(cli, tmp_path, build_wide(monkeypatch, model_type))


def test_saves_in_two_forms_are_averaged_and_stay_tied(cli, tmp_path):
    model = build("qwen3_moe", tie_word_embeddings=True)
    states = []
    for step in range(3):
        for weight in model.parameters():
            weight.data.add_(torch.randn(weight.shape) * 0.1)
        states.append({name: it.clone() for name, it in model.state_dict().items()})
        if step == 1:
            model.save_pretrained(tmp_path / "run/checkpoint-1")
        else:
            dcp.save(states[-1], checkpoint_id=tmp_path / f"run/checkpoint-{step}", no_dist=True)
    cli("average", tmp_path / "run", "--last", 3, "--weights", "1,2,5", "-o", tmp_path / "soup")

    a, b, c = ({name: it.double() for name, it in state.items()} for state in states)
    mean = {name: ((a[name] + 2 * b[name] + 5 * c[name]) / 8).bfloat16() for name in a}
    assert_same(type(model).from_pretrained(tmp_path / "soup").state_dict(), mean)
    assert "lm_head.weight" not in load_file(tmp_path / "soup/model.safetensors")
