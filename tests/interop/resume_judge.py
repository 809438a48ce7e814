"""Stops a run in one job, and has another resume it from what reslice writes: `resume_judge.py BINARY FOLDER PAIR...`.

The source job trains for six steps and saves after the third. The target job, from other weights and with other
settings, saves after one step, which is the template. Just after the target has loaded the result, its weights,
moments, steps and settings must be the source's to the bit. Three steps follow, whose losses must be close.

Prints a JSON object with each pair's fault, or null. It is a program of its own, since it forks the ranks.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import deepspeed
import resume_jobs
import torch
import torch.distributed as dist
from resume_jobs import BATCH, END, SOURCE_ADAM, STOP, TARGET_ADAM, Job, Model, Run
from resume_pairs import PAIRS

TIME_LIMIT_S = 300  # for one job, which takes seconds on an idle machine


class Fault(Exception):
    pass


def one_rank(run: Run, rank: int) -> None:
    with open(run.folder / f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if (world := run.job.world) > 1:  # Ranks meet through a file; the address is only there to be read.
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(world),
            LOCAL_SIZE=str(world),
            LOCAL_WORLD_SIZE=str(world),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
        )
        dist.init_process_group("gloo", f"file://{run.folder}/store", timedelta(seconds=TIME_LIMIT_S), world, rank)
    if run.job.zero:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo alone; compiles nothing.
        deepspeed.init_distributed("gloo")
    getattr(resume_jobs, run.job.train)(run)
    torch.save((run.states, run.losses), run.folder / f"rank{rank}.seen")
    if world > 1:
        dist.barrier()


def start(run: Run) -> list[Run]:
    """Fork the job's ranks, and return what each of them saw."""
    run.folder.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    ranks = [multiprocessing.get_context("fork").Process(target=one_rank, args=(run, r)) for r in range(run.job.world)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + TIME_LIMIT_S
    while None in (codes := [r.exitcode for r in ranks]) and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
        rank.join()
    if set(codes) != {0}:
        first = next((r for r, code in enumerate(codes) if code), 0)
        tail = (run.folder / f"rank{first}.log").read_text(errors="replace").splitlines()[-8:]
        raise Fault("\n     ".join([f"the {run.folder.name} job {'failed' if any(codes) else 'hung'}:", *tail]))
    seen = (torch.load(run.folder / f"rank{r}.seen") for r in range(run.job.world))
    return [Run(**{**vars(run), "states": states, "losses": losses}) for states, losses in seen]


def identical(wanted: object, found: object) -> bool:
    if torch.is_tensor(wanted) and torch.is_tensor(found):
        raw = (t.contiguous().view(torch.uint8) for t in (wanted, found))
        return wanted.dtype == found.dtype and torch.equal(*raw)
    return (
        tuple(wanted) == tuple(found)
        if isinstance(found, (list, tuple))
        else type(wanted) is type(found) and wanted == found
    )


def compare(source: Run, resumed: Run) -> None:
    """Raise at the first kind of difference."""
    if (first := min(resumed.states)) != STOP:
        raise Fault(f"the job resumed at step {first}, not {STOP}")
    for step in range(STOP, END + 1):
        found, wanted = (
            resumed.states[step],
            {**source.states[step], "engine's step": step, "engine's samples": step * BATCH},
        )
        for what, value in found.items():
            weight = what.replace("working copy", "weight")
            # A working copy is its master, rounded. So is a frozen weight in DeepSpeed, which keeps no master of it.
            if weight != what or (resumed.job.zero and what == f"weight of {resumed.model.frozen}"):
                wanted[what] = wanted[weight].to(value.dtype)
        asked = [what for what in wanted if what in found or not what.startswith(("working copy", "engine"))]
        wrong = [
            what
            for what in asked
            if (step == STOP or not torch.is_tensor(wanted[what])) and not identical(wanted[what], found.get(what))
        ]
        if wrong:
            kinds, what = ", ".join(dict.fromkeys(w.split(" of ")[0] for w in wrong)), wrong[0]
            values = "" if torch.is_tensor(wanted[what]) else f" is {found.get(what)}, not {wanted[what]}"
            raise Fault(
                f"{'after loading' if step == STOP else f'after step {step}'}, {len(wrong)} values differ ({kinds}): "
                f"first, {what}{values}"
            )
    gaps = [abs(found / wanted - 1) for found, wanted in zip(resumed.losses, source.losses[STOP:], strict=True)]
    if not all(gap <= (3e-3 if source.model.bf16 else 1e-5) for gap in gaps):
        raise Fault(f"the losses are {resumed.losses}, not {source.losses[STOP:]}")


def judge(binary: str, pair: dict, out: Path) -> None:
    model, old, new = Model(**pair["model"]), Job(**pair["source"]), Job(**pair["target"])
    source = start(Run(model, old, out / "source", SOURCE_ADAM, seed=1, until=END, save_at=STOP))[0]
    template = start(Run(model, new, out / "template", TARGET_ADAM, seed=2, until=1, save_at=1))[0]
    resumed = Run(model, new, out / "resumed", TARGET_ADAM, seed=3, until=END)
    resumed.load = resumed.save_path(STOP)
    resumed.folder.mkdir()
    call = [binary, "reshard", source.save_path(STOP), resumed.load, "--like", template.save_path(1)]
    done = subprocess.run(call, capture_output=True, text=True, timeout=TIME_LIMIT_S, check=False)
    if done.returncode:
        raise Fault(f"reslice exits with {done.returncode}: {done.stderr}")
    for gone in (source, template):  # The result must stand by itself.
        gone.folder.rename(gone.folder.with_suffix(".moved"))
    for rank in start(resumed):
        compare(source, rank)


def main() -> None:
    binary, folder, *names = sys.argv[1:]
    faults = {}
    for name in names:
        try:
            faults[name] = judge(binary, PAIRS[name], Path(folder, name).resolve())
        except Fault as fault:
            faults[name] = str(fault)
    print(json.dumps(faults))


if __name__ == "__main__":
    main()
