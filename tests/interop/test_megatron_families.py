"""Real Megatron Core gives transformers' logits from reslice's files, and its saves export to equal weights."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

JOB = Path(__file__).with_name("megatron_families_job.py")
TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
SIZES = {"vocab_size": 30, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 12, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 20, "kv_lora_rank": 24, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 16, "v_head_dim": 12, "rms_norm_eps": 1e-6}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
SHARED = {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
FAMILIES = {
    "deepseek_v3": ROUTED | LATENT,
    "glm4_moe": ROUTED | {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4, "rope_parameters": PLAIN_ROPE},
    "qwen3_next": DELTA | SHARED,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
}


def random_model(name):
    torch.manual_seed(0)
    config = CONFIG_MAPPING[name](**SIZES | FAMILIES[name])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for key, tensor in model.state_dict().items():
        # Multiples of 1/1024, to which adding 1 is exact.
        values = (0.2 * torch.randn(tensor.shape) * 1024).round() / 1024 + 0.0
        tensor.copy_(values + ("norm" in key))
    return model.eval()


@pytest.fixture(scope="module")
def cases(run, cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in FAMILIES:
        case = folder / name
        model = random_model(name)
        model.save_pretrained(case / "saved", save_original_format=False)
        with torch.no_grad():
            torch.save(model(TOKENS, use_cache=False).logits, case / "logits.pt")
        cli("convert", case / "saved", case / "hf", "--no-sync")
        local = ["--rules", "hf-to-megatron-local", "--no-sync"]
        cli("reshard", case / "hf", case / "tp2-pp1", "--to", "megatron", "--tp", 2, "--pp", 1, *local)
        cli("convert", case / "hf", case / "torch_dist", "--to", "torch_dist", *local)
        cli("reshard", case / "torch_dist", case / "tp1-pp2", "--to", "megatron", "--tp", 1, "--pp", 2, "--no-sync")
    run(sys.executable, JOB, folder, env={"TORCHDYNAMO_DISABLE": "1"})
    return folder


@pytest.fixture(params=FAMILIES)
def case(cases, request):
    error = cases / request.param / "error.txt"
    assert not error.exists(), error.read_text()
    return cases / request.param


@pytest.mark.parametrize("source", ["tp2-pp1", "tp1-pp2", "torch_dist-tp1", "torch_dist-tp2"])
def test_megatron_gives_transformers_logits(case, source):
    expected = torch.load(case / "logits.pt")
    found = torch.load(case / f"{source}.pt")[..., : expected.shape[-1]]
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("save", ["real-torch_dist", "real-singleton", "real-ranks"])
def test_a_real_save_exports_to_equal_weights(cli, case, save):
    back = case / f"{save}-hf"
    cli("convert", case / save, back, "--assets", case / "hf", "--vocab-size", SIZES["vocab_size"], "--no-sync")
    before = load_file(case / "hf/model.safetensors")
    after = load_file(back / "model.safetensors")
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert torch.equal(tensor, after[name]), name
