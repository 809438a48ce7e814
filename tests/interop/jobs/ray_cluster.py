"""Runs jobs on a local Ray cluster of two workers, and kills one of them in the middle of its share."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import ray
import reslice
import reslice.ray


def dying_once(share, mark):
    """`share`, but the first worker to have written part of its bytes is killed."""

    def die_midway(done, total):
        if 0 < done < total:
            try:
                mark.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda verb, src, dst, options: share(verb, src, dst, options | {"progress": die_midway})


def main():
    options, share = json.loads(sys.argv[1]), reslice.ray._share
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=100 << 20,
    )
    try:
        progress = []
        reslice.ray._share = dying_once(share, Path("killed").absolute())
        # Tiny blocks make a share last long enough to be killed in.
        report = reslice.ray.reshard(
            "ranks", "by_ray", block_size=256, threads=1, progress=lambda *it: progress.append(it), **options
        )
        assert report["complete"] and len(progress) == 2 and progress[-1] == (report["bytes_written"],) * 2, progress
        reslice.ray._share = share

        # A newer save that appears after the driver has chosen must not reach the later shares.
        def add_a_save(done, total):
            shutil.copytree("run/step_1", "run/step_2", dirs_exist_ok=True)

        one_at_a_time = {"parts": 3, "remote_args": {"num_cpus": 2}, "progress": add_a_save}
        assert reslice.ray.convert("run", "hf_by_ray", max_shard_size=1, **one_at_a_time)["step"] == 1

        shutil.copytree("hf_by_ray", "replaced_by_ray")
        reslice.ray.convert("run", "replaced_by_ray", force=True)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
