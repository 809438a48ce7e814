"""What the scripts of the `torch`, `hf` and `align` families share. Cases go beside the script that is run."""

import hashlib
import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import torch

HERE = Path(sys.argv[0]).resolve().parent
OUT = "out/m.safetensors"
DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "complex64": "C64",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}


def digest(tensor):
    """The 'DTYPE [shape] hash' line of a live tensor."""
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    dtype, shape = DTYPES[str(tensor.dtype)[len("torch.") :]], list(tensor.shape)
    if dtype == "F4":
        shape[-1] *= 2
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return f"{dtype} [{','.join(map(str, shape))}] {hashlib.sha256(data).hexdigest()[:16]}"


class Case:
    """Makes one case folder afresh and works inside it, so that every path is relative."""

    def __init__(self, name, about, origin):
        self.name, self.text = name, {"about": about, "origin": origin, "checks": []}

    def __enter__(self):
        shutil.rmtree(HERE / self.name, ignore_errors=True)
        (HERE / self.name / "input").mkdir(parents=True)
        os.chdir(HERE / self.name)
        torch.manual_seed(zlib.crc32(f"{HERE.name}/{self.name}".encode()))
        return self

    def __exit__(self, *_):
        checks = ",\n".join("    " + json.dumps(c, ensure_ascii=False) for c in self.text["checks"])
        head = "".join(f'  "{k}": {json.dumps(self.text[k])},\n' for k in ("about", "origin"))
        Path("case.json").write_text(f'{{\n{head}  "checks": [\n{checks}\n  ]\n}}\n', encoding="utf-8")
        os.chdir(HERE)

    def expect(self, tensors, file="model.json"):
        lines = {name: digest(tensor) for name, tensor in tensors.items()}
        Path(file).write_text(json.dumps(lines, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        return file

    def check(self, *args, **keys):
        self.text["checks"].append({"args": list(args), **keys})

    def converts(self, source, *flags, to="model.json", **keys):
        self.check("convert", source, OUT, *flags, tensors={OUT: to}, **keys)

    def refuses(self, source, *flags, naming, **keys):
        self.check("convert", source, OUT, *flags, fails_naming=naming, **keys)

    def round_trip(self, source, middle, *flags, to="model.json"):
        self.converts(middle, to=to, first=[["convert", source, middle, *flags]])


def randomized(module):
    """Gives every floating tensor of a module its own values, norms and biases too."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand(tensor.shape) * 0.5 + 0.01)
    return module


def tiny(kind, **changes):
    import transformers

    sizes = {
        "vocab_size": 37,
        "hidden_size": 16,
        "intermediate_size": 22,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(kind, **(sizes | changes))
    return randomized(transformers.AutoModelForCausalLM.from_config(config)).eval()
