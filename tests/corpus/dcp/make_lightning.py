"""Writes the case `lightning`, with the job of the interop tests."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from make_case import OUT, Case

JOB = Path(__file__).resolve().parents[2] / "interop/lightning_job.py"
ABOUT = "A sharded Lightning save with two groups and a scheduler. As one .ckpt it keeps its optimizer, by name."
ORIGIN = "lightning 2.6.6 with ModelParallelStrategy on 2 CPU ranks: make_lightning.py. Expected: the live tensors."

with Case("lightning", ABOUT, ORIGIN) as case, tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, JOB, ".", "2"], cwd=scratch, check=True)
    shutil.copytree(Path(scratch, "last.ckpt"), "input/last.ckpt")
    tensors = {name: it for name, it in torch.load(Path(scratch, "midway.pt")).items() if torch.is_tensor(it)}
    model = {name: it for name, it in tensors.items() if name.endswith(("weight", "bias"))}
    state = {f"optimizer_states.0.state.{name}": it for name, it in tensors.items() if name not in model}
    case.expect(model)
    case.expect(state, "optimizer.json")

    convert = ["convert", "input/last.ckpt", "out/one.ckpt"]
    case.converts("input/last.ckpt")
    case.converts("out/one.ckpt", first=[convert])
    case.converts("out/one.ckpt", "--state", "optimizer", to="optimizer.json", first=[convert])
    for flags in (["--state", "model"], ["--exclude", "*.bias"]):
        case.check(
            "convert", "out/one.ckpt", OUT, "--state", "optimizer", first=[convert + flags], fails_naming=["no tensor"]
        )
