"""open, load and load_tree."""

import argparse
import collections
import pickle
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
import reslice
import torch
from support import CORPUS, MP4, TAGS, digests, expected, raw


def test_open_gives_lazy_tensors_and_the_extras():
    case = CORPUS / "zero/lightning-stage2-w2"
    ckpt = reslice.open(case / "input/epoch=1-step=4.ckpt")
    assert (ckpt.format, ckpt.step, ckpt.world_size) == ("zero", 4, 2)
    assert digests({name: np.asarray(lazy) for name, lazy in ckpt.items()}) == expected(case / "model.json")
    assert ckpt.extras["epoch"] == 1
    assert ckpt.extras["hyper_parameters"]["note"] == "tiny"
    assert "absent" not in ckpt


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_load_chooses_a_save(framework):
    assert digests(reslice.load(TAGS / "input", framework=framework)) == expected(TAGS / "model.json")
    older = reslice.load(TAGS / "input", framework=framework, step=np.int64(2))
    assert (older.step, digests(older)) == (2, expected(TAGS / "model-step2.json"))


def test_optimizer_groups_are_python_values():
    groups = reslice.load(TAGS / "input", state="all").extras["param_groups"]
    assert (groups[0]["lr"], tuple(groups[0]["betas"])) == (0.01, (0.9, 0.999))


def test_load_gives_one_ranks_slices():
    options = {"strategy": MP4 / "src.ckpt", "to_strategy": MP4 / "dst.ckpt", "state": "all"}
    assert digests(reslice.load(MP4 / "input", rank=1, **options)) == expected(MP4 / "expected/rank_1.json")
    with pytest.raises(reslice.OptionError, match="rank"):
        reslice.load(MP4 / "input", **options)


def random_index(rng, shape):
    def bound(length):
        return rng.choice([None, rng.randint(-length - 2, length + 2)])

    def part(length):
        if rng.random() < 0.25:
            return rng.randrange(-length, length)
        return slice(bound(length), bound(length), rng.choice([None, 1, 2, 3, 7, -1, -2, 10**30]))

    parts = [part(length) for length in shape]
    start = rng.randint(0, len(parts))
    if rng.random() < 0.4:
        parts[start : rng.randint(start, len(parts))] = [...]
    elif rng.random() < 0.3:
        del parts[start:]
    if rng.random() < 0.2:
        parts.insert(rng.randint(0, len(parts)), None)
    return tuple(parts)


def test_indexing_follows_numpy(tmp_path):
    cube = torch.arange(5 * 6 * 7, dtype=torch.int32).reshape(5, 6, 7)
    torch.save({"cube": cube, "turned": cube.permute(2, 0, 1), "scalar": torch.tensor(2.5)}, tmp_path / "a.pt")
    sources = [(tmp_path / "a.pt", {}), (TAGS / "input", {}), (MP4 / "input", {"strategy": MP4 / "src.ckpt"})]
    rng = random.Random(0)
    for src, options in sources:
        ckpt, whole = reslice.open(src, **options), reslice.load(src, **options)
        for name in rng.choices(list(ckpt), k=150):
            index = random_index(rng, ckpt[name].shape)
            got, want = ckpt[name][index], whole[name][index]
            assert (type(got), got.shape, raw(got)) == (type(want), want.shape, raw(want)), (name, index)
    lazy = reslice.open(tmp_path / "a.pt", framework="torch")["cube"]
    assert torch.equal(lazy[::-2, 3], cube.flip(0)[::2, 3])
    for bad in (5, -6, (0, 0, 0, 0), (..., ...), [0, 5], [-6], [0.5], [True], True, 1.0):
        with pytest.raises(IndexError):
            lazy[bad]


def test_indexing_needs_only_the_ranks_that_hold_the_box(copy):
    case = copy("mindspore/mp4-to-mp2")
    whole = reslice.load(case / "input", strategy=case / "src.ckpt")["embed.weight"]
    for file in (case / "input/rank_3").iterdir():
        file.unlink()
    (case / "input/rank_3").rmdir()
    lazy = reslice.open(case / "input", strategy=case / "src.ckpt")["embed.weight"]
    assert np.array_equal(lazy[2:20:3, 1:5], whole[2:20:3, 1:5])
    with pytest.raises(reslice.IncompleteError, match="embed.weight"):
        lazy[-1]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "complex64", "bool", "int8"])
def test_dtypes(tmp_path, name):
    tensor = torch.tensor([[0, 1.5, -2], [3, 0.25, 1]]).to(getattr(torch, name))
    torch.save({"t": tensor, "empty": tensor[:0], "scalar": tensor[0, 1]}, tmp_path / "a.pt")
    arrays, tensors = reslice.load(tmp_path / "a.pt"), reslice.load(tmp_path / "a.pt", framework="torch")
    assert arrays["t"].dtype == np.dtype(getattr(ml_dtypes, name, name))
    assert raw(arrays["t"]) == raw(tensors["t"]) == raw(tensor)
    assert arrays["t"].flags.writeable
    assert [(it.dtype, it.shape) for it in tensors.values()] == [(tensor.dtype, it) for it in [(2, 3), (0, 3), ()]]


def test_tied_weights_stay_tied_and_the_dict_can_be_saved_by_torch(tmp_path):
    state = reslice.load(CORPUS / "zero/stage3-bf16-w3-lora/input", framework="torch", dtype=torch.float32)
    assert state["embed.weight"] is state["head.weight"]
    torch.save(state, tmp_path / "a.pt")
    assert digests(torch.load(tmp_path / "a.pt", weights_only=True)) == digests(state)


def test_edits(tmp_path):
    torch.save({"m.a": torch.ones(1, 2), "m.b": torch.zeros(2, 2), "m.c": torch.ones(1), "x": 1}, tmp_path / "a.pt")
    (tmp_path / "rules.toml").write_text('[[fuse]]\nfrom = ["a", "b"]\nto = "ab"\ndim = 0\n')
    options = {"strip_prefix": "m.", "name_map": {"c": "d"}, "rules": tmp_path / "rules.toml", "dtype": np.float16}
    state = reslice.load(tmp_path / "a.pt", **options)
    assert {name: it.tolist() for name, it in state.items()} == {"ab": [[1, 1], [0, 0], [0, 0]], "d": [1]}
    assert state["d"].dtype == np.float16
    assert list(reslice.open(tmp_path / "a.pt", include="*.b")) == ["m.b"]


def test_like_a_live_state_dict(tmp_path, caplog):
    saved = {"weight": torch.rand(2, 5), "bias": torch.rand(3), "unused": torch.rand(1)}
    torch.save(saved, tmp_path / "a.pt")
    model = torch.nn.Linear(4, 3, dtype=torch.bfloat16)
    model.register_buffer("absent", torch.arange(2))
    state = reslice.load(tmp_path / "a.pt", framework="torch", like=model.state_dict())
    assert list(state) == ["weight", "bias", "absent"]
    assert torch.equal(state["weight"], torch.cat([saved["weight"][:, :4].bfloat16(), model.weight[2:]]))
    assert torch.equal(state["bias"], saved["bias"].bfloat16())
    assert state["absent"].tolist() == [0, 1]
    assert all(word in caplog.text for word in ("cropped", "padded", "unused", "absent"))
    with pytest.raises(reslice.MismatchError, match="weight"):
        reslice.load(tmp_path / "a.pt", like=model.state_dict(), strict=True)
    without_values = {"bias": torch.empty(3, device="meta")}
    assert raw(reslice.load(tmp_path / "a.pt", like=without_values, dtype="fp16")["bias"]) == raw(saved["bias"].half())


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_plain_data_comes_back_and_other_objects_stay_inert(tmp_path):
    plain = {
        "numbers": [None, True, -(2**70), 2**63, 0.1, 1 + 2j, b"\xff\0", bytearray(b"ab"), "é"],
        "containers": [(1, (2,)), {3}, frozenset([4]), {(1, 2): 3}, collections.deque([1], 5)],
        "mappings": [collections.Counter([3, 3]), collections.OrderedDict(a=1), collections.defaultdict(list, a=[])],
    }
    loop = []
    loop.append(loop)
    others = {"args": argparse.Namespace(lr=0.5, w=torch.ones(2)), "trap": Trap(tmp_path / "ran"), "loop": loop}
    numbers = {"f": np.float32(0.5), "array": np.arange(3), "size": torch.Size([2]), "dtype": torch.int8}
    torch.save(plain | others | numbers, tmp_path / "a.pt")
    tree = reslice.load_tree(tmp_path / "a.pt", framework="torch")
    assert repr({key: tree[key] for key in plain}) == repr(plain)
    assert tree["loop"][0] is tree["loop"]
    assert (str(tree["args"].callee), tree["args"].lr, tree["args"].w.tolist()) == ("argparse.Namespace", 0.5, [1, 1])
    assert tree["trap"].args == (str(tmp_path / "ran"), "w")
    assert not (tmp_path / "ran").exists()
    assert (tree["f"], tree["size"], tree["dtype"]) == (0.5, (2,), reslice.Global("torch", "int8"))
    assert isinstance(tree["array"], np.ndarray)
    assert pickle.loads(pickle.dumps(tree["args"])).lr == 0.5


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (b"]" * 5000 + b"a" * 4999, "nest"),
        # A key of 2**60 values, from 60 pairs of the pair before.
        (b"})" + b"2\x86" * 60 + b"Ns", "key"),
        (b"}]Ns", "key"),
    ],
    ids=["deep", "huge key", "list as key"],
)
def test_hostile_plain_data_is_refused(tmp_path, body, error):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
    with pytest.raises(reslice.Error, match=error):
        reslice.load_tree(tmp_path / "a.pt")


def test_a_file_that_is_cut_after_it_was_opened_is_an_error(tmp_path):
    reslice.save({"w": np.ones(1 << 20)}, tmp_path / "a.safetensors")
    lazy = reslice.open(tmp_path / "a.safetensors", dtype="fp16")["w"]
    with open(tmp_path / "a.safetensors", "r+b") as file:
        file.truncate(4096)
    with pytest.raises(reslice.Error, match="a.safetensors"):
        lazy.read()


def test_like_a_model_with_tied_weights(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    for rows in (5, 4):
        saved, before = torch.rand(rows, 3), model[0].weight.detach().clone()
        torch.save({"0.weight": saved}, tmp_path / "a.pt")
        model.load_state_dict(reslice.load(tmp_path / "a.pt", framework="torch", like=model.state_dict()))
        assert torch.equal(model[0].weight, torch.cat([saved, before[rows:]]))
