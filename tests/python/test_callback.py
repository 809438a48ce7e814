"""When ConvertAfterSaveCallback converts what, under both of Lightning's packages.

The strategy only has DeepSpeed's name, and the conversion only takes notes. tests/interop has the real ones.
"""

import importlib
import pickle
import threading

import pytest
import torch
from reslice.compat import zero

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def fit(request, tmp_path):
    """Train for 4 epochs of 2 steps, whose best is the second."""
    pl = importlib.import_module(request.param)

    class Task(pl.LightningModule):
        def __init__(self, on_step):
            super().__init__()
            self.layer, self.on_step = torch.nn.Linear(1, 1), on_step

        def training_step(self, batch, index):
            self.on_step(self.global_step)
            return self.layer(batch).sum()

        def validation_step(self, batch, index):
            self.log("score", abs(self.current_epoch - 1.0))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(callback, saver, strategy="DeepSpeedStrategy", on_step=lambda step: None, **options):
        trainer = pl.Trainer(
            strategy=type(strategy, (pl.strategies.SingleDeviceStrategy,), {})(),
            callbacks=[pl.callbacks.ModelCheckpoint(tmp_path, **saver), pickle.loads(pickle.dumps(callback))],
            **{"accelerator": "cpu", "max_epochs": 4, "logger": False, "enable_progress_bar": False} | options,
        )
        data = torch.utils.data.DataLoader(torch.ones(2, 1))
        trainer.fit(Task(on_step), data, data)
        return trainer

    return run


@pytest.fixture
def steps(monkeypatch):
    """The step of each save that is converted."""
    steps = []
    monkeypatch.setattr(zero, "convert_zero_to_fp32", lambda src, _: steps.append(torch.load(src)["global_step"]))
    return steps


@pytest.mark.parametrize(
    ("arguments", "saver", "options", "converted"),
    [
        ((1,), {"save_last": True}, {}, [2, 4, 6, 8]),
        ((2,), {}, {}, [4, 8]),
        ((3,), {"save_last": "link", "save_weights_only": True}, {}, [6]),
        ((1,), {"monitor": "score"}, {}, [2, 4]),
        ((2, False), {"save_last": True}, {}, [4, 8]),
        ((1, False), {}, {"check_val_every_n_epoch": 2}, [4, 8]),
        ((4, False), {}, {"val_check_interval": 0.5}, [7, 8]),
        ((1,), {}, {"strategy": "OtherStrategy"}, []),
    ],
)
def test_it_converts_the_save_of_each_nth_epoch(fit, steps, arguments, saver, options, converted):
    fit(zero.ConvertAfterSaveCallback("out", *arguments), saver, **options)
    assert steps == converted


def test_training_goes_on_during_a_conversion_and_after_a_failure(fit, monkeypatch, caplog):
    went_on = threading.Event()

    def fail(src, dst):
        raise OSError(f"no room for {dst}; training went on: {went_on.wait(60)}")

    monkeypatch.setattr(zero, "convert_zero_to_fp32", fail)
    trainer = fit(zero.ConvertAfterSaveCallback("out", 1), {}, on_step=lambda step: step == 3 and went_on.set())
    assert trainer.global_step == 8
    assert caplog.text.count("no room for out/converted.ckpt; training went on: True") == 4


def test_a_best_save_that_is_still_being_converted_is_not_waited_for_or_taken_again(fit, monkeypatch):
    at_last_step, converted = threading.Event(), []

    def convert_slowly(src, dst):
        step = torch.load(src)["global_step"]
        converted.append((step, step < 4 or at_last_step.wait(60)))

    monkeypatch.setattr(zero, "convert_zero_to_fp32", convert_slowly)
    callback = zero.ConvertAfterSaveCallback("out", 1)
    fit(callback, {"monitor": "score"}, on_step=lambda step: step == 7 and at_last_step.set())
    assert converted == [(2, True), (4, True)]
