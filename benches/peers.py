"""Does one job of `cargo xtask bench` with the framework's own tool, from ./src to ./out.

    peers.py JOB FILE

Appends the seconds that the job took to FILE. Python's start-up and the imports are not counted.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

Job = Callable[[], object]
PROCESSES = os.cpu_count() or 1


def zero_merge() -> Job:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as merge

    return lambda: merge("src", "out/model", safe_serialization=True)


def zero_reshard() -> Job:
    """DeepSpeed's way to another world size is a Universal checkpoint."""
    script = importlib.import_module("deepspeed.checkpoint.ds_to_universal")
    arguments = argparse.Namespace(
        input_folder="src/" + Path("src/latest").read_text().strip(),
        output_folder="out/run/universal",
        num_extract_workers=PROCESSES,
        num_merge_workers=PROCESSES,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )
    return lambda: script.main(arguments)


def dcp_merge() -> Job:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    return lambda: dcp_to_torch_save("src", "out/model.pt")


def torch_file(to_bf16: bool) -> Job:
    import torch
    from safetensors.torch import save_file

    def job() -> None:
        weights = torch.load("src/pytorch_model.bin", weights_only=True, mmap=True)
        save_file({k: v.bfloat16() if to_bf16 else v for k, v in weights.items()}, "out/model.safetensors")

    return job


def mindspore(name: str) -> Job:
    import mindspore as ms

    ranks, strategy = "src/safetensors", "src/mp4.json"

    def transform() -> None:
        ms.transform_checkpoints(ranks, "out/run", "llama", strategy, "src/mp2pp2.json", PROCESSES, "safetensors")

    return {
        "ms-reshard": transform,
        "ms-unify": lambda: ms.unified_safetensors(ranks, strategy, "out/run", max_process_num=PROCESSES),
        "ms-ckpt": lambda: ms.ckpt_to_safetensors("src/ckpt", "out/run", processes_num=PROCESSES),
    }[name]


def prepare(name: str) -> Job:
    if name.startswith("ms-"):
        return mindspore(name)
    if name.startswith("torch-") or name == "tiny-tensors":
        return torch_file(to_bf16=name == "torch-bf16")
    return {"zero-merge": zero_merge, "zero-reshard": zero_reshard, "dcp-merge": dcp_merge}[name]()


def main(name: str, times: str) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    job = prepare(name)
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    # MindSpore ignores the exit status of its worker processes.
    if not any(path.is_file() for path in Path("out").rglob("*")):
        sys.exit(f"{name} wrote nothing")
    with open(times, "a") as file:
        print(seconds, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
