"""Runs jobs on a local Ray cluster that has no CPUs, as one that is scaled to zero, and cancels tasks there."""

import time
from pathlib import Path

import ray
import reslice.ray

JOB = {"max_shard_size": 1, "remote_args": {"num_cpus": 0}}


def each_file_gets_a_task():
    progress = []
    report = reslice.ray.convert("model.safetensors", "shards", progress=lambda *it: progress.append(it), **JOB)
    assert report["complete"] and len({done for done, _ in progress}) >= 3, progress


def a_cancelled_task_ends_the_job(is_running, force):
    started, mark = [], Path(f"running-{force}").absolute()
    start, share = reslice.ray._Shares._start, reslice.ray._share

    def run_until_cancelled(*_):
        mark.touch()
        while True:
            time.sleep(0.05)

    def start_and_cancel(*args):
        started.append(start(*args))
        while is_running and not mark.exists():
            time.sleep(0.05)
        ray.cancel(started[-1], force=force)
        return started[-1]

    reslice.ray._Shares._start, reslice.ray._share = start_and_cancel, run_until_cancelled
    try:
        # A task that needs a CPU waits for ever here.
        reslice.ray.convert("model.safetensors", "never", parts=1, remote_args={"num_cpus": 0 if is_running else 1})
    except ray.exceptions.TaskCancelledError:
        assert len(started) == 1, (is_running, force)
    else:
        raise AssertionError("the job was not cancelled")
    finally:
        reslice.ray._Shares._start, reslice.ray._share = start, share


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100 << 20,
    )
    try:
        each_file_gets_a_task()
        for is_running, force in [(False, False), (True, False), (True, True)]:
            a_cancelled_task_ends_the_job(is_running, force)
    finally:
        ray.shutdown()
