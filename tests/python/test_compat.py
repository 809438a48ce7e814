"""The stand-ins for the helpers of DeepSpeed, VeOmni, wall-x and ColossalAI."""

import argparse
import os
import shutil
import sys
import types

import numpy as np
import pytest
import reslice
import torch
from reslice.compat import colossalai, veomni, wallx, zero
from support import CORPUS, TAGS, cut_short, digests, expected


def test_convert_zero_to_fp32_overwrites_even_a_later_step(tmp_path):
    case = CORPUS / "zero/lightning-stage2-w2"
    torch.save({"global_step": 1000, "state_dict": {"old": torch.ones(1)}}, tmp_path / "a.ckpt")
    assert zero.convert_zero_to_fp32(case / "input/epoch=1-step=4.ckpt", tmp_path / "a.ckpt") is None
    converted = torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert (converted["global_step"], digests(converted["state_dict"])) == (4, expected(case / "model.json"))


def test_get_fp32_state_dict():
    get, case = zero.get_fp32_state_dict_from_zero_checkpoint, CORPUS / "zero/stage3-bf16-w3-lora"
    assert digests(get(case / "input")) == expected(case / "fp32.json")
    lazy = get(case / "input", lazy_mode=True)
    assert digests({name: tensor.contiguous() for name, tensor in lazy.items()}) == expected(case / "fp32.json")
    assert (lazy["head.weight"].shape, lazy["head.weight"].dtype) == ((11, 7), torch.float32)
    trained = get(case / "input", exclude_frozen_parameters=True)
    assert ("blocks.0.up.lora_A.weight" in trained, "blocks.0.up.base_layer.weight" in trained) == (True, False)
    assert digests(get(TAGS / "input", "global_step2")) == expected(TAGS / "model-step2.json")
    with pytest.raises(FileNotFoundError):
        get(TAGS / "input", "global_step3")


def test_veomni_by_folders(copy, tmp_path):
    assert veomni.get_checkpoint_path(tmp_path, True, "dcp") is None
    run = copy("dcp/find-newest/input")
    saves = run / "checkpoints"
    (saves / "latest_checkpointed_iteration.txt").write_text("9")
    assert veomni.get_checkpoint_path(str(run), False, "dcp") == str(saves / "global_step_10")
    cut_short(saves / "global_step_10/__1_0.distcp")
    assert veomni.dcp_get_last_iteration(run) == 9
    shutil.rmtree(saves / "global_step_9")
    assert veomni.get_checkpoint_path(run, True, "dcp") == str(saves / "global_step_0")
    shutil.rmtree(saves / "global_step_0")
    with pytest.raises(reslice.IncompleteError, match="global_step_10"):
        veomni.dcp_get_last_iteration(run)
    shutil.rmtree(saves / "global_step_10")
    assert veomni.dcp_get_last_iteration(run) is None


def test_veomni_by_the_tracker(tmp_path):
    assert (veomni.get_last_iteration(tmp_path, True), veomni.get_checkpoint_path(tmp_path, True, "bcp")) == (0, None)
    tracker = tmp_path / "checkpoints/latest_checkpointed_iteration.txt"
    tracker.parent.mkdir()
    tracker.write_bytes(b"\xef\xbb\xbf 20\r\n")
    assert veomni.get_last_iteration(tmp_path, False) == 20
    assert veomni.get_checkpoint_path(tmp_path, True, "omnistore") == str(tracker.parent / "global_step_20")
    tracker.write_text("")
    with pytest.raises(ValueError, match=tracker.name):
        veomni.get_last_iteration(tmp_path, True)


def test_wallx_finds_the_weights(copy, tmp_path):
    run = copy("align/global-step/input/run")
    assert wallx.resolve_checkpoint_dir(run) == str(run / "3")
    assert wallx.resolve_checkpoint_dir(run / "7/model.safetensors") == str(run / "7")
    assert wallx.read_global_step(run / "3") == torch.load(run / "3/global_step.pth")["global_step"]
    assert wallx.read_global_step(run / "final") is None
    cut_short(run / "3/pytorch_model_fsdp.bin")
    assert wallx.resolve_checkpoint_dir(run) == str(run / "7")
    (tmp_path / "empty").mkdir()
    assert wallx.resolve_checkpoint_dir(tmp_path / "empty") == str(tmp_path / "empty")
    with pytest.raises(FileNotFoundError):
        wallx.resolve_checkpoint_dir(tmp_path / "absent")


def test_wallx_goes_by_the_recorded_step_and_never_by_names(tmp_path):
    steps = {"best": 90, "checkpoint-5": 50, "global_step_200": 20, "300": None, "again": 90}
    for time, (name, step) in enumerate(reversed(steps.items())):
        reslice.save({name: torch.ones(64)}, tmp_path / name / "model.safetensors")
        if step is not None:
            torch.save({"global_step": step}, tmp_path / name / "global_step.pth")
        os.utime(tmp_path / name, (time, time))
    (tmp_path / "latest").write_text("global_step_200")
    for name in ("best", "again", "checkpoint-5", "global_step_200", "300"):
        assert wallx.resolve_checkpoint_dir(tmp_path) == str(tmp_path / name)
        assert list(wallx.load_state_dict(tmp_path, types.SimpleNamespace(is_fused=bool))) == [name]
        cut_short(tmp_path / name / ("global_step.pth" if name == "again" else "model.safetensors"))
    with pytest.raises(reslice.IncompleteError, match="best"):
        wallx.resolve_checkpoint_dir(tmp_path)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_wallx_loads_the_state_dict_as_it_was_saved(tmp_path, is_wrapped):
    state = {"module.w": torch.ones(2), "module._extra_state": {"scale": 0.5}, "version": 3, "step": torch.tensor(4)}
    torch.save({"state_dict": state, "epoch": 1} if is_wrapped else state, tmp_path / "pytorch_model_fsdp.bin")
    reslice.save({"other": torch.ones(1)}, tmp_path / "model.safetensors")
    loaded = wallx.load_state_dict(tmp_path, types.SimpleNamespace(is_fused=lambda _: True))
    assert list(loaded) == list(state)
    torch.testing.assert_close(loaded, state)


@pytest.mark.parametrize("is_fused", [True, False])
def test_wallx_fuses_unless_fused(is_fused):
    case = CORPUS / "align/global-step"
    model_class = types.SimpleNamespace(is_fused=lambda _: is_fused, convert_to_fused=lambda state: {"fused": state})
    state = wallx.load_state_dict(case / "input/run/3", model_class)
    assert digests(state if is_fused else state["fused"]) == expected(case / "3.json")


def test_wallx_aligns_and_leaves_out():
    saved = {name: torch.arange(6.0).reshape(2, 3) for name in ("same", "crop", "mixed", "ndim", "unused")}
    shapes = {"same": (2, 3), "crop": (1, 2), "mixed": (3, 2), "ndim": (6,), "absent": (1,)}
    model, lines = {name: torch.full(shape, 9, dtype=torch.bfloat16) for name, shape in shapes.items()}, []
    aligned = wallx.reshape_compatible_state_dict(saved, model, lines.append)
    assert aligned.pop("same") is saved["same"]
    assert {name: it.tolist() for name, it in aligned.items()} == {"crop": [[0, 1]], "mixed": [[0, 1], [3, 4], [9, 9]]}
    assert all(any(f" {name}: " in line for line in lines) for name in ("crop", "mixed", "ndim", "unused"))


class Job:
    def __init__(self, steps):
        self.model = torch.nn.Linear(2, 2)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])
        self.parts = self.model, self.optimizer, self.scheduler
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.ones(2)).square().sum().backward()
            self.optimizer.step()
            self.scheduler.step()
        return digests(self.model.state_dict())


def test_colossalai_resumes_as_if_never_stopped(tmp_path):
    first, path = Job(2), colossalai.get_checkpoint_path(tmp_path / "new", 3)
    more = {"note": "x", "config": argparse.Namespace(lr=0.5), "seeds": np.arange(2), "best": np.float32(0.5)}
    for _ in range(2):
        assert colossalai.save_checkpoint(path, 3, *first.parts, **more) is None
    by_torch = torch.load(path, weights_only=False)
    assert (by_torch["config"], by_torch["lr_scheduler"]) == (more["config"], first.scheduler.state_dict())
    assert (by_torch["seeds"].tolist(), repr(by_torch["best"])) == ([0, 1], repr(more["best"]))
    torch.save(by_torch, tmp_path / "by_torch.pt")
    continued = first.train(3)
    for file in (path, tmp_path / "by_torch.pt"):
        second = Job(0)
        epoch, rest = colossalai.load_checkpoint(file, *second.parts)
        assert (epoch, list(rest), rest["config"].lr) == (3, list(more), 0.5)
        assert second.train(3) == continued


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Holds the scheduler that follows it, as ColossalAI's does."""

    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        self.optimizer = optimizer

    def step(self):
        self.after.step()


def test_colossalai_resumes_a_scheduler_within_a_scheduler(tmp_path):
    first, second = Job(0), Job(0)
    for job in (first, second):
        job.scheduler = WarmUp(job.optimizer)
    first.train(3)
    colossalai.save_checkpoint(tmp_path / "a.pt", 0, first.model, first.optimizer, first.scheduler)
    colossalai.load_checkpoint(tmp_path / "a.pt", second.model, second.optimizer, second.scheduler)
    assert second.train(4) == first.train(4)


def test_colossalai_finetunes_and_refuses(tmp_path):
    first, second, path = Job(1), Job(0), tmp_path / "a.pt"
    first.model.state_dict_for_save_checkpoint = lambda: {"bias": torch.ones(2)}
    colossalai.save_checkpoint(path, 3, first.model, first.optimizer)
    with pytest.raises(RuntimeError, match="weight"):
        colossalai.load_checkpoint(path, *second.parts, finetune=True)
    epoch, rest = colossalai.load_checkpoint(path, *second.parts, finetune=True, strict=False)
    assert (epoch, list(rest), second.model.bias.tolist()) == (0, ["epoch", "optimizer"], [1, 1])
    assert not second.optimizer.state
    torch.save({"epoch": 1, "model": Job(0).model.state_dict()}, path)
    with pytest.raises(ValueError, match="^Checkpoint is corrupted.*optimizer"):
        colossalai.load_checkpoint(path, *second.parts)
    assert second.model.bias.tolist() == [1, 1]


def test_colossalai_ranks_agree_on_the_latest(tmp_path):
    job = Job(1)
    for epoch, rank, suffix in [(9, 0, ""), (9, 1, ""), (10, 0, ""), (10, 1, ""), (11, 0, ""), (12, 0, "+a")]:
        path = colossalai.get_checkpoint_path(tmp_path, epoch, suffix, tp_rank=rank)
        colossalai.save_checkpoint(path, epoch, *job.parts)
    assert colossalai.get_latest_checkpoint_path(tmp_path) == str(tmp_path / "epoch10-tp0-pp0.pt")
    assert colossalai.get_latest_checkpoint_path(tmp_path, tp_rank=1) == str(tmp_path / "epoch10-tp1-pp0.pt")
    assert colossalai.get_latest_checkpoint_path(tmp_path, "+a") == str(tmp_path / "epoch12-tp0-pp0+a.pt")
    for folder, suffix in [(tmp_path, "b"), (tmp_path / "absent", "")]:
        with pytest.raises(FileNotFoundError):
            colossalai.get_latest_checkpoint_path(folder, suffix)
    for file in tmp_path.glob("*tp0*"):
        file.unlink()
    assert colossalai.get_latest_checkpoint_path(tmp_path, tp_rank=1) == str(tmp_path / "epoch10-tp1-pp0.pt")


def test_colossalai_names_use_its_ranks(monkeypatch):
    context = types.SimpleNamespace(is_initialized=lambda mode: True, get_local_rank={"tensor": 2, "pipe": 1}.get)
    modes = types.SimpleNamespace(TENSOR="tensor", PIPELINE="pipe")
    monkeypatch.setitem(sys.modules, "colossalai.core", types.SimpleNamespace(global_context=context))
    monkeypatch.setitem(sys.modules, "colossalai.context", types.SimpleNamespace(ParallelMode=modes))
    assert colossalai.get_checkpoint_path("run", 3, pp_rank=0) == "run/epoch3-tp2-pp0.pt"
    pattern = colossalai.get_latest_checkpoint_pattern(".x")
    assert pattern.match("epoch12-tp2-pp1.x.pt")[1] == "12"
    assert not any(map(pattern.match, ["epoch12-tp2-pp1.x.pt.tmp", "epoch12-tp2-pp1_x.pt"]))
