"""Real MindSpore loads what reslice writes. One launch does all of the loading, since its import costs most."""

import json
from pathlib import Path

import pytest

RULES = """
[[layers]]
name = "layers.{n}.{rest}"

[[split]]
name = "*.wq.*"
dim = 0

[[split]]
name = "*.wo.weight"
dim = 1
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("mindspore")


@pytest.fixture(scope="module")
def loaded(work, cli, run, corpus, mindspore_python):
    """The digests of the tensors that MindSpore got, by scenario."""
    cases = corpus / "mindspore"
    (work / "rules.toml").write_text(RULES)

    def cut(case):
        return cases / case / "input", "--strategy", cases / case / "src.ckpt"

    def reshard(case, out, *flags):
        source, *strategy = cut(case)
        cli("reshard", source, work / out, *strategy, "--to-strategy", cases / case / "dst.ckpt", *flags)

    cli("convert", cases / "ckpt-dtypes/input/net.ckpt", work / "dtypes.ckpt", "--state", "all")
    cli("convert", cases / "name-map/input/net.safetensors", work / "int4.ckpt")
    cli("convert", cases / "crc/input/good.safetensors", work / "crc.ckpt")
    cli("reshard", cases / "ckpt-dtypes/input/net.ckpt", work / "dtypes")
    reshard("mp4-to-mp2", "safetensors")
    reshard("bf16-mp3-to-mp2", "ckpt", "--to", "mindspore")
    source, *strategy = cut("mp4-to-mp2")
    cli("convert", source, work / "unified", *strategy, "--to", "mindspore-unified", "--max-shard-size", "3KB")
    for name in ("merged.ckpt", "merged.json"):
        cli("strategy", "merge", cases / "pp2-to-pp1/strategy", work / name)
    sizes = "--rules", work / "rules.toml", "--tp", 2, "--pp", 2, "--dp", 2
    cli("strategy", "make", work / "unified", work / "made.ckpt", *sizes)
    cli("reshard", work / "unified", work / "made", "--to-strategy", work / "made.ckpt", "--to", "mindspore")

    run(mindspore_python, Path(__file__).parent / "jobs/mindspore_load.py", work, cases, cwd=work)
    return json.loads((work / "loaded.json").read_text())


@pytest.fixture(scope="module")
def expected(corpus):
    return lambda case, name: json.loads((corpus / "mindspore" / case / "expected" / f"{name}.json").read_text())


@pytest.mark.parametrize("scenario", ["dtypes.ckpt", "dtypes"])
def test_every_dtype_loads(loaded, expected, scenario):
    tensors = {name: digest for name, digest in loaded[scenario].items() if name != "note"}
    assert tensors == expected("ckpt-dtypes", "whole")


def test_a_string_loads(loaded):
    assert loaded["dtypes.ckpt"]["note"] == "héllo"


def test_int4_loads_as_from_mindspores_own_file(loaded):
    assert loaded["int4.ckpt"] == loaded["int4 of MindSpore"]


def test_the_crc_trailer_passes_its_check(loaded, expected):
    assert loaded["crc.ckpt"] == expected("crc", "whole")


@pytest.mark.usefixtures("loaded")
@pytest.mark.parametrize("form", ["ckpt", "safetensors"])
def test_mindspores_crc_over_counters_verifies(cli, work, form):
    assert "1 checksum" in cli("verify", work / f"theirs.{form}").stdout


@pytest.mark.parametrize(("scenario", "case"), [("safetensors", "mp4-to-mp2"), ("ckpt", "bf16-mp3-to-mp2")])
def test_ranks_load(loaded, expected, scenario, case):
    assert loaded[scenario] == [expected(case, f"rank_{rank}") for rank in range(2)]


def test_a_unified_folder_is_cut_by_mindspores_loader(loaded, expected):
    assert loaded["unified"] == [expected("mp4-to-mp2", f"rank_{rank}") for rank in range(2)]


def test_mindspore_joins_its_ranks_by_our_merged_strategy(loaded, expected):
    assert loaded["merged.ckpt"] == expected("pp2-to-pp1", "whole")


def test_our_merged_json_means_the_same_to_mindspore_as_its_own_merge(loaded):
    # Its transform of safetensors ranks takes no merged JSON, so the ranks that it asks for are compared.
    assert loaded["merged.json"] == loaded["merged by MindSpore"]
    assert all(loaded["merged.json"])


def test_mindspore_joins_our_ranks_by_the_strategy_that_we_made(loaded, expected):
    assert loaded["made"] == expected("mp4-to-mp2", "whole")
