"""Write the MindSpore cases beside this file.

Needs mindspore 2.10 with numpy 1.26 (its bfloat16 does not work with numpy 2). One CPU process:

    python make.py [FUNCTION...]
"""

import json
import sys
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
from make_common import ALL, CUT, DTYPES, SAVED, Case, Job, load, model, save
from make_layout_vectors import Layout
from mindspore.common.np_dtype import bfloat16
from mindspore.parallel import merge_sliced_parameter, transform_safetensors
from mindspore.train import CheckpointConfig, Model, ModelCheckpoint, serialization
from mindspore.train.checkpoint_pb2 import Checkpoint
from mindspore.train.node_strategy_pb2 import ParallelStrategyMap

ROOT = Path(__file__).parent
SRC, DST = ["--strategy", "src.ckpt"], ["--to-strategy", "dst.ckpt"]
CASES = []
case = CASES.append


def entry_end(path, count):
    """The byte at which the first `count` entries of a .ckpt file end."""
    data = path.read_bytes()
    data = data[:-17] if data[-17:-10] == b"crc_num" else data
    return Checkpoint(value=Checkpoint.FromString(data).value[:count]).ByteSize()


def only(tensors, test):
    return {name: value for name, value in tensors.items() if test(name)}


@case
def ckpt_dtypes():
    with Case(
        ROOT, "ckpt-dtypes", "Every .ckpt dtype, a scalar, and append_dict values; a string is no tensor.", SAVED
    ) as c:
        kinds = {name: bfloat16 if name == "bfloat16" else name for name in DTYPES}
        t = {f"w.{name}": (c.rng.random((3, 5)) * 100).astype(np.float32).astype(kind) for name, kind in kinds.items()}
        t |= {"w.bool": c.rng.random((3, 5)) > 0.5, "scale": np.array(0.37, np.float32), "权重.gamma": c.rng.random(3)}
        save(t, c.input / "net.ckpt", append_dict={"epoch_num": 3, "lr": 0.25, "done": True, "note": "héllo"})
        t |= {"epoch_num": np.array(3, np.int64), "lr": np.array(0.25, np.float32), "done": np.array(True)}
        c.converts("input/net.ckpt", t, *ALL)
        c.converts(
            "out/again.ckpt",
            t,
            *ALL,
            first=[["convert", "input/net.ckpt", "out/again.ckpt", "--to", "mindspore", *ALL]],
        )
        c.converts("input/net.ckpt", only(t, lambda n: n.startswith("w.uint")), "--include", "w.uint*", name="unsigned")
        c.check("inspect", "input/net.ckpt", stdout_has=["w.bfloat16"])
        c.refuses("input/net.ckpt", ["net.ckpt"], prepare={"truncate": {"input/net.ckpt": 300}})
        c.refuses("input/net.ckpt", ["net.ckpt"], prepare={"truncate": {"input/net.ckpt": 0}})
        c.oracle("ckpt_to_safetensors", lambda out: ms.ckpt_to_safetensors(c.path("input/net.ckpt"), out), {"*": t})


@case
def ckpt_sliced():
    origin = SAVED + " Its slice limit was lowered from 512 MiB to 1 KiB."
    with Case(ROOT, "ckpt-sliced", "Tensors spread over several entries, cut in mid-row.", origin) as c:
        t = {
            "a": c.rng.random((37, 19)).astype(np.float32),
            "b": c.rng.random(5),
            "c": c.rng.random((41, 31)).astype(np.float16),
        }
        with mock.patch.object(serialization, "SLICE_SIZE", 1):
            path = save({f"{n}.weight": a for n, a in t.items()}, c.input / "net.ckpt")
        t = {f"{n}.weight": a for n, a in t.items()}
        c.converts("input/net.ckpt", t)
        c.refuses("input/net.ckpt", ["c.weight"], prepare={"truncate": {"input/net.ckpt": entry_end(path, 6)}})
        c.oracle("ckpt_to_safetensors", lambda out: ms.ckpt_to_safetensors(str(path), out), {"*": t})


@case
def ckpt_old():
    origin = "Assembled by script with MindSpore's protobuf classes, after the writer of older releases."
    with Case(
        ROOT,
        "ckpt-old-scalars",
        "Older writers give a scalar dims [0]; a hash table (MapParameter) sits between tensors.",
        origin,
    ) as c:
        t = {
            "fc.weight": c.rng.random((3, 5)).astype(np.float32),
            "fc.alpha": np.array(0.7, np.float32),
            "fc.beta": np.array([0.2], np.float32),
        }
        message = Checkpoint()
        for name, a in t.items():
            tensor = {"dims": a.shape or [0], "tensor_type": "Float32", "tensor_content": a.tobytes()}
            message.value.add(tag=name, tensor=tensor)
        c.input.mkdir()
        (c.input / "net.ckpt").write_bytes(message.SerializeToString())
        arrays = np.array([4, 9], np.int32), np.ones((2, 3), np.float32), np.zeros(2, np.int32)
        parts = [{"dims": a.shape, "tensor_type": a.dtype.name, "tensor_content": a.tobytes()} for a in arrays]
        message.value.insert(1, Checkpoint.Value(tag="table", maptensor={"tensor": parts}))
        (c.input / "with_map.ckpt").write_bytes(message.SerializeToString())
        assert len(ms.load_checkpoint(c.path("input/with_map.ckpt"))["table"]) == 3
        c.converts("input/net.ckpt", t)
        c.converts("input/with_map.ckpt", t, "--exclude", "table*")
        c.oracle(
            "ckpt_to_safetensors on net.ckpt",
            lambda out: ms.ckpt_to_safetensors(c.path("input/net.ckpt"), out),
            {"*": t},
        )


@case
def crc():
    with Case(
        ROOT, "crc", "crc_check=True in both formats; each bad.* has one bit of tensor data flipped by script.", SAVED
    ) as c:
        t = model(c.rng, layers=1, rows=5, columns=3) | {"Z.half": c.rng.random(9).astype(np.float16)}
        for suffix in ("ckpt", "safetensors"):
            data = bytearray(save(t, c.input / f"good.{suffix}", crc_check=True).read_bytes())
            data[data.index(t["head.weight"].tobytes()) + 9] ^= 1
            (c.input / f"bad.{suffix}").write_bytes(data)
            c.converts(f"input/good.{suffix}", t, first=[["verify", f"input/good.{suffix}"]])
            c.check("verify", f"input/bad.{suffix}", fails_naming=[f"bad.{suffix}"])


@case
def encrypted():
    with Case(ROOT, "ckpt-encrypted", "An encrypted file is called encrypted, not corrupt.", SAVED) as c:
        for mode in ("AES-GCM", "AES-CBC", "SM4-CBC"):
            save({"w": c.rng.random(6)}, c.input / f"{mode}.ckpt", enc_key=b"0123456789abcdef", enc_mode=mode)
            c.refuses(f"input/{mode}.ckpt", ["encrypt"])


@case
def name_map():
    with Case(
        ROOT,
        "name-map",
        "One file to the other format with a name map that swaps two names; bf16 and packed int4.",
        SAVED,
    ) as c:
        t = model(c.rng, layers=1, rows=5, columns=3, dtype=bfloat16) | {
            "q.weight": c.rng.integers(-128, 128, (3, 4), np.int8)
        }
        names = {"embed.weight": "head.weight", "head.weight": "embed.weight", "layers.0.wq.bias": "blocks.0.q.bias"}
        for suffix in ("ckpt", "safetensors"):
            save(t | {"q.weight": ms.Tensor(t["q.weight"], ms.qint4x2)}, c.input / f"net.{suffix}")
        (c.dir / "names.json").write_text(json.dumps(names))
        renamed = {names.get(n, n): a for n, a in t.items()}
        c.converts("input/net.safetensors", t)
        c.converts("input/net.ckpt", renamed, "--name-map", "names.json", name="renamed")
        c.converts(
            "out/m.ckpt",
            renamed,
            first=[["convert", "input/net.safetensors", "out/m.ckpt", "--to", "mindspore", "--name-map", "names.json"]],
        )
        c.refuses(
            "input/net.ckpt",
            ["head.weight"],
            "--name-map",
            "clash.json",
            prepare={"write": {"clash.json": '{"embed.weight": "head.weight"}'}},
        )
        c.oracle(
            "ckpt_to_safetensors",
            lambda out: ms.ckpt_to_safetensors(c.path("input/net.ckpt"), out, names),
            {"*": renamed},
        )
        c.oracle(
            "safetensors_to_ckpt",
            lambda out: ms.safetensors_to_ckpt(c.path("input/net.safetensors"), out, names),
            {"*": renamed},
        )


@case
def per_file():
    with Case(
        ROOT,
        "per-file",
        "Each file of folders rank0, rank1 changes format and keeps its name; a regex picks files.",
        SAVED,
    ) as c:
        files = {f"rank{r}/net-{step}": model(c.rng, 1, 3, 2) for r in (0, 1) for step in ("1_5", "2_5")}
        for stem, t in files.items():
            save(t, c.input / f"{stem}.ckpt")
        wanted = {f"out/{stem}.safetensors": c.expect(t, stem.replace("/", "_")) for stem, t in files.items()}
        c.check("convert", "input", "out", "--per-file", "--to", "safetensors", "--threads", "2", tensors=wanted)
        c.check(
            "convert",
            "input",
            "out",
            "--per-file",
            "--to",
            "safetensors",
            "--match",
            r"2_\d",
            tensors={f"out/rank{r}/*.safetensors": wanted[f"out/rank{r}/net-2_5.safetensors"] for r in (0, 1)},
        )
        (c.dir / "names.json").write_text('{"head.weight": "lm_head.weight"}')
        renamed = {n.replace("head", "lm_head"): a for n, a in files["rank1/net-1_5"].items()}
        c.converts(
            "out/b/rank1/net-1_5.ckpt",
            renamed,
            name="renamed",
            first=[
                ["convert", "input", "out/a", "--per-file", "--to", "safetensors"],
                [
                    "convert",
                    "out/a",
                    "out/b",
                    "--per-file",
                    "--to",
                    "mindspore",
                    "--match",
                    "1_5",
                    "--name-map",
                    "names.json",
                ],
            ],
        )
        c.oracle(
            "ckpt_to_safetensors",
            lambda out: ms.ckpt_to_safetensors(c.path("input"), out, None, r"2_\d", 2),
            {f"rank{r}/*": files[f"rank{r}/net-2_5"] for r in (0, 1)},
        )


@case
def trained():
    origin = (
        "Written by MindSpore 2.10 Model.train with ModelCheckpoint on CPU; expected values are the live parameters."
    )
    with Case(
        ROOT,
        "trained-adam",
        "A real run: model and Adam state share one flat file, and epoch 10 sorts before 9 as text.",
        origin,
    ) as c:
        ms.set_seed(1)
        net = ms.nn.SequentialCell(ms.nn.Dense(5, 7), ms.nn.BatchNorm1d(7), ms.nn.Dense(7, 3))
        optimizer = ms.nn.Adam(net.trainable_params(), 0.01)
        data = ms.dataset.NumpySlicesDataset(
            tuple(c.rng.random((8, n)).astype(np.float32) for n in (5, 3)), ["x", "y"], shuffle=False
        )
        config = CheckpointConfig(save_checkpoint_steps=2, keep_checkpoint_max=2, append_info=["epoch_num", "step_num"])
        Model(net, ms.nn.MSELoss(), optimizer).train(10, data.batch(4), ModelCheckpoint("net", c.path("input"), config))
        for graph in c.input.glob("*.meta"):
            graph.unlink()
        weights = {p.name: p.asnumpy() for p in net.get_parameters()}
        rest = {p.name: p.asnumpy() for p in optimizer.get_parameters()} | {
            "epoch_num": np.array(10),
            "step_num": np.array(20),
        }
        c.check(
            "latest",
            "input",
            stdout_has=["net-10_2.ckpt"],
            prepare={"write": {"input/net-11_2.tmp": "\n", "input/net-graph.meta": "\n"}},
        )
        c.check("latest", "input", stdout_has=["net-9_2.ckpt"], prepare={"truncate": {"input/net-10_2.ckpt": 100}})
        c.converts("input", weights, name="model")
        c.converts("input/net-10_2.ckpt", weights | rest, *ALL, name="all")
        c.oracle(
            "ckpt_to_safetensors",
            lambda out: ms.ckpt_to_safetensors(c.path("input/net-10_2.ckpt"), out),
            {"*": weights | rest},
        )


@case
def mp4_to_mp2():
    with Case(
        ROOT, "mp4-to-mp2", "Four model-parallel ranks to one file, two ranks and a unified folder; damaged inputs."
    ) as c:
        t = model(c.rng, counters=True)
        src, dst = Job.of(t, mp=4), Job.of(t, mp=2)
        flags = c.standard(t, src, dst)
        c.reshards("input", dst, t, *flags, *DST, "--threads", "2")
        c.converts(
            "input", only(t, lambda n: n.startswith("layers.1.")), *SRC, "--include", "layers.1.*", name="layer1"
        )
        c.check(
            "convert",
            "input",
            "out",
            "--to",
            "mindspore-unified",
            *flags,
            tensors={
                "out/part*.safetensors": c.expect(only(t, lambda n: n in src.listed), "parts"),
                "out/hyper_param.safetensors": c.expect(only(t, lambda n: n not in src.listed), "hyper"),
            },
        )
        c.converts(
            "out/u",
            t,
            *ALL,
            first=[["convert", "input", "out/u", "--to", "mindspore-unified", "--max-shard-size", "3KB", *flags]],
        )
        c.transform_oracle(dst, t, label="with safetensors output (safetensors 0.8.0)", output_format="safetensors")
        c.unified_oracle(t)
        c.check("strategy", "show", "src.ckpt", stdout_has=["layers.1.wo.weight"])
        file = "input/rank_1/llama_rank_1-1_4.safetensors"
        for gone in (2, 3):
            c.refuses("input", ["rank", str(gone)], *flags, prepare={"remove": [f"input/rank_{gone}"]})
        c.check(
            "reshard", "input", "out", *flags, *DST, prepare={"remove": ["input/rank_3"]}, fails_naming=["rank", "3"]
        )
        c.refuses("input", ["rank_1"], *flags, prepare={"truncate": {file: 2000}})
        c.refuses("input", ["strategy"])
        c.refuses("input", ["src.ckpt"], *flags, prepare={"truncate": {"src.ckpt": 101}})
        c.refuses("input", ["rank"], "--strategy", "dst.ckpt")


@case
def one_to_mp3():
    with Case(ROOT, "one-to-mp3", "A whole file to three ranks; a size that the cut does not divide is refused.") as c:
        t = model(c.rng, rows=15, columns=9, counters=True)
        save(t, c.input / "net.safetensors")
        dst = Job.of(t, mp=3)
        dst.write_strategy(c.dir / "dst.ckpt")
        Job({"layers.0.wq.bias": Layout([2], [0])}).write_strategy(c.dir / "halves.ckpt")
        c.reshards("input/net.safetensors", dst, t, *DST, *ALL)
        c.check(
            "reshard", "input/net.safetensors", "out", "--to-strategy", "halves.ckpt", fails_naming=["layers.0.wq.bias"]
        )
        c.transform_oracle(dst, t, None, source="input/net.safetensors")


@case
def ckpt_ranks():
    with Case(
        ROOT,
        "ckpt-dp2mp2-to-mp4",
        ".ckpt ranks with replicas: either replica will do; .ckpt output; a file that ends between entries.",
    ) as c:
        t = model(c.rng, counters=True)
        dst = Job.of(t, mp=4)
        flags = c.standard(t, Job.of(t, dp=2, mp=2), dst, ".ckpt", crc_check=True)
        c.converts(
            "out/r",
            t,
            "--strategy",
            "dst.ckpt",
            *ALL,
            first=[["reshard", "input", "out/r", *flags, *DST, "--to", "mindspore"]],
        )
        c.check(
            "convert",
            "out/r",
            "out/s",
            "--per-file",
            "--to",
            "safetensors",
            *ALL,
            first=[["reshard", "input", "out/r", *flags, *DST, "--to", "mindspore"]],
            tensors={"out/s/rank_2/*.safetensors": "expected/rank_2.json"},
        )
        c.converts("input", t, *flags, prepare={"remove": ["input/rank_2", "input/rank_3"]})
        c.refuses("input", ["rank"], *flags, prepare={"remove": ["input/rank_1", "input/rank_3"]})
        file = "input/rank_1/llama_rank_1-1_4.ckpt"
        c.refuses(
            "input",
            ["head.weight"],
            *flags,
            prepare={"remove": ["input/rank_3"], "truncate": {file: entry_end(c.dir / file, 9)}},
        )


@case
def mp3_to_mp2():
    with Case(ROOT, "bf16-mp3-to-mp2", "bf16 .ckpt ranks, and rank counts of which neither divides the other.") as c:
        t = model(c.rng, dtype=bfloat16)
        c.standard(t, Job.of(t, mp=3), Job.of(t, mp=2), ".ckpt")


@case
def opt_axes():
    with Case(
        ROOT, "opt-shard-axes", "Optimizer sharding where the replicas lie on the last axis, or on two axes, or on all."
    ) as c:
        plans = {
            "last": ([2, 4], [1, -1], -1),
            "outer": ([2, 2, 2], [-1, 1], -1),
            "pairs": ([2, 2, 2], [1, -1], 2),
            "all": ([8], [-1, -1], 4),
        }
        t = {n: c.rng.random((24, 6)).astype(np.float32) for n in plans}
        c.standard(t, Job({n: Layout(*p) for n, p in plans.items()}), Job({n: Layout([2], [-1, 0]) for n in plans}))


@case
def opt_crossed():
    origin = CUT + " The pieces equal those of MindSpore's run-time slicer."
    with Case(
        ROOT,
        "opt-shard-crossed",
        "Optimizer sharding under tensor map [0, 1], which MindSpore's converter scrambles.",
        origin,
    ) as c:
        t = {"w": c.rng.random((12, 10)).astype(np.float32)}
        c.standard(t, Job({"w": Layout([2, 2, 2], [0, 1], -1)}), None)


@case
def several_axes():
    with Case(
        ROOT, "several-axes", "One dimension cut by two device axes, in both orders; the 1-D form ends in an empty map."
    ) as c:
        t = {n: c.rng.random(s).astype(np.float32) for n, s in {"a": (12, 8), "b": (6, 20), "bias": (20,)}.items()}
        src = Job(
            {"a": Layout([2, 2], [[0, 1], -1]), "b": Layout([2, 2], [-1, [1, 0]]), "bias": Layout([2, 2], [[0, 1]])}
        )
        dst = Job({"a": Layout([2, 2], [-1, [0, 1]]), "b": Layout([2, 2], [1, 0]), "bias": Layout([2, 2], [[1, 0]])})
        c.standard(t, src, dst)


@case
def pp_to_one():
    with Case(
        ROOT, "pp2-to-pp1", "Two stages joined; the strategy as a merged file and as a folder with a file per rank."
    ) as c:
        t = model(c.rng, counters=True)
        src = Job.of(t, mp=2, pp=2)
        flags = c.standard(t, src, Job.of(t, mp=4))
        src.write_folder(c.dir / "strategy")
        c.converts("input", t, "--strategy", "strategy", *ALL)
        c.converts(
            "input", t, "--strategy", "out/s.ckpt", *ALL, first=[["strategy", "merge", "strategy", "out/s.ckpt"]]
        )
        c.refuses("input", ["rank", "2"], *flags, prepare={"remove": ["input/rank_2", "input/rank_3"]})
        c.refuses("input", ["strategy"], "--strategy", "strategy/ckpt_strategy_rank_0.ckpt")
        c.unified_oracle(t)


@case
def pp_to_pp():
    with Case(ROOT, "json-pp3-to-pp2", "Layers change stage; JSON strategies; one rank per source stage.") as c:
        t = model(c.rng, 6, 6, 4, counters=True)
        c.standard(t, Job.of(t, pp=3), Job.of(t, mp=2, pp=2), ".ckpt", ".json")


@case
def pipeline_only():
    with Case(ROOT, "pipeline-only", "Stages of one rank whose device matrix is empty.") as c:
        t = model(c.rng, 2, 5, 3)
        stages = [{n: Layout([], [-1] * t[n].ndim) for n in stage} for stage in Job.of(t, pp=2).stages]
        c.standard(t, Job(*stages), None)


@case
def shared():
    with Case(
        ROOT,
        "pp-shared-embedding",
        "One tensor in the first and last stage, with a layout for each; the last stage need not save it.",
    ) as c:
        t = model(c.rng)
        del t["head.weight"]
        src, dst = Job.of(t, mp=2, pp=2), Job.of(t, dp=2, pp=2)
        src.stages[1]["embed.weight"] = Layout([2], [-1, 0])
        dst.stages[1]["embed.weight"] = Layout([2], [0, -1])
        flags = c.standard(t, src, dst)
        src.write_ranks(t, c.dir / "once", ranks=[0, 1])
        src.write_ranks(only(t, lambda n: n != "embed.weight"), c.dir / "once", ranks=[2, 3])
        c.converts("once", t, *flags)
        c.reshards("once", dst, t, *flags, *DST)
        c.transform_oracle(dst, t, source="once", label="from once/")


@case
def by_rank():
    with Case(
        ROOT, "by-rank", "One destination rank, with only the source ranks of rank_list_for_transform on the disk."
    ) as c:
        t = model(c.rng, 4, counters=True)
        src, dst = Job.of(t, dp=2, mp=2, pp=2), Job.of(t, mp=4, pp=2)
        strategies = str(src.write_strategy(c.dir / "src.ckpt")), str(dst.write_strategy(c.dir / "dst.ckpt"))
        needed = sorted(map(int, ms.rank_list_for_transform(7, *strategies)))
        src.write_ranks(t, c.input, ".ckpt", ranks=needed)
        src.write_ranks(t, c.dir / "safetensors", ranks=needed)
        for source, tool in (
            ("input", ms.transform_checkpoint_by_rank),
            ("safetensors", transform_safetensors.transform_safetensors_by_rank),
        ):
            files = {r: str(next((c.dir / source / f"rank_{r}").iterdir())) for r in needed}
            c.reshards(source, dst, t, *SRC, *DST, *ALL, rank=7)
            c.oracle(
                tool.__name__,
                lambda out, tool=tool, files=files: tool(
                    7, files, f"{out}/r{Path(files[needed[0]]).suffix}", *strategies
                ),
                {"*": dst.held(t, 7)},
            )
        c.check("plan", "input", *SRC, *DST, "--rank", "7", stdout_has=["7"])
        for rank in ("1", "8"):
            c.check("reshard", "input", "out", *SRC, *DST, "--rank", rank, fails_naming=["rank"])


@case
def by_stage():
    with Case(
        ROOT,
        "by-stage",
        "One source stage at a time, from that stage's strategy alone; parts/ is MindSpore's output for both.",
    ) as c:
        t = model(c.rng)
        src, dst = Job.of(t, mp=2, pp=2), Job.of(t, dp=2, mp=1, opt=-1)
        src.write_ranks(t, c.input, ".ckpt")
        src.write_strategy(c.dir / "src.ckpt")
        dst.write_strategy(c.dir / "dst.ckpt")
        for stage in (0, 1):
            own = src.write_stage(stage, c.dir / f"stage{stage}.ckpt")
            part = only(t, lambda n, stage=stage: n in src.stages[stage])
            others = [f"input/rank_{r}" for r in src.ranks if r // 2 != stage]
            c.reshards(
                "input",
                dst,
                part,
                "--strategy",
                own.name,
                *DST,
                "--stage",
                str(stage),
                name=f"stage{stage}",
                prepare={"remove": others},
            )
            c.transform_oracle(dst, part, own.name, label=f"for stage {stage}")
            ms.transform_checkpoints(c.path("input"), c.path("parts"), "net", str(own), c.path("dst.ckpt"))
        c.reshards("input", dst, part, *SRC, *DST, "--stage", "1")
        c.converts("parts", t, "--strategy", "dst.ckpt")

        def by_stage_tool(out):
            ms.ckpt_to_safetensors(c.path("input"), f"{out}/in")
            transform_safetensors.transform_safetensors_by_stage(f"{out}/in", out, "c", str(own), c.path("dst.ckpt"))

        c.oracle("transform_safetensors_by_stage", by_stage_tool, {f"rank_{r}/*": dst.held(part, r) for r in dst.ranks})


@case
def dedup():
    origin = CUT + " MindSpore's remove_param_redundancy chose which rank saves what."
    for name, suffix, shape in (
        ("dedup-dp2mp2pp2", ".safetensors", {"mp": 2, "pp": 2}),
        ("dedup-ckpt-dp4", ".ckpt", {"dp": 4, "opt": 2}),
    ):
        with Case(ROOT, name, "remove_redundancy=True: each piece is in only one of its replicas' files.", origin) as c:
            t = model(c.rng, states=["adam_m"], counters=True)
            flags = c.standard(t, Job.of(t, **{"dp": 2} | shape), Job.of(t, mp=2), suffix, dedup=True)
            c.refuses("input", ["rank"], *flags, prepare={"remove": ["input/rank_3"]})
            if suffix == ".safetensors":
                c.unified_oracle(t, merge_with_redundancy=False)


@case
def steps():
    origin = CUT + " Names and meta.json follow MindFormers."
    with Case(
        ROOT,
        "steps",
        "Several steps in each rank folder; the newest is on one rank only and must not be mixed in.",
        origin,
    ) as c:
        runs = {step: model(c.rng, 1, 6, 4) for step in ("1_2", "9_2", "11_2", "12_2")}
        job = Job.of(runs["1_2"], mp=2)
        job.write_strategy(c.dir / "src.ckpt")
        for step, t in runs.items():
            job.write_ranks(t, c.input, step=step, ranks=[0] if step == "12_2" else None)
        metas = {
            f"input/rank_{r}/meta.json": json.dumps(
                {"last_epoch": e, "last_step": 2, "last_ckpt_file": f"llama_rank_{r}-{e}_2.safetensors"}
            )
            for r, e in ((0, 12), (1, 11))
        }

        def file(rank, step):
            return f"input/rank_{rank}/llama_rank_{rank}-{step}.safetensors"

        c.check("latest", "input", stdout_has=["11_2"])
        c.check("latest", "input", stdout_has=["11_2"], prepare={"write": metas})
        c.check("latest", "input", stdout_has=["9_2"], prepare={"truncate": {file(1, "11_2"): 700}})
        c.converts("input", runs["11_2"], *SRC, name="11_2")
        c.converts("input", runs["1_2"], *SRC, "--suffix", "1_2", name="1_2")
        c.converts("input", runs["9_2"], *SRC, "--suffix", "9_2", name="9_2", prepare={"write": metas})
        c.refuses("input", ["rank", "1"], *SRC, "--suffix", "12_2")
        c.refuses("input", ["7_7"], *SRC, "--suffix", "7_7")
        c.refuses("input", ["rank"], *SRC, prepare={"remove": [file(0, step) for step in ("1_2", "9_2", "11_2")]})
        c.unified_oracle(runs["1_2"], file_suffix="1_2")
        c.transform_oracle(None, runs["11_2"], label="with no suffix")


@case
def unified():
    origin = (
        "input/ is the output of MindSpore 2.10 unified_safetensors;"
        " old/ is its content in the older shape, assembled by script. " + CUT
    )
    with Case(
        ROOT,
        "unified",
        "A unified folder to one file and to ranks; hyper_param holds counters and one rank's accu_grads.",
        origin,
    ) as c:
        t = model(c.rng, states=["adam_m", "accu_grads"], counters=True)
        src = Job.of(t, mp=2)
        c.oracle(
            "unified_safetensors, which leaves accu_grads unmerged,",
            lambda out: (
                src.write_ranks(t, Path(out) / "ranks"),
                ms.unified_safetensors(f"{out}/ranks", str(src.write_strategy(Path(out) / "s.ckpt")), c.path("input")),
                save(load(c.input.glob("*.safetensors")), Path(out) / "all.ckpt"),
            ),
            {"all.ckpt": t},
        )
        t = only(t, lambda n: "accu_grads" not in n)
        dst = Job.of(t, dp=2, pp=2, opt=-1)
        dst.write_strategy(c.dir / "dst.ckpt")
        index = {n: f"part{i % 2}.safetensors" for i, n in enumerate(sorted(dst.listed))}
        for part in ("part0.safetensors", "part1.safetensors", None):
            save(
                only(t, lambda n, part=part: index.get(n) == part), c.dir / "old" / (part or "hyper_param.safetensors")
            )
        (c.dir / "old" / "param_name_map.json").write_text(json.dumps(index, indent=4))
        flags = [*ALL, "--exclude", "accu_grads.*"]
        c.converts("input", t, *flags)
        c.converts("input", only(t, lambda n: n in dst.listed and "adam" not in n), name="model")
        c.converts("old", t, *ALL)
        c.reshards("input", dst, t, *DST, *flags)
        c.reshards("old", dst, t, *DST, *ALL, rank=2)
        c.refuses("old", ["part1"], prepare={"remove": ["old/part1.safetensors"]})
        c.oracle(
            "load_distributed_checkpoint from old/",
            lambda out: ms.load_distributed_checkpoint(
                None,
                predict_strategy=c.path("dst.ckpt"),
                format="safetensors",
                unified_safetensors_dir=c.path("old"),
                dst_safetensors_dir=out,
                max_process_num=2,
            ),
            {f"rank_{r}/*": dst.held(t, r) for r in dst.ranks},
        )


@case
def unified_accu():
    with Case(
        ROOT, "unified-accu-grads", "Gradient accumulators stay out of a unified folder's parts; ranks keep them."
    ) as c:
        t = model(c.rng, 1, states=["accu_grads"])
        flags = c.standard(t, Job.of(t, mp=2), None)
        parts = only(t, lambda n: "accu_grads" not in n)
        c.check(
            "convert",
            "input",
            "out",
            "--to",
            "mindspore-unified",
            *flags,
            tensors={"out/part*.safetensors": c.expect(parts, "parts")},
        )
        c.oracle(
            "unified_safetensors",
            lambda out: ms.unified_safetensors(c.path("input"), c.path("src.ckpt"), out),
            {"part*": parts},
        )


@case
def unlisted():
    with Case(
        ROOT,
        "not-in-strategy",
        "A tensor that a strategy does not list is whole on that side, whatever the other side says.",
    ) as c:
        t = {n: c.rng.random((6, 4)).astype(np.float32) for n in ("both", "only_src", "only_dst", "neither")}
        rows, columns = Layout([2], [0, -1]), Layout([2], [-1, 0])
        c.standard(
            t, Job({"both": rows, "only_src": rows}), Job({"both": columns, "only_dst": rows, "never_saved": rows})
        )


@case
def copies():
    with Case(
        ROOT,
        "identical-ranks",
        "Data parallel or integrated_save=True: every rank has the whole tensors, and no strategy is needed.",
        SAVED,
    ) as c:
        t = model(c.rng, 1, 5, 3)
        for rank in range(3):
            save(t, c.input / f"rank_{rank}" / "net-1_4.ckpt")
        c.converts("input", t)
        c.transform_oracle(None, t, None)


@case
def manual_split():
    origin = (
        "Pieces and strategy assembled by script and saved by MindSpore 2.10; expected values are the whole tensors."
    )
    with Case(
        ROOT, "uneven-and-field", "Embedding tables cut by param_split_shape (uneven rows) and by field.", origin
    ) as c:
        t = {"uneven": c.rng.random((12, 3)).astype(np.float32), "fields": c.rng.random((24, 3)).astype(np.float32)}
        pieces = {
            "uneven": np.split(t["uneven"], [5, 7]),
            "fields": [p.reshape(-1, 3) for p in np.split(t["fields"].reshape(4, 6, 3), 3, 1)],
        }
        path = Job({n: Layout([3], [0, -1]) for n in t}).write_strategy(c.dir / "src.ckpt")
        message = ParallelStrategyMap.FromString(path.read_bytes())
        uneven, fields = (item.parallel_layouts for item in message.parallel_layout_item)
        uneven.param_split_shape[0].dim.extend([5, 2, 5])
        uneven.indices_offset[0].dim.extend([0, 5, 7])
        fields.field = 4
        path.write_bytes(message.SerializeToString())
        for rank in range(3):
            save({n: p[rank] for n, p in pieces.items()}, c.input / f"rank_{rank}" / "net-1_4.ckpt")
        c.converts("input", t, *SRC)
        strategy = ms.build_searched_strategy(str(path))
        merged = {n: merge_sliced_parameter([ms.Parameter(a, n) for a in p], strategy) for n, p in pieces.items()}
        c.oracle("merge_sliced_parameter", lambda out: save(merged, Path(out) / "m.ckpt"), {"*": t})
        c.transform_oracle(None, t)


if __name__ == "__main__":
    for make in CASES:
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            make()
