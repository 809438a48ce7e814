"""Write the DeepSpeed cases by training tiny models on CPU (gloo, torch's AdamW).

    python make.py [CASE...]

Needs torch, deepspeed 0.20, lightning, transformers and accelerate. A case with `release="0.8.3"` runs under the
interpreter that DS_PYTHON_0_8_3 names, and is skipped if that is unset. That release ran with torch 2.1, numpy 1 and
pydantic 1.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEFAULTS = dict(
    kind="plain",
    dtype="bf16",
    dims=(11, 7, 5),
    features="",
    groups=1,
    zero={},
    config={},
    release="",
    saves=[(2, None)],
    exclude_frozen=False,
    moments=True,
    more=[],
    made="",
)
OUT = "out/m.safetensors"
MOMENTS = ["--state", "optimizer", "--include", "*.exp_avg*"]


def gives(expected, *flags, source="input", **keys):
    return {**keys, "args": ["convert", source, OUT, *flags], "tensors": {OUT: f"{expected}.json"}}


def refuses(words, *flags, source="input", **prepare):
    return {"prepare": prepare, "args": ["convert", source, OUT, *flags], "fails_naming": words}


def reshards(*flags):
    first = [["reshard" if "--world-size" in flags else "convert", "input", "out/new", *flags]]
    return [
        gives("fp32", "--dtype", "fp32", source="out/new", first=first),
        gives("optimizer", *MOMENTS, source="out/new", first=first),
    ]


def optim(rank, tag="global_step2", prefix="bf16_", mp=0):
    return f"input/{tag}/{prefix}zero_pp_rank_{rank}_mp_rank_{mp:02}_optim_states.pt"


TO_UNIVERSAL = reshards("--to", "deepspeed-universal", "--state", "all")
LIGHTNING = "input/epoch=1-step=4.ckpt"
CASES = {
    "stage2-bf16-w3-elastic": dict(
        about="elastic_checkpoint: base_optimizer_state is a list, and its moments are unpadded.",
        world=3,
        stage=2,
        groups=2,
        zero={"elastic_checkpoint": True},
    ),
    "stage2-tags": dict(
        about="Two tags under one root: `latest`, --tag, no `latest`, an unfinished save, "
        "and files of two steps mixed.",
        world=2,
        stage=2,
        saves=[(2, None), (10, None)],
        more=[
            gives("model-step2", "--tag", "global_step2"),
            gives("model-step2", "--step", "2"),
            gives("model-step2", source="input/global_step2"),
            gives("model-step2", prepare={"write": {"input/latest": "global_step2\n"}}),
            gives("model", prepare={"remove": ["input/latest"]}),
            {"args": ["latest", "input"], "stdout_has": ["global_step10"]},
            {
                "prepare": {"remove": ["input/latest", optim(1, "global_step10")]},
                "args": ["latest", "input"],
                "stdout_has": ["global_step2"],
            },
            refuses(["global_step7"], "--tag", "global_step7"),
            refuses(["step", "rank"], "--tag", "global_step10", copy={optim(1, "global_step10"): optim(1)}),
        ],
    ),
    "stage3-bf16-w4": dict(
        about="The common stage 3 case: every parameter is padded by itself; `module` holds empty placeholders.",
        world=4,
        stage=3,
        groups=2,
        features="tied ints",
        more=[
            gives("bf16", "--dtype", "bf16"),
            gives("model", source="input/global_step2"),
            *reshards("--world-size", "3"),
            *reshards("--world-size", "5"),
            *TO_UNIVERSAL,
            *reshards("--world-size", "2", "--zero-stage", "2"),
            refuses(["rank", "1"], remove=[optim(1)]),
            refuses(["rank_3"], truncate={optim(3): 0}),
        ],
    ),
    "stage3-bf16-w3-odd-shapes": dict(
        about="A scalar, a zero-size parameter, a bf16 buffer and a block used twice.",
        world=3,
        stage=3,
        groups=3,
        features="scalar empty floats reused",
    ),
    "stage3-bf16-w3-lora": dict(
        about="Frozen weights are split over the ranks' model_states files.",
        world=3,
        stage=3,
        features="lora tied ints",
        more=[
            gives("fp32", "--dtype", "fp32"),
            *reshards("--world-size", "2"),
            refuses(["rank", "2"], remove=["input/global_step2/zero_pp_rank_2_mp_rank_00_model_states.pt"]),
        ],
    ),
    "moe-stage2-w4-ep2": dict(
        about="Four experts over two expert-parallel ranks: expert groups have their own partition count.",
        world=4,
        stage=2,
        features="moe",
        experts=4,
        ep=2,
        alone=True,
    ),
    "universal-round-robin": dict(
        about="ds_to_universal mixes up the tensors of a round_robin_gradients job.",
        kind="universal",
        world=2,
        stage=2,
        dtype="fp32",
        zero={"round_robin_gradients": True},
        only=[refuses(["round_robin_gradients", "--allow damaged"])],
    ),
    "pipeline-stage1-pp2-dp2": dict(
        about="Two pipeline stages: layer_NN files, and mp_rank counts the stages.",
        kind="pipeline",
        world=4,
        stage=1,
        more=[refuses(["rank"], remove=[optim(0, mp=1), optim(1, mp=1)])],
    ),
    "autotp-stage2-tp2-dp2": dict(
        about="Tensor parallel by AutoTP: universal_checkpoint_info says how each tensor is cut.",
        kind="autotp",
        world=4,
        stage=2,
        dims=(13, 8, 12),
        config={"tensor_parallel": {"autotp_size": 2}},
    ),
    "lightning-stage2-w2": dict(
        about="A Lightning DeepSpeedStrategy folder, with Lightning's own state beside DeepSpeed's.",
        kind="lightning",
        world=2,
        stage=2,
        features="tied ints",
        source=LIGHTNING,
        more=[
            gives("model", source=f"{LIGHTNING}/checkpoint"),
            gives("model", source="out/c.ckpt", first=[["convert", LIGHTNING, "out/c.ckpt", "--to", "lightning"]]),
        ],
    ),
    "trainer-stage3-w2": dict(
        about="A transformers Trainer checkpoint-N folder whose only weights are the ZeRO shards.",
        kind="trainer",
        world=2,
        stage=3,
        dtype="fp32",
        dims=(13, 8, 11),
        features="tied",
        source="input/checkpoint-2",
        more=[gives("model", source="input/checkpoint-2/global_step2")],
    ),
    "v0.8.3-stage2-fp16-w3": dict(
        about="An old release, fp16: no shared_params, no frozen keys; the tie shows only as shared storage.",
        release="0.8.3",
        world=3,
        stage=2,
        dtype="fp16",
        groups=2,
        features="tied ints",
    ),
}


def complete(name, case, folder):
    return {**DEFAULTS, "seed": zlib.crc32(name.encode()) % 10**6, "name": name, "folder": str(folder), **case}


def launch(cases, python=sys.executable, worker=HERE / "make_worker.py"):
    """Run the cases, which share a world size, in one job. Ranks meet through a file and the loopback device."""
    world = cases[0]["world"]
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(world),
        "LOCAL_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "DS_ACCELERATOR": "cpu",
    }
    if cases[0]["release"] and int(cases[0]["release"].split(".")[1]) < 14:
        del env["DS_ACCELERATOR"]
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            subprocess.Popen(
                [python, worker, f"{scratch}/store", json.dumps(cases)],
                env={**env, "RANK": str(r), "LOCAL_RANK": str(r)},
            )
            for r in range(world)
        ]
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        for rank in ranks:
            rank.kill()
    return not any(codes)


def describe(case):
    """Write case.json, and drop the scripts DeepSpeed copied in and the expected files that no check uses."""
    folder, source = Path(case["folder"]), case.get("source", "input")
    facts = json.loads((folder / "facts.json").read_text())
    # Whether a 16-bit buffer is widened by default is left open, so such cases ask for fp32.
    widened = "floats" in case["features"] and case["dtype"] != "fp32"
    checks = case.get("only") or [
        gives("fp32", "--dtype", "fp32", source=source) if widened else gives("model", source=source),
        *([gives("optimizer", *MOMENTS, source=source)] if case["moments"] else []),
        *case["more"],
    ]
    how = {
        "universal": " and then rewritten by its ds_to_universal",
        "trainer": " under transformers' Trainer (told its rank by hand)",
        "lightning": " under Lightning's DeepSpeedStrategy (subclassed to set up on CPU; Lightning's converter agrees)",
    }
    shim = ", through a stand-in CPU accelerator" if int(facts["deepspeed"].split(".")[1]) < 14 else ""
    origin = (
        f"Saved by DeepSpeed {facts['deepspeed']} (torch {facts['torch']}, {case['world']} CPU ranks{shim})"
        f"{how.get(case['kind'], '')}. Expected values are the live engine's tensors. "
        f"That release's zero_to_fp32 {facts['peer']}."
    )
    lines = ",\n".join(f"  {json.dumps(check)}" for check in checks)
    (folder / "case.json").write_text(
        f'{{\n "about": {json.dumps(case["about"])},\n "origin": {json.dumps(origin)},\n "checks": [\n{lines}\n ]\n}}\n'
    )
    used = {"case.json", *(file for check in checks for file in check.get("tensors", {}).values())}
    if case["kind"] == "plain" and case["moments"]:
        used.add("fp32.json")  # for `resume`
    for path in [*folder.rglob("*.py"), *(path for path in folder.glob("*.json") if path.name not in used)]:
        path.unlink()


def make(table, root, names):
    jobs, failed = {}, []
    for name in names or table:
        case = complete(name, table[name], root / name)
        alone = case.get("alone") or case["kind"] not in ("plain", "universal", "wrapped")
        jobs.setdefault((case["release"], case["world"], name if alone else ""), []).append(case)
    for (release, _, _), cases in jobs.items():
        python = os.environ.get(f"DS_PYTHON_{release.replace('.', '_')}") if release else sys.executable
        if not python:
            continue
        for case in cases:
            shutil.rmtree(case["folder"], ignore_errors=True)
            os.makedirs(case["folder"])
        if launch(cases, python):
            for case in cases:
                describe(case)
        else:
            failed += [case["name"] for case in cases]
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    make(CASES, HERE, sys.argv[1:])
