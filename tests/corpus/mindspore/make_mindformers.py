"""Writes the case `mindformers` with MindFormers' own `save_checkpoint`, and reads it back with its own loader.

    pip install --no-deps --target FOLDER mindformers==2.1.0
    PYTHONPATH=FOLDER python make_mindformers.py

MindSpore's parallel compiler does not run on CPU. So this script gives the layouts that the compiler would, and one
process takes the part of each rank in turn.
"""

import importlib.util
import json
import logging
import os
import shutil
import sys
import types
from pathlib import Path

import mindspore as ms
import numpy as np
from make_common import ALL, ONE, digests
from mindspore import nn

CASE = Path(__file__).resolve().parent / "mindformers"
RANKS = 8
STAGES = [[0, 1, 2, 3], [4, 5, 6, 7]]
# For each weight: its shape, the axes that cut it, and its stages.
WEIGHTS = {
    "embedding.word_embeddings.weight": ((8, 6), ("tp", "None"), [0, 1]),
    "decoder.layers.0.mlp.linear_fc1.weight": ((8, 6), (("tp", "dp"), "None"), [0]),
    "decoder.layers.0.mlp.linear_fc2.weight": ((6, 4), ("None", "tp"), [0]),
    "decoder.layers.1.mlp.experts.weight1": ((2, 3, 4), ("tp", "None", "dp"), [1]),
    "decoder.final_layernorm.weight": ((6,), ("None",), [1]),
}
PREFIXES = ["adam_m", "adam_v", "main_param"]
FUSED = "decoder.layers.0.mlp.linear_fc1.weight"
HALVES = """
[[unfuse]]
from = "{p}.linear_fc1.weight"
to = ["{p}.gate", "{p}.up"]
dim = 0
sizes = [1, 1]
groups = 4

[[fuse]]
from = ["{p}.gate", "{p}.up"]
to = "{p}.linear_fc1.weight"
dim = 0
"""


def stand_in(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)


def import_checkpoint_code():
    """The packages' `__init__` files import every model and its dependencies, so they are skipped."""
    root = Path(importlib.util.find_spec("mindformers").origin).parent
    for package in ["", "checkpoint", "tools", "utils"]:
        stand_in(f"mindformers.{package}".rstrip("."), __path__=[str(root / package)])
    stand_in("mindformers.tools.logger", logger=logging.getLogger("mindformers"))
    stand_in("mindformers.core.context.build_context", get_context=lambda _: ms.GRAPH_MODE)
    stand_in("mindformers.pynative.pet.utils", is_lora_param_name=None)
    stand_in("mindformers.utils.parallel_utils", barrier_world=lambda _: None)
    stand_in("mindformers.utils.file_utils", is_publicly_accessible_path=lambda _: True)
    sys.modules["mindformers.tools"].get_output_root_path = None
    names = ["checkpoint", "fully_parallel", "layout_adapter", "metadata", "reshard", "sharded_tensor"]
    return types.SimpleNamespace(**{name: importlib.import_module(f"mindformers.checkpoint.{name}") for name in names})


mf = import_checkpoint_code()


def act_as(rank, ranks):
    os.environ.update(RANK_ID=str(rank), RANK_SIZE=str(ranks))
    mf.metadata.get_group_size = lambda: ranks


def cell_of(arrays):
    cell = nn.Cell(auto_prefix=False)
    cell.held = ms.ParameterTuple(ms.Parameter(ms.Tensor(array), name=name) for name, array in arrays.items())
    return cell


def whole_tensors(step):
    random = np.random.default_rng(step)
    model = {name: random.random(shape).astype(np.float16) for name, (shape, _, _) in WEIGHTS.items()}
    optimizer = {"global_step": np.array([step], np.int32)}
    for prefix in PREFIXES:
        optimizer |= {f"{prefix}.{name}": random.random(array.shape, np.float32) for name, array in model.items()}
    return model, optimizer


def share(rank, arrays):
    """A rank's shards, and what the compiler would say of them."""
    shards, layouts = {}, {}
    stage = rank // len(STAGES[0])
    for name, array in arrays.items():
        weight = name if name in WEIGHTS else name.partition(".")[2]
        if weight not in WEIGHTS:
            shards[name] = array
            continue
        shape, axes, stages = WEIGHTS[weight]
        if stage not in stages:
            continue
        layout = ms.Layout((2, 2), ("dp", "tp"), STAGES[stage])(*axes)
        tensor_map = layout.to_dict()["tensor_map"]
        area = mf.reshard.infer_slice_area_by_rank((2, 2), tensor_map, STAGES[stage].index(rank), shape)
        shards[name] = np.ascontiguousarray(array[tuple(slice(*ends) for ends in area)])
        layouts[name] = [layout, ms.Tensor(array).dtype, shape]
    return shards, layouts


def save(folder, step, ranks, remove_redundancy=False, unlisted=()):
    model, optimizer = whole_tensors(step)
    common = mf.checkpoint.CommonInfo(
        epoch_num=1, step_num=step, global_step=step, loss_scale=512.0, global_batch_size=16
    )
    # The compiler leaves some state out of its layouts, and the ranks save it all the same.
    listed = {name: array for name, array in (model | optimizer).items() if not name.startswith(unlisted)}
    layouts = {rank: share(rank, listed)[1] for rank in range(RANKS)}
    mf.layout_adapter.get_strategy_metadata = lambda _: layouts
    # Rank 0 goes first, and leaves its plans for the model and the optimizer to the others.
    plans = []
    for rank in range(ranks):
        act_as(rank, ranks)
        unread = iter(plans)

        def scatter(received, plan, src, rank=rank, unread=unread):
            if rank == src:
                plans.append(plan)
            received[0] = next(unread)[rank]

        mf.fully_parallel.scatter_object_list = scatter
        mf.fully_parallel.all_gather_object = lambda *_: None
        mf.fully_parallel.synchronize = lambda: None
        parts = [share(rank, part)[0] if ranks > 1 else part for part in (model, optimizer)]
        cells = [cell_of(part) for part in parts]
        # In graph mode each rank defines the weights of every stage, and saves those of its own.
        if rank == 0:
            cells[0].parameters_dict = lambda: dict.fromkeys(model)
        metas = mf.sharded_tensor.get_all_sharded_tensor_on_rank0(cells[0]) if ranks > 1 else None
        mf.checkpoint.save_checkpoint(
            step,
            *cells,
            common_info=common,
            user_prefix="net" if ranks > 1 else None,
            save_checkpoint_path=str(CASE / "input" / folder),
            sharded_tensor_metas=metas,
            remove_redundancy=remove_redundancy,
        )
    if remove_redundancy:
        del optimizer["global_step"]  # Such a save has only what the layouts list.
    check_with_loader(CASE / "input" / folder / f"iteration_{step:08}", listed)
    return model, optimizer


def check_with_loader(folder, arrays):
    act_as(0, 1)
    saved, places = mf.metadata.get_metadata_of_checkpoint(str(folder))
    wanted = mf.sharded_tensor.get_sharded_tensor_from_cell(cell_of(arrays))
    loaded = mf.reshard.ReshardLoader(str(folder), wanted, saved, places).load()
    assert arrays.keys() - loaded.keys() <= {"global_step"}
    assert all(np.array_equal(tensor.asnumpy(), arrays[name]) for name, tensor in loaded.items())


def expect(file, arrays):
    (CASE / file).write_text(json.dumps(digests(arrays), indent=1) + "\n")
    return {ONE: file}


def main():
    shutil.rmtree(CASE, ignore_errors=True)
    (CASE / "input").mkdir(parents=True)
    old_model, old_optimizer = save("run", 9, RANKS, remove_redundancy=True)
    model, optimizer = save("run", 10, RANKS)
    save("one-rank", 10, 1)
    save("unlisted", 10, RANKS, unlisted=tuple(PREFIXES))
    weights = expect("model.json", model)
    everything = expect("all.json", model | optimizer)
    fused = model[FUSED]
    halves = expect("halves.json", model | {FUSED: np.concatenate([fused[0::2], fused[1::2]])})
    old_weights = expect("old-model.json", old_model)
    old_state = expect("old-optimizer.json", old_optimizer)

    old, new = "input/run/iteration_00000009", "input/run/iteration_00000010"
    tracker = "input/run/latest_checkpointed_iteration.txt"
    model_file = f"{new}/net-model-0000001-0000008.safetensors"
    optimizer_file = f"{new}/net-opt-0000005-0000008.safetensors"
    last_byte = (CASE / model_file).stat().st_size - 1
    latest = ["latest", "input/run"]

    def converts(source, tensors, *flags, **keys):
        return {"args": ["convert", source, ONE, *flags], "tensors": tensors, **keys}

    def refuses(source, word, *flags, **prepare):
        return {"args": ["convert", source, ONE, *flags], "fails_naming": [word], "prepare": prepare}

    def falls_back(word, **prepare):
        return {"args": latest, "stdout_has": [old], "warns_naming": [word], "prepare": prepare}

    checks = [
        converts("input/run", weights),
        converts("input/run", everything, *ALL),
        converts("input/run", old_weights, "--step", "9"),
        converts(old, old_state, "--state", "optimizer"),
        converts("input/one-rank", weights),
        converts("input/one-rank", everything, *ALL),
        converts(f"{new}/metadata.json", weights),
        converts(model_file, weights),
        converts("input/run", old_weights, prepare={"write": {tracker: "9\r\n"}}),
        converts(new, weights, prepare={"remove": [optimizer_file]}),
        converts("out/m.ckpt", everything, *ALL, first=[["convert", "input/run", "out/m.ckpt", *ALL]]),
        converts("out/ranks", everything, *ALL, first=[["reshard", "input/run", "out/ranks"]]),
        converts("out/dcp", weights, first=[["reshard", "input/run", "out/dcp", "--to", "dcp", "--world-size", "2"]]),
        refuses(new, "metadata.json", remove=[f"{new}/metadata.json"]),
        refuses(new, "metadata.json", truncate={f"{new}/metadata.json": 500}),
        refuses(new, "net-model-0000001-0000008", remove=[model_file]),
        refuses(new, "net-opt-0000005-0000008", *ALL, remove=[optimizer_file]),
        refuses(new, "differ", flip={model_file: last_byte}),
        refuses(new, "interleaves", "--rules", "megatron-to-hf"),
        {"args": ["convert", new, "out/m", "--to", "megatron"], "fails_naming": ["interleaves"]},
        {"args": ["reshard", new, "out/m", "--to", "zero", "--world-size", "2"], "fails_naming": ["groups"]},
        converts(new, halves, "--rules", "halves.toml", prepare={"write": {"halves.toml": HALVES}}),
        converts("input/unlisted", everything, *ALL),
        {"args": latest, "stdout_has": [new]},
        falls_back("metadata.json", remove=[f"{new}/metadata.json"]),
        falls_back("common.json", remove=[f"{new}/common.json"]),
        falls_back("net-opt-0000005-0000008", truncate={optimizer_file: 100}),
        falls_back("abnormal", write={f"{new}/common.json": '{"global_step": 10, "ckpt_status": 1}'}),
        {"args": ["inspect", "input/run"], "stdout_has": ["mindformers"]},
        {"args": ["verify", "input/run"], "stdout_has": ["iteration_00000010"]},
    ]
    about = "Checkpoint 2.0 of dp 2 x tp 2 x pp 2 with a shared embedding, with and without replicas, and of one rank."
    origin = "mindformers 2.1.0 save_checkpoint on CPU, given layouts by make_mindformers.py. Its loader reads them."
    lines = ",\n".join("    " + json.dumps(check) for check in checks)
    text = f'{{\n  "about": "{about}",\n  "origin": "{origin}",\n  "checks": [\n{lines}\n  ]\n}}\n'
    (CASE / "case.json").write_text(text)


if __name__ == "__main__":
    main()
