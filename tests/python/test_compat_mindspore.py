"""The stand-ins for MindSpore's converters. tests/interop holds them against MindSpore itself."""

import pytest
import reslice
import safetensors.torch
from reslice.compat import mindspore as compat
from support import CORPUS, MP4, digests, expected, files_in

CASES = CORPUS / "mindspore"


def held(file):
    return digests(safetensors.torch.load_file(file) if file.suffix != ".ckpt" else reslice.load(file, state="all"))


def test_per_file_conversions(copy, tmp_path):
    case = copy("mindspore/per-file")
    for _ in range(2):
        assert compat.ckpt_to_safetensors(case / "input", tmp_path / "a", file_name_regex=r"-(?!2)") is None
    assert list(files_in(tmp_path / "a")) == ["rank0/net-1_5.safetensors", "rank1/net-1_5.safetensors"]
    assert held(tmp_path / "a/rank0/net-1_5.safetensors") == expected(case / "expected/rank0_net-1_5.json")
    compat.safetensors_to_ckpt(tmp_path / "a", name_map={"head.weight": "lm_head.weight"}, processes_num=2)
    assert held(tmp_path / "a/rank1/net-1_5.ckpt") == expected(case / "expected/renamed.json")
    compat.ckpt_to_safetensors(str(case / "input/rank0/net-2_5.ckpt"))
    assert held(case / "input/rank0/net-2_5.safetensors") == expected(case / "expected/rank0_net-2_5.json")
    for bad in (tmp_path / "absent", case / "input/rank0/net-2_5.safetensors"):
        with pytest.raises(ValueError):
            compat.ckpt_to_safetensors(bad)


def test_transform_replaces_only_its_namesakes(tmp_path):
    for prefix, output_format in [("net", "safetensors"), ("other_", "ckpt"), ("net", "safetensors")]:
        compat.transform_safetensors(
            MP4 / "input", tmp_path, prefix, MP4 / "src.ckpt", MP4 / "dst.ckpt", 2, output_format
        )
    assert len(files_in(tmp_path)) == 4
    for file in ("rank_1/net1.safetensors", "rank_1/other_1.ckpt"):
        assert held(tmp_path / file) == expected(MP4 / "expected/rank_1.json")
    compat.transform_safetensors(MP4 / "input", tmp_path / "whole", "net", MP4 / "src.ckpt")
    assert held(tmp_path / "whole/rank_0/net0.safetensors") == expected(MP4 / "expected/whole.json")


def test_transform_never_replaces_its_source(tmp_path):
    compat.transform_safetensors(MP4 / "input", tmp_path, "net", MP4 / "src.ckpt", MP4 / "dst.ckpt")
    before = files_in(tmp_path)
    with pytest.raises(reslice.OptionError, match="source"):
        compat.transform_safetensors(tmp_path, tmp_path, "net", MP4 / "dst.ckpt")
    assert files_in(tmp_path) == before


def test_by_stage(tmp_path):
    case = CASES / "by-stage"
    for stage in (0, 1):
        strategy = case / f"stage{stage}.ckpt"
        compat.transform_safetensors_by_stage(case / "input", tmp_path, "net", strategy, case / "dst.ckpt")
    for stage, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        file = tmp_path / f"rank_{rank}/net{rank}_part{stage}.safetensors"
        assert held(file) == expected(case / f"expected/stage{stage}_{rank}.json")


def test_by_rank_works_from_the_listed_ranks(tmp_path):
    case = CASES / "by-rank"
    strategies = case / "src.ckpt", case / "dst.ckpt"
    ranks = compat.rank_list_for_transform(7, *strategies)
    assert (ranks, compat.rank_list_for_transform(7)) == ([7], [0])
    assert compat.rank_list_for_transform(1, MP4 / "src.ckpt", MP4 / "dst.ckpt") == [3, 2]
    files = {rank: case / f"safetensors/rank_{rank}/llama_rank_{rank}-1_4.safetensors" for rank in ranks}
    for _ in range(2):
        compat.transform_safetensors_by_rank(7, files, tmp_path / "new/mine.safetensors", *strategies)
    assert held(tmp_path / "new/mine.safetensors") == expected(case / "expected/rank_7.json")
    with pytest.raises(reslice.IncompleteError):
        compat.transform_safetensors_by_rank(
            7, {6: case / "safetensors/rank_6/llama_rank_6-1_4.safetensors"}, tmp_path / "b.safetensors", *strategies
        )


def test_unified_and_back_to_ranks(tmp_path):
    case = CASES / "steps"
    for suffix in ("11_2", "1_2"):
        compat.unified_safetensors(case / "input", case / "src.ckpt", tmp_path / "steps", file_suffix=suffix)
        assert digests(reslice.load(tmp_path / "steps", state="all")) == expected(case / f"expected/{suffix}.json")
    compat.unified_safetensors(MP4 / "input", MP4 / "src.ckpt", tmp_path / "unified")
    assert held(tmp_path / "unified/part0.safetensors") == expected(MP4 / "expected/parts.json")
    assert compat.load_parallel_checkpoint(tmp_path / "unified", MP4 / "dst.ckpt", None, tmp_path / "out", 1) is None
    assert list(files_in(tmp_path / "out")) == ["rank_1/net.safetensors"]
    assert held(tmp_path / "out/rank_1/net.safetensors") == expected(MP4 / "expected/rank_1.json")


def test_load_file_by_param_name(caplog):
    file, names = MP4 / "input/rank_1/llama_rank_1-1_4.safetensors", ["global_step", "embed.weight"]
    assert digests(compat.load_file_by_param_name(file, names)) == {name: held(file)[name] for name in names}
    assert not caplog.records
    with pytest.raises(KeyError, match="absent"):
        compat.load_file_by_param_name(file, ["absent"])
