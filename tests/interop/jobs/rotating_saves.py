"""One of two CPU ranks that train, save with DCP at every step, and keep only their last two saves in FOLDER/run.

Rank 0 records each step's weights in FOLDER/truth. At every fifth step the job waits for FOLDER/exports to have it,
so that the other steps race with the watcher, and yet some are sure to be exported.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANK, FOLDER, STEPS = int(os.environ["RANK"]), Path(sys.argv[1]), int(sys.argv[2])


def wait_for(file):
    deadline = time.monotonic() + 300
    while not file.exists():
        assert time.monotonic() < deadline, f"{file} was never written"
        time.sleep(0.05)


def main():
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/meeting", rank=RANK, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(6)))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, STEPS + 1):
        model(torch.rand(2, 200)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        dcp.save({"model": model.state_dict()}, checkpoint_id=FOLDER / f"run/global_step_{step}")
        if RANK == 0:
            torch.save(whole, FOLDER / f"truth/{step}.pt")
            shutil.rmtree(FOLDER / f"run/global_step_{step - 2}", ignore_errors=True)
        if step % 5 == 0:
            wait_for(FOLDER / f"exports/{step}.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
