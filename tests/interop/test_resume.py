"""A run that one real job stopped goes on in another, after `reshard --like`."""

import json
import sys
from pathlib import Path

import pytest
from resume_pairs import PAIRS

JUDGE = Path(__file__).with_name("resume_judge.py")


@pytest.fixture(scope="module")
def faults(request, run, binary, tmp_path_factory):
    """Judge the selected pairs in one process, which imports the frameworks once."""
    tests = [test for test in request.session.items if test.originalname == "test_the_new_job_goes_on_exactly"]
    names = [test.callspec.params["pair"] for test in tests]
    env = {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    done = run(sys.executable, JUDGE, binary, tmp_path_factory.mktemp("runs"), *names, env=env)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("pair", PAIRS)
def test_the_new_job_goes_on_exactly(faults, pair):
    assert faults[pair] is None
