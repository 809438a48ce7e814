"""A sharded Lightning save becomes one file, and Lightning resumes from it; see lightning_job.py."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint
from torch.distributed.checkpoint.format_utils import torch_save_to_dcp

JOB = Path(__file__).with_name("lightning_job.py")


def plain(value):
    """`value` with its tensors spelt out, so that `==` compares them."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


@pytest.fixture(scope="module")
def saved(run, cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    run(sys.executable, JOB, folder, 2)
    cli("convert", folder / "last.ckpt", folder / "one.ckpt")
    return folder


def test_the_file_is_what_lightning_consolidates(saved):
    whole = _load_distributed_checkpoint(saved / "last.ckpt")
    # Lightning's tool knows only FSDPStrategy's key for the model.
    whole["model"] = whole.pop("state_dict")
    assert plain(torch.load(saved / "one.ckpt")) == plain(_format_checkpoint(whole))


def through_folder(cli, saved, folder, sharded):
    """What `convert` makes of a save of `sharded`, with the real job's other values."""
    torch.save(sharded, folder / "sharded.pt")
    torch_save_to_dcp(folder / "sharded.pt", folder / "last.ckpt")
    (folder / "last.ckpt/meta.pt").write_bytes((saved / "last.ckpt/meta.pt").read_bytes())
    cli("convert", folder / "last.ckpt", folder / "one.ckpt")
    return torch.load(folder / "one.ckpt")


def test_extra_state_and_an_optimizer_without_tensors_are_kept(cli, saved, tmp_path):
    model = {"w": torch.ones(2, 2), "_extra_state": {"seen": 3, "mean": torch.ones(2)}, "head._extra_state": "text"}
    optimizer = {"state": {}, "param_groups": [{"lr": 0.5, "momentum": 0, "params": ["w"]}]}
    result = through_folder(cli, saved, tmp_path, {"state_dict": model, "optimizer_0": optimizer})
    assert plain(result["state_dict"]) == plain(model)
    assert result["optimizer_states"] == [optimizer]


def test_the_keys_of_fsdp_strategy_and_two_optimizers(cli, saved, tmp_path):
    """FSDPStrategy needs a GPU, so its folder is made from the other strategy's."""
    whole = _load_distributed_checkpoint(saved / "last.ckpt")
    sharded = {"model": whole["state_dict"]}
    optimizer = whole["optimizer_0"]
    for index, group in enumerate(optimizer["param_groups"]):
        state = {name: optimizer["state"][name] for name in group["params"]}
        sharded[f"optimizer_{index}"] = {"state": state, "param_groups": [group]}
    result = through_folder(cli, saved, tmp_path, sharded)
    expected = _format_checkpoint(_load_distributed_checkpoint(tmp_path / "last.ckpt"))
    assert len(expected["optimizer_states"]) == 2
    assert plain(result) == plain(expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_resumes_from_the_file_as_if_it_had_not_stopped(run, saved, tmp_path, ranks):
    run(sys.executable, JOB, tmp_path, ranks, saved / "one.ckpt")
    assert plain(torch.load(tmp_path / "midway.pt")) == plain(torch.load(saved / "midway.pt"))
    torch.testing.assert_close(torch.load(tmp_path / "end.pt"), torch.load(saved / "end.pt"))
