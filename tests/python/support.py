"""Holding tensors against the digests that the corpus records."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

CORPUS = Path(__file__).resolve().parents[1] / "corpus"
TAGS = CORPUS / "zero/stage2-tags"
MP4 = CORPUS / "mindspore/mp4-to-mp2"

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32", "bool": "BOOL"}


def raw(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.detach().flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return np.asarray(tensor).tobytes()


def digests(tensors):
    def digest(tensor):
        code, shape = _CODES[str(tensor.dtype).removeprefix("torch.")], ",".join(map(str, tensor.shape))
        return f"{code} [{shape}] {hashlib.sha256(raw(tensor)).hexdigest()[:16]}"

    return {name: digest(tensor) for name, tensor in tensors.items()}


def expected(file):
    return json.loads(file.read_text())


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


def run_python(code, *args):
    """Run code in a fresh interpreter, and return what it prints."""
    result = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout
