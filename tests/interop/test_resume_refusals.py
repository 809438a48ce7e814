"""`reshard --like` refuses a run that the new job would load without an error, and go on with wrongly."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, StepLR
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def network(names=("k", "v"), width=4):
    return nn.ModuleDict({name: nn.Linear(4, width) for name in names})


def job(make=optim.AdamW, model=None, groups=None, steps=2, scheduler=StepLR, is_named=True, **settings):
    """What a training loop saves. `groups` lists each group's settings, with its parameters' names as `params`."""
    model = model or network()
    groups = groups or [{"params": [name for name, it in model.named_parameters() if it.requires_grad]}]

    def parameter(name):
        return (name, model.get_parameter(name)) if is_named else model.get_parameter(name)

    optimizer = make([group | {"params": list(map(parameter, group["params"]))} for group in groups], **settings)
    schedule = scheduler(optimizer, 10)
    for _ in range(steps):
        update(model, optimizer)
        schedule.step()
    return {"model": model, "optimizer": optimizer, "lr_scheduler": schedule, "step": steps}


def update(model, optimizer, without=None):
    optimizer.zero_grad()
    sum(it.square().sum() for name, it in model.named_parameters() if name != without).backward()
    optimizer.step()


def frozen(name):
    model = network()
    model.get_parameter(name).requires_grad_(False)
    return model


def save(parts, path):
    torch.save({key: it.state_dict() if hasattr(it, "state_dict") else it for key, it in parts.items()}, path)
    return path


def save_flattened(parts, path):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = get_state_dict(parts["model"], parts["optimizer"], options=options)
    rest = {"lr_scheduler": parts["lr_scheduler"].state_dict(), "train_state": {"step": parts["step"]}}
    dcp.save({**weights, "optimizer": moments, **rest}, checkpoint_id=path)
    return path


def without(parts, key):
    return {name: it for name, it in parts.items() if name != key}


def two_groups(first, second, **settings):
    return [{"params": first.split()}, {"params": second.split(), **settings}]


K_AND_V = ("k.weight k.bias", "v.weight v.bias")
REFUSALS = {
    "a weight of the source alone": (lambda: job(model=with_buffer()), job, "only the source has extra"),
    "a weight of the template alone": (job, lambda: job(model=with_buffer()), "only the template has extra"),
    "another shape": (job, lambda: job(model=network(width=5)), "k.weight.exp_avg is [4, 4] in the source, but [5, 4]"),
    "trained in the source alone": (job, lambda: job(model=frozen("v.bias")), "only the source trains v.bias"),
    "trained in the template alone": (lambda: job(model=frozen("v.bias")), job, "only the template trains v.bias"),
    "a template before its first step": (job, lambda: job(steps=0), "the template has no optimizer state"),
    "a source without an optimizer": (lambda: without(job(), "optimizer"), job, "the source has no optimizer state"),
    "a source without a step": (lambda: without(job(), "step"), job, "does not record its job's step"),
    "positions that no split fits": (
        lambda: job(is_named=False, groups=two_groups("k.weight", "k.bias v.weight v.bias")),
        job,
        "no known split",
    ),
    "positions that fit two ways": (
        lambda: job(is_named=False, groups=two_groups(*K_AND_V)),
        lambda: job(groups=two_groups(*K_AND_V)),
        "could be k.weight or v.weight",
    ),
    "other state": (job, lambda: job(optim.Adafactor), "different kinds of optimizer"),
    "amsgrad": (job, lambda: job(amsgrad=True), "max_exp_avg_sq"),
    "maximize": (job, lambda: job(maximize=True), "maximize"),
    "Adam for AdamW": (job, lambda: job(optim.Adam), "decoupled_weight_decay"),
    "RAdam": (job, lambda: job(optim.RAdam), "RAdam"),
    "two rates in one group": (lambda: job(groups=two_groups(*K_AND_V, lr=0.5)), job, "differ in `lr`"),
    "another scheduler": (job, lambda: job(scheduler=CosineAnnealingLR), "schedulers are of different kinds"),
}


def with_buffer():
    model = network()
    model.register_buffer("extra", torch.ones(3))
    return model


@pytest.fixture
def refused(cli, tmp_path):
    """The message of a handover that fails, and writes nothing."""

    def message(source, template):
        done = cli("reshard", source, tmp_path / "out/new.pt", "--like", template, status=2)
        assert not (tmp_path / "out").exists()
        return done.stderr

    return message


@pytest.mark.parametrize("case", REFUSALS)
def test_a_doubt_is_refused(refused, tmp_path, case):
    source, template, words = REFUSALS[case]
    assert words in refused(save(source(), tmp_path / "old.pt"), save(template(), tmp_path / "template.pt"))


def test_the_same_jobs_without_the_fault_resume(cli, tmp_path):
    old, new = job(is_named=False, steps=3, lr=0.25), job(steps=1)
    cli("reshard", save(old, tmp_path / "old.pt"), tmp_path / "new.pt", "--like", save(new, tmp_path / "template.pt"))
    saved = torch.load(tmp_path / "new.pt")
    torch.testing.assert_close(saved["model"], old["model"].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(saved["optimizer"]["state"], old["optimizer"].state_dict()["state"], rtol=0, atol=0)
    assert (saved["step"], saved["optimizer"]["param_groups"][0]["lr"]) == (3, 0.25)
    assert saved["lr_scheduler"] == old["lr_scheduler"].state_dict()


@pytest.fixture
def moved(cli, tmp_path):
    """What a script loads once `source` has gone to the job that saves `parts`."""

    def move(source, parts):
        cli("reshard", source, tmp_path / "new.pt", "--like", save(parts, tmp_path / "template.pt"))
        return torch.load(tmp_path / "new.pt")

    return move


def test_milestones_come_out_of_dcp_as_numbers(moved, tmp_path):
    old, new = (job(steps=steps, scheduler=lambda it, _: MultiStepLR(it, [2, 5])) for steps in (3, 1))
    saved = moved(save_flattened(old, tmp_path / "old"), new)
    assert saved["lr_scheduler"]["milestones"] == {2: 1, 5: 1}


def test_plain_values_beside_a_tensor_come_from_the_source(moved, tmp_path):
    old, new = (job(steps=it) | {"stats": {"seen": 10 * it, "mean": torch.full([2], float(it))}} for it in (3, 1))
    stats = moved(save(old, tmp_path / "old.pt"), new)["stats"]
    assert (stats["seen"], stats["mean"].tolist()) == (30, [3.0, 3.0])


def test_a_job_goes_on_from_the_trained_weights_and_not_from_lightnings_average(moved, tmp_path):
    old = job(steps=3)
    trained = old.pop("model")
    saved = moved(save(old | {"state_dict": network(), "current_model_state": trained}, tmp_path / "old.pt"), job())
    torch.testing.assert_close(saved["model"], trained.state_dict(), rtol=0, atol=0)


def test_adapters_must_have_one_scale(refused, corpus, tmp_path):
    source = corpus / "trainers/trl-lora/input/checkpoint-2"
    config = shutil.copytree(source, tmp_path / "checkpoint-2") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 999}))
    assert "lora_alpha" in refused(source, config.parent)


def test_positions_need_a_save_with_the_order(refused, tmp_path):
    old = job(is_named=False)
    (tmp_path / "old").mkdir()
    save_file(old["model"].state_dict(), tmp_path / "old/model.safetensors")
    torch.save(old["optimizer"].state_dict(), tmp_path / "old/optimizer.pt")
    torch.save(old["lr_scheduler"].state_dict(), tmp_path / "old/scheduler.pt")
    (tmp_path / "old/trainer_state.json").write_text('{"global_step": 2}')
    new = job(groups=two_groups("k.weight v.bias", "k.bias v.weight"))
    _, moments = get_state_dict(new["model"], new["optimizer"])
    dcp.save({"optimizer": moments}, checkpoint_id=tmp_path / "template/optimizer_0")
    assert "order" in refused(tmp_path / "old", tmp_path / "template")


def test_a_flattened_template_must_show_its_groups_order(refused, tmp_path):
    source = save(job(groups=two_groups(*K_AND_V, lr=0.5)), tmp_path / "old.pt")
    template = save_flattened(job(is_named=False, groups=two_groups(*K_AND_V, weight_decay=0.5)), tmp_path / "template")
    assert "base_lrs" in refused(source, template)


def test_a_flat_tensor_of_zero_has_one_step(refused, corpus, tmp_path):
    template = corpus / "zero/trainer-stage3-w2/input/checkpoint-2"
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(template))
    old = job(model=model, scheduler=lambda optimizer, _: optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))
    update(model, old["optimizer"], without="model.layers.0.mlp.up_proj.weight")
    assert "step" in (message := refused(save(old, tmp_path / "old.pt"), template))
    assert "up_proj" in message
