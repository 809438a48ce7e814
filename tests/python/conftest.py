"""These tests run against an installed wheel, in an environment that has torch. `cargo xtask python` sets that up."""

import os
import shutil

import pytest
from support import CORPUS

os.environ.update(OMP_NUM_THREADS="1")


@pytest.fixture
def copy(tmp_path):
    """Copy a folder of the corpus, so that a test may change it."""
    return lambda folder: shutil.copytree(CORPUS / folder, tmp_path / "copy")
