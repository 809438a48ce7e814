"""`reslice.prune`."""

import shutil

import pytest
import reslice
from support import TAGS, digests, files_in


def test_prune_plans_and_then_strips(tmp_path):
    run = shutil.copytree(TAGS / "input", tmp_path / "run")
    before = files_in(run)
    plan = reslice.prune(run, keep_last=1)
    assert [(save["step"], save["fate"]) for save in plan["saves"]] == [(10, "keep"), (2, "delete")]
    assert set(plan) == set(reslice.Pruned.__annotations__)
    assert files_in(run) == before
    with pytest.raises(reslice.OptionError, match="keep_last"):
        reslice.prune(run, yes=True)

    assert reslice.prune(run, keep_last=1, strip_optimizer=True, yes=True)["applied"]
    assert [save["complete"] for save in reslice.saves(run)] == [True, False]
    assert digests(reslice.load(run, step=2)) == digests(reslice.load(TAGS / "input", step=2))
