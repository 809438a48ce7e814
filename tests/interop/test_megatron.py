"""Megatron's and Meta's formats, held against megatron-core and transformers by the logits that they compute."""

import json
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

JOB = Path(__file__).with_name("megatron_job.py")
TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
MODEL_TYPES = ["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
# Eager mode spares each Megatron rank a compilation.
EAGER = {"TORCHDYNAMO_DISABLE": "1"}


def logits(folder, tokens=TOKENS):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model.eval()(tokens).logits


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


def test_a_published_model_comes_back_from_two_layouts(cli, tmp_path):
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    wide, deep, back = tmp_path / "tp3-pp2", tmp_path / "tp1-pp3", tmp_path / "back"
    tokens = ["--vocab-size", json.loads(Path(source, "config.json").read_text())["vocab_size"]]
    cli("reshard", source, wide, "--to", "megatron", "--rules", "hf-to-megatron", "--tp", 3, "--pp", 2, "--no-sync")
    cli("reshard", wide, deep, "--tp", 1, "--pp", 3, *tokens, "--no-sync")
    assert (len(list(wide.glob("release/*"))), len(list(deep.glob("release/*")))) == (6, 3)
    # Without --assets, the config too must come back through Megatron's `args`.
    cli("convert", deep, back, *tokens, "--no-sync")

    before, after = load_file(Path(source, "model.safetensors")), load_file(back / "model.safetensors")
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert tensor.dtype == after[name].dtype
        assert torch.equal(tensor.view(torch.uint8), after[name].view(torch.uint8)), name
    prompt = AutoTokenizer.from_pretrained(source)("The capital of France is", return_tensors="pt").input_ids
    assert torch.equal(logits(back, prompt), logits(source, prompt))


@pytest.fixture(scope="module")
def saves(run, cli, tmp_path_factory):
    """For each model: Megatron's `torch_dist` save and `logits.pt`, and reslice's export `hf`."""
    folder = tmp_path_factory.mktemp("megatron")
    run(sys.executable, JOB, "save", folder, env=EAGER)
    for name in MODEL_TYPES:
        cli("convert", folder / name / "torch_dist", folder / name / "hf")
    return folder


@pytest.fixture(scope="module")
def loaded(run, cli, saves):
    """The same folder, with the logits that Megatron computed from rank files that reslice wrote."""
    for case in (saves / name for name in MODEL_TYPES):
        from_hf = ["--rules", "hf-to-megatron-local", "--tp", 2, "--pp", 1]
        cli("reshard", case / "hf", case / "tp2-pp1", "--to", "megatron", *from_hf)
        cli("reshard", case / "torch_dist", case / "tp1-pp2", "--to", "megatron", "--tp", 1, "--pp", 2)
    run(sys.executable, JOB, "load", saves, env=EAGER)
    return saves


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_a_torch_dist_save_exports_with_megatrons_logits(saves, name):
    assert json.loads((saves / name / "hf/config.json").read_text())["model_type"] == name
    assert_close(logits(saves / name / "hf"), torch.load(saves / name / "logits.pt"))


@pytest.mark.parametrize("layout", ["tp2-pp1", "tp1-pp2"])
@pytest.mark.parametrize("name", MODEL_TYPES)
def test_megatron_loads_written_ranks_strictly(loaded, name, layout):
    expected = torch.load(loaded / name / "logits.pt")
    assert_close(torch.load(loaded / name / f"{layout}.pt")[..., : expected.shape[-1]], expected)


def test_the_config_of_a_meta_release_gives_metas_logits(cli, corpus, tmp_path):
    """The reference is Meta's architecture, written out here with its rotation of neighbouring rows."""
    release = corpus / "megatron/meta-llama3-mp2/input"
    cli("convert", release, tmp_path / "whole.safetensors")
    cli("convert", release, tmp_path / "hf")
    params = json.loads((release / "params.json").read_text())
    weights = {name: tensor.float() for name, tensor in load_file(tmp_path / "whole.safetensors").items()}
    size = params["dim"] // params["n_heads"]
    angles = torch.outer(torch.arange(TOKENS.shape[1]), params["rope_theta"] ** -(torch.arange(0, size, 2) / size))

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], params["norm_eps"])

    def rotate(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    x = weights["tok_embeddings.weight"][TOKENS]
    for layer in (f"layers.{n}" for n in range(params["n_layers"])):
        h = norm(f"{layer}.attention_norm", x)
        q, k, v = (linear(f"{layer}.attention.w{it}", h).unflatten(-1, (-1, size)).transpose(1, 2) for it in "qkv")
        h = torch.nn.functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(f"{layer}.attention.wo", h.transpose(1, 2).flatten(2))
        h = norm(f"{layer}.ffn_norm", x)
        h = torch.nn.functional.silu(linear(f"{layer}.feed_forward.w1", h)) * linear(f"{layer}.feed_forward.w3", h)
        x = x + linear(f"{layer}.feed_forward.w2", h)
    assert_close(logits(tmp_path / "hf"), linear("output", norm("norm", x)))


def test_torch_resumes_the_optimizer_of_a_resharded_colossalai_save(cli, corpus, tmp_path):
    case = corpus / "colossalai/1d-tp2-pp2-fused"
    cli("reshard", case / "input", tmp_path / "out", "--tp", 3, "--pp", 1, "--rules", case / "rules.toml")
    content = torch.load(tmp_path / "out/epoch3-tp2-pp0.pt", weights_only=True)
    parameters = [torch.nn.Parameter(tensor) for tensor in content["model"].values()]
    optimizer = torch.optim.Adam(parameters)
    optimizer.load_state_dict(content["optimizer"])
    steps = {int(optimizer.state[parameter]["step"]) for parameter in parameters}
    for parameter in parameters:
        assert optimizer.state[parameter]["exp_avg"].shape == parameter.shape
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert {int(optimizer.state[parameter]["step"]) for parameter in parameters} == {steps.pop() + 1}
