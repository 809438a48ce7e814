"""Write the colossalai cases.

Needs torch (CPU) and the source of ColossalAI at tag v0.1.1, the last to write one file per rank:

    PYTHONPATH=PATH/TO/ColossalAI:../megatron OMP_NUM_THREADS=1 python make_colossalai.py

ColossalAI's own layers train on gloo ranks and its save_checkpoint writes the files. Each case's
rules.toml says where a rank's piece lies; the script proves the rules right by running the
assembled tensors through a plain one-process model and comparing outputs with the parallel one.
"""

# ruff: noqa: E402

import functools
import math
import re
import sys
import types
import warnings
from collections import OrderedDict
from unittest.mock import MagicMock

import numpy
import tomllib
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

warnings.simplefilter("ignore")
sys.modules["torch._six"] = types.SimpleNamespace(inf=math.inf)
for unused in ("torchvision", "torchvision.models", "torchvision.datasets", "deepspeed"):
    sys.modules[unused] = MagicMock()

import colossalai
import colossalai.nn as col
from colossalai.builder import build_pipeline_model
from colossalai.context import ParallelMode
from colossalai.context.random.seed_manager import SeedManager
from colossalai.core import global_context as gpc
from colossalai.utils import checkpointing
from make_common import assemble, describe, edit, expect, fresh, gives, launch, refuses, seeded

TOKENS = torch.arange(72).view(24, 3) * 5 % 13
RULES = ("--rules", "rules.toml")
MOMENTS = ("--state", "all", "--include", "optimizer.*.exp_avg*")


def mix(x, ratio):
    """GELU, or a gate over three fused projections whose widths have this ratio."""
    if not ratio:
        return F.gelu(x)
    q, k, v = x.split([x.shape[-1] * r // sum(ratio) for r in ratio], -1)
    return q * (k.sigmoid() * v).repeat_interleave(ratio[0], -1)


class Block(nn.Module):
    def __init__(self, hidden, inner, ratio):
        super().__init__()
        self.ratio = ratio
        self.ln = col.LayerNorm(hidden) if gpc.config.parallel.tensor.mode != "1d" else nn.LayerNorm(hidden)
        self.up = col.Linear(hidden, inner * sum(ratio) // ratio[0] if ratio else inner)
        self.down = col.Linear(inner, hidden)

    def forward(self, x):
        return x + self.down(mix(self.up(self.ln(x)), self.ratio))


def plain_forward(whole, layers, ratio, mode):
    x = TOKENS
    for n, kind in enumerate(layers):
        p = [t for name, t in whole.items() if name.startswith(f"{n}.")]
        if kind == "E":
            x = p[0][x]
        elif kind == "T":
            x = x.tanh()
        elif kind == "C":
            x = F.linear(x, *p)
        else:
            up, down = (p[2], p[4]) if mode == "1d" else (p[2].T, p[4].T)
            inner = F.linear(F.layer_norm(x, p[0].shape, p[0], p[1]), up, p[3])
            x = x + F.linear(mix(inner, ratio), down, p[5])
    return x


def placement(rules, name, shape, rank, size):
    """The whole shape, the flat positions that this rank holds, and whether its copy counts."""
    matches = (r for r in rules.get("split", []) if re.fullmatch(re.escape(r["name"]).replace(r"\*", ".*"), name))
    rule, grid = next(matches, {}), rules.get("grid", [size])
    at = numpy.unravel_index(rank, grid)
    axes = rule.get("axes", [[0] * (d == rule.get("dim")) for d in range(len(shape))])
    shape = [n * math.prod(grid[a] for a in over) for n, over in zip(shape, axes, strict=False)]
    where, ratio = torch.arange(math.prod(shape)).view(shape), rule.get("parts", [1])
    for dim, over in enumerate(axes):
        parts = where.split([shape[dim] * r // sum(ratio) for r in ratio], dim) if over else [where]
        for axis in over:
            parts = [part.chunk(grid[axis], dim)[at[axis]] for part in parts]
        where = torch.cat(parts, dim)
    return shape, where, rank in rule.get("ranks", [rank])


def one_rank(rules, tensor, pp, chunks, layers, hidden, inner, ratio, saves, two_groups):
    dist.init_process_group = SeedManager.set_mode = lambda *a, **k: None  # already up; no CUDA generator
    config = dict(parallel=dict(pipeline=pp, tensor=tensor))
    colossalai.launch(config, dist.get_rank(), dist.get_world_size(), "127.0.0.1", 0, "gloo", verbose=False)
    build = dict(
        E=lambda: col.Embedding(13, hidden),
        B=lambda: Block(hidden, inner, ratio),
        T=nn.Tanh,
        C=lambda: col.Classifier(hidden, 7),
    )
    if tensor["mode"] == "1d":  # col.Embedding would leave so small a table whole
        build["E"] = lambda: nn.Sequential(OrderedDict(embed=col.Embedding1D(13, hidden)))
    everything = nn.Sequential(*(build[kind]() for kind in layers))
    model = build_pipeline_model(everything, chunks) if pp > 1 else everything
    rank, mine = gpc.get_local_rank(ParallelMode.TENSOR), {id(p) for p in model.parameters()}
    held = [
        (p, n, *placement(rules, n, p.shape, rank, tensor["size"]))
        for n, p in everything.named_parameters()
        if id(p) in mine
    ]
    for param, name, shape, where, _ in held:
        param.data.copy_(seeded(name, shape).view(-1)[where])
    groups = [[p for p in model.parameters() if (p.ndim == 1) == flat] for flat in (True, False)]
    optimizer = torch.optim.Adam([{"params": g} for g in groups] if two_groups else model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

    def forward(train):
        """Pass the batch through the stages; in training, each stage learns from its own output."""
        x = [TOKENS]
        for stage in model if chunks > 1 else [model]:
            for source in gpc.get_ranks_in_group(ParallelMode.PIPELINE) if pp > 1 else [dist.get_rank()]:
                if source == dist.get_rank():
                    y = stage(x[0])
                    if train:
                        y.square().mean().backward()
                    x = [y.detach()]
                if pp > 1:
                    dist.broadcast_object_list(x, source, gpc.get_group(ParallelMode.PIPELINE))
        return x[0]

    result = {}
    for epoch, suffix in saves:
        optimizer.zero_grad()
        forward(train=True)
        optimizer.step()
        schedule.step()
        path = checkpointing.get_checkpoint_path("input", epoch, suffix)
        checkpointing.save_checkpoint(path, epoch, model, optimizer, schedule, best_accuracy=0.5)
        result[epoch, suffix] = [(n, s, w, p.data.clone()) for p, n, s, w, counts in held if counts]
    result["moments"] = [
        (f"optimizer.{n}.{key}", s, w, optimizer.state[p][key])
        for p, n, s, w, counts in held
        if counts and p in optimizer.state
        for key in ("exp_avg", "exp_avg_sq")
    ]
    result["local"] = {n: t.clone() for n, t in model.state_dict().items()}
    result["output"] = forward(train=False)
    return result


class Run:
    """One training job, saved under case/input. Layers: Embedding, Block, Tanh, Classifier."""

    def __init__(
        self,
        case,
        rules,
        mode,
        tp,
        *,
        pp=1,
        chunks=1,
        layers="EBBC",
        hidden=12,
        inner=20,
        ratio=(),
        saves=((3, ""),),
        two_groups=False,
        **tensor,
    ):
        (case / "rules.toml").write_text(rules.lstrip())
        (case / "input").mkdir(exist_ok=True)
        ranks = launch(
            tp * pp,
            case,
            one_rank,
            tomllib.loads(rules),
            dict(size=tp, mode=mode, **tensor),
            pp,
            chunks,
            layers,
            hidden,
            inner,
            ratio,
            saves,
            two_groups,
        )
        self.whole = {save: assemble(p for r in ranks for p in r[save]) for save in saves}
        self.model = self.whole[saves[-1]]
        self.moments = assemble(p for r in ranks for p in r["moments"])
        self.local = [r["local"] for r in ranks]
        plain = plain_forward(self.model, layers, ratio, mode).flatten(1)
        error = max(float((r["output"].flatten(1)[:, None] - plain).abs().amax(2).amin(1).max()) for r in ranks)
        print(f"{case}: outputs differ by {error:.1e}", flush=True)
        assert error < 1e-4
        expect(case, "model.json", self.model)
        self.origin = (
            f"ColossalAI {VERSION} layers and save_checkpoint, torch {torch.__version__.split('+')[0]}, "
            f"gloo, {mode} tp={tp} pp={pp}. Expected: the live ranks' tensors put in place; a "
            "plain model built from them gave the parallel model's outputs."
        )


def splits(*rows):
    return "".join(f'\n[[split]]\nname = "{name}"\n{how}\n' for name, how in rows)


def rules_1d(ratio=()):
    column = "dim = 0" + f"\nparts = {list(ratio)}" * bool(ratio)
    return splits(
        ("*.embed.weight", "dim = 1"), ("*.up.*", column), ("*.down.*weight", "dim = 1"), ("*.layer.weight", "dim = 1")
    )


def rules_2d(q):
    return f"grid = [{q}, {q}]\n" + splits(
        ("*.up.*weight", "axes = [[0], [1]]"),
        ("*.down.*weight", "axes = [[0], [1]]"),
        ("*.up.*bias", "axes = [[1, 0]]"),
        ("*.down.*bias", "axes = [[1, 0]]"),
        ("*.ln.*", "axes = [[1, 0]]"),
        ("*.weight", "axes = [[], [1, 0]]"),
    )


def rules_2p5d(depth, q):
    vector = f"axes = [[2]]\nranks = {list(range(q))}"
    return f"grid = [{depth}, {q}, {q}]\n" + splits(
        ("*.up.*weight", "axes = [[1], [2]]"),
        ("*.down.*weight", "axes = [[1], [2]]"),
        ("*.up.*bias", vector),
        ("*.down.*bias", vector),
        ("*.ln.*", vector),
        ("*.weight", "axes = [[], [2, 1]]"),
    )


def rules_3d(extra=", 2"):
    return "grid = [2, 2, 2]\n" + splits(
        ("*.up.*weight", f"axes = [[0], [1{extra}]]"),
        ("*.up.*bias", "axes = [[1]]"),
        ("*.down.*weight", f"axes = [[1], [0{extra}]]"),
        ("*.down.*bias", "axes = [[0]]"),
        ("*.ln.*", "axes = [[0]]"),
        ("*.weight", "axes = [[], [0]]\nranks = [0, 6]"),
    )


def reshard(tp, pp):
    return ["reshard", "input", "out/r", "--tp", str(tp), "--pp", str(pp), *RULES]


def latest(word, *flags, **prepare):
    return {**({"prepare": prepare} if prepare else {}), "args": ["latest", "input", *flags], "stdout_has": [word]}


VERSION = "0.1.1"
LAYERS = '[[layers]]\nname = "{n}.{rest}"\n'


def main():
    case = fresh("1d-tp2")
    run = Run(case, rules_1d(), "1d", 2)
    expect(case, "moments.json", run.moments)
    (case / "no-embedding.toml").write_text(rules_1d().replace("*.embed.weight", "*.other.weight").lstrip())
    describe(
        case,
        "Column and row splits given by rules; Adam moments follow their parameters.",
        run.origin,
        [
            gives("model.json", *RULES),
            gives("moments.json", *RULES, *MOMENTS),
            refuses(["0.embed.weight"]),
            refuses(["0.embed.weight"], "--rules", "no-embedding.toml"),
            refuses(["epoch3-tp0-pp0.pt"], *RULES, prepare={"remove": ["input/epoch3-tp0-pp0.pt"]}),
            refuses(["epoch3-tp1-pp0.pt"], *RULES, prepare={"truncate": {"input/epoch3-tp1-pp0.pt": 3000}}),
            refuses(
                ["bad.toml", "dimm"],
                "--rules",
                "bad.toml",
                prepare={"write": {"bad.toml": '[[split]]\nname = "*.embed.weight"\ndimm = 1\n'}},
            ),
            refuses(
                ["0.embed.weight"],
                "--rules",
                "bad.toml",
                prepare={"write": {"bad.toml": rules_1d().replace("dim = 1", "dim = 2", 1)}},
            ),
        ],
    )

    case, ratio = fresh("1d-tp2-pp2-fused"), (2, 1, 1)
    job = functools.partial(Run, rules=LAYERS + rules_1d(ratio), mode="1d", layers="EBBBC", inner=24, ratio=ratio)
    run = job(case, tp=2, pp=2)
    expect(case, "moments.json", run.moments)
    describe(
        case,
        "Stages of 2 and 3 layers, each numbered from 0, and a fused projection cut 2:1:1 in every rank.",
        run.origin,
        [
            gives("model.json", *RULES),
            gives("moments.json", *RULES, *MOMENTS),
            *(gives("model.json", *RULES, src="out/r", first=[reshard(*to)]) for to in [(4, 1), (3, 3), (1, 2)]),
            gives("moments.json", *RULES, *MOMENTS, src="out/r", first=[reshard(3, 1) + ["--state", "all"]]),
            {"args": reshard(5, 1), "fails_naming": ["5"]},
            refuses(["epoch3-tp1-pp1.pt"], *RULES, "--step", "3", prepare={"remove": ["input/epoch3-tp1-pp1.pt"]}),
        ],
    )

    case = fresh("pp2-stage-ends-without-parameters")
    run = Run(case, LAYERS + rules_1d(), "1d", 2, pp=2, layers="EBTBTBC")
    (case / "counts.toml").write_text(LAYERS + "counts = [3, 4]\n" + rules_1d())
    describe(
        case,
        "Stage 0 ends in a Tanh, which only the state dict's _metadata shows: stage 1 starts at 3, not 2.",
        run.origin,
        [gives("model.json", *RULES), gives("model.json", "--rules", "counts.toml")],
    )

    case = fresh("pp2-two-chunks")
    rules = '[[layers]]\nname = "{chunk}.{n}.{rest}"\nto = "{n}.{rest}"\n' + rules_1d()
    run = Run(case, rules, "1d", 2, pp=2, chunks=2, layers="EBBBBC", hidden=6, inner=10)
    describe(
        case, "Interleaved pipeline: each stage holds two runs of layers.", run.origin, [gives("model.json", *RULES)]
    )

    case = fresh("2d-tp4")
    run = Run(case, rules_2d(2), "2d", 4)
    expect(case, "moments.json", run.moments)
    describe(
        case,
        "2D: weights in row-major blocks, but vectors and embeddings in column-major rank order.",
        run.origin,
        [
            gives("model.json", *RULES),
            gives("moments.json", *RULES, *MOMENTS),
            refuses(["3"], *RULES, prepare={"remove": ["input/epoch3-tp3-pp0.pt"]}),
        ],
    )

    case = fresh("2p5d-tp4")
    run = Run(case, rules_2p5d(1, 2), "2.5d", 4, depth=1)
    (case / "trusts-copies.toml").write_text(re.sub(r"ranks = .*\n", "", rules_2p5d(1, 2)))
    describe(
        case,
        "2.5D: only the first grid row trains biases and norms; the other copies are stale.",
        run.origin,
        [gives("model.json", *RULES), refuses(["1.ln.norm"], "--rules", "trusts-copies.toml", "--include", "1.ln.*")],
    )

    case = fresh("3d-tp8")
    run = Run(case, rules_3d(), "3d", 8)
    describe(
        case,
        "3D: the grid axes swap after every linear layer; embeddings are current only on the diagonal.",
        run.origin,
        [gives("model.json", *RULES)],
    )

    case = fresh("epochs-and-suffixes")
    saves = ((2, ""), (9, ""), (10, ""), (11, "_v1.0+ema(1)"), (12, "_v1x0+ema(1)"), (13, "_v1x00ema1"))
    run = Run(case, rules_1d(), "1d", 2, layers="EBC", hidden=6, inner=10, saves=saves)
    (case / "model.json").unlink()
    for epoch, suffix in saves[:4]:
        expect(case, f"epoch{epoch}.json", run.whole[epoch, suffix])
    gone = {"remove": ["input/epoch10-tp1-pp0.pt"]}
    leftovers = {"copy": {f"input/epoch20-tp{t}-pp0.pt.tmp": f"input/epoch2-tp{t}-pp0.pt" for t in (0, 1)}}
    describe(
        case,
        "Epochs compare as numbers, a suffix is plain text, and unfinished saves are passed over.",
        run.origin,
        [
            latest("epoch10"),
            latest("epoch10", mtime={"input/epoch10-tp0-pp0.pt": 1000, "input/epoch10-tp1-pp0.pt": 1000}),
            latest("epoch11", "--suffix", saves[3][1]),
            latest("epoch9", **gone),
            latest("epoch9", truncate={"input/epoch10-tp0-pp0.pt": 2000}),
            latest("epoch10", **leftovers),
            {"args": ["latest", "input", "--suffix", ".*"], "fails_naming": ["input"]},
            gives("epoch10.json", *RULES),
            gives("epoch2.json", *RULES, "--step", "2"),
            gives("epoch11.json", *RULES, "--suffix", saves[3][1]),
            gives("epoch9.json", *RULES, prepare=gone),
            refuses(["7"], *RULES, "--step", "7"),
            refuses(
                ["epoch10-tp1-pp0.pt"],
                *RULES,
                "--step",
                "10",
                prepare={"copy": {"input/epoch10-tp1-pp0.pt": "input/epoch9-tp1-pp0.pt"}},
            ),
        ],
    )

    case = fresh("container-without-model")
    run = Run(case, rules_1d(), "1d", 2, layers="EBC", hidden=6, inner=10)
    (case / "model.json").unlink()
    edit(case / "input/epoch3-tp1-pp0.pt", lambda content: content.pop("model"))
    describe(
        case,
        "One rank's file has no 'model' entry.",
        run.origin.split(" Expected")[0] + " A script then removed the entry.",
        [
            refuses(["epoch3-tp1-pp0.pt", "model"], *RULES),
            {"args": ["verify", "input"], "fails_naming": ["epoch3-tp1-pp0.pt"]},
        ],
    )

    case = fresh("two-parameter-groups")
    run = Run(case, rules_1d(), "1d", 2, layers="EBC", hidden=6, inner=12, two_groups=True)
    describe(
        case,
        "Optimizer numbers follow two user-made groups, so no moment can be given a name; the model still merges.",
        run.origin,
        [gives("model.json", *RULES), refuses(["optimizer"], *RULES, *MOMENTS)],
    )


if __name__ == "__main__":
    main()
