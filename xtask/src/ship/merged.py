"""Fails unless a safetensors file holds exactly the tensors that a case of the corpus expects.

Usage: merged.py FILE.safetensors EXPECTED.json
"""

import hashlib
import json
import sys
from pathlib import Path

content = Path(sys.argv[1]).read_bytes()
expected = json.loads(Path(sys.argv[2]).read_text())

data_start = 8 + int.from_bytes(content[:8], "little")
header = json.loads(content[8:data_start])
header.pop("__metadata__", None)

found = {}
for name, tensor in header.items():
    start, end = tensor["data_offsets"]
    digest = hashlib.sha256(content[data_start + start : data_start + end]).hexdigest()[:16]
    found[name] = f"{tensor['dtype']} [{','.join(map(str, tensor['shape']))}] {digest}"

wrong = sorted(name for name in found | expected if found.get(name) != expected.get(name))
if wrong:
    sys.exit(f"these tensors are wrong, missing or extra: {', '.join(wrong)}")
print(f"all {len(found)} tensors are right")
