"""The stand-ins for MindSpore's converters. tests/interop holds them against MindSpore itself."""

import json

import numpy as np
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


def test_the_names_with_underscores(tmp_path):
    compat._transform_safetensors(MP4 / "input", tmp_path / "ranks", "net", MP4 / "src.ckpt", MP4 / "dst.ckpt")
    wanted = expected(MP4 / "expected/rank_1.json")
    assert held(tmp_path / "ranks/rank_1/net1.safetensors") == wanted
    renamed = {"head.weight": "lm_head.weight"}
    choose = lambda name: renamed.get(name, True)  # noqa: E731
    compat.unified_safetensors(MP4 / "input", MP4 / "src.ckpt", tmp_path / "unified", choice_func=choose)
    places = tmp_path / "unified", MP4 / "dst.ckpt", None, tmp_path / "out", 1
    compat._load_parallel_checkpoint((*places, "ckpt", renamed, False))
    compat._load_parallel_checkpoint(*places, name_map=renamed)
    assert held(tmp_path / "out/rank_1/net.ckpt") == held(tmp_path / "out/rank_1/net.safetensors") == wanted


def test_choice_func_decides_on_each_listed_tensor_alone(tmp_path):
    names = ["a", "adam_m.a", "b", "adam_m.b", "accu_grads.a"]
    layouts = {name: {"dev_matrix": [2], "tensor_map": [0]} for name in names}
    (tmp_path / "src.json").write_text(json.dumps({"parallel_layout_item": layouts}))
    for rank in (0, 1):
        tensors = {name: np.float32([place + rank / 2]) for place, name in enumerate(names)}
        reslice.save(tensors | {"global_step": np.int32([7])}, tmp_path / f"src/rank_{rank}/net.safetensors")

    def unify(choice_func):
        compat.unified_safetensors(
            tmp_path / "src", tmp_path / "src.json", tmp_path / "dst", True, None, 8, choice_func
        )

    unify({"a": False, "adam_m.a": True, "b": "c", "adam_m.b": True}.__getitem__)
    found = {name: it.tolist() for name, it in reslice.load(tmp_path / "dst", state="all").items()}
    assert found == {"adam_m.a": [1, 1.5], "c": [2, 2.5], "adam_m.b": [3, 3.5], "global_step": [7]}
    for bad, message in [(lambda _: None, "bool or a str"), (lambda _: "same", "same")]:
        with pytest.raises(ValueError, match=message):
            unify(bad)


def test_split_dst_file_shares_out_the_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "_PART_BYTES", 1)
    source = MP4 / "input", MP4 / "src.ckpt"
    compat.unified_safetensors(*source, tmp_path / "whole")
    shares = []
    for index in (1, 2, 3):
        compat.unified_safetensors(*source, tmp_path / str(index), split_dst_file=(index, 3))
        shares.append(files_in(tmp_path / str(index)))
    parts = [{f"part{number}.safetensors" for number in run} for run in ((0, 1, 2, 3), (4, 5, 6), (7, 8, 9))]
    assert list(map(set, shares)) == [parts[0] | {"hyper_param.safetensors", "param_name_map.json"}, *parts[1:]]
    assert shares[0] | shares[1] | shares[2] == files_in(tmp_path / "whole")
    for index in (20, *range(1, 20)):
        compat.unified_safetensors(*source, tmp_path / "shared", split_dst_file=(index, 20))
    assert files_in(tmp_path / "shared") == files_in(tmp_path / "whole")
    with pytest.raises(ValueError, match="from 1"):
        compat.unified_safetensors(*source, tmp_path / "bad", split_dst_file=(0, 3))


def test_load_file_by_param_name(caplog):
    file, names = MP4 / "input/rank_1/llama_rank_1-1_4.safetensors", ["global_step", "embed.weight"]
    assert digests(compat.load_file_by_param_name(file, names)) == {name: held(file)[name] for name in names}
    assert not caplog.records
    with pytest.raises(KeyError, match="absent"):
        compat.load_file_by_param_name(file, ["absent"])
