"""What the checks with real frameworks share. `cargo xtask interop` installs the frameworks and runs these.

pytest itself runs in the torch environment. MindSpore needs another numpy and `megatron.training` another Python, so
their environments are reached by `run`.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
PEERS = Path(os.environ.get("PEERS", Path.home() / ".cache/reslice-peers"))
TIME_LIMIT_S = 900

os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")


def _run(*command, cwd=None, env=None, status=0):
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=TIME_LIMIT_S, check=False
    )
    assert result.returncode == status, f"{' '.join(words)}\n{result.stdout[-3000:]}\n{result.stderr[-6000:]}"
    return result


@pytest.fixture(scope="session")
def run():
    """Run a command, and fail with its output unless it exits with `status`."""
    return _run


@pytest.fixture(scope="session")
def binary():
    """The path of the reslice under test."""
    return Path(os.environ.get("RESLICE", REPOSITORY / "target/debug/reslice"))


@pytest.fixture(scope="session")
def cli(binary):
    """Run reslice, as `run` does."""
    return lambda *args, **options: _run(binary, *args, **options)


@pytest.fixture(scope="session")
def corpus():
    """The folder of small real checkpoints."""
    return REPOSITORY / "tests/corpus"


@pytest.fixture(scope="session")
def mindspore_python():
    """The interpreter that has MindSpore."""
    return PEERS / "ms/bin/python"


@pytest.fixture(scope="session")
def megatron_python():
    """The interpreter that has `megatron.training`."""
    return PEERS / "megatron/bin/python"


@pytest.fixture(scope="session")
def megatron(megatron_python, tmp_path_factory):
    """Run jobs of `megatron_training_job.py`, one after the other, in one launch."""

    def run_jobs(jobs):
        file = tmp_path_factory.mktemp("jobs") / "jobs.json"
        file.write_text(json.dumps(jobs))
        _run(megatron_python, Path(__file__).with_name("megatron_training_job.py"), file, cwd=file.parent)

    return run_jobs
