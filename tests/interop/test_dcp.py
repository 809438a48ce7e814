"""torch, Accelerate and Lightning resume on 3 ranks from what they saved on 4; see dcp_job.py."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

JOB = Path(__file__).with_name("dcp_job.py")
TRAINED = ["plain", "async", "per-rank-metadata", "accelerate", "accelerate-per-rank", "rank-files", "last.ckpt"]
RESHARDED = [*TRAINED, "odd-shards"]


def assert_same(actual, expected, where="state"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        as_bytes = [it.contiguous().flatten().view(torch.uint8) for it in (actual, expected) if it.numel()]
        assert not as_bytes or torch.equal(*as_bytes), where
    else:
        assert actual == expected, where


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    run(sys.executable, JOB, "save", root, 4)
    return root


@pytest.fixture(scope="module")
def resumed(run, cli, saved):
    for name in RESHARDED:
        cli("reshard", saved / "saved" / name, saved / "resharded" / name, "--world-size", 3, "--to", "dcp")
    wrap = ["--wrap", "app", "--wrap", "model"]
    cli("convert", saved / "saved/hugging-face", saved / "resharded/hugging-face", "--to", "dcp", *wrap)
    run(sys.executable, JOB, "resume", saved, 3)
    return saved


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("state", ["model", "optimizer"])
def test_a_live_save_gives_the_tensors_that_the_ranks_held(cli, saved, tmp_path, name, state):
    cli("convert", saved / "saved" / name, tmp_path / "whole.safetensors", "--state", state)
    assert_same(load_file(tmp_path / "whole.safetensors"), torch.load(saved / f"save-{name}.pt")[state])


@pytest.mark.parametrize("name", RESHARDED)
def test_a_job_resumes_on_three_ranks_as_it_left_off_on_four(cli, resumed, name):
    assert_same(torch.load(resumed / f"resume-{name}.pt"), torch.load(resumed / f"save-{name}.pt"))
    for folder in ("saved", "resharded"):
        cli("verify", resumed / folder / name)
        cli("latest", resumed / folder / name)


def test_dcp_load_fills_a_model_from_a_hugging_face_folder(resumed):
    assert_same(torch.load(resumed / "resume-hugging-face.pt"), torch.load(resumed / "save-hugging-face.pt"))


def test_resharding_keeps_odd_keys_values_and_nesting(cli, tmp_path):
    shared = torch.randn(6, 4)
    model = {
        "whole": shared,
        "view": shared[1:4, ::2],
        "repeated": torch.randn(3).expand(5, 3),
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
        "complex": torch.randn(3, dtype=torch.complex64),
        "mask": torch.rand(5, 2) > 0.5,
        "none": torch.zeros(4, 0),
        "größe": torch.tensor(3),
    }
    state = {"model": model, "history": [torch.randn(2), {"loss": 0.5}], "sampler": {1: b"\xff", "seen": {2, 3}}}
    dcp.save(state, checkpoint_id=tmp_path / "before")
    cli("reshard", tmp_path / "before", tmp_path / "after", "--world-size", 2, "--max-shard-size", "1KB")
    loaded = []
    for name in ("before", "after"):
        dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
        loaded.append(torch.load(tmp_path / f"{name}.pt", weights_only=False))
        loaded[-1]["history"] = dict(enumerate(loaded[-1]["history"]))
    assert_same(loaded[1], loaded[0])
    assert_same(loaded[1]["model"], model)


def test_from_pretrained_loads_the_export_of_a_verl_run(cli, corpus, tmp_path):
    from transformers import AutoModelForCausalLM

    case = corpus / "fsdp/verl-run"
    cli("convert", case / "input", tmp_path / "hf")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values()), report
    assert model.state_dict().keys() == json.loads((case / "step10.json").read_text()).keys()
    # Rank 0 of 2 holds the first half of each tensor's rows, rounded up, and rank 1 the rest.
    files = sorted((case / "input/global_step_10/actor").glob("model_world_size_2_rank_*.pt"))
    shards = [torch.load(file, weights_only=False) for file in files]
    joined = {name: torch.cat([shard[name]._local_tensor for shard in shards]) for name in shards[0]}
    assert_same(dict(model.state_dict()), joined)
