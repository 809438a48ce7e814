"""`prune` on the runs of the real Trainer and Lightning, which record their best saves and load what is left."""

import json
import os

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

# Of the steps from 1 on. More is better.
SCORES = [0.5, 0.9, 0.1, 0.4, 0.3]


@pytest.fixture
def prune(cli):
    """Prune a run, and give the fate of each step."""

    def fates(run, *flags):
        saves = json.loads(cli("prune", run, "--keep-last", "1", "--json", *flags).stdout)["saves"]
        return {save["step"]: save["fate"] for save in saves}

    return fates


def test_trainers_best_stays_and_a_stripped_save_loads(tmp_path, prune):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    scores = iter(SCORES)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=5, save_steps=1, eval_strategy="steps", eval_steps=1, metric_for_best_model="score"
    )
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"score": next(scores)},
    ).train()
    kept = {5: "keep", 4: "delete", 3: "delete", 2: "keep", 1: "delete"}
    assert prune(tmp_path) == prune(tmp_path, "--keep-best", "score") == kept
    assert prune(tmp_path, "--keep-best", "score:min") == kept | {3: "keep"}

    assert prune(tmp_path, "--strip-optimizer", "--yes")[1] == "strip"
    transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-1")
    prune(tmp_path, "--yes")
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-5"]


class Module(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        self.log("score", SCORES[self.global_step])
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_lightnings_best_stays_and_a_stripped_save_loads(tmp_path, prune):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="score", mode="max", save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=5, callbacks=[saver], logger=False, accelerator="cpu")
    trainer.fit(Module(3), torch.utils.data.DataLoader(torch.ones(1, 3)))
    kept = {5: "keep", 4: "delete", 3: "delete", 2: "keep", 1: "delete"}
    assert prune(tmp_path) == prune(tmp_path, "--keep-best", "score") == kept

    first = tmp_path / "epoch=0-step=1.ckpt"
    weight = Module.load_from_checkpoint(first).layer.weight
    assert prune(tmp_path, "--strip-optimizer", "--yes")[1] == "strip"
    assert "optimizer_states" not in torch.load(first, weights_only=False)
    assert torch.equal(Module.load_from_checkpoint(first).layer.weight, weight)
    assert prune(tmp_path, "--keep-best", "score:min") == kept | {3: "keep"}


def test_a_save_with_a_trained_number_beside_its_model_is_not_stripped(tmp_path, prune):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    weights, moments = get_state_dict(model, optimizer)
    for step, key in enumerate(["step", "logit_scale", "step"], 1):
        state = {"model": weights, "optimizer": moments, key: torch.tensor(float(step))}
        dcp.save(state, checkpoint_id=tmp_path / f"step-{step}")
    assert prune(tmp_path, "--strip-optimizer", "--yes") == {1: "strip", 2: "keep", 3: "keep"}


def test_a_save_of_weights_alone_may_be_lightnings_best(tmp_path, prune):
    for step, score in enumerate(SCORES, 1):
        state = {"state_dict": {"w": torch.ones(2)}, "global_step": step, "pytorch-lightning_version": "2.6.6"}
        torch.save(state, tmp_path / f"step={step}-score={score}.ckpt")

    def kept(*flags):
        return {step for step, fate in prune(tmp_path, *flags).items() if fate == "keep"}

    assert kept() == {2, 3, 5}
    assert kept("--keep-best", "score:max") == {2, 5}


def test_a_save_with_weights_beside_its_model_is_not_stripped(tmp_path, prune):
    model, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "value_head": head.state_dict(), "optimizer": moments}
    for step in (1, 2):
        dcp.save(state, checkpoint_id=tmp_path / f"step-{step}")
    assert prune(tmp_path, "--strip-optimizer", "--yes") == {1: "keep", 2: "keep"}
    loaded = {"value_head": torch.nn.Linear(2, 1).state_dict()}
    dcp.load(loaded, checkpoint_id=tmp_path / "step-1")
    torch.testing.assert_close(loaded["value_head"], head.state_dict(), rtol=0, atol=0)
