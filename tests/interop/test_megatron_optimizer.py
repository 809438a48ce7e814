"""Megatron-LM's real `load_checkpoint` resumes with its optimizer, after a reshard and after a handover.

Every job is compared, bit for bit, with what the job that saved the run held in memory.
"""

import argparse
import json
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from megatron_launch import MODEL, TOKENS, UNTIED, job, loading, sizes
from torch.distributed.checkpoint.state_dict import get_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DENSE = f"{MODEL} --num-layers 2 --fp16"
MOE = f"{MODEL} --num-layers 2 --bf16 {UNTIED} --num-experts 4"
LLAMA = f"{MODEL} --num-layers 2 --bf16 {UNTIED}"
# The model of the corpus's Trainer runs.
TRAINERS = f"{MODEL} --num-layers 1 --bf16 --hidden-size 8 --ffn-hidden-size 11 --num-attention-heads 2 --vocab-size 12"
DISTRIBUTED = "--use-distributed-optimizer"
RANK_FILES = f"{DISTRIBUTED} --ckpt-format torch"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 500"
EP2 = "--expert-model-parallel-size 2"
OTHER_RUN = "--adam-beta1 0.5 --adam-eps 1e-4 --initial-loss-scale 64"


class Save(NamedTuple):
    ranks: int
    flags: str
    is_trial: bool = False


SAVES = {
    "dense": Save(2, f"{DENSE} {sizes(1, 2)} {RANK_FILES} {BUCKETS} --initial-loss-scale 4"),
    "moe": Save(2, f"{MOE} {EP2} {DISTRIBUTED}"),
    "llama": Save(2, f"{LLAMA} {sizes(2, 1)} {DISTRIBUTED} {BUCKETS}"),
    "spoilt": Save(
        1, f"{LLAMA} {DISTRIBUTED} --dist-ckpt-optim-fully-reshardable --hidden-size 12 --kv-channels 4 {BUCKETS}"
    ),
    "dense-trial": Save(2, f"{DENSE} {DISTRIBUTED} {BUCKETS} {OTHER_RUN}", is_trial=True),
    "moe-trial": Save(2, f"{MOE} {EP2} --ckpt-format torch {OTHER_RUN}", is_trial=True),
    "llama-trial": Save(2, f"{LLAMA} {sizes(1, 2)} {RANK_FILES} {BUCKETS} {OTHER_RUN}", is_trial=True),
    "trainers-trial": Save(1, f"{TRAINERS} {DISTRIBUTED}", is_trial=True),
}
# The source, the new job's ranks and model, and reslice's options. The job's other flags are those that reslice prints.
RESHARDS = {
    "dense-tp2": ("dense", 2, DENSE, "--tp 2 --pp 1"),
    "dense-torch-dist": ("dense", 2, f"{DENSE} {sizes(2, 1)}", "--to torch_dist"),
    "moe-pp2": ("moe", 2, MOE, "--to megatron --pp 2"),
    "moe-tp2-ep2": ("moe", 2, MOE, "--to megatron --tp 2 --ep 2 --expert-tensor-parallel-size 1"),
    "moe-torch-dist": ("moe", 2, MOE, "--to torch_dist"),
    "moe-torch-dist-ep1": ("moe", 2, MOE, "--to torch_dist --ep 1"),
}
# The source, and the template, whose job then resumes.
HANDOVERS = {
    "dense-handed": ("dense", "dense-trial"),
    "moe-handed": ("moe", "moe-trial"),
    "torch-handed": ("torch-run", "llama-trial"),
}
ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.01}
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def groups_of(model):
    """In the other order than Megatron's."""
    matrices, norms = ([it for it in model.parameters() if (it.ndim == 1) == is_norm] for is_norm in (False, True))
    return [{"params": norms, "weight_decay": 0.0}, {"params": matrices}]


def torch_job(steps):
    """A Llama of transformers with the sizes of LLAMA and 30 tokens, its optimizer and its scheduler."""
    config = transformers.LlamaConfig(**SHAPE, vocab_size=30, rms_norm_eps=1e-5)
    config.initializer_range = 0.3
    torch.manual_seed(steps)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(groups_of(model), **ADAM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    for _ in range(steps):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer, scheduler


def as_megatron_holds(model, optimizer):
    """The masters and moments of that job under Megatron's names, for the 30 tokens."""
    tensors = {}
    for key in ("master", "exp_avg", "exp_avg_sq"):
        own = {name: optimizer.state[it].get(key, it.detach()) for name, it in model.named_parameters()}
        whole = {"embedding.word_embeddings": own["model.embed_tokens.weight"], "output_layer": own["lm_head.weight"]}
        whole["decoder.final_layernorm"] = own["model.norm.weight"]
        for number in range(2):
            layer = {name.split(".")[-2]: it for name, it in own.items() if f".{number}." in name}
            by_group = [layer[f"{part}_proj"].view(2, -1, 16) for part in "qkv"]
            parts = {
                "input_layernorm": layer["input_layernorm"],
                "self_attention.linear_qkv": torch.cat(by_group, 1).view(-1, 16),
                "self_attention.linear_proj": layer["o_proj"],
                "pre_mlp_layernorm": layer["post_attention_layernorm"],
                "mlp.linear_fc1": torch.cat([layer["gate_proj"], layer["up_proj"]]),
                "mlp.linear_fc2": layer["down_proj"],
            }
            whole |= {f"decoder.layers.{number}.{name}": it for name, it in parts.items()}
        tensors |= {f"{name}.weight.{key}": it for name, it in whole.items()}
    return tensors


@pytest.fixture(scope="module")
def saved(megatron, tmp_path_factory):
    """A folder with each save NAME, and what its job held in NAME.pt. No save has a config.json."""
    folder = tmp_path_factory.mktemp("megatron-optimizer")
    jobs = []
    for name, it in SAVES.items():
        saving = job(folder, name, it.ranks, it.flags, ["--save", folder / name, "--save-interval", 10])
        jobs.append(saving | {"is_trial": it.is_trial, "has_logits": False})
    megatron(jobs)
    model, optimizer, scheduler = torch_job(steps=4)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict(), "step": 4}
    dcp.save(state, checkpoint_id=folder / "torch-run")
    return folder


@pytest.fixture(scope="module")
def loaded(megatron, cli, saved):
    """The same folder, with what each job held after it had loaded reslice's output, and the report in NAME.json."""
    jobs = []
    for name, (source, ranks, model, options) in RESHARDS.items():
        report = json.loads(cli("reshard", saved / source, saved / name, "--json", *options.split()).stdout)
        jobs.append(loading(saved, name, ranks, model, report["job_flags"]) | {"has_logits": False})
    for name, (source, template) in HANDOVERS.items():
        report = cli("reshard", saved / source, saved / name, "--like", saved / template, "--json").stdout
        (saved / f"{name}.json").write_text(report)
        resuming = loading(saved, name, SAVES[template].ranks, SAVES[template].flags)
        jobs.append(resuming | {"has_logits": source == "torch-run"})
    megatron(jobs)
    return saved


def assert_equal(found, expected):
    """Rows that only one side has are the padding of the vocabulary."""
    for key, tensor in expected.items():
        assert torch.equal(found[key][: len(tensor)], tensor[: len(found[key])]), key


@pytest.mark.parametrize("name", [*RESHARDS, "dense-handed", "moe-handed"])
def test_megatron_resumes_its_own_run(loaded, name):
    source = (RESHARDS | HANDOVERS)[name][0]
    found, expected = torch.load(loaded / f"{name}.pt"), torch.load(loaded / f"{source}.pt")
    assert found["iteration"] == 20
    assert found["tensors"].keys() == expected["tensors"].keys()
    assert len(found["tensors"]) == 4 * len(found["settings"])
    assert_equal(found["tensors"], expected["tensors"])
    assert found["settings"] == expected["settings"]
    assert found["counters"] == expected["counters"]


def test_megatron_resumes_a_run_of_transformers(loaded):
    found = torch.load(loaded / "torch-handed.pt")
    model, optimizer, _ = torch_job(steps=4)
    expected = as_megatron_holds(model, optimizer)
    assert len(found["tensors"]) == len(expected) // 3 * 4
    assert_equal(found["tensors"], expected)
    assert not found["tensors"]["output_layer.weight.exp_avg"][30:].any()
    assert (found["iteration"], found["counters"]["samples"], found["counters"]["scheduler"]) == (4, 32, 32)
    assert {(it["step"], it["betas"], it["eps"]) for it in found["settings"].values()} == {(4, (0.8, 0.95), 1e-6)}
    logits = model(TOKENS).logits
    assert (found["logits"][..., :30] - logits).abs().max() < 0.05 * logits.abs().max()
    losses = json.loads((loaded / "torch-handed.json").read_text())["losses"]
    assert {"scheduler", "random_state"} <= {it["kind"] for it in losses}


def test_a_torch_job_resumes_a_run_of_megatron(saved, cli, tmp_path):
    parts = dict(zip(("model", "optimizer", "lr_scheduler"), torch_job(steps=1), strict=True))
    torch.save({key: it.state_dict() for key, it in parts.items()} | {"step": 1}, tmp_path / "trial.pt")
    cli("reshard", saved / "llama", tmp_path / "new.pt", "--like", tmp_path / "trial.pt")
    state = torch.load(tmp_path / "new.pt")
    for key, part in parts.items():
        part.load_state_dict(state[key])

    expected = torch.load(saved / "llama.pt")
    assert_equal(expected["tensors"], as_megatron_holds(parts["model"], parts["optimizer"]))
    assert (state["step"], parts["lr_scheduler"].last_epoch) == (20, 20)
    names = ("decoder.final_layernorm.weight", "output_layer.weight")
    for group, name in zip(parts["optimizer"].param_groups, names, strict=True):
        step = float(parts["optimizer"].state[group["params"][0]]["step"])
        assert {key: (group | {"step": step})[key] for key in expected["settings"][name]} == expected["settings"][name]


def test_a_run_of_deepspeed_comes_back_through_megatron(saved, cli, corpus, tmp_path):
    zero = corpus / "zero/trainer-stage3-w2/input"
    cli("reshard", zero, tmp_path / "megatron", "--like", saved / "trainers-trial")
    for name, template in ("zero", zero), ("fsdp", corpus / "trainers/trainer-fsdp/input"):
        cli("reshard", zero, tmp_path / f"{name}-direct", "--like", template)
        cli("reshard", tmp_path / "megatron", tmp_path / name, "--like", template)
        cli("diff", tmp_path / f"{name}-direct", tmp_path / name, "--state", "all")


def test_experts_come_back_through_a_job_that_fuses_them(saved, cli, tmp_path):
    config = transformers.MixtralConfig(**SHAPE, vocab_size=32, num_local_experts=4, num_experts_per_tok=4)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    optimizer = torch.optim.AdamW(groups_of(model))
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": 1}, checkpoint_id=tmp_path / "trial")
    cli("reshard", saved / "moe", tmp_path / "fused", "--like", tmp_path / "trial")
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=tmp_path / "fused")

    expected = torch.load(saved / "moe.pt")["tensors"]
    moment = moments["state"]["model.layers.1.mlp.experts.gate_up_proj"]["exp_avg"][3]
    assert torch.equal(moment, expected["decoder.layers.1.mlp.experts.local_experts.3.linear_fc1.weight.exp_avg"])
    cli("reshard", tmp_path / "fused", tmp_path / "back", "--like", saved / "moe", "--allow", "missing")
    cli("diff", saved / "moe", tmp_path / "back", "--state", "all")


def test_state_that_megatron_saved_wrongly_is_refused(saved, cli, tmp_path):
    refusal = cli("convert", saved / "spoilt", tmp_path / "o.safetensors", "--state", "all", status=2).stderr
    assert "saves fully_reshardable wrongly" in refusal
    cli("reshard", saved / "spoilt", tmp_path / "out", "--like", saved / "llama-trial", status=2)
    cli("convert", saved / "spoilt", tmp_path / "o.safetensors")


def test_the_optimizer_of_fsdp_dtensor_is_refused(saved, cli, tmp_path):
    """A stand-in with that format's keys, since Megatron-FSDP needs a GPU."""
    name, weight = "module.decoder.layers.0.mlp.linear_fc2.weight", torch.ones(16, 24)
    optimizer = {"state": {name: {"exp_avg": weight, "exp_avg_sq": weight}}}
    args = argparse.Namespace(ckpt_format="fsdp_dtensor", tensor_model_parallel_size=1)
    state = {"model": {name: weight}, "optimizer": optimizer, "args": args, "checkpoint_version": 3.0, "iteration": 2}
    dcp.save(state, checkpoint_id=tmp_path / "fsdp")
    for source, template in (tmp_path / "fsdp", saved / "llama"), (saved / "llama", tmp_path / "fsdp"):
        assert "fsdp_dtensor" in cli("reshard", source, tmp_path / "out", "--like", template, status=2).stderr
