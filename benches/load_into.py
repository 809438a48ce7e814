"""The peak memory of `reslice.load_into` in an FSDP2 job on two CPU ranks.

    load_into.py FOLDER GIB

Writes a Llama of about that size into FOLDER, and prints a table. Fails if a rank's peak is more than the model's size
and 128 MiB above what it held after its imports.
"""

import sys
from pathlib import Path

import reslice
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 2
MIB = 1 << 20
# In fp32, the embedding has 250 MiB and a layer 64.
SIZES = {"vocab_size": 64001, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}


def hollow_model(gib: float) -> LlamaForCausalLM:
    layers = max(1, round((gib * 1024 - 250) / 64))
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **SIZES))


def status_mib(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def run_rank(rank: int, file: Path, gib: float) -> None:
    start = status_mib("VmRSS")
    dist.init_process_group("gloo", f"file://{file}.rendezvous", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    model = hollow_model(gib)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    reslice.load_into(model, file)
    peak = status_mib("VmHWM") - start

    whole = sum(it.numel() * it.element_size() for it in model.parameters()) / MIB
    own = sum(it.to_local().nbytes for it in model.parameters()) / MIB
    print(f"| {file.stem} | {rank} | {whole:.0f} | {own:.0f} | {peak:.0f} |", flush=True)
    assert all(it.to_local().min() == it.to_local().max() == 1 for it in model.parameters())
    assert peak < whole + 128
    dist.destroy_process_group()


def main() -> None:
    folder, gib = Path(sys.argv[1]).absolute(), float(sys.argv[2])
    print("\n| save | rank | model, MiB | its shards, MiB | peak, MiB |")
    print("| --- | --: | --: | --: | --: |", flush=True)
    for dtype in ("float32", "bfloat16"):
        file = folder / f"{dtype}.safetensors"
        shapes = {name: it.shape for name, it in hollow_model(gib).named_parameters()}
        reslice.save({name: torch.ones(shape, dtype=getattr(torch, dtype)) for name, shape in shapes.items()}, file)
        torch.multiprocessing.spawn(run_rank, (file, gib), RANKS)
        file.unlink()


if __name__ == "__main__":
    main()
