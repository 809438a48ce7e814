"""save, held against torch's and safetensors' own loaders."""

import argparse
import collections

import ml_dtypes
import numpy as np
import pytest
import reslice
import safetensors.torch
import torch
from support import digests, raw


def test_torch_loads_a_training_state(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    plain = {"big": -(2**80), "set": {1}, "count": collections.Counter([2]), "size": torch.Size([2]), "b": b"\xff"}
    plain |= {"dtype": torch.bfloat16, "device": torch.device("cpu"), "none": None, "loss": np.float32(0.5)}
    reslice.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **plain}, tmp_path / "new/a.pt")
    loaded = torch.load(tmp_path / "new/a.pt", weights_only=True)
    assert {key: loaded[key] for key in plain} == plain
    assert digests(loaded["model"]) == digests(model.state_dict())
    assert loaded["model"]._metadata == model.state_dict()._metadata
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    assert loaded["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    assert digests(loaded["optimizer"]["state"][0]) == digests(optimizer.state_dict()["state"][0])


def test_views_and_byte_orders_are_written_as_their_values(tmp_path):
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {
        "turned": grid.T,
        "big_endian": grid.astype(">f4"),
        "bf16": grid.astype(ml_dtypes.bfloat16),
        "scalar": np.array(3),
        "empty": grid[:0],
        "nested": {"column": torch.tensor(grid)[:1, 1], "spread": torch.ones(1, requires_grad=True).expand(3)},
    }
    reslice.save(given, tmp_path / "a.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert raw(loaded["bf16"]) == raw(torch.tensor(grid).bfloat16())
    assert {name: tensor.tolist() for name, tensor in loaded.items()} == {
        "turned": grid.T.tolist(),
        "big_endian": grid.tolist(),
        "bf16": grid.tolist(),
        "scalar": 3,
        "empty": [],
        "nested.column": [1],
        "nested.spread": [1, 1, 1],
    }


def test_other_formats(tmp_path):
    state = {"a": torch.rand(4), "b": torch.rand(4)}
    reslice.save(state, tmp_path / "a.ckpt")
    assert digests(torch.load(tmp_path / "a.ckpt")["state_dict"]) == digests(state)
    report = reslice.save(state, tmp_path / "hf", max_shard_size=16)
    assert sum(file["path"].endswith(".safetensors") for file in report["files"]) == 2
    assert digests(reslice.load(tmp_path / "hf")) == digests(state)


def test_records_are_written_back_as_their_objects(tmp_path):
    torch.save({"args": argparse.Namespace(lr=0.5)}, tmp_path / "a.pt")
    reslice.save(reslice.load_tree(tmp_path / "a.pt"), tmp_path / "b.pt")
    assert torch.load(tmp_path / "b.pt", weights_only=False) == {"args": argparse.Namespace(lr=0.5)}


def test_what_is_refused_leaves_the_destination_as_it_was(tmp_path):
    loop = []
    loop.append(loop)
    for name, bad, error in [
        ("a.pt", object(), TypeError),
        ("a.pt", loop, reslice.UnsupportedError),
        ("a.pt", np.array(["text"]), reslice.UnsupportedError),
        ("a.pt", torch.empty(2, device="meta"), reslice.UnsupportedError),
        ("a.pt", torch.eye(2).to_sparse(), reslice.UnsupportedError),
        ("a.safetensors", 3, reslice.UnsupportedError),
    ]:
        reslice.save({"w": np.zeros(1)}, tmp_path / name, force=True)
        with pytest.raises(error):
            reslice.save({"w": np.ones(1), "bad": bad}, tmp_path / name, force=True)
        with pytest.raises(FileExistsError):
            reslice.save({"w": np.ones(1)}, tmp_path / name)
        assert reslice.load(tmp_path / name)["w"].tolist() == [0]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.pt", "a.safetensors"]
