"""The callback for transformers' Trainer, in real runs."""

import copy
import pickle
import threading
import time

import pytest
import reslice
import torch
import transformers
from reslice import _calls
from reslice.transformers import ConvertAfterSaveCallback

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(transformers.TrainerCallback):
    def __init__(self, on_step):
        self.weights, self.on_step = {}, on_step

    def on_step_end(self, args, state, control, model, **_):
        self.weights[state.global_step] = copy.deepcopy(model.state_dict())
        self.on_step(state.global_step)


@pytest.fixture
def train(tmp_path):
    """Train with a save every 2 steps, of which only the last is kept. Gives the weights of each step."""

    def run(callback, steps=6, resume=None, on_step=lambda step: None, limit=1):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
        saving = {"max_steps": steps, "save_steps": 2, "save_total_limit": limit}
        args = transformers.TrainingArguments(str(tmp_path / "run"), use_cpu=True, learning_rate=0.1, **saving)
        data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 32
        recorder = Recorder(on_step)
        transformers.Trainer(model, args, train_dataset=data, callbacks=[recorder, callback]).train(resume)
        return recorder.weights

    return run


def assert_exported(folder, weights, dtype=torch.float32):
    found = transformers.LlamaForCausalLM.from_pretrained(folder, dtype="auto").state_dict()
    torch.testing.assert_close(dict(found), {name: it.to(dtype) for name, it in weights.items()}, rtol=0, atol=0)


def test_each_save_is_converted_before_trainer_deletes_it(train, tmp_path, monkeypatch):
    watch, went_on = _calls.watch, threading.Event()

    def watch_late(*args, **options):
        assert went_on.wait(60)
        time.sleep(0.2)
        return watch(*args, **options)

    monkeypatch.setattr(_calls, "watch", watch_late)
    callback = pickle.loads(pickle.dumps(ConvertAfterSaveCallback(tmp_path / "step-{step}", dtype="bf16")))
    weights = train(callback, on_step=lambda step: step == 3 and went_on.set())
    assert [report["step"] for report in callback.reports] == [2, 4, 6]
    for step in (2, 4, 6):
        assert_exported(tmp_path / f"step-{step}", weights[step], torch.bfloat16)


@pytest.mark.parametrize("dst", ["export", "run/export"])
def test_a_fixed_destination_follows_a_resumed_run(train, tmp_path, dst):
    assert_exported(tmp_path / dst, train(ConvertAfterSaveCallback(tmp_path / dst, every=4))[4])
    assert_exported(tmp_path / dst, train(ConvertAfterSaveCallback(tmp_path / dst, every=4), 8, resume=True)[8])


def test_a_failure_is_logged_and_training_goes_on(train, tmp_path, caplog):
    reslice.save({"other": torch.ones(1)}, tmp_path / "taken.safetensors")
    assert max(train(ConvertAfterSaveCallback(tmp_path / "taken.safetensors"))) == 6
    assert caplog.text.count("cannot convert") == 3
    assert list(reslice.load(tmp_path / "taken.safetensors")) == ["other"]
    with pytest.raises(TypeError, match="dtype"):
        ConvertAfterSaveCallback("out", dtyp="bf16")


def test_an_earlier_jobs_later_save_is_not_exported(train, tmp_path, caplog):
    reslice.save({"old": torch.ones(1)}, tmp_path / "run/checkpoint-100/model.safetensors")
    train(ConvertAfterSaveCallback(tmp_path / "export"), steps=2, limit=None)
    assert "checkpoint-100 is from an earlier job" in caplog.text
    assert not (tmp_path / "export").exists()
