"""`open` beside `safetensors.safe_open`, and lists as indices beside numpy and torch."""

import random
from pathlib import Path

import numpy as np
import pytest
import reslice
import safetensors
import safetensors.torch
import torch
from support import TAGS, raw

DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    " float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"
).split()


@pytest.mark.parametrize("metadata", [None, {"note": "x"}])
def test_code_for_safe_open_runs_unchanged(tmp_path, metadata):
    tensors = {dtype: torch.arange(6.0).reshape(2, 3).to(getattr(torch, dtype)) for dtype in DTYPES}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", metadata)

    def use(safe_open):
        with safe_open(tmp_path / "a.safetensors", "pt", device="cpu") as file:
            found = [sorted(file.keys()), file.offset_keys(), file.metadata()]
            for name in DTYPES:
                lazy = file.get_slice(name)
                found += [
                    lazy.get_shape(),
                    lazy.get_dtype(),
                    raw(lazy[1:, :2].contiguous()),
                    raw(file.get_tensor(name)),
                ]
            return found, {name: (it.dtype, raw(it)) for name, it in file.get_tensors().items()}

    assert use(reslice.open) == use(safetensors.safe_open)


def test_spellings_devices_and_closing():
    for framework, kind in [("pt", torch.Tensor), ("pytorch", torch.Tensor), ("np", np.ndarray)]:
        assert all(isinstance(it, kind) for it in reslice.load(TAGS / "input", framework=framework).values())
    assert all(it.is_meta for it in reslice.load(TAGS / "input", framework="pt", device="meta").values())
    with pytest.raises(reslice.OptionError, match="torch"):
        reslice.open(TAGS / "input", device="cuda")
    with reslice.open(TAGS / "input", framework="pt", device="meta") as ckpt:
        name, lazy = next(iter(ckpt.items()))
    assert lazy[:1].is_meta and lazy.read("np").shape == lazy.shape
    assert "closed" in repr(ckpt) and ckpt.step is not None
    for use in (lambda: ckpt[name], lambda: list(ckpt), lambda: ckpt.extras):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_lists_index_as_in_the_framework(tmp_path, framework):
    cube = torch.arange(4 * 5 * 6 * 3, dtype=torch.int16).reshape(4, 5, 6, 3)
    torch.save({"cube": cube}, tmp_path / "a.pt")
    lazy = reslice.open(tmp_path / "a.pt", framework)["cube"]
    whole, rng = lazy.read(), random.Random(0)
    as_array = np.array if framework == "numpy" else torch.tensor

    def part(count):
        positions = [rng.randrange(-3, 3) for _ in range(count)]
        return rng.choice([positions, as_array(positions), 1, -1, slice(None), slice(1, None, 2)])

    indices = [[], [3, 0, 0, -1], range(2), as_array([[0, 1], [3, 1]]), (0, ..., as_array([True, False, True]))]
    for _ in range(400):
        count = rng.randint(1, 4)
        index = [part(count) for _ in range(rng.randint(1, 4))]
        for extra in rng.sample([None, ...], rng.randint(0, 2)):
            index.insert(rng.randint(0, len(index)), extra)
        indices.append(tuple(index))
    for index in indices:
        got, want = lazy[index], whole[index]
        assert (type(got), got.shape, got.tolist()) == (type(want), want.shape, want.tolist()), index


def test_a_list_reads_only_its_rows(tmp_path):
    table = np.arange(4096 * 256, dtype="int32").reshape(4096, 256)
    reslice.save({"table": table}, tmp_path / "a.safetensors")
    lazy = reslice.open(tmp_path / "a.safetensors")["table"]

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    # The first read also imports modules.
    for rows in ([0], [4095, 0, 2000, 1]):
        before = bytes_read()
        assert np.array_equal(lazy[rows], table[rows])
    assert bytes_read() - before < table.nbytes // 50


@pytest.mark.parametrize("index", [torch.tensor([1, 0], dtype=torch.uint8), [[0, 1], [1, 0]], [torch.tensor(1)] * 2])
def test_an_index_that_torch_takes_otherwise_is_refused(tmp_path, index):
    reslice.save({"w": torch.ones(2, 2)}, tmp_path / "w.safetensors")
    with pytest.raises(IndexError, match="torch takes"):
        reslice.open(tmp_path / "w.safetensors", framework="pt")["w"][index]
