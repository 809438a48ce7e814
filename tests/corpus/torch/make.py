"""Makes the `torch` family: single files written by torch.save.

Needs torch 2.13, lightning, numpy and safetensors; CPU, one process: `python make.py`.
make_old.py adds the cases that need torch 1.x.
"""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import hashlib
import os
import struct
import sys
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from unittest import mock

import lightning
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.serialization import config

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from make_case import Case, digest, randomized


def rezip(
    source,
    target,
    method=zipfile.ZIP_STORED,
    root=None,
    edit=lambda name, data: data,
    folders=False,
    zip64=False,
    order=list,
):
    """Copies a torch.save archive with Python's zipfile; `edit` returns None to drop a record."""
    with zipfile.ZipFile(source) as old:
        records = [(*name.split("/", 1), old.read(name)) for name in order(old.namelist())]
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 0 if zip64 else zipfile.ZIP64_LIMIT
    with zipfile.ZipFile(target, "w", method) as new:
        top = root or records[0][0]
        for folder in [f"{top}/", f"{top}/data/"] if folders else []:
            new.writestr(zipfile.ZipInfo(folder), b"")
        for _, name, data in records:
            if (data := edit(name, data)) is not None:
                with new.open(f"{top}/{name}", "w", force_zip64=zip64) as record:
                    record.write(data)
    zipfile.ZIP64_LIMIT = limit


def same_in_torch(path, tensors):
    loaded = torch.load(path, weights_only=False, map_location="cpu")
    assert {k: digest(v) for k, v in loaded.items()} == {k: digest(v) for k, v in tensors.items()}, path


def save_big_endian(tensors, path):
    """Saves as a big-endian host does: swapped storages and a byteorder record of 'big'."""
    swapped = copy.deepcopy(tensors)
    for storage, dtype in {
        t.untyped_storage().data_ptr(): (t.untyped_storage(), t.dtype) for t in swapped.values()
    }.values():
        storage.byteswap(dtype)
    with mock.patch.object(sys, "byteorder", "big"):
        torch.save(swapped, path)
    same_in_torch(path, tensors)


def random_of(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) > 0.5
    if dtype.itemsize > 1 and (dtype.is_floating_point or dtype.is_complex):
        return torch.randn(shape, dtype=dtype)
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def adam_steps(model, batch, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return optimizer


SAVED = f"torch.save of torch {torch.__version__}"
LIVE = "Expected values are the live tensors."
REAL = f"{SAVED}. {LIVE}"
LEGACY = {"_use_new_zipfile_serialization": False}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Linear(5, 7)
        randomized(self).norm.num_batches_tracked.fill_(11)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).mean((2, 3)))


class Tagged(torch.Tensor):
    pass


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Recipe:
    depth: int = 3
    mode: Mode = Mode.FAST
    owner: object = None


class Lit(lightning.LightningModule):
    def __init__(self, args, data_dir, cache_dir, lr, width, recipe, activation):
        super().__init__()
        self.save_hyperparameters()
        self.model = Net()

    def training_step(self, batch, _):
        loss = self.model(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])]


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(11, 3), nn.GRU(3, 5)
        self.body = nn.Sequential(nn.Linear(5, 3, bias=False), nn.ReLU(), nn.BatchNorm1d(3))
        self.again = self.body[0]
        self.head = nn.Linear(3, 11)
        self.head.weight = self.embed.weight
        self.extra = nn.ParameterList([nn.Parameter(torch.empty(2))])
        self.register_buffer("kept", torch.empty(3))
        self.register_buffer("cache", torch.randn(4), persistent=False)
        self.register_buffer("unset", None)
        self.register_module("absent", None)
        self.plain_attribute = torch.randn(6)


class Scripted(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 5))
        self.define("def forward(self, x):\n    return x @ self.weight\n")


def views():
    flat = torch.randn(101)
    return {
        "flat": flat,
        "first": flat[:15].view(3, 5),
        "middle": flat[17:59].view(6, 7),
        "overlap": flat[50:70],
        "tied": flat,
        "lone_slice": torch.randn(500).half()[333:340],
    }


def containers():
    with Case(
        "plain", "A state_dict in the zip format, with the name filters and a trip through a written .pt.", REAL
    ) as c:
        state = Net().state_dict()
        torch.save(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")
        c.round_trip("input/model.pt", "out/m.pt")
        c.check("inspect", "input/model.pt", stdout_has=["conv.weight", "norm.num_batches_tracked"])
        norm = c.expect({k: v for k, v in state.items() if k.startswith("norm.")}, "norm.json")
        c.converts("input/model.pt", "--include", "norm.*", to=norm)
        c.converts("input/model.pt", "--exclude", "conv.*", "--exclude", "head.*", to=norm)
        renamed = c.expect({k.replace("head.", "classifier."): v for k, v in state.items()}, "renamed.json")
        c.converts("input/model.pt", "--rename", r"^head\.=classifier.", to=renamed)
        c.refuses("input/model.pt", "--rename", r"^(head|conv)\.=same.", naming=["same."])

    with Case(
        "legacy",
        "The format from before torch 1.6: five pickles, then the storages, each behind a count.",
        f"{SAVED} with _use_new_zipfile_serialization=False. {LIVE}",
    ) as c:
        state = {**Net().state_dict(), **views(), "bf16": torch.randn(3, 3).bfloat16().t(), "none": torch.zeros(0, 2)}
        torch.save(state, "input/model.pth", **LEGACY)
        c.expect(state)
        c.converts("input/model.pth")
        c.round_trip("input/model.pth", "out/m.pt")
        for size in (os.path.getsize("input/model.pth") - 3, 400):
            c.refuses("input/model.pth", naming=["model.pth"], prepare={"truncate": {"input/model.pth": size}})

    with Case(
        "protocols", "Pickle protocols 1 to 5 in both containers, with the plain values each encodes its own way.", REAL
    ) as c:
        state = Net().state_dict()
        loop = ([],)
        loop[0].append(loop)
        other = {
            "bytes": bytes(range(256)) * 2,
            "short": b"\xff",
            "empty": b"",
            "array": bytearray(b"\x00\x80"),
            "set": {1, 2},
            "frozen": frozenset([3]),
            "ints": [-1, 255, 256, 65536, 2**31, -(2**63), 2**2100],
            "floats": [0.1, float("inf")],
            "complex": 1 + 2j,
            "text": "\u00e9" * 300,
            "range": range(3),
            "slice": slice(1, None),
            "flags": (True, False, None),
            "loop": loop,
            "size": torch.Size([2, 3]),
            "dtype": torch.bfloat16,
            "device": torch.device("cuda", 1),
            (1, 2): "a tuple as a key",
            "many": [str(n) for n in range(1100)],
            "deque": collections.deque([1], 3),
            "when": datetime.datetime(2024, 2, 29),
            "default": collections.defaultdict(list, a=[1]),
        }
        c.expect(state)
        for protocol in range(1, 6):
            for name, options in (("zip", {}), ("legacy", LEGACY)):
                path = f"input/{name}{protocol}.pt"
                torch.save({"other": other, "state_dict": state}, path, pickle_protocol=protocol, **options)
                c.converts(path)

    with Case(
        "rezipped",
        "Archives that went through another zip tool: deflate, folder entries, another order, zip64 fields.",
        f"{SAVED}, then repacked by script with Python's zipfile; torch.load reads each. {LIVE}",
    ) as c:
        state = {**Net().state_dict(), **views()}
        torch.save(state, "model.pt")
        rezip("model.pt", "input/deflate.pt", zipfile.ZIP_DEFLATED, folders=True)
        rezip("model.pt", "input/unaligned.pt", root="some other name", order=lambda names: sorted(names, reverse=True))
        rezip("model.pt", "input/zip64.pt", zip64=True)
        os.remove("model.pt")
        c.expect(state)
        for path in sorted(Path("input").iterdir()):
            same_in_torch(path, state)
            c.converts(str(path))

    with Case(
        "save-options",
        "torch.save with checksums off (every CRC is 0), with 4096-byte alignment, and with GPU location tags.",
        f"{SAVED}; for cuda.pt the location tag was patched to say cuda:3, as no GPU was used. {LIVE}",
    ) as c:
        state = Net().state_dict()
        with config.patch({"save.compute_crc32": False}):
            torch.save(state, "input/no-crc.pt")
        with config.patch({"save.storage_alignment": 4096}):
            torch.save(state, "input/page-aligned.pt")
        with mock.patch("torch.serialization.location_tag", lambda _: "cuda:3"):
            torch.save(state, "input/cuda.pt")
        c.expect(state)
        for path in sorted(Path("input").iterdir()):
            same_in_torch(path, state)
            c.converts(str(path), first=[["verify", str(path)]])

    with Case(
        "big-endian",
        "A byteorder record of 'big': each element is swapped, each half of a complex one on its own.",
        f"{SAVED} on x86 with the storages swapped by script and sys.byteorder patched; torch.load reads it "
        f"back. {LIVE}",
    ) as c:
        state = {
            n: random_of(getattr(torch, n), 3, 5)
            for n in ("float64", "float32", "bfloat16", "int16", "uint8", "complex64")
        }
        state["view"] = state["float32"][1:].t()
        save_big_endian(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")

    with Case(
        "names",
        "A renamed archive, misleading extensions, and names outside ASCII or in need of JSON escapes.",
        f"{SAVED} and safetensors' save_file, then renamed. {LIVE}",
    ) as c:
        state = {
            name: torch.randn(2, 3)
            for name in ("\u5c42.0.\u6743\u91cd", "caf\u00e9.bias", "\U0001f525", 'a "b"\\c\td', "a/b c")
        }
        torch.save(state, "input/epoch=3.tmp")
        os.rename("input/epoch=3.tmp", "input/zip.safetensors")
        torch.save(state, "input/\u6a21\u578b 1.pt")
        torch.save(state, "input/legacy.pth.tar", **LEGACY)
        save_file(state, "input/safetensors.bin")
        with open("input/no-extension", "wb") as stream:
            torch.save(state, stream)
        c.expect(state)
        for path in sorted(Path("input").iterdir()):
            c.converts(str(path))
        c.round_trip("input/no-extension", "out/\u00e9 1.pt")

    with Case(
        "damaged",
        "Files that are cut short, lack a record, have a changed byte, or are not checkpoints at all.",
        f"{SAVED}, then damaged by script. {LIVE}",
    ) as c:
        state = Net().state_dict()
        torch.save(state, "input/model.pt")
        data = bytearray(Path("input/model.pt").read_bytes())
        rezip("input/model.pt", "input/record-gone.pt", edit=lambda n, d: None if n == "data/2" else d)
        rezip("input/model.pt", "input/record-short.pt", edit=lambda n, d: d[:-8] if n == "data/0" else d)
        data[data.index(state["head.weight"].numpy().tobytes()) + 9] ^= 0x10
        Path("input/bit-flip.pt").write_bytes(data)
        c.expect(state)
        c.converts("input/model.pt", first=[["verify", "input/model.pt"]])
        for size in (0, 3, len(data) // 2):
            c.refuses("input/model.pt", naming=["model.pt"], prepare={"truncate": {"input/model.pt": size}})
        for name in ("record-gone.pt", "record-short.pt"):
            c.refuses(f"input/{name}", naming=[name])
        c.check("verify", "input/bit-flip.pt", fails_naming=["bit-flip.pt"])
        oid = hashlib.sha256(data).hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(data)}\n"
        c.refuses("input/model.pt", naming=["model.pt", "LFS"], prepare={"write": {"input/model.pt": pointer}})
        c.refuses(
            "input/model.pt",
            naming=["model.pt"],
            prepare={"write": {"input/model.pt": "<!DOCTYPE html>\n<title>403</title>\n"}},
        )
        c.refuses("input/other.pt", naming=["other.pt"])


def tensors():
    groups = {
        "dtypes": (
            "The dtypes that have a storage class of their own.",
            "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64",
        ),
        "dtypes-untyped": (
            "Dtypes saved by _rebuild_tensor_v3: the storage counts bytes, offset and strides count elements.",
            "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu",
        ),
    }
    for name, (about, dtypes) in groups.items():
        with Case(name, about, REAL) as c:
            state = {n: random_of(getattr(torch, n), 3, 5) for n in dtypes.split()}
            state |= {f"{n}.view": t[1:, 2:].t() for n, t in state.items()}
            torch.save(state, "input/model.pt")
            c.expect(state)
            c.converts("input/model.pt")
            c.round_trip("input/model.pt", "out/m.pt")

    with Case(
        "dtype-fp4",
        "torch counts pairs of 4-bit floats, safetensors single ones: the last dimension doubles.",
        f"{SAVED} and safetensors' save_file. {LIVE}",
    ) as c:
        state = {"weight": random_of(torch.float4_e2m1fn_x2, 3, 5), "scale": random_of(torch.float8_e8m0fnu, 3, 1)}
        torch.save(state, "input/model.pt")
        save_file(state, "input/model.safetensors")
        c.expect(state)
        c.converts("input/model.pt")
        c.round_trip("input/model.safetensors", "out/m.pt")

    with Case(
        "views", "Tensors that share a storage at different offsets, and a small slice of a large storage.", REAL
    ) as c:
        torch.save(state := views(), "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")
        c.round_trip("input/model.pt", "out/m.pt")

    with Case("strides", "Transposed, permuted, channels_last, stepped, expanded and overlapping tensors.", REAL) as c:
        state = {
            "transposed": torch.randn(5, 7).t(),
            "square": torch.randn(4, 4).t(),
            "permuted": torch.randn(2, 3, 5, 2).bfloat16().permute(2, 0, 3, 1),
            "channels_last": torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last),
            "channels_last_3d": torch.randn(2, 3, 2, 3, 2).to(memory_format=torch.channels_last_3d),
            "columns": torch.randn(5, 9)[:, 3:7],
            "stepped": torch.randn(9, 11)[1::2, 2::3],
            "position_ids": torch.arange(13).expand(1, -1),
            "rows": torch.randn(5).expand(3, 5),
            "repeated": torch.randn(3, 1).expand(3, 4),
            "filled": torch.randn(()).expand(2, 3),
            "windows": torch.randn(11).unfold(0, 4, 2),
            "diagonal": torch.randn(5, 5).diagonal(1),
            "odd_unit_stride": torch.randn(6).as_strided((1, 6, 1), (1000, 1, 77)),
            "large": torch.randn(131, 67).half().t(),
        }
        torch.save(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")
        c.round_trip("input/model.pt", "out/m.pt")
        half = {k: v.bfloat16() if v.is_floating_point() else v for k, v in state.items()}
        c.converts("input/model.pt", "--dtype", "bf16", to=c.expect(half, "bf16.json"))

    with Case(
        "scalars-and-empty", "0-d tensors and tensors without elements, whose records have no data descriptor.", REAL
    ) as c:
        state = {
            "scalar": torch.randn(()),
            "picked": torch.randn(9)[4],
            "flag": torch.tensor(True),
            "one": torch.randn(1, 1),
            "empty": torch.zeros(0),
            "no_rows": torch.zeros(0, 5).bfloat16(),
            "no_middle": torch.zeros(3, 0, 2).long(),
            "past_end": torch.randn(4)[4:],
            "after": torch.randn(3),
        }
        torch.save(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")
        c.round_trip("input/model.pt", "out/m.pt")

    with Case("parameters", "nn.Parameter, nn.Buffer and a tensor subclass, with and without attributes.", REAL) as c:
        state = {
            "parameter": nn.Parameter(torch.randn(3, 5)),
            "frozen": nn.Parameter(torch.randn(5, 3).t(), False),
            "marked_parameter": nn.Parameter(torch.randn(7)),
            "marked_tensor": torch.randn(2, 2),
            "subclass": torch.randn(4).as_subclass(Tagged),
            "buffer": nn.Buffer(torch.randn(3)),
            "subclass_parameter": nn.Parameter(torch.randn(5).as_subclass(Tagged)),
            "needs_grad": torch.randn(2, requires_grad=True),
        }
        state["marked_parameter"].main_grad = torch.randn(7)
        state["marked_tensor"].partition_dim = 1
        torch.save(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")

    with Case("conj-neg", "Lazy conjugate and negation bits: the stored bytes are not the values.", REAL) as c:
        z = torch.randn(3, 5, dtype=torch.complex64)
        state = {"z": z, "conj": z.conj(), "adjoint": z.mH, "neg": torch.randn(7, dtype=torch.complex64).conj().imag}
        assert state["neg"].is_neg() and state["conj"].is_conj()
        torch.save(state, "input/model.pt")
        c.expect(state)
        c.converts("input/model.pt")

    with Case("numpy-values", "numpy arrays as values: their bytes sit in the pickle, in three encodings.", REAL) as c:
        rng = np.random.default_rng(1)
        arrays = {
            "f32": rng.normal(size=(3, 5)).astype("f4"),
            "fortran": np.asfortranarray(rng.normal(size=(2, 3, 4))),
            "big_endian": rng.integers(-999, 999, 5).astype(">i4"),
            "f16": rng.normal(size=7).astype("f2"),
            "mask": rng.random(6) > 0.5,
            "stepped": rng.integers(0, 255, (5, 4)).astype("u1")[::2],
            "zero_d": np.array(2.5),
            "empty": np.zeros((0, 3), "i8"),
        }
        weight = torch.randn(2, 3)
        c.expect(
            {"weight": weight}
            | {k: torch.from_numpy(v.astype(v.dtype.newbyteorder("="), order="C")) for k, v in arrays.items()}
        )
        for protocol in (2, 4, 5):
            torch.save(
                {"weight": weight, **arrays, "labels": np.array(["cat", "dog"]), "best": np.float64(0.75)},
                f"input/protocol{protocol}.pt",
                pickle_protocol=protocol,
            )
            c.converts(f"input/protocol{protocol}.pt")

    with Case(
        "unsupported",
        "Tensors that have no dense safetensors form are refused by name, never skipped; --exclude gets the rest.",
        REAL,
    ) as c:
        good = {"dense": torch.randn(3, 5)}
        c.expect(good)
        odd = {
            "coo": torch.randn(3, 4).relu().to_sparse(),
            "csr": torch.randn(3, 4).relu().to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(torch.randn(3, 4), 0.1, 2, torch.qint8),
            "meta": torch.empty(3, 4, device="meta"),
            "complex128": torch.randn(3, dtype=torch.complex128),
        }
        for kind, tensor in odd.items():
            torch.save(good | {"layer.odd_one": tensor}, f"input/{kind}.pt")
            c.refuses(f"input/{kind}.pt", naming=["layer.odd_one"])
            c.converts(f"input/{kind}.pt", "--exclude", "layer.odd_one")

    with Case(
        "torchscript",
        "A TorchScript archive is a program, not a checkpoint: say so.",
        f"torch.jit.save of torch {torch.__version__}.",
    ) as c:
        torch.jit.save(Scripted(), "input/model.pt")
        c.refuses("input/model.pt", naming=["model.pt", "TorchScript"])

    with Case(
        "cast",
        "--dtype on ties, subnormals, overflow, infinities and signed zeros; integers and bools stay as they are.",
        f"{SAVED}. Expected values are torch's own .to(dtype). There is no NaN in it.",
    ) as c:

        def both_signs(bits):
            values = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
            return torch.cat([values, -values])

        def around(*values):
            return both_signs([struct.unpack("<i", struct.pack("<f", v))[0] + d for v in values for d in (-1, 0, 1)])

        every = torch.arange(-(2**15), 2**15, 7, dtype=torch.int32).short()
        state = {
            "bf16_ties": both_signs(
                [
                    top << 16 | low
                    for top in (0, 1, 0x7F, 0x3F80, 0x3F81, 0x3FFF, 0x7F7E, 0x7F7F)
                    for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
                ]
            ),
            "fp16_ties": around(1 + 2**-11, 1 + 3 * 2**-11, 2 - 2**-11, 2049, 2051),
            "fp16_subnormal": around(2**-26, 2**-25, 2**-24, 3 * 2**-25, 5 * 2**-25, 2**-14 - 2**-25, 2**-14),
            "fp16_overflow": around(65504, 65520, 65536, 1e30),
            "infinity": both_signs([0x7F800000, 0]),
            "from_fp16": every.view(torch.float16)[~every.view(torch.float16).isnan()],
            "from_bf16": every.view(torch.bfloat16)[~every.view(torch.bfloat16).isnan()],
            "from_fp64": torch.tensor(
                [0.1, -1 / 3, 1e300, -1e300, 1e-300, 1e-40, 3e-6, 12345.678], dtype=torch.float64
            ),
            "random": torch.randn(37, 13),
            "steps": torch.tensor([2**40 + 1, -3]),
            "mask": torch.rand(5) > 0.5,
        }
        torch.save(state, "input/model.pt")
        for flag, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)):
            cast = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()}
            allow = ("--allow", "overflow") if flag == "fp16" else ()
            c.converts("input/model.pt", "--dtype", flag, *allow, to=c.expect(cast, f"{flag}.json"))


def nesting():
    with Case(
        "wrappers", "The usual keys around a state_dict, beside other tensors that are not the model's.", REAL
    ) as c:
        model = Net()
        optimizer = adam_steps(model, torch.randn(2, 3, 4, 4), torch.optim.SGD(model.parameters(), 0.1, 0.9))
        state = model.state_dict()
        c.expect(state)
        rest = {"epoch": 3, "best_loss": torch.tensor(0.25), "optimizer": optimizer.state_dict()}
        files = {key: rest | {key: state} for key in ("state_dict", "model", "module", "model_state_dict")}
        files["twice"] = {"model": {"state_dict": state, "arch": "net"}}
        files["model-is-a-name"] = {"model": "resnet", "state_dict": state}
        for name, content in files.items():
            torch.save(content, f"input/{name}.pt")
            c.converts(f"input/{name}.pt")

    with Case(
        "nested",
        "No wrapper key: dicts, lists and tuples are walked, and a tensor called 'model' is only a tensor.",
        REAL,
    ) as c:
        a, b, d, e, f = (torch.randn(n, 2) for n in range(1, 6))
        torch.save(
            {"model": a, "heads": {"left": {"w": b}, 7: d}, "stack": [e, None, (f, "text")], "step": 4}, "input/tree.pt"
        )
        c.expect({"model": a, "heads.left.w": b, "heads.7": d, "stack.0": e, "stack.2.0": f})
        c.converts("input/tree.pt")
        c.converts("input/tree.pt", "--state", "all")
        torch.save({"enc.w": a, "enc": {"w": b}}, "input/clash.pt")
        c.refuses("input/clash.pt", naming=["enc.w"])

    with Case(
        "prefixes",
        "Prefixes left by DataParallel and torch.compile stay unless --strip-prefix names them.",
        f"{SAVED}, of really wrapped modules. Expected values are the inner module's state_dict.",
    ) as c:
        model = nn.ModuleDict({"net": Net(), "module": randomized(nn.Linear(2, 3))})
        c.expect(model.state_dict())
        wrapped = {
            "module.": nn.DataParallel(model),
            "_orig_mod.": torch.compile(model),
            "module._orig_mod.": nn.DataParallel(torch.compile(model)),
        }
        for (prefix, module), name in zip(wrapped.items(), ("parallel", "compiled", "both"), strict=False):
            torch.save(module.state_dict(), f"input/{name}.pt")
            c.converts(f"input/{name}.pt", "--strip-prefix", prefix)
        c.converts("input/parallel.pt", to=c.expect(wrapped["module."].state_dict(), "prefixed.json"))

    with Case(
        "optimizer",
        "AdamW state keyed by integers: no parameter names are known, so the file's own path is the name.",
        REAL,
    ) as c:
        model = Net()
        optimizer = adam_steps(model, torch.randn(2, 3, 4, 4), torch.optim.AdamW(model.parameters()))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter": 3}, "input/ckpt.pt")
        c.expect(model.state_dict())
        moments = {
            f"optimizer.state.{n}.{k}": v
            for n, p in enumerate(model.parameters())
            for k, v in optimizer.state[p].items()
        }
        c.converts("input/ckpt.pt")
        c.converts("input/ckpt.pt", "--state", "optimizer", to=c.expect(moments, "optimizer.json"))
        everything = {f"model.{k}": v for k, v in model.state_dict().items()} | moments
        c.converts("input/ckpt.pt", "--state", "all", to=c.expect(everything, "all.json"))

    with Case(
        "lightning",
        "A Lightning checkpoint whose hyper_parameters make torch.load(weights_only=True) refuse it.",
        f"Trainer.save_checkpoint of lightning {lightning.__version__} on torch {torch.__version__}, after "
        f"two epochs. {LIVE}",
    ) as c:
        recipe = Recipe()
        recipe.owner = recipe
        model = Lit(
            argparse.Namespace(seed=1, sizes=[3, 5]),
            Path("data/train"),
            [PurePosixPath("cache"), PureWindowsPath("cache")],
            np.float64(0.01),
            np.int64(5),
            recipe,
            nn.GELU,
        )
        trainer = lightning.Trainer(
            max_epochs=2,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[lightning.pytorch.callbacks.EarlyStopping("loss")],
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 3, 4, 4), batch_size=2))
        trainer.save_checkpoint(path := "input/epoch=1-step=4.ckpt")
        assert torch.serialization.get_unsafe_globals_in_checkpoint(path)
        c.expect(model.state_dict())
        c.converts(path)
        c.converts(path, "--strip-prefix", "model.", to=c.expect(model.model.state_dict(), "inner.json"))
        c.check("inspect", path, stdout_has=["model.conv.weight"])

    with Case(
        "whole-module",
        "torch.save(model): parameters and persistent buffers under every name, and no plain attributes.",
        f"{SAVED}; in legacy.pt the class sources that torch embeds were replaced by a placeholder. "
        "Expected values are the live module's state_dict.",
    ) as c:
        model = randomized(Whole())
        torch.save(model, "input/zip.pt")
        torch.save({"epoch": 2, "model": model}, "input/wrapped.pt", pickle_protocol=4)
        with mock.patch(
            "torch.serialization.get_source_lines_and_file", lambda cls: ([f"class {cls.__name__}: ...\n"], 1, "net.py")
        ):
            torch.save(model, "input/legacy.pt", **LEGACY)
        c.expect(model.state_dict())
        for path in sorted(Path("input").iterdir()):
            c.converts(str(path))


if __name__ == "__main__":
    containers()
    tensors()
    nesting()
