"""Writes `quantized/`: tiny models in block FP8 and in MXFP4, and the bf16 weights that transformers makes of them."""

import hashlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

CASE = Path(__file__).parent / "quantized"
SMALL = dict(vocab_size=16, num_hidden_layers=1, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def to_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    return Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config())).convert({name: weight})


def to_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    groups = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(115, 130, groups, dtype=torch.uint8),
    }


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}


def digest(tensor):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return f"BF16 {json.dumps(list(tensor.shape), separators=(',', ':'))} {hashlib.sha256(data).hexdigest()[:16]}"


def write(name, config, quantize, stated, loading):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    folder = CASE / "input" / name
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {new: it for old, weight in saved(model).items() for new, it in quantize(old, weight).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text = json.dumps(model.config.to_diff_dict() | {"quantization_config": stated}, indent=2, sort_keys=True)
    (folder / "config.json").write_text(text + "\n")
    loaded = type(model).from_pretrained(folder, dtype=torch.bfloat16, quantization_config=loading)
    model.load_state_dict(loaded.state_dict())
    digests = {key: digest(tensor) for key, tensor in saved(model).items()}
    (CASE / f"{name}.json").write_text(json.dumps(digests, indent=1) + "\n")


torch.manual_seed(0)
write(
    "fp8",
    AutoConfig.for_model("llama", **SMALL, hidden_size=128, intermediate_size=256, num_attention_heads=2),
    to_fp8,
    dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]),
    FineGrainedFP8Config(dequantize=True),
)
SIZES = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
write(
    "mxfp4",
    AutoConfig.for_model("gpt_oss", **SMALL, **SIZES, num_local_experts=3, num_experts_per_tok=2),
    to_mxfp4,
    dict(quant_method="mxfp4"),
    Mxfp4Config(dequantize=True),
)
