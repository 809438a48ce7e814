"""Holds reslice's calls against MindSpore's own, in the environment that has MindSpore and numpy 1.26."""

import inspect
import json
import os
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import reslice
from mindspore.parallel import transform_safetensors as theirs
from reslice.compat import mindspore as ours

CASES = Path(sys.argv[1]) / "mindspore"
MP4 = CASES / "mp4-to-mp2"
SOURCE, DESTINATION = str(MP4 / "src.ckpt"), str(MP4 / "dst.ckpt")


def values(tensors):
    return {name: (str(tensor.dtype), tuple(tensor.shape), tensor.get_bytes()) for name, tensor in tensors.items()}


def held(folder):
    """Each file's tensors, as MindSpore loads them."""
    files = [file for file in Path(folder).rglob("*") if file.suffix in (".ckpt", ".safetensors")]
    assert files, folder
    return {str(it.relative_to(folder)): values(ms.load_checkpoint(str(it), format=it.suffix[1:])) for it in files}


def files_are_equal():
    source, names = str(CASES / "per-file/input"), {"head.weight": "lm_head.weight"}
    for folder, module in [("ours", ours), ("theirs", ms)]:
        module.ckpt_to_safetensors(source, f"{folder}/a", None, r"1_\d")
        module.safetensors_to_ckpt(f"{folder}/a", f"{folder}/b", names)
        module.unified_safetensors(str(MP4 / "input"), SOURCE, f"{folder}/unified")
    # MindSpore's safetensors converter gives wrong values for column cuts, so its .ckpt converter is the peer.
    ours.safetensors_to_ckpt(MP4 / "input", "ckpt")
    ms.transform_checkpoints("ckpt", "theirs/ranks", "net", SOURCE, DESTINATION)
    ours.transform_safetensors(MP4 / "input", "ours/ranks", "net", SOURCE, DESTINATION, output_format="ckpt")
    theirs._load_parallel_checkpoint(("theirs/unified", DESTINATION, None, "theirs/one", 1, "safetensors", None, False))
    ours._load_parallel_checkpoint(("theirs/unified", DESTINATION, None, "ours/one", 1, "safetensors", None, False))
    for folder in ("a", "b", "unified", "ranks", "one"):
        assert held(f"ours/{folder}") == held(f"theirs/{folder}"), folder


def signatures_are_equal():
    def signature(function):
        return [(it.name, it.default) for it in inspect.signature(function).parameters.values()]

    for name in {*ours.__all__, *theirs.__all__} - {"transform_safetensors", "load_parallel_checkpoint"}:
        original = signature(getattr(theirs, name, None) or getattr(ms, name))
        if name == "_load_parallel_checkpoint":
            assert [original[0][0]] == [signature(ours._load_parallel_checkpoint)[0][0]]
        else:
            assert signature(getattr(ours, name)) == original, name


def choices_are_equal():
    def choose(name):
        return "norm" not in name and name.replace("head", "lm_head")

    for folder, module in [("ours", ours), ("theirs", theirs)]:
        module.unified_safetensors(str(MP4 / "input"), SOURCE, f"{folder}/chosen", True, None, 1, choose, (1, 2))
    found, wanted = held("ours/chosen"), held("theirs/chosen")
    # MindSpore puts rank 0's piece of each tensor that is left out among the hyper-parameters.
    for name in ("layers.0.norm.weight", "layers.1.norm.weight"):
        del wanted["hyper_param.safetensors"][name]
    assert found == wanted
    maps = [json.loads(Path(folder, "chosen/param_name_map.json").read_text()) for folder in ("ours", "theirs")]
    assert maps[0] == maps[1], maps


def answers_are_equal():
    for rank in (0, 1):
        lists = [module.rank_list_for_transform(rank, SOURCE, DESTINATION) for module in (ours, ms)]
        assert lists[0] == [it for it in lists[1] if it in lists[0]], lists
    file = str(MP4 / "input/rank_1/llama_rank_1-1_4.safetensors")
    found = [module.load_file_by_param_name(file, ["head.weight"])["head.weight"] for module in (ours, theirs)]
    assert np.array_equal(*found)


def a_net_is_loaded():
    wanted = ms.load_checkpoint("theirs/ranks/rank_1/net1.ckpt")
    net = ms.nn.Cell(auto_prefix=False)
    net.embed = ms.Parameter(np.zeros(wanted["embed.weight"].shape, np.float32), name="embed.weight")
    net.more = ms.Parameter(np.zeros(1, np.float32), name="more")
    sliced = ours._load_parallel_checkpoint(("theirs/unified", DESTINATION, net, None, 1, "safetensors", None, True))
    assert values(sliced) == values(wanted) and not net.embed.asnumpy().any()
    not_in_file, not_in_net = ours.load_parallel_checkpoint("theirs/unified", DESTINATION, net, rank_id=1)
    assert (not_in_file, "head.weight" in not_in_net) == (["more"], True)
    assert net.embed.get_bytes() == wanted["embed.weight"].get_bytes()


def tensors_go_both_ways():
    grid = ms.Tensor(np.arange(6, dtype=np.float32).reshape(2, 3) / 7)
    tensors = {str(dtype): grid.astype(dtype) for dtype in (ms.bfloat16, ms.float16, ms.int32, ms.bool_)}
    tensors |= {"scalar": ms.Tensor(2.5, ms.float32), "parameter": ms.Parameter(grid, name="parameter")}
    reslice.save(tensors | {"turned": grid.T}, "saved.ckpt")
    for loaded in (ms.load_checkpoint("saved.ckpt"), reslice.load("saved.ckpt", framework="mindspore")):
        assert loaded.pop("turned").asnumpy().tolist() == grid.asnumpy().T.tolist()
        assert values(loaded) == values(tensors)
        assert all(parameter.name == name for name, parameter in loaded.items())
    assert reslice.open("saved.ckpt")["BFloat16"][1:, ::-1].dtype.name == "bfloat16"


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    files_are_equal()
    signatures_are_equal()
    choices_are_equal()
    answers_are_equal()
    a_net_is_loaded()
    tensors_go_both_ways()
