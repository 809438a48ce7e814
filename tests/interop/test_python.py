"""The Python package and `reslice watch`, beside real jobs."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

JOBS = Path(__file__).parent / "jobs"


@pytest.fixture
def two_ranks(run):
    def launch(script, *args):
        shared = {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        envs = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda env: run(sys.executable, JOBS / script, *args, env=env), envs))

    return launch


@pytest.fixture
def ray_env(tmp_path):
    # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
    (tmp_path / "home").mkdir()
    (tmp_path / "home/ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {"HOME": str(tmp_path / "home"), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def assert_equal(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_callback_leaves_the_final_weights(two_ranks, tmp_path):
    two_ranks("lightning_callback.py", tmp_path)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        converted = torch.load(tmp_path / package / "converted.ckpt", weights_only=False)
        assert (converted["epoch"], converted["global_step"]) == (3, 8)
        assert_equal(converted["state_dict"], torch.load(tmp_path / package / "final.pt"))


def test_load_into_gives_each_rank_of_fsdp2_its_shards(two_ranks, tmp_path):
    two_ranks("fsdp2_load_into.py", tmp_path)


def test_mindspore_and_its_stand_ins_agree(run, mindspore_python, corpus, tmp_path):
    run(mindspore_python, JOBS / "mindspore_stand_ins.py", corpus, tmp_path)


def test_watch_exports_only_whole_saves(two_ranks, binary, tmp_path):
    (tmp_path / "truth").mkdir()
    words = [binary, "watch", tmp_path / "run", tmp_path / "exports/{step}.safetensors", "--interval", "0.01"]
    with subprocess.Popen(words) as watcher:
        try:
            two_ranks("rotating_saves.py", tmp_path, 20)
            watcher.send_signal(signal.SIGTERM)
            assert watcher.wait(120) == 0
        finally:
            watcher.kill()
    assert len(list((tmp_path / "run").iterdir())) == 2
    exports = list((tmp_path / "exports").iterdir())
    assert {"5", "10", "15", "20"} <= {file.stem for file in exports}
    for file in exports:
        assert_equal(safetensors.torch.load_file(file), torch.load(tmp_path / f"truth/{file.stem}.pt"))


def test_ray_gives_the_same_bytes_although_a_worker_is_killed(run, cli, ray_env, tmp_path):
    for name, ranks, axes in [("rows", 2, [0, -1]), ("columns", 4, [-1, 0])]:
        layouts = {f"w{n}": {"dev_matrix": [ranks], "tensor_map": axes} for n in range(3)}
        (tmp_path / f"{name}.json").write_text(json.dumps({"parallel_layout_item": layouts}))
    (tmp_path / "run/step_1").mkdir(parents=True)
    weights = {f"w{n}": torch.rand(1024, 1024) for n in range(3)}
    safetensors.torch.save_file(weights, tmp_path / "run/step_1/model.safetensors")
    cli("reshard", "run", "ranks", "--to-strategy", "rows.json", cwd=tmp_path)
    cli("reshard", "ranks", "alone", "--strategy", "rows.json", "--to-strategy", "columns.json", cwd=tmp_path)
    cli("convert", "run", "hf_alone", "--max-shard-size", "1", cwd=tmp_path)
    cli("convert", "run", "one_shard_alone", cwd=tmp_path)

    options = json.dumps({"strategy": "rows.json", "to_strategy": "columns.json"})
    result = run(sys.executable, JOBS / "ray_cluster.py", options, cwd=tmp_path, env=ray_env)

    assert (tmp_path / "killed").exists()
    assert "is started again" in result.stderr
    assert files_in(tmp_path / "by_ray") == files_in(tmp_path / "alone")
    assert files_in(tmp_path / "hf_by_ray") == files_in(tmp_path / "hf_alone")
    assert files_in(tmp_path / "replaced_by_ray") == files_in(tmp_path / "one_shard_alone")
    assert (tmp_path / "hf_by_ray/model.safetensors.index.json").exists()


def test_ray_with_no_workers_yet_and_with_cancelled_tasks(run, ray_env, tmp_path):
    safetensors.torch.save_file({f"w{n}": torch.rand(8) for n in range(3)}, tmp_path / "model.safetensors")
    run(sys.executable, JOBS / "ray_scaled_to_zero.py", cwd=tmp_path, env=ray_env)
