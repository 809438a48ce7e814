"""Runs the `sh` and `python` blocks of the README and the docs, with local servers in place of the clouds.

A page's blocks run in order in a scratch folder. Its `<!-- setup` comments and `console` blocks run too, since later
blocks read their files. crates/reslice-cli/tests/docs.rs checks what those print.
"""

import itertools
import os
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import reslice
import torch
import transformers
from support import CORPUS, run_python

pytestmark = pytest.mark.filterwarnings("ignore")

REPOSITORY = CORPUS.parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(REPOSITORY)) for page in REPOSITORY.glob("docs/**/*.md"))]
# The run that `trainer_run` of tests/docs-setup.sh copies.
TRAINER_RUN = CORPUS / "zero/trainer-stage3-w2/input"

# A block that contains one of these is not run, for the reason given.
NOT_RUN = {
    "pip install .": "It installs reslice, which `cargo xtask ship` tries.",
    "cargo xtask": "It builds the project, or runs these very tests.",
    "pub static CONVENTION": "It is a sketch of a new module, and no command.",
    "aws configure": "It needs a login at Amazon.",
    "llama-quantize": "It needs llama.cpp. tests/interop/test_gguf.py runs it.",
    "resume_from_checkpoint=True": "It is a GPU job. tests/interop resumes such jobs on CPU ranks.",
    'strategy="deepspeed_stage_2"': "It is a GPU job. tests/interop runs such jobs on CPU ranks.",
}
# Blocks in these languages show a file or an output, and have nothing to run.
DATA_LANGUAGES = {"ini", "json", "text", "toml"}

# The variable that has the URL of the local server for each store in the docs.
SERVERS = {
    "s3://my-bucket": "RESLICE_TEST_S3",
    "gs://my-bucket": "RESLICE_TEST_GCS",
    "az://my-container": "RESLICE_TEST_AZURE",
    "hdfs://namenode:8020": "RESLICE_TEST_HDFS",
}
STAND_INS = {
    # MindSpore has an environment of its own, in which tests/interop loads a rank's slices.
    'framework="mindspore"': 'framework="numpy"',
    'address="auto"': 'address="local", num_cpus=2, num_gpus=0, include_dashboard=False, '
    '_node_ip_address="127.0.0.1", object_store_memory=100 << 20',
}


class Block(NamedTuple):
    language: str
    text: str

    def is_for_this_test(self):
        return self.language in ("sh", "python") and not self.is_excused()

    def is_excused(self):
        return self.language not in ("setup", "console") and any(text in self.text for text in NOT_RUN)


def blocks_of(page):
    pattern = r"^<!-- (setup)\n(.*?)^-->|^ *```(\w*)\n(.*?)^ *```"
    found = re.findall(pattern, (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)
    return [Block(setup or language, commands or text) for setup, commands, language, text in found]


class Stage:
    """A scratch folder, and scratch folders on the servers."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.prefix = f"docs-{uuid.uuid4().hex}"

    def localize(self, text):
        for store, variable in SERVERS.items():
            if store in text:
                # Without its own endpoint and keys, a client would look for a cloud's.
                assert variable in os.environ, "run this under `cargo xtask servers --`"
                text = text.replace(store, f"{os.environ[variable]}/{self.prefix}")
        for shown, stand_in in STAND_INS.items():
            text = text.replace(shown, stand_in)
        for url in re.findall(r"\w+://\S*", text):
            assert self.prefix in url, f"no local server stands in for {url}"
        return text

    def shell(self, script):
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "BASH_ENV": str(REPOSITORY / "tests/docs-setup.sh"),
        }
        command = ["bash", "-exc", self.localize(script)]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr

    def upload_a_run(self, *stores):
        self.shell("trainer_run uploaded")
        for store in stores:
            reslice.reshard("uploaded", self.localize(f"{store}/output"), world_size=2)

    def assert_equal(self, a, b, **options):
        assert reslice.diff(self.localize(str(a)), self.localize(str(b)), **options)["equal"]


def new_model():
    config = transformers.AutoConfig.from_pretrained(TRAINER_RUN / "checkpoint-2")
    return transformers.AutoModelForCausalLM.from_config(config)


def assert_is_trained(model):
    found = {name: it.full_tensor() if hasattr(it, "full_tensor") else it for name, it in model.state_dict().items()}
    torch.testing.assert_close(found, dict(reslice.load(TRAINER_RUN, framework="pt")), rtol=0, atol=0)


# A scene gives a page the names and files that a reader would have already, and then checks what the page has done.


@contextmanager
def dcp_scene(stage):
    model = new_model()
    matrices = [it for it in model.parameters() if it.ndim == 2]
    vectors = [it for it in model.parameters() if it.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors}])
    yield {"model": model, "optimizer": optimizer}
    assert_is_trained(model)
    assert [state["step"] for state in optimizer.state.values()] == [2] * 11


@contextmanager
def load_into_scene(stage):
    stage.upload_a_run("s3://my-bucket")
    stage.monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = new_model()
        names = {"model": model, "config": model.config}
        yield names
        assert_is_trained(model)
        assert_is_trained(names["model"])
    finally:
        torch.distributed.destroy_process_group()


@contextmanager
def object_stores_scene(stage):
    stage.upload_a_run("s3://my-bucket", "gs://my-bucket", "hdfs://namenode:8020")
    yield {}
    stage.assert_equal("s3://my-bucket/model", "az://my-container/model")
    stage.assert_equal(TRAINER_RUN, "model.safetensors")


@contextmanager
def python_scene(stage):
    stage.shell("""
        trainer_run run
        sample mindspore/unified unified
        cp tests/corpus/mindspore/unified/dst.ckpt tests/corpus/align/fuse-columns/rules.toml .
        mv rules.toml fuse.toml
    """)
    model = new_model()
    yield {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    stage.assert_equal(TRAINER_RUN, "model.safetensors")


@contextmanager
def ray_scene(stage):
    stage.upload_a_run("s3://my-bucket")
    # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
    Path("home").mkdir()
    Path("home/ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    stage.monkeypatch.setenv("HOME", str(Path("home").absolute()))
    stage.monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    stage.monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    yield {}
    stage.assert_equal(TRAINER_RUN, "s3://my-bucket/output-64gpu", state="all")


@contextmanager
def while_training_scene(stage):
    args = transformers.TrainingArguments("trained", use_cpu=True, max_steps=2, save_steps=2)
    dataset = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
    yield {"Trainer": transformers.Trainer, "model": new_model(), "args": args, "dataset": dataset}
    stage.assert_equal("trained/checkpoint-2", "exports/step-2", dtype="bf16")


SCENES = {
    "docs/guides/dcp.md": dcp_scene,
    "docs/guides/load-into.md": load_into_scene,
    "docs/guides/object-stores.md": object_stores_scene,
    "docs/guides/ray.md": ray_scene,
    "docs/guides/while-training.md": while_training_scene,
    "docs/python.md": python_scene,
}


def shell_lines(block):
    if block.language == "console":
        return re.findall(r"^\$ (.*)", block.text, re.MULTILINE)
    return block.text.splitlines()


def run_python_block(page, code, names):
    if "ray.init(" in code:
        # Ray ends with the interpreter that has started it.
        run_python(code)
    else:
        exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if any(it.is_for_this_test() for it in blocks_of(page))])
def test_the_blocks_of_a_page_run(page, tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/corpus").symlink_to(CORPUS)
    monkeypatch.chdir(tmp_path)
    blocks = [it for it in blocks_of(page) if it.is_for_this_test() or it.language in ("setup", "console")]
    while not blocks[-1].is_for_this_test():
        blocks.pop()

    stage = Stage(monkeypatch)
    with SCENES[page](stage) if page in SCENES else nullcontext({}) as names:
        for is_python, group in itertools.groupby(blocks, lambda block: block.language == "python"):
            if is_python:
                for block in group:
                    run_python_block(page, stage.localize(block.text), names)
            else:
                stage.shell("\n".join(line for block in group for line in shell_lines(block)))


def test_every_block_is_run_or_has_a_reason_not_to_be():
    known = {"setup", "console", "sh", "python", *DATA_LANGUAGES}
    blocks = [(page, block) for page in PAGES for block in blocks_of(page)]
    assert [(page, block) for page, block in blocks if block.language not in known and not block.is_excused()] == []
    assert [text for text in NOT_RUN if not any(text in block.text for _, block in blocks)] == []
