"""Load the outputs in WORK with MindSpore, and write their digests to WORK/loaded.json: mindspore_load.py WORK CASES"""

import json
import sys
from pathlib import Path

import mindspore as ms

WORK, CASES = map(Path, sys.argv[1:])
sys.dont_write_bytecode = True
sys.path.insert(0, str(CASES))

from make_common import digests  # noqa: E402


def load(path: Path, **options: bool) -> dict[str, str]:
    found = ms.load_checkpoint(str(path), format=path.suffix[1:], **options)
    texts = {name: value for name, value in found.items() if isinstance(value, str)}
    return digests({name: value.asnumpy() for name, value in found.items() if name not in texts}) | texts


def load_ranks(root: Path) -> list[dict[str, str]]:
    return [load(path) for path in sorted(root.glob("rank_*/*")) if path.name != "meta.json"]


def described(path: Path) -> dict[str, list]:
    found = ms.load_checkpoint(str(path))
    return {
        name: [str(value.dtype), list(value.shape), value.asnumpy().tobytes().hex()] for name, value in found.items()
    }


def joined(ranks: Path, strategy: Path) -> dict[str, str]:
    out = WORK / f"joined-{strategy.name}"
    ms.transform_checkpoints(str(ranks), str(out), "whole", str(strategy), None)
    return load(out / "rank_0/whole0.ckpt")


def rank_lists(strategy: Path) -> list[list[int]]:
    target = str(CASES / "pp2-to-pp1/dst.ckpt")
    return [sorted(map(int, ms.rank_list_for_transform(rank, str(strategy), target))) for rank in range(4)]


def cut_unified() -> list[dict[str, str]]:
    for rank in range(2):
        ms.load_distributed_checkpoint(
            None,
            predict_strategy=str(CASES / "mp4-to-mp2/dst.ckpt"),
            format="safetensors",
            unified_safetensors_dir=str(WORK / "unified"),
            dst_safetensors_dir=str(WORK / "cut"),
            rank_id=rank,
        )
    return load_ranks(WORK / "cut")


if __name__ == "__main__":
    weights = [{"name": "w", "data": ms.Tensor([1.5, 2.5])}]
    counters = {"epoch_num": 3, "step_num": 2_000_000, "lr": 0.5, "done": True}
    for form in ("ckpt", "safetensors"):
        ms.save_checkpoint(weights, str(WORK / f"theirs.{form}"), format=form, append_dict=counters, crc_check=True)
    loaded = {
        "dtypes.ckpt": load(WORK / "dtypes.ckpt"),
        "dtypes": load_ranks(WORK / "dtypes")[0],
        "int4.ckpt": described(WORK / "int4.ckpt"),
        "int4 of MindSpore": described(CASES / "name-map/input/net.ckpt"),
        "crc.ckpt": load(WORK / "crc.ckpt", crc_check=True),
        "safetensors": load_ranks(WORK / "safetensors"),
        "ckpt": load_ranks(WORK / "ckpt"),
        "unified": cut_unified(),
        "merged.ckpt": joined(CASES / "pp2-to-pp1/input", WORK / "merged.ckpt"),
        "merged.json": rank_lists(WORK / "merged.json"),
        "merged by MindSpore": rank_lists(CASES / "pp2-to-pp1/src.ckpt"),
        "made": joined(WORK / "made", WORK / "made.ckpt"),
    }
    (WORK / "loaded.json").write_text(json.dumps(loaded))
