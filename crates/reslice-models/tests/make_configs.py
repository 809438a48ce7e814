"""Writes configs.json: the config of the small model that tests/interop/test_models.py builds for each type."""

import json
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[2] / "tests/interop"))

from test_models import MODELS, build  # noqa: E402

configs = {model_type: json.loads(build(model_type).config.to_json_string()) for model_type in MODELS}
for tower in (configs["llava"]["vision_config"], configs["gemma3"]["vision_config"]):
    configs[tower["model_type"]] = tower
lines = [
    f"{json.dumps(model_type)}: {json.dumps(config, separators=(',', ':'))}" for model_type, config in configs.items()
]
(HERE / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
