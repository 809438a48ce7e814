"""Makes the case `torch-1.N` with the torch 1.N that runs it.

Run once under each of torch 1.1 and 1.13 (with numpy), on CPU: `python make_old.py`.
"""

import argparse
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

DTYPES = {"float32": "F32", "float16": "F16", "float64": "F64", "int64": "I64", "uint8": "U8"}


def digest(tensor):
    array = tensor.detach().numpy()
    shape = ",".join(map(str, array.shape))
    return f"{DTYPES[array.dtype.name]} [{shape}] {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def main():
    version = ".".join(torch.__version__.split(".")[:2])
    folder = Path(__file__).resolve().parent / f"torch-{version}"
    (folder / "input").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    torch.manual_seed(int(version[2:]))
    model = nn.Sequential(nn.Conv1d(3, 5, 2), nn.BatchNorm1d(5), nn.Linear(3, 7))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 4)).pow(2).mean().backward()
    optimizer.step()
    state = model.state_dict(keep_vars=True)
    flat = torch.randn(31)
    state.update(
        head=flat[:6].view(2, 3),
        tail=flat[10:].view(3, 7).t(),
        half=torch.randn(5).half(),
        mask=(torch.rand(7) * 255).byte(),
        double=torch.randn(2).double(),
    )
    content = {
        "args": argparse.Namespace(lr=0.1),
        "best": np.float32(0.5),
        "state_dict": state,
        "optimizer": optimizer.state_dict(),
    }
    torch.save(content, "input/checkpoint.pth.tar")
    Path("model.json").write_text(json.dumps({k: digest(v) for k, v in state.items()}, indent=1) + "\n")
    check = {
        "args": ["convert", "input/checkpoint.pth.tar", "out/m.safetensors"],
        "tensors": {"out/m.safetensors": "model.json"},
    }
    case = {
        "about": f"A training checkpoint as torch {version} writes it by default.",
        "origin": f"torch.save of torch {torch.__version__}, numpy {np.__version__}. Expected values are the "
        "live tensors.",
        "checks": [check],
    }
    Path("case.json").write_text(json.dumps(case, indent=2) + "\n")


if __name__ == "__main__":
    main()
