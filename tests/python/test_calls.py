"""The calls that are also commands."""

import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import reslice
import safetensors.torch
from support import CORPUS, MP4, TAGS, cut_short, digests, expected

COMMAND = Path(sys.executable).with_name("reslice")


def command(*args):
    return subprocess.run([COMMAND, *args], capture_output=True, text=True, timeout=300)


def test_merge_lora(tmp_path):
    case = CORPUS / "hf/lora-merge"
    report = reslice.convert(case / "input/adapter", tmp_path / "a", merge_lora=True, base=case / "input/base")
    assert digests(safetensors.torch.load_file(tmp_path / "a/model.safetensors")) == expected(case / "model.json")
    assert report["base"] == str(case / "input/base")


def test_average(tmp_path):
    run = CORPUS / "hf/trainer/input"
    saves = [run / "checkpoint-9", run / "checkpoint-10"]
    planned = reslice.plan_average(run, last=2)
    assert [(it["path"], it["weight"]) for it in planned["averaged"]] == [(str(save), 1) for save in saves]
    reslice.average(saves, tmp_path / "mean.safetensors", weights=(1, 3))
    older, newer = (safetensors.torch.load_file(save / "model.safetensors") for save in saves)
    mean = {name: ((older[name].double() + 3 * it.double()) / 4).to(it.dtype) for name, it in newer.items()}
    assert digests(safetensors.torch.load_file(tmp_path / "mean.safetensors")) == digests(mean)


def test_fp8(tmp_path):
    case = CORPUS / "hf/quantized"
    reslice.convert(case / "input/fp8", tmp_path / "fp8", dtype="fp8")
    assert digests(reslice.load(tmp_path / "fp8", framework="torch", dtype="bf16")) == expected(case / "fp8.json")


def test_convert(tmp_path):
    seen = []
    report = reslice.convert(TAGS / "input", tmp_path / "a.safetensors", step=2, progress=lambda *it: seen.append(it))
    assert digests(safetensors.torch.load_file(tmp_path / "a.safetensors")) == expected(TAGS / "model-step2.json")
    assert (report["step"], report["bytes_written"]) == (2, (tmp_path / "a.safetensors").stat().st_size)
    assert seen[-1][0] == seen[-1][1] > 0


def test_a_failed_checksum_stops_a_conversion_and_a_load_unless_allowed(tmp_path):
    damaged = CORPUS / "torch/damaged/input/bit-flip.pt"
    with pytest.raises(reslice.DamagedError, match="CRC-32"):
        reslice.convert(damaged, tmp_path / "m.pt")
    with pytest.raises(reslice.DamagedError, match="CRC-32"):
        reslice.load(damaged)
    assert reslice.load(damaged, allow=["damaged"])
    assert reslice.convert(damaged, tmp_path / "m.pt", allow=["damaged"])["bytes_unchecked"] == 0


def test_reshard_in_parts_and_plan(tmp_path):
    options = {"strategy": MP4 / "src.ckpt", "to_strategy": MP4 / "dst.ckpt", "name": "net"}
    planned = reslice.plan(MP4 / "input", tmp_path / "out", **options)
    assert [file["source_ranks"] for file in planned["files"]] == [[0, 1], [0, 2, 3]]
    assert not (tmp_path / "out").exists()
    reports = [reslice.reshard(MP4 / "input", tmp_path / "out", part=part, **options) for part in [(0, 2), "1/2"]]
    assert [report["complete"] for report in reports] == [False, True]
    rank_1 = safetensors.torch.load_file(tmp_path / "out/rank_1/net.safetensors")
    assert digests(rank_1) == expected(MP4 / "expected/rank_1.json")
    assert "rank_3" in "".join(reslice.explain(MP4 / "input", "embed.weight", strategy=MP4 / "src.ckpt"))


@pytest.mark.parametrize(
    ("name", "result_type", "sources"),
    [
        ("inspect", reslice.Inspection, ["input"]),
        ("plan", reslice.Report, ["input"]),
        ("latest", reslice.Latest, ["input"]),
        ("verify", reslice.Verification, ["input"]),
        ("stats", reslice.Stats, ["input"]),
        ("diff", reslice.Diff, ["input", "input/global_step2"]),
    ],
)
def test_results_are_the_commands_json_and_have_the_declared_fields(name, result_type, sources):
    paths = [TAGS / source for source in sources]
    result = getattr(reslice, name)(*paths)
    assert result == json.loads(command(name, *paths, "--json").stdout)
    assert set(result) == set(result_type.__annotations__)
    for field, declared in result_type.__annotations__.items():
        item_type = getattr(declared, "__args__", [None])[0]
        # These calls lose, average and tie nothing, and search no run.
        if hasattr(item_type, "__required_keys__") and field not in ("losses", "averaged", "ties", "search"):
            assert set(result[field][0]) == item_type.__required_keys__


def test_a_loss_has_the_declared_fields(tmp_path):
    source = TAGS.parents[1] / "torch/lightning/input/epoch=1-step=4.ckpt"
    report = reslice.convert(source, tmp_path / "out", to="dcp", state="all")
    (loss_type,) = reslice.Report.__annotations__["losses"].__args__
    assert set(report["losses"][0]) == loss_type.__required_keys__


def test_latest_tells_a_fresh_run_from_a_damaged_one(copy, tmp_path, caplog):
    assert (reslice.latest(tmp_path / "absent"), reslice.saves(tmp_path / "absent")) == (None, [])
    root = copy("zero/stage2-tags/input")
    cut_short(root / "global_step10/mp_rank_00_model_states.pt")
    assert reslice.latest(root)["step"] == 2
    assert [(it.name, it.levelname) for it in caplog.records if "passed over" in it.message] == [("reslice", "WARNING")]
    assert [(save["step"], save["complete"]) for save in reslice.saves(root)] == [(10, False), (2, True)]
    assert not reslice.verify(root)["ok"]
    cut_short(root / "global_step2/mp_rank_00_model_states.pt")
    with pytest.raises(reslice.IncompleteError, match="no complete save"):
        reslice.latest(root)


def test_diff_and_stats(tmp_path):
    a, b = tmp_path / "a.pt", tmp_path / "b.safetensors"
    reslice.save({"w": np.array([1.0, 2.0]), "n": np.array([np.nan])}, a)
    reslice.save({"w": np.array([1.0, 2.5])}, b)
    assert reslice.diff(a, b)["differences"][0]["max_abs"] == 0.5
    assert reslice.diff(a, b, atol=0.6, include="w")["equal"]
    assert {it["name"]: it["nan"] for it in reslice.stats(a)["tensors"]} == {"w": 0, "n": 1}


def test_where_a_run_broke(tmp_path):
    for step, value in [(1, 2.0), (2, 4.0), (3, np.nan)]:
        reslice.save({"w": np.array([value])}, tmp_path / f"checkpoint-{step}/model.safetensors")
    stats = reslice.stats(tmp_path, first_bad=True)
    assert (stats["ok"], stats["search"]["step"], stats["tensors"][0]["first_at"]) == (False, 3, [0])
    assert reslice.latest(tmp_path, finite=True)["step"] == 2
    diff = reslice.diff(tmp_path, tmp_path, step=1, step_b=2, top=0)
    assert (diff["differences"], diff["totals"]["relative_norm"]) == ([], 0.5)


def test_watch(tmp_path):
    assert [it["step"] for it in reslice.watch(TAGS / "input", tmp_path / "{step}.pt", once=True, every=5)] == [10]
    stop = threading.Event()
    reports = reslice.watch(
        TAGS / "input", tmp_path / "{step}.pt", interval=0.01, stop=stop, on_event=lambda _: stop.set()
    )
    assert [report["step"] for report in reports] == [2]
    assert digests(reslice.load(tmp_path / "2.pt")) == expected(TAGS / "model-step2.json")


def test_errors(tmp_path):
    (tmp_path / "bad.pt").write_text("no checkpoint at all")
    for call, error, words in [
        (lambda: reslice.open(tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: reslice.open(tmp_path / "bad.pt"), reslice.DamagedError, "bad.pt"),
        (lambda: reslice.open(TAGS / "input", step=3), reslice.IncompleteError, "step 3"),
        (lambda: reslice.open(TAGS / "input", step=-1), reslice.OptionError, "step: "),
        (lambda: reslice.open(TAGS / "input", dtype="int8"), reslice.OptionError, "int8"),
        (lambda: reslice.open(TAGS / "input", framework="jax"), reslice.OptionError, "jax"),
        (lambda: reslice.convert(TAGS / "input", tmp_path / "bad.pt"), reslice.ExistsError, "bad.pt.*force=True"),
        (lambda: reslice.load(TAGS / "input", tp=2), TypeError, "'tp'"),
        (lambda: reslice.load(TAGS / "input", includes="*"), TypeError, "did you mean 'include'"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_messages_name_options_as_keywords(tmp_path, caplog):
    src = TAGS / "input"
    for call, words in [
        (lambda: reslice.convert(src, tmp_path / "a.onnx"), 'With to="hf", it'),
        (lambda: reslice.convert(src, tmp_path / "a.pt", rank=2), "^rank=2: the output has no ranks"),
        (lambda: reslice.convert(src, tmp_path / "a.pt", match="x"), "^`match` needs per_file=True"),
    ]:
        with pytest.raises(reslice.OptionError, match=words):
            call()
    report = reslice.convert(src, tmp_path / "a.pt", wrap="app")
    warning = "`wrap` has no effect on torch files"
    assert warning in report["warnings"]
    assert warning in caplog.text
    assert report["losses"] == []


def test_the_command_has_its_exit_statuses(tmp_path):
    assert command("--version").stdout.split() == ["reslice", reslice.__version__]
    assert command("latest", tmp_path).returncode == 1
    failed = command("inspect", tmp_path / "absent")
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False)


@pytest.mark.parametrize("variable", ["RESLICE_TEST_S3", "RESLICE_TEST_HDFS"])
def test_remote_stores(variable):
    # Without its own endpoint and keys, the S3 client would look for a cloud's.
    needed = {variable, "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
    assert needed <= set(os.environ), "run this under `cargo xtask servers --`"
    root = f"{os.environ[variable]}/python-{uuid.uuid4().hex}"
    reslice.convert(TAGS / "input", f"{root}/a.safetensors")
    ckpt = reslice.open(f"{root}/a.safetensors")
    assert np.array_equal(ckpt["embed.weight"][1:4, ::2], reslice.load(TAGS / "input")["embed.weight"][1:4, ::2])
    reslice.save({"model": reslice.load(f"{root}/a.safetensors"), "step": 10}, f"{root}/b.pt")
    assert digests(reslice.load(f"{root}/b.pt")) == expected(TAGS / "model.json")
