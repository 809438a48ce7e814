"""Megatron-LM's real `load_checkpoint` judges what reslice writes.

It passes over tensors and virtual stages that it does not find, so each job is compared with the one that saved. A job
is built from flags that are typed here, or from those that reslice prints, and never from the written `args` alone.
"""

import json
from typing import NamedTuple

import pytest
import torch
import transformers
from megatron_launch import MODEL, TOKENS, UNTIED, job, loading, sizes

STATE = (".exp_avg", ".exp_avg_sq", ".master")
COUNTED = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"


class Source(NamedTuple):
    model: str
    tp: int
    pp: int
    stages: str = ""
    saving: str = "--ckpt-format torch"


class Reshard(NamedTuple):
    source: str
    tp: int
    pp: int
    # Megatron's pipeline flags for the new job and for reslice. Without them the job keeps the source's.
    stages: str | None = None


SOURCES = {
    "virtual": Source("--num-layers 12", 1, 2, "--num-layers-per-virtual-pipeline-stage 2"),
    "uneven": Source(f"--num-layers 5 {UNTIED} --bf16", 1, 2, "--decoder-first-pipeline-num-layers 1"),
    "counted": Source(f"--num-layers 6 {UNTIED}", 1, 2, f"{COUNTED} --num-virtual-stages-per-pipeline-rank 2"),
    "layout": Source(f"--num-layers 4 {UNTIED} --num-experts 2", 1, 2, "--pipeline-model-parallel-layout Et|t*2|t|L"),
    "mtp": Source(f"--num-layers 2 {UNTIED} --mtp-num-layers 1", 1, 1),
    "dist": Source(
        f"--num-layers 4 {UNTIED} --qk-layernorm --use-rope-scaling --rope-scaling-factor 32 --norm-epsilon 1e-3",
        1,
        2,
        "--num-layers-per-virtual-pipeline-stage 1",
        "--ckpt-format torch_dist --verify-integrity --no-save-optim --no-save-rng",
    ),
}
RESHARDS = {
    "virtual-stages-kept": Reshard("virtual", 1, 3),
    "uneven-stages-kept": Reshard("uneven", 1, 3),
    "counted-ends-kept": Reshard("counted", 2, 2),
    "layout-kept": Reshard("layout", 1, 4),
    "layout-chosen": Reshard("virtual", 1, 2, "--pipeline-model-parallel-layout E|(t*5|)*2,ttL"),
    "last-stage-chosen": Reshard(
        "counted", 1, 2, "--decoder-last-pipeline-num-layers 2 --num-virtual-stages-per-pipeline-rank 2"
    ),
    "mtp-on-its-own-stage": Reshard("mtp", 1, 2, "--pipeline-model-parallel-layout Ett|mL"),
    "torch-dist-kept": Reshard("dist", 1, 2),
}
SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8, "rms_norm_eps": 1e-3}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
HF_MODELS = {
    "attention-biases": ("Llama", {"attention_bias": True}),
    "mlp-biases-scaled-rope": ("Llama", {"mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "qk-norms-some-windows": ("Qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
}


@pytest.fixture(scope="module")
def saved(megatron, tmp_path_factory):
    """A folder with the save NAME of each of SOURCES, and what its job held in NAME.pt."""
    folder = tmp_path_factory.mktemp("megatron-training")
    jobs = []
    for name, it in SOURCES.items():
        flags = f"{MODEL} {it.model} {sizes(it.tp, it.pp)} {it.stages} {it.saving} --save-interval 10"
        jobs.append(job(folder, name, it.tp * it.pp, flags, ["--save", folder / name]))
    megatron(jobs)
    return folder


def job_after_reshard(cli, folder, name):
    """The source's job with other parallel sizes, as its owner would start it."""
    it = RESHARDS[name]
    source = SOURCES[it.source]
    chosen = (it.stages or "").split()
    cli("reshard", folder / it.source, folder / name, "--to", "megatron", "--tp", it.tp, "--pp", it.pp, *chosen)
    flags = f"{MODEL} {source.model} {sizes(it.tp, it.pp)} {it.stages or source.stages} --no-load-rng"
    return loading(folder, name, it.tp * it.pp, flags + " --no-load-optim" * ("--no-save-optim" in source.saving))


def job_by_printed_flags(cli, folder, name, source, *options):
    report = json.loads(cli("reshard", source, folder / name, "--to", "megatron", "--json", *options).stdout)
    ranks = sum(file["rank"] is not None for file in report["files"])
    return loading(folder, name, ranks, "--use-checkpoint-args", report["job_flags"])


def job_from_hugging_face(cli, folder, name):
    family, settings = HF_MODELS[name]
    config = getattr(transformers, f"{family}Config")(**SIZES, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for key, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in key else 0.0, 0.3)
    model.save_pretrained(folder / f"{name}-hf")
    with torch.no_grad():
        torch.save(model(TOKENS).logits, folder / f"{name}-hf.pt")
    return job_by_printed_flags(cli, folder, name, folder / f"{name}-hf", "--rules", "hf-to-megatron-local", "--tp", 1)


def job_from_torch_dist(cli, folder, name, source, tp, *options):
    report = json.loads(cli("reshard", source, folder / name, "--to", "torch_dist", "--json", *options).stdout)
    flags = f"--use-checkpoint-args --dist-ckpt-strictness raise_all {sizes(tp, 1)}"
    return loading(folder, name, tp, flags, report["job_flags"])


def job_that_verifies_integrity(cli, folder):
    cli("reshard", folder / "dist", folder / "verified/iter_0000020", "--world-size", 3)
    (folder / "verified/latest_checkpointed_iteration.txt").write_text("20")
    flags = f"{MODEL} {SOURCES['dist'].model} --verify-integrity --no-load-optim --no-load-rng"
    return loading(folder, "verified", 1, flags)


@pytest.fixture(scope="module")
def loaded(megatron, cli, saved):
    """The same folder, with what each job held after it had loaded reslice's output."""
    jobs = [job_after_reshard(cli, saved, name) for name in RESHARDS]
    jobs += [job_from_hugging_face(cli, saved, name) for name in HF_MODELS]
    jobs.append(job_by_printed_flags(cli, saved, "printed", saved / "dist", "--pp", 2))
    jobs.append(job_that_verifies_integrity(cli, saved))
    hf = saved / "qk-norms-some-windows-hf"
    for tp in (1, 2):
        jobs.append(job_from_torch_dist(cli, saved, f"hf-dist-tp{tp}", hf, tp, "--rules", "hf-to-megatron-local"))
    jobs.append(job_from_torch_dist(cli, saved, "mtp-dist", saved / "mtp", 2, "--state", "model"))
    megatron(jobs)
    return saved


def assert_close(found, expected):
    tolerance = 1e-5 if expected.dtype == torch.float32 else 5e-2
    assert (found - expected).abs().max() < tolerance * expected.abs().max()


def assert_resumed(folder, name, source):
    found, expected = torch.load(folder / f"{name}.pt"), torch.load(folder / f"{source}.pt")
    has_optimizer = "--no-save-optim" not in SOURCES[source].saving
    wanted = {key for key in expected["tensors"] if has_optimizer or not key.endswith(STATE)}
    assert found["iteration"] == 20
    assert found["tensors"].keys() == wanted
    assert any("exp_avg" in key for key in wanted) == has_optimizer
    for key in wanted:
        assert torch.equal(found["tensors"][key], expected["tensors"][key]), key
    assert_close(found["logits"], expected["logits"])


@pytest.mark.parametrize("name", RESHARDS)
def test_a_job_with_its_own_flags_resumes(loaded, name):
    assert_resumed(loaded, name, RESHARDS[name].source)


def test_the_printed_flags_complete_use_checkpoint_args(loaded):
    assert_resumed(loaded, "printed", "dist")


@pytest.mark.parametrize("name", HF_MODELS)
def test_a_hugging_face_model_keeps_its_logits_under_the_printed_flags(loaded, name):
    expected = torch.load(loaded / f"{name}-hf.pt")
    assert_close(torch.load(loaded / f"{name}.pt")["logits"][..., : expected.shape[-1]], expected)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_hugging_face_model_loads_from_torch_dist(loaded, tp):
    expected = torch.load(loaded / "qk-norms-some-windows-hf.pt")
    assert_close(torch.load(loaded / f"hf-dist-tp{tp}.pt")["logits"][..., : expected.shape[-1]], expected)


def test_rank_files_with_mtp_layers_resume_from_torch_dist(loaded):
    found, expected = torch.load(loaded / "mtp-dist.pt"), torch.load(loaded / "mtp.pt")
    assert found["iteration"] == 20
    assert found["tensors"].keys() == {key for key in expected["tensors"] if not key.endswith(STATE)}
    for key, tensor in found["tensors"].items():
        assert torch.equal(tensor, expected["tensors"][key]), key


def test_megatron_and_reslice_accept_each_others_integrity_manifests(loaded, cli):
    assert_resumed(loaded, "verified", "dist")
    cli("verify", loaded / "dist")
    with (loaded / "dist/iter_0000020/metadata.json").open("a") as file:
        file.write("\n")
    assert "SHA-256" in cli("verify", loaded / "dist", status=1).stderr
