"""llama.cpp runs the GGUF files that reslice writes, and must give the tokens and the logits of transformers.

Logits are compared because a model whose q and k rows are in the wrong order still answers sensibly.
"""

import json
import shutil
import subprocess

import gguf
import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from conftest import PEERS
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

LLAMA_CPP = PEERS / "llama/bin"
TEXT = "In 1969, it's   said that 12345 (people) WE'LL watch\n\nनमस्ते.<tool> The end"
ROWS = 400
# Of the largest logit.
TOLERANCE = {"fp32": 3e-3, "fp16": 5e-3, "bf16": 2e-2, "q8_0": 8e-2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
QWEN3_MOE = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"head_dim": 32},
    "mixtral": {"num_local_experts": 11},
    "qwen2": {},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": QWEN3_MOE,
}


def by_regex(regex):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), as_bytes])


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
LLAMA3 = by_regex(TikTokenConverter().pattern)
SPLITTINGS = {
    "gpt-2": GPT2,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]),
    "llama-bpe": LLAMA3,
    "smaug-bpe": LLAMA3,
    "qwen2": by_regex(tokenization_qwen2.PRETOKENIZE_REGEX),
    "qwen35": by_regex(tokenization_qwen3_5.PRETOKENIZE_REGEX),
}


def make_tokenizer(name):
    """Its merges are learnt without any splitting, so that each rule gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=ROWS - 10, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT, *TEXT.split(), "12345", "12345", "123"], trainer)
    saved = json.loads(tokenizer.to_str())
    # No merge leads to this word, so only `ignore_merges` finds it.
    saved["model"]["vocab"].setdefault("Ġsaid", len(saved["model"]["vocab"]))
    saved["model"]["merges"] = [pair for pair in saved["model"]["merges"] if "".join(pair) != "Ġsaid"]
    saved["model"]["ignore_merges"] = name == "llama-bpe"
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.pre_tokenizer = SPLITTINGS[name]
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if name == "llama-bpe":
        start = [("<|start|>", tokenizer.token_to_id("<|start|>"))]
        template = processors.TemplateProcessing(single="<|start|> $A", special_tokens=start)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def save(folder, model_type, splitting="smollm", dtype=torch.float32, **other_sizes):
    """A small random model in `folder`. Returns it in fp32, and the ids of the text."""
    sizes = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256} | other_sizes
    config = transformers.AutoConfig.for_model(model_type, **sizes, **MODELS[model_type])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Wide enough for attention to matter, and norms and biases are no longer all alike.
    for weight in model.parameters():
        weight.add_(torch.randn(weight.shape) * 0.1).copy_(weight.to(dtype))
    model.save_pretrained(folder, state_dict={name: weight.to(dtype) for name, weight in model.named_parameters()})
    tokenizer = make_tokenizer(splitting)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template="{{ 1 }}"
    )
    wrapped.save_pretrained(folder)
    return model, tokenizer.encode(TEXT).ids


@pytest.fixture
def judge(tmp_path):
    def judge(file, model, ids, dtype="fp32"):
        seen = tmp_path / "seen"
        shutil.rmtree(seen, ignore_errors=True)
        flags = ["--save-logits", "--logits-output-dir", seen, "--threads", "1", "--ctx-size", "256"]
        # It prints each token, and some are parts of a character.
        command = [LLAMA_CPP / "llama-debug", "--model", file, "--prompt", TEXT, *flags]
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=60, check=False)
        assert result.returncode == 0, result.stderr[-3000:]
        outputs = {"tokens" in path.name: path for path in seen.glob("*.bin")}
        expected = model(torch.tensor([ids])).logits[0, -1].numpy()
        assert np.fromfile(outputs[True], np.int32).tolist() == ids
        error = np.abs(np.fromfile(outputs[False], np.float32) - expected).max() / np.abs(expected).max()
        assert error <= TOLERANCE[dtype]

    return judge


@pytest.mark.parametrize("model_type", MODELS)
def test_llama_cpp_runs_each_model_from_a_training_save(cli, judge, tmp_path, model_type):
    folder, file = tmp_path / "model", tmp_path / "m.gguf"
    model, ids = save(folder, model_type)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "save", no_dist=True)
    cli("convert", tmp_path / "save", file, "--assets", folder)
    judge(file, model, ids)
    cli("diff", file, folder)
    cli("verify", file)

    # The way back needs a config only for Llama 3's rope.
    cli("convert", file, tmp_path / "back", *(["--assets", folder] if model_type == "llama" else []))
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert torch.equal(back(torch.tensor([ids])).logits, model(torch.tensor([ids])).logits)


def test_the_text_tells_the_splitting_rules_apart():
    assert len({tuple(make_tokenizer(name).encode(TEXT, add_special_tokens=False).ids) for name in SPLITTINGS}) == 6


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_llama_cpp_splits_a_text_as_the_tokenizer_does(cli, run, tmp_path, splitting):
    save(tmp_path / "model", "qwen2", splitting)
    # Unlike llama-debug, llama-tokenize looks for special tokens.
    text = TEXT + "<|end|>"
    ids = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json")).encode(text).ids
    cli("convert", tmp_path / "model", tmp_path / "m.gguf")
    found = run(LLAMA_CPP / "llama-tokenize", "--model", tmp_path / "m.gguf", "--prompt", text, "--ids")
    assert json.loads(found.stdout) == ids
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.ggml.pre"].contents() == splitting
    assert fields["tokenizer.chat_template"].contents() == "{{ 1 }}"
    kinds = dict(zip(*(fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type")), strict=True))
    assert [kinds[token] for token in ("a", "<|end|>", "<tool>", f"[PAD{ROWS - 1}]")] == [1, 3, 4, 5]
    assert fields["tokenizer.ggml.eos_token_id"].contents() == ids[-1]


@pytest.mark.parametrize(("dtype", "file_type"), [("fp16", 1), ("bf16", 32), ("q8_0", 7)])
def test_each_dtype_has_the_bytes_of_the_reference(cli, judge, tmp_path, dtype, file_type):
    model, ids = save(tmp_path / "model", "mixtral")
    for name in ("fp32", dtype):
        cli("convert", tmp_path / "model", tmp_path / f"{name}.gguf", "--dtype", name)
    exact, ours = (gguf.GGUFReader(tmp_path / f"{name}.gguf") for name in ("fp32", dtype))
    assert ours.fields["general.file_type"].contents() == file_type
    for source, tensor in zip(exact.tensors, ours.tensors, strict=True):
        kind = dtype.upper().replace("FP", "F")
        if source.data.ndim == 1 or "ffn_gate_inp" in source.name:
            kind = "F32"
        elif kind == "Q8_0" and source.data.shape[-1] % 32:
            kind = "F16"
        assert tensor.tensor_type.name == kind, tensor.name
        assert tensor.data.tobytes() == gguf.quantize(source.data, tensor.tensor_type).tobytes(), tensor.name
    judge(tmp_path / f"{dtype}.gguf", model, ids, dtype)


@pytest.mark.parametrize("dtype", ["fp32", "q8_0"])
def test_an_adapter_is_merged_on_the_way(cli, judge, tmp_path, dtype):
    base, ids = save(tmp_path / "base", "llama", dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.requires_grad_(False).eval().save_pretrained(tmp_path / "adapter")
    cli(
        "convert",
        tmp_path / "adapter",
        tmp_path / "m.gguf",
        "--merge-lora",
        "--base",
        tmp_path / "base",
        "--dtype",
        dtype,
    )
    judge(tmp_path / "m.gguf", model, ids, dtype)


def test_a_megatron_save_is_joined_and_cropped(cli, judge, tmp_path):
    folder, file = tmp_path / "model", tmp_path / "m.gguf"
    model, ids = save(folder, "qwen3")
    cli("reshard", folder, tmp_path / "save", "--to", "megatron", "--tp", 2, "--pp", 2)
    cli("convert", tmp_path / "save", file, "--assets", folder, "--vocab-size", ROWS)
    judge(file, model, ids)


def test_fp8_is_dequantized_on_the_way(cli, tmp_path):
    # FP8 takes only matrices that divide into blocks of 128 x 128.
    save(tmp_path / "model", "llama", hidden_size=128, intermediate_size=128)
    cli("convert", tmp_path / "model", tmp_path / "fp8", "--dtype", "fp8")
    assert "--dtype" in cli("convert", tmp_path / "fp8", tmp_path / "m.gguf", status=2).stderr
    cli("convert", tmp_path / "fp8", tmp_path / "fp32", "--dtype", "fp32")
    for source in ("fp8", "fp32"):
        cli("convert", tmp_path / source, tmp_path / f"{source}.gguf", "--dtype", "q8_0")
    assert (tmp_path / "fp8.gguf").read_bytes() == (tmp_path / "fp32.gguf").read_bytes()


def test_llama_quantize_takes_the_file(cli, run, tmp_path):
    save(tmp_path / "model", "qwen3", dtype=torch.bfloat16)
    cli("convert", tmp_path / "model", tmp_path / "m.gguf")
    run(LLAMA_CPP / "llama-quantize", tmp_path / "m.gguf", tmp_path / "small.gguf", "q4_k_m", 1)
    listed = json.loads(cli("inspect", tmp_path / "small.gguf", "--json").stdout)["tensors"]
    expected = gguf.GGUFReader(tmp_path / "small.gguf").tensors
    assert [(it["name"], it["shape"], it["bytes"]) for it in listed] == [
        (it.name, it.shape.tolist()[::-1], it.n_bytes) for it in expected
    ]
