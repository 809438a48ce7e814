"""verl's checkpoint manager and Lightning's Trainer resume what reslice writes, and go on as if never stopped."""

import json
import sys
from pathlib import Path

import pytest
import torch

STEP = 4
FSDP2 = {"trainer": "verl", "strategy": "fsdp2", "ranks": 2}
FSDP1 = FSDP2 | {"strategy": "fsdp1"}
HYBRID = {"ranks": 4, "fsdp_size": 2}
PLAIN = {"trainer": "lightning", "strategy": "plain"}
MODEL_PARALLEL = {"trainer": "lightning", "strategy": "model-parallel", "ranks": 2}
DEEPSPEED = {"trainer": "lightning", "strategy": "deepspeed", "ranks": 2}

# A job, and the numbers of ranks that it goes on with.
RESIZED = {
    "fsdp2-with-critic": (FSDP2 | {"has_critic": True}, [3, 1]),
    "fsdp2-hybrid": (FSDP2 | HYBRID, [6, 2]),
    "fsdp1-tied": (FSDP1 | {"is_tied": True}, [3, 1]),
    "fsdp1-hybrid": (FSDP1 | HYBRID, [2]),
    "fsdp1-sharded-tensors": (FSDP1 | {"strategy": "fsdp1-no-mesh"}, [3]),
}
JOBS = {
    "verl": FSDP2 | {"ranks": 3},
    "verl-hybrid": FSDP2 | HYBRID,
    "verl-tied": FSDP2 | {"is_tied": True},
    "plain": PLAIN,
    "plain-tied": PLAIN | {"is_tied": True},
    "model-parallel": MODEL_PARALLEL,
    "deepspeed": DEEPSPEED,
}
HANDED_OVER = [
    ("verl", "verl-hybrid"),
    ("verl", "plain"),
    ("verl", "model-parallel"),
    ("verl", "deepspeed"),
    ("verl-tied", "plain-tied"),
    ("plain-tied", "verl-tied"),
    ("plain", "verl"),
    ("plain", "model-parallel"),
    ("plain", "deepspeed"),
    ("model-parallel", "verl"),
    ("model-parallel", "plain"),
    ("deepspeed", "verl"),
    ("deepspeed", "plain"),
]


def train(run, jobs):
    run(sys.executable, Path(__file__).with_name("verl_and_lightning_jobs.py"), json.dumps(jobs, default=str))


def assert_same_end(resumed, uninterrupted):
    ours, theirs = (torch.load(folder / "end.pt", weights_only=False) for folder in (resumed, uninterrupted))
    assert ours["steps"] == theirs["steps"][STEP:]
    assert ours["rates"] == theirs["rates"]
    if "places" in ours and "places" in theirs:
        assert ours["places"] == theirs["places"][STEP:]
    assert ours["weights"].keys() == theirs["weights"].keys()
    for role, weights in theirs["weights"].items():
        for name, weight in weights.items():
            found = ours["weights"][role][name]
            # Ranks add their gradients up in another order. A step moves a weight by about 1e-3.
            torch.testing.assert_close(found, weight, rtol=0, atol=2e-6, msg=f"{role} {name}")


@pytest.fixture(scope="module")
def resized(run, cli, tmp_path_factory):
    top = tmp_path_factory.mktemp("resized")
    train(run, [job | {"folder": top / name, "save_at": STEP} for name, (job, _) in RESIZED.items()])
    resumed = []
    for name, (job, sizes) in RESIZED.items():
        for ranks in sizes:
            folder = top / f"{name}-on-{ranks}"
            cli("reshard", top / name / "saves", folder / "start", "--world-size", ranks)
            resumed.append(job | {"folder": folder, "ranks": ranks, "seed": 2, "resume": folder / "start"})
    train(run, resumed)
    return top


@pytest.mark.parametrize(("name", "ranks"), [(name, ranks) for name, (_, sizes) in RESIZED.items() for ranks in sizes])
def test_verl_goes_on_with_another_number_of_ranks(resized, name, ranks):
    assert_same_end(resized / f"{name}-on-{ranks}", resized / name)


def save_of(folder, job, step):
    return folder / "saves" if job["trainer"] == "verl" else next(folder.glob(f"saves/*step={step}.ckpt"))


@pytest.fixture(scope="module")
def handed_over(run, cli, tmp_path_factory):
    top = tmp_path_factory.mktemp("handed-over")
    sources = dict.fromkeys(source for source, _ in HANDED_OVER)
    targets = dict.fromkeys(target for _, target in HANDED_OVER)
    runs = [JOBS[name] | {"folder": top / name, "save_at": STEP} for name in sources]
    other_run = {"seed": 2, "save_at": 1, "stop_at": 2}
    runs += [JOBS[name] | other_run | {"folder": top / f"{name}-template"} for name in targets]
    train(run, runs)
    resumed = []
    for source, target in HANDED_OVER:
        job = JOBS[target]
        folder = top / f"{source}-to-{target}"
        start = folder / ("start" if job["trainer"] == "verl" else "start.ckpt")
        template = save_of(top / f"{target}-template", job, 1)
        cli("reshard", save_of(top / source, JOBS[source], STEP), start, "--like", template)
        resumed.append(job | {"folder": folder, "seed": 3, "resume": start})
    train(run, resumed)
    return top


@pytest.mark.parametrize(("source", "target"), HANDED_OVER)
def test_another_job_takes_the_run_over(handed_over, source, target):
    assert_same_end(handed_over / f"{source}-to-{target}", handed_over / source)
