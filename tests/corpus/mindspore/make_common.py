"""Building blocks of make.py: toy models, parallel jobs, and a recorder of cases."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from make_layout_vectors import Layout
from mindspore.train._utils import get_parameter_redundancy, remove_param_redundancy
from mindspore.train.node_strategy_pb2 import ParallelStrategyMap

DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
}
SAVED = "Written by MindSpore 2.10 save_checkpoint on CPU; expected values are the arrays given to it."
CUT = (
    "A script cut random whole tensors by the rule of docs/formats/mindspore.md; MindSpore 2.10 save_checkpoint wrote"
    " the pieces. Strategies were built by script (protobuf ones with MindSpore's classes), not by its compiler,"
    " and merged by its merge_pipeline_strategys. Expected values are numpy slices of the whole tensors."
)
ALL = ["--state", "all"]
ONE = "out/m.safetensors"


def digests(tensors):
    def digest(a):
        shape = ",".join(map(str, a.shape))
        return f"{DTYPES[a.dtype.name]} [{shape}] {hashlib.sha256(a.tobytes()).hexdigest()[:16]}"

    return {name: digest(tensors[name]) for name in sorted(tensors)}


def save(tensors, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = [{"name": n, "data": a if isinstance(a, ms.Tensor) else ms.Tensor(a)} for n, a in tensors.items()]
    ms.save_checkpoint(entries, str(path), format=path.suffix[1:], **options)
    return path


def load(paths):
    found = {}
    for path in sorted(paths):
        found |= ms.load_checkpoint(str(path), format=path.suffix[1:])
    return {name: value.asnumpy() for name, value in found.items() if not isinstance(value, str)}


def model(rng, layers=2, rows=24, columns=12, dtype=np.float32, states=(), counters=False):
    """Random tensors under Llama-like names; `states` are optimizer prefixes such as adam_m."""
    shapes = {"embed.weight": (2 * rows, columns)}
    for i in range(layers):
        shapes |= {
            f"layers.{i}.wq.weight": (rows, columns),
            f"layers.{i}.wq.bias": (rows,),
            f"layers.{i}.wo.weight": (rows, columns),
            f"layers.{i}.norm.weight": (7,),
        }
    shapes["head.weight"] = (2 * rows, columns)
    tensors = {name: rng.standard_normal(shape).astype(np.float32).astype(dtype) for name, shape in shapes.items()}
    for state in states:
        tensors |= {f"{state}.{name}": rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    if counters:
        tensors |= {
            "global_step": rng.integers(1, 999, 1, np.int32),
            "epoch_num": np.array(3, np.int64),
            "loss_scale": np.array(1024, np.float32),
        }
    return tensors


class Job:
    """A parallel job: for each pipeline stage, the layout of each tensor in it."""

    def __init__(self, *stages):
        self.stages = stages
        self.width = next(iter(stages[0].values())).ranks
        self.ranks = range(self.width * len(stages))
        self.listed = {name for stage in stages for name in stage}

    @classmethod
    def of(cls, tensors, dp=1, mp=1, pp=1, opt=0):
        """The usual transformer layout of model()'s tensors."""
        layers = 1 + max(int(n.split(".")[1]) for n in tensors if n.startswith("layers."))
        stages = [{} for _ in range(pp)]
        matrix, axis = [size for size in (dp, mp) if size > 1] or [1], 0 if mp > 1 else -1
        for name in tensors:
            if "layers." in name:
                stage = int(name.split("layers.")[1].split(".")[0]) * pp // layers
            elif name.endswith("weight"):
                stage = pp - 1 if "head" in name else 0
            else:
                continue
            if "norm" in name:
                stages[stage][name] = Layout(matrix, [-1])
            else:
                stages[stage][name] = Layout(
                    matrix, [-1, axis] if "wo" in name else [axis, -1][: tensors[name].ndim], opt
                )
        return cls(*stages)

    def held(self, tensors, rank):
        stage = self.stages[rank // self.width]
        return {
            name: stage[name].piece(whole, rank % self.width) if name in stage else whole
            for name, whole in tensors.items()
            if name in stage or name not in self.listed
        }

    def write_stage(self, stage, path, tensors=None):
        """One stage's strategy file; the JSON form also needs the tensors, for their shapes."""
        path.parent.mkdir(parents=True, exist_ok=True)
        node, cuts = f"MatMul_{next(iter(self.stages[stage]))}", [[self.width, 1], [1, 1]]
        if path.suffix == ".json":
            layouts = {
                name: {
                    "dev_matrix": layout.dev_matrix,
                    "field": 0,
                    "opt_weight_shard_size": layout.opt_size,
                    "opt_weight_shard_step": layout.opt_step,
                    "tensor_map": layout.tensor_map,
                    "tensor_shape": tensors[name].shape,
                }
                for name, layout in self.stages[stage].items()
            }
            path.write_text(
                json.dumps(
                    {
                        "current_stage": 1,
                        "parallel_layout_item": layouts,
                        "parallel_strategy_item": {node: {"parallel_strategy": cuts, "stage": stage}},
                    }
                )
            )
            return path
        message = ParallelStrategyMap(current_stage=1)
        operator = message.parallel_strategy_item.add(node_name=node).parallel_strategys
        operator.stage = stage
        for dims in cuts:
            operator.parallel_strategy.add(dim=dims)
        for name, layout in self.stages[stage].items():
            message.parallel_layout_item.add(param_name=name, parallel_layouts=layout.message())
        path.write_bytes(message.SerializeToString())
        return path

    def write_folder(self, folder, suffix=".ckpt", tensors=None):
        """A strategy file per rank, as a run leaves them."""
        for rank in self.ranks:
            self.write_stage(rank // self.width, folder / f"ckpt_strategy_rank_{rank}{suffix}", tensors)

    def write_strategy(self, path, tensors=None):
        if len(self.stages) == 1:
            return self.write_stage(0, path, tensors)
        with tempfile.TemporaryDirectory() as folder:
            self.write_folder(Path(folder), path.suffix, tensors)
            ms.merge_pipeline_strategys(folder, str(path))
        return path

    def kept_names(self, stage):
        """Rank -> the names that MindSpore's remove_redundancy lets it save."""
        with tempfile.TemporaryDirectory() as folder:
            path = self.write_stage(stage, Path(folder) / "s.ckpt")
            return remove_param_redundancy(get_parameter_redundancy(str(path), initial_rank=stage * self.width))

    def write_ranks(self, tensors, root, suffix=".safetensors", step="1_4", ranks=None, dedup=False, **options):
        for rank in ranks or self.ranks:
            held = self.held(tensors, rank)
            if dedup:
                kept = self.kept_names(rank // self.width).get(rank, ())
                held = {n: a for n, a in held.items() if n in kept or n not in self.listed}
            path = root / f"rank_{rank}" / f"llama_rank_{rank}-{step}{suffix}"
            save(held, path, remove_redundancy=dedup, **options)


class Case:
    """Collects one case's checks and what MindSpore's own tools made of the same input."""

    def __init__(self, root, name, about, origin=CUT, keep=()):
        self.dir, self.about, self.origin, self.checks = root / name, about, [origin], []
        self.input = self.dir / "input"
        self.rng = np.random.default_rng(list(name.encode()))
        self.dir.mkdir(exist_ok=True)
        for old in self.dir.iterdir():
            if old.name not in keep:
                shutil.rmtree(old) if old.is_dir() else old.unlink()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        case = {"about": self.about, "origin": " ".join(self.origin)}
        checks = ",\n".join("  " + json.dumps(check) for check in self.checks)
        (self.dir / "case.json").write_text(json.dumps(case, indent=1)[:-2] + f',\n "checks": [\n{checks}\n ]\n}}\n')
        for path in self.dir.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)

    def path(self, name):
        return str(self.dir / name)

    def expect(self, tensors, name):
        """Write an expected file, unless one with the same content exists; return its name."""
        text = json.dumps(digests(tensors), indent=1) + "\n"
        for old in sorted(self.dir.glob("expected/*.json")):
            if old.read_text() == text:
                return f"expected/{old.name}"
        path = self.dir / "expected" / f"{name}.json"
        assert not path.exists(), path
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return f"expected/{name}.json"

    def check(self, *args, **keys):
        self.checks.append({"args": list(args)} | keys)

    def converts(self, source, tensors, *flags, name="whole", **keys):
        self.check("convert", source, ONE, *flags, tensors={ONE: self.expect(tensors, name)}, **keys)

    def refuses(self, source, words, *flags, **keys):
        self.check("convert", source, ONE, *flags, fails_naming=words, **keys)

    def reshards(self, source, job, tensors, *flags, rank=None, name="rank", **keys):
        ranks = job.ranks if rank is None else [rank]
        wanted = {f"out/rank_{r}/*.safetensors": self.expect(job.held(tensors, r), f"{name}_{r}") for r in ranks}
        if rank is not None:
            flags += ("--rank", str(rank))
            wanted["out/rank_*/*.safetensors"] = wanted[f"out/rank_{rank}/*.safetensors"]
        self.check("reshard", source, "out", *flags, tensors=wanted, **keys)

    def oracle(self, tool, run, wanted):
        """Let `run` write into a scratch folder, compare it with {glob: tensors}, and record the outcome."""
        with tempfile.TemporaryDirectory() as out:
            try:
                run(out)
                pairs = [(digests(load(Path(out).glob(glob))), digests(tensors)) for glob, tensors in wanted.items()]
                wrong = sorted(
                    {n for got, want in pairs for n in got.keys() | want.keys() if got.get(n) != want.get(n)}
                )
                absent = all(n not in got for got, want in pairs for n in wrong if got.get(n) != want.get(n))
                fault = "leaves out" if absent else "differs in"
                outcome = (
                    f"returns without error but {fault} {len(wrong)} tensor(s), such as {wrong[0]}"
                    if wrong
                    else "gives the same"
                )
            except Exception as error:  # whatever the tool raises is the outcome to record
                outcome = f"fails with {type(error).__name__}"
                print("   ", str(error)[:200])
        self.origin.append(f"MindSpore's {tool} {outcome}.")
        print(f"{self.dir.name}: {tool} {outcome}")

    def transform_oracle(self, job, tensors, src="src.ckpt", dst="dst.ckpt", source="input", label="", **options):
        """transform_checkpoints; no `job` means whole tensors."""
        wanted = {f"rank_{r}/*": job.held(tensors, r) for r in job.ranks} if job else {"rank_0/*": tensors}
        strategies = src and self.path(src), job and self.path(dst)
        tool = f"transform_checkpoints {label or ('to the destination' if job else 'to one rank')}"
        self.oracle(
            tool, lambda out: ms.transform_checkpoints(self.path(source), out, "c", *strategies, **options), wanted
        )

    def unified_oracle(self, tensors, src="src.ckpt", **options):
        self.oracle(
            "unified_safetensors",
            lambda out: ms.unified_safetensors(self.path("input"), self.path(src), out, **options),
            {"*.safetensors": tensors},
        )

    def standard(self, tensors, src, dst, suffix=".safetensors", form=".ckpt", **options):
        """The common case: src's rank files, merged to whole tensors and resharded for dst."""
        src.write_ranks(tensors, self.input, suffix, **options)
        src.write_strategy(self.dir / f"src{form}", tensors)
        flags = ["--strategy", f"src{form}", *ALL]
        self.converts("input", tensors, *flags)
        self.transform_oracle(None, tensors, f"src{form}")
        if dst:
            dst.write_strategy(self.dir / f"dst{form}", tensors)
            self.reshards("input", dst, tensors, *flags, "--to-strategy", f"dst{form}")
            self.transform_oracle(dst, tensors, f"src{form}", f"dst{form}")
        return flags
