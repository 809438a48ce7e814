"""GGUF files from Python."""

import pytest
import reslice
from support import CORPUS

CASE = CORPUS / "gguf/llama"


def test_q8_0_has_the_values_of_the_reference(tmp_path):
    report = reslice.convert(CASE / "input", tmp_path / "m.gguf", dtype="q8_0")
    assert report["format"] == "gguf"
    assert reslice.diff(tmp_path / "m.gguf", CASE / "q8_0.gguf")["equal"]


def test_k_quants_are_left_to_llama_cpp(tmp_path):
    with pytest.raises(reslice.OptionError, match="llama-quantize"):
        reslice.convert(CASE / "input", tmp_path / "m.gguf", dtype="q4_k_m")
