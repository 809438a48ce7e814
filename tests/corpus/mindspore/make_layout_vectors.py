"""Check the closed-form layout rule against MindSpore and write layout-vectors.json.

Needs mindspore 2.10 (CPU, one process):

    python make_layout_vectors.py [TRIALS]

Each trial draws two random layouts. It is kept as a vector only if MindSpore's own converter
gives the rule's elements for whole -> src, whole -> dst, src -> whole and src -> dst.
The printed tally counts the trials in which MindSpore refused or gave something else.
"""

import json
import math
import random
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
from mindspore.parallel._parallel_serialization import _convert_to_list
from mindspore.parallel._tensor import _load_tensor
from mindspore.parallel.strategy import _NetStrategyInfo
from mindspore.parallel.transform_safetensors import _transform_parallel_safetensor
from mindspore.train.node_strategy_pb2 import ParallelLayouts


@dataclass
class Layout:
    """How one tensor is spread over the ranks of one pipeline stage."""

    dev_matrix: list
    tensor_map: list  # per tensor dimension: -1, an axis, or a list of axes
    opt_size: int = 0
    opt_step: int = 0

    def __post_init__(self):
        if self.opt_size and not self.opt_step:
            group = self.replicas(0)
            self.opt_step = (group[-1] - group[0]) // (len(group) - 1)

    @property
    def ranks(self):
        return math.prod(self.dev_matrix)

    @property
    def axes(self):
        """Per tensor dimension, the device axes that cut it, outermost first."""
        lists = [entry if isinstance(entry, list) else [entry] for entry in self.tensor_map]
        return [[axis for axis in axes if axis >= 0] for axes in lists]

    def place(self, rank, axes):
        """(index, count) of a rank in the mixed-radix number formed by some device axes."""
        sizes = self.dev_matrix[::-1]
        index, count = 0, 1
        for axis in axes:
            index = index * sizes[axis] + rank // math.prod(sizes[:axis]) % sizes[axis]
            count *= sizes[axis]
        return index, count

    def replicas(self, rank):
        """The ranks that hold the same block as `rank` before optimizer sharding."""
        used = sum(self.axes, [])
        return [r for r in range(self.ranks) if self.place(r, used) == self.place(rank, used)]

    def cuts(self, rank):
        """(index, count) per tensor dimension: the rule of docs/formats/mindspore.md."""
        cuts = [self.place(rank, axes) for axes in self.axes]
        if self.opt_size:
            used = sum(self.axes, [])
            free = [axis for axis in reversed(range(len(self.dev_matrix))) if axis not in used]
            position, replicas = self.place(rank, free)
            pieces = replicas if self.opt_size == -1 else self.opt_size
            cuts[0] = (cuts[0][0] * pieces + position % pieces, cuts[0][1] * pieces)
        return cuts

    def piece(self, whole, rank):
        box = [
            slice(i * n // count, (i + 1) * n // count)
            for (i, count), n in zip(self.cuts(rank), whole.shape, strict=False)
        ]
        return np.array(whole[tuple(box)], order="C")

    def message(self):
        """The protobuf message, laid out as the graph compiler writes it."""
        layout = ParallelLayouts(field=0, opt_weight_shard_step=self.opt_step, opt_weight_shard_size=self.opt_size)
        layout.dev_matrix.add(dim=self.dev_matrix)
        if any(len(axes) > 1 for axes in self.axes):
            for axes in self.axes:
                layout.tensor_map.add(dim=axes or [-1])
            if len(self.axes) == 1:
                layout.tensor_map.add()
        else:
            layout.tensor_map.add(dim=self.tensor_map)
        layout.param_split_shape.add()
        layout.indices_offset.add()
        return layout


def random_layout(rng, ranks, ndim):
    matrix, left = [], ranks
    while left > 1:
        matrix.append(rng.choice([d for d in range(2, left + 1) if left % d == 0][:3]))
        left //= matrix[-1]
    if not matrix or rng.random() < 0.25:
        matrix.insert(rng.randint(0, len(matrix)), 1)
    several = rng.random() < 0.3
    axes = [[] for _ in range(ndim)]
    for axis in rng.sample(range(len(matrix)), len(matrix)):
        target = rng.choice(axes)
        if rng.random() < 0.65 and (several or not target):
            target.append(axis)
    tensor_map = [a if len(a) > 1 else (a or [-1])[0] for a in axes]
    replicas = len(Layout(matrix, tensor_map).replicas(0))
    sizes = [-1] + [d for d in range(2, replicas + 1) if replicas % d == 0]
    return Layout(matrix, tensor_map, rng.choice(sizes) if replicas > 1 and rng.random() < 0.55 else 0)


def converter(pieces, src, dst, rank):
    """What MindSpore's offline converter gives `rank`; None stands for the whole tensor."""
    src, dst = (layout and _convert_to_list({"w": layout.message()}) for layout in (src, dst))
    attributes = {"w": dict.fromkeys(pieces, (True, False))}
    return _transform_parallel_safetensor(rank, {"w": pieces}, attributes, src, dst)["w"]


def trainer(whole, layout, rank):
    """What a training rank holds, by MindSpore's layout description and its run-time slicer."""
    stored = SimpleNamespace(
        dev_matrix=list(layout.dev_matrix),
        tensor_map=[a or [-1] for a in layout.axes],
        opt_weight_shard_size=layout.opt_size,
        rank_list=list(range(layout.ranks)),
        tensor_type="",
        tensor_shape=[],
    )
    told = object.__new__(_NetStrategyInfo)._layout_process(stored)[0].to_dict()
    matrix, flat_map, flat_shape, counts = told["device_matrix"], [], [], []
    for entry, length in zip(told["tensor_map"], whole.shape, strict=False):
        axes = [a for a in (entry if isinstance(entry, tuple) else (entry,)) if a >= 0]
        sizes = [matrix[-1 - axis] for axis in axes]
        counts.append(length // math.prod(sizes))
        flat_map += [*axes, -1]
        flat_shape += [*sizes, counts[-1]]
    return _load_tensor(ms.Tensor(whole), matrix, flat_map, flat_shape, rank).reshape(counts)


def verdict(produce, whole, layout):
    try:
        wanted = [layout.piece(whole, r) for r in range(layout.ranks)] if layout else [whole]
        return "same" if all(np.array_equal(produce(r), w) for r, w in enumerate(wanted)) else "differs"
    except (ValueError, RuntimeError, IndexError):
        return "refuses"


def trial(rng):
    """Return (vector, verdicts) for one random pair of layouts."""
    family = rng.choice([[1, 2, 4, 8, 16], [2, 4, 8, 8], [3, 6, 12], [2, 6, 12], [4, 12]])
    ndim = rng.choice([1, 2, 2, 2, 3])
    src, dst = (random_layout(rng, rng.choice(family), ndim) for _ in range(2))
    shape = [math.lcm(a[1], b[1]) * rng.choice([1, 1, 2, 3]) for a, b in zip(src.cuts(0), dst.cuts(0), strict=False)]
    whole = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    pieces = {r: src.piece(whole, r) for r in range(src.ranks)}
    verdicts = {
        "trainer src": verdict(lambda r: trainer(whole, src, r), whole, src),
        "split src": verdict(lambda r: converter({0: whole}, None, src, r), whole, src),
        "split dst": verdict(lambda r: converter({0: whole}, None, dst, r), whole, dst),
        "merge src": verdict(lambda r: converter(pieces, src, None, r), whole, None),
        "src to dst": verdict(lambda r: converter(pieces, src, dst, r), whole, dst),
    }
    vector = {"shape": shape}
    for side, layout in (("src", src), ("dst", dst)):
        vector[side] = asdict(layout) | {
            "elements": [layout.piece(whole, r).ravel().tolist() for r in range(layout.ranks)]
        }
    if set(verdicts.values()) == {"same"}:
        strategies = {"w": src.message()}, {"w": dst.message()}
        try:
            lists = [sorted(map(int, ms.rank_list_for_transform(r, *strategies))) for r in range(dst.ranks)]
        except (ValueError, RuntimeError):
            return vector, verdicts | {"rank list": "refuses"}
        held = [set().union(*(vector["src"]["elements"][s] for s in ranks)) for ranks in lists]
        covers = all(set(need) <= have for need, have in zip(vector["dst"]["elements"], held, strict=False))
        verdicts["rank list"] = "same" if covers else "differs"
        vector["rank_list_for_transform"] = lists
    return vector, verdicts


def write_vectors(path, seed, trials, keep):
    rng, tally, kept = random.Random(seed), Counter(), {}
    for _ in range(trials):
        vector, verdicts = trial(rng)
        tally.update(verdicts.items())
        if set(verdicts.values()) == {"same"} and math.prod(vector["shape"]) <= 96 and len(kept) < keep:
            kept[json.dumps(vector, separators=(",", ":"))] = None
    path.write_text("[\n" + ",\n".join(kept) + "\n]\n")
    print(len(kept), "vectors;", sorted(tally.items()))


if __name__ == "__main__":
    write_vectors(Path(__file__).with_name("layout-vectors.json"), 1, int(sys.argv[1]) if sys.argv[1:] else 5000, 300)
