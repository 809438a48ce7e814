"""Real DeepSpeed jobs save, reslice reshards, and real jobs on other ranks resume."""

import argparse
import itertools
import json
import multiprocessing
import multiprocessing.connection
import shutil
import time

import deepspeed_jobs
import pytest
import torch
from safetensors.torch import load

JOB_TIME_LIMIT_S = 600
DEFAULTS = dict(
    kind="plain",
    dtype="bf16",
    dims=(11, 7, 5),
    features="tied ints",
    groups=2,
    zero={},
    config={},
    exclude_frozen=False,
)
PRELOADED = [
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # Every engine imports it, and with it torch's compiler.
    "lightning.pytorch",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
]
UNIVERSAL = {"checkpoint": {"load_universal": True}}
AUTOTP = dict(kind="autotp", stage=2, dims=(13, 8, 12), features="", config={"tensor_parallel": {"autotp_size": 2}})
MOE = dict(stage=2, features="moe", groups=1, experts=4, ep=2)
PIPELINE = dict(kind="pipeline", stage=1, groups=1, features="")
ROUND_ROBIN = {"round_robin_gradients": True}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Run a job, and return each rank's report. Ranks fork from one server, since imports take most of the time."""
    context, numbers = multiprocessing.get_context("forkserver"), itertools.count()
    context.set_forkserver_preload(PRELOADED)
    folder = tmp_path_factory.mktemp("jobs")

    def launch(**job):
        number = next(numbers)
        job, report = {**DEFAULTS, "seed": 1 + ("load" in job), **job}, folder / f"report{number}"
        job.update({key: str(job[key]) for key in ("save", "load") if job.get(key, True) is not True})
        arguments = (job, folder / f"store{number}", report)
        ranks = [context.Process(target=deepspeed_jobs.main, args=(rank, *arguments)) for rank in range(job["world"])]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + JOB_TIME_LIMIT_S
        while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                break
            multiprocessing.connection.wait(alive, 1)
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        assert codes == [0] * len(ranks)
        return [torch.load(f"{report}.{rank}") for rank in range(len(ranks))]

    return launch


def assert_resumed(saved, resumed):
    """Each resumed rank holds what was saved, bit for bit, and takes the step that the saving job took next."""
    by_shard = {report["at_save"]["shard"]: report for report in saved}
    for report in resumed:
        expected = by_shard[report["at_save"]["shard"]]
        torch.testing.assert_close(report["at_save"]["tensors"], expected["at_save"]["tensors"], rtol=0, atol=0)
        for when, key in itertools.product(("at_save", "next"), ("steps", "settings", "loss_scale")):
            assert report[when][key] == expected[when][key], (when, key)
        before, after, wanted = (masters(it) for it in (report["at_save"], report["next"], expected["next"]))
        # Gradients round differently when other ranks sum them.
        assert (after - wanted).norm() < 0.05 * (wanted - before).norm()


def masters(state):
    return torch.cat([it.flatten() for name, it in sorted(state["tensors"].items()) if name.startswith("master.")])


def merged(cli, source, folder, *options):
    cli("convert", source, folder / "merged.safetensors", "--state", "all", "--force", *options)
    return load((folder / "merged.safetensors").read_bytes())


# The saving job, what the resuming job changes, and the model-parallel size.
RESHARDS = {
    "stage 3, 4 ranks to 2": (dict(stage=3, world=4, features="tied ints scalar empty reused"), dict(world=2), 1),
    "stage 2 on 4 to stage 3 on 3": (dict(stage=2, world=4), dict(stage=3, world=3), 1),
    "stage 3 to stage 1": (dict(stage=3, world=2), dict(stage=1, world=3), 1),
    "sub-groups": (dict(stage=3, world=3, zero={"sub_group_size": 20}), dict(world=2), 1),
    "round robin": (dict(stage=2, world=3, zero=ROUND_ROBIN), dict(world=2), 1),
    "round robin to stage 3": (dict(stage=2, world=2, zero=ROUND_ROBIN), dict(stage=3, world=1), 1),
    "frozen weights": (dict(stage=3, world=3, features="lora tied ints"), dict(world=2), 1),
    "frozen weights from stage 1": (dict(stage=1, world=1, features="lora tied reused"), dict(stage=3, world=2), 1),
    "frozen weights to stage 2": (dict(stage=3, world=2, features="lora tied"), dict(stage=2, world=1), 1),
    "alignment": (dict(stage=2, world=3, zero={"parameter_alignment": True}), dict(world=2), 1),
    "loss scaler": (dict(stage=2, world=1, dtype="fp16"), dict(stage=3, world=2), 1),
    "BF16_Optimizer": (dict(stage=1, world=2, config={"data_types": {"grad_accum_dtype": "fp32"}}), dict(world=3), 1),
    "pipeline": (dict(PIPELINE, world=4, features="lora"), dict(world=2), 2),
    "AutoTP": (dict(AUTOTP, world=2), dict(world=4), 2),
    "own mpu": (dict(kind="own_mpu", stage=1, world=2), dict(world=4), 2),
    "MoE": (dict(MOE, world=4), dict(world=2), 1),
    "MoE, data first": (dict(MOE, world=2, config={"use_data_before_expert_parallelism": True}), dict(world=4), 1),
}


@pytest.mark.parametrize(("job", "change", "mp"), RESHARDS.values(), ids=RESHARDS)
def test_job_resumes_on_other_ranks(launch, cli, tmp_path, job, change, mp):
    saved, new = launch(**job, save=tmp_path / "old"), job | change
    cli("reshard", tmp_path / "old", tmp_path / "new", "--world-size", new["world"] // mp, "--zero-stage", new["stage"])
    assert_resumed(saved, launch(**new, load=tmp_path / "new"))


def test_job_resumes_with_another_config(launch, cli, tmp_path):
    saved = launch(stage=3, world=2, save=tmp_path / "old")
    zero = {**ROUND_ROBIN, "parameter_alignment": True}
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, **zero}, "bf16": {"enabled": "auto"}})
    )
    cli("reshard", tmp_path / "old", tmp_path / "new", "--world-size", 3, "--ds-config", tmp_path / "ds.json")
    assert_resumed(saved, launch(stage=2, world=3, zero=zero, load=tmp_path / "new"))
    torch.testing.assert_close(*(merged(cli, tmp_path / it, tmp_path) for it in ("old", "new")), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_job_resumes_from_a_dcp_save(launch, cli, corpus, tmp_path, stage):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    source = corpus / "dcp/fsdp2-adam/input"
    dcp_to_torch_save(source, tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt", weights_only=False)
    expected = {f"working.{name}": tensor for name, tensor in saved["model"].items()}
    for name, state in saved["optimizer"]["state"].items():
        expected[f"master.{name}"] = saved["model"][name]
        expected |= {f"{key}.{name}": state[key] for key in deepspeed_jobs.MOMENTS}

    cli("reshard", source, tmp_path / "new", "--to", "zero", "--world-size", 2, "--zero-stage", stage)
    for report in launch(kind="from_dcp", dtype="fp32", stage=stage, world=2, load=tmp_path / "new"):
        torch.testing.assert_close(report["at_save"]["tensors"], expected, rtol=0, atol=0)
        assert report["at_save"]["settings"] == [(0.01, 0.01)]
        assert [report[when]["steps"] for when in ("at_save", "next")] == [(2, {2}), (3, {3})]


# At stage 3 DeepSpeed gives all groups of a Universal checkpoint the first one's settings, so those jobs have one.
UNIVERSALS = {
    "stage 3 to stage 2": (dict(stage=3, world=2), dict(stage=2, world=3)),
    "stage 2 to stage 3": (dict(stage=2, world=3, groups=1), dict(stage=3, world=2)),
    "pipeline": (dict(PIPELINE, world=2), dict(world=4)),
    "AutoTP": (dict(AUTOTP, world=2), dict(world=4)),
}


@pytest.mark.parametrize(("job", "change"), UNIVERSALS.values(), ids=UNIVERSALS)
def test_job_resumes_from_universal(launch, cli, tmp_path, job, change):
    saved = launch(**job, save=tmp_path / "old")
    cli("convert", tmp_path / "old", tmp_path / "new", "--to", "deepspeed-universal")
    config = job.get("config", {}) | UNIVERSAL
    assert_resumed(saved, launch(**job | change | {"config": config}, load=tmp_path / "new"))


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_tools_read_ours_and_we_read_theirs(launch, cli, tmp_path, stage):
    from deepspeed.checkpoint import ds_to_universal
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    job = dict(features="lora tied" if stage == 3 else "ints")
    saved = launch(**job, stage=2, world=1, save=tmp_path / "old")
    cli("reshard", tmp_path / "old", tmp_path / "new", "--world-size", 3, "--zero-stage", stage)
    ours = merged(cli, tmp_path / "old", tmp_path)
    theirs = get_fp32_state_dict_from_zero_checkpoint(str(tmp_path / "new"))
    weights = {name: tensor.float() for name, tensor in ours.items() if not name.startswith("optimizer.")}
    torch.testing.assert_close({name: tensor.float() for name, tensor in theirs.items()}, weights, rtol=0, atol=0)

    folders = dict(input_folder=f"{tmp_path}/new/global_step2", output_folder=f"{tmp_path}/u/global_step2_universal")
    options = dict(num_extract_workers=1, num_merge_workers=1, keep_temp_folder=False, inject_missing_state=True)
    ds_to_universal.main(argparse.Namespace(**folders, **options, strict=True))
    cli("reshard", tmp_path / "u", tmp_path / "again", "--world-size", 2)
    assert_resumed(saved, launch(**job, stage=stage, world=2, load=tmp_path / "again"))


@pytest.mark.parametrize("tp", [1, 2])
def test_pipeline_merges_with_its_tied_layer_once(launch, cli, tmp_path, tp):
    config = {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}}
    reports = launch(**PIPELINE | {"features": "lora"}, config=config, tp=tp, world=2 * tp, save=tmp_path / "old")
    ranks = [reports[rank]["at_save"]["tensors"] | reports[tp + rank]["at_save"]["tensors"] for rank in range(tp)]
    names = [name.removeprefix("working.") for name in ranks[0] if name.startswith("working.")]
    expected = {name: torch.cat([it.get(f"master.{name}", it[f"working.{name}"]) for it in ranks]) for name in names}
    assert {"tied_modules.ends.weight", "1.weight"} <= expected.keys()
    (tmp_path / "rules.toml").write_text('[[split]]\nname = "*"\ndim = 0')
    found = merged(cli, tmp_path / "old", tmp_path, "--exclude", "optimizer.*", "--rules", tmp_path / "rules.toml")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def edited(corpus, case, folder, pattern, edit):
    """A copy of a corpus case's input, with `edit` applied to the dict in each file that matches."""
    shutil.copytree(corpus / "zero" / case / "input", folder / "input")
    for file in (folder / "input").glob(f"*/{pattern}"):
        edit(state := torch.load(file, weights_only=False))
        torch.save(state, file)
    return folder / "input"


def test_autotp_without_an_affine_map_joins_by_its_patterns(cli, corpus, tmp_path):
    def edit(state):
        info = state["universal_checkpoint_info"]
        del info["affine_map"]
        info["parameter_with_row_parallelism_patterns"] = [r".*(down|o)_proj"]
        info["parameter_with_2_sub_params_cat_dim_0"] = [r".*gate_proj"]
        info["parameter_to_average_patterns"] = [r".*up_proj"]
        info["original_vocab_size"] = 10

    case, mlp = "autotp-stage2-tp2-dp2", "model.layers.0.mlp"
    source = edited(corpus, case, tmp_path, "mp_rank_*", edit)
    assert "parameter_to_average" in cli("convert", source, tmp_path / "m.safetensors", status=2).stderr
    found, expected = (
        merged(cli, it, tmp_path, "--exclude", "optimizer.*", "--exclude", "*up_proj*")
        for it in (source, corpus / "zero" / case / "input")
    )
    expected["lm_head.weight"] = expected["lm_head.weight"][:10]
    expected[f"{mlp}.gate_proj.weight"] = expected[f"{mlp}.gate_proj.weight"][[0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["v0.8.3-stage2-fp16-w3", "stage3-bf16-w4"])
def test_one_dict_of_shapes_in_the_optimizer_file_as_before_0_5_4(cli, corpus, tmp_path, case):
    original = corpus / "zero" / case / "input"
    groups = torch.load(next(original.glob("*/*model_states.pt")), weights_only=False)["param_shapes"]

    def edit(state):
        if state.pop("param_shapes", None) is None:
            state["param_shapes"] = {name: shape for group in groups for name, shape in group.items()}

    source = edited(corpus, case, tmp_path, "*.pt", edit)
    torch.testing.assert_close(merged(cli, source, tmp_path), merged(cli, original, tmp_path), rtol=0, atol=0)


def test_frozen_weights_without_values_are_never_written_as_empty(cli, corpus, tmp_path):
    def edit(state):
        for key in ("frozen_param_shapes", "frozen_param_fragments", "shared_params"):
            del state[key]

    source = edited(corpus, "stage3-bf16-w3-lora", tmp_path, "*model_states.pt", edit)
    assert "placeholder" in cli("convert", source, tmp_path / "m.safetensors", status=2).stderr
    assert "blocks.0.up.lora_A.weight" in merged(cli, source, tmp_path, "--include", "*lora_*")


def test_autoep_is_refused_by_name(cli, corpus, tmp_path):
    source = edited(corpus, "moe-stage2-w4-ep2", tmp_path, "mp_rank_*", lambda it: it.update(ds_autoep_layers=[{}]))
    assert "AutoEP" in cli("convert", source, tmp_path / "m.safetensors", status=2).stderr


@pytest.mark.parametrize("stage", [2, 3])
def test_names_tied_to_excluded_weights_are_left_out(launch, cli, tmp_path, stage):
    launch(stage=stage, world=1, features="lora tied", exclude_frozen=True, save=tmp_path / "old")
    cli("reshard", tmp_path / "old", tmp_path / "new", "--world-size", 2, "--zero-stage", 5 - stage)
    for source in ("old", "new"):
        names = merged(cli, tmp_path / source, tmp_path).keys()
        assert "blocks.0.up.lora_A.weight" in names and not {"embed.weight", "head.weight"} & names


@pytest.mark.parametrize("stage", [2, 3])
def test_fused_autotp_slices_merge_to_the_weights_that_were_cut(launch, cli, tmp_path, stage):
    specs = [
        {"patterns": [r".*gate_proj\.weight$"], "partition_type": "column", "shape": [[4, 2, 6], -1]},
        {"patterns": [r".*up_proj\.weight$"], "partition_type": "column", "shape": [2, -1]},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ]
    cuts = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": specs}}
    job = AUTOTP | dict(dtype="fp32", lr=0.0, stage=stage, config={"tensor_parallel": cuts})
    expected = launch(**job, world=2, save=tmp_path / "old")[0]["uncut"]
    torch.testing.assert_close(
        merged(cli, tmp_path / "old", tmp_path, "--exclude", "optimizer.*"), expected, rtol=0, atol=0
    )


def test_trainer_resumes_at_the_right_step_and_learning_rate(launch, cli, tmp_path):
    job = dict(kind="trainer", stage=3, dtype="fp32", dims=(13, 8, 11), features="tied")
    saved = launch(**job, world=2, accumulation=3, save=tmp_path / "old")
    said = cli("reshard", tmp_path / "old", tmp_path / "new", "--world-size", 3).stderr
    assert "set gradient_accumulation_steps to 2 and per_device_train_batch_size to 1" in said
    assert cli("latest", tmp_path / "new").stdout.strip() == str(tmp_path / "new/checkpoint-2")
    # Trainer looks for the save itself.
    resumed = launch(**job, world=3, accumulation=2, save=tmp_path / "new", load=True)
    assert [report["first_step"] for report in resumed] == [2, 2, 2]
    assert all(torch.equal(report["random"], saved[0]["random"]) for report in resumed)
    assert_resumed(saved, resumed)


def test_lightning_resumes_at_the_right_step_and_learning_rate(launch, cli, tmp_path):
    job, name = dict(kind="lightning", stage=2), "epoch=0-step=2.ckpt"
    saved = launch(**job, world=2, save=tmp_path / "old")
    cli("reshard", tmp_path / "old" / name, tmp_path / "new" / name, "--world-size", 3)
    resumed = launch(**job, world=3, save=tmp_path / "new", load=tmp_path / "new" / name)
    assert [report["first_step"] for report in resumed] == [2, 2, 2]
    assert_resumed(saved, resumed)
