"""Fills corpus/TARGET with the repository's small real files: `python3 fuzz/seed.py`."""

import hashlib
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
MAX_BYTES = 32 << 10


def seeds(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each target that `path` suits, and the bytes for it."""
    data = path.read_bytes()
    if path.name.endswith(".metadata"):
        yield from [("dcp_metadata", data), ("pickle", data)]
    elif path.suffix == ".pkl":
        yield "pickle", data
    elif path.name == "adapter_config.json":
        yield "lora", data + b"\n\nbase_model.model.lm_head.modules_to_save.weight"
    elif path.suffix == ".toml":
        yield "rules", data
    elif path.suffix == ".md":
        yield from (("rules", block) for block in re.findall(rb"```toml\n(.*?)```", data, re.DOTALL))
    elif data.startswith(b"GGUF"):
        yield "gguf", data
    elif data[8:9] == b"{":
        yield "safetensors", data
    elif data.startswith(b"PK") and path.suffix != ".distcp" and zipfile.is_zipfile(path):
        yield "torch", data
        with zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith("/data.pkl")):
                yield from [("torch", archive.read(name)), ("pickle", archive.read(name))]
    elif data.startswith(b"\x80"):
        yield "torch", data
    elif "mindspore" in path.parts and path.suffix in (".ckpt", ".json"):
        if path.suffix == ".ckpt":
            yield "mindspore_records", data
        if path.suffix == ".ckpt" or b"dev_matrix" in data:
            yield "mindspore_strategy", data


for folder in ("tests/corpus", "crates/reslice-pickle/tests/data", "docs"):
    for path in (path for path in (HERE.parent / folder).rglob("*") if path.is_file()):
        for target, data in seeds(path):
            if len(data) <= MAX_BYTES:
                (HERE / "corpus" / target).mkdir(parents=True, exist_ok=True)
                (HERE / "corpus" / target / hashlib.sha1(data).hexdigest()).write_bytes(data)
