"""A Lightning callback that converts ZeRO saves while training goes on."""

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

from .._options import Path, logger
from . import zero


def _callback_classes() -> tuple[type, ...]:
    """Each of Lightning's two packages demands its own base class, so the callback has all that are installed."""
    classes, failure = [], None
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(importlib.import_module(package).Callback)
        except Exception as error:  # A broken copy of the one must not keep the other from being used.
            failure = error
    if not classes:
        raise ImportError("ConvertAfterSaveCallback needs lightning or pytorch_lightning") from failure
    return tuple(dict.fromkeys(classes))


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_classes(), {})


class ConvertAfterSaveCallback(_Callback):
    """Every Nth epoch, converts ModelCheckpoint's last save, or else its best, to `dirpath/converted.ckpt`.

    It acts after training, or with `run_after_train_epoch=False` after validation; only under a DeepSpeed strategy;
    and on a thread of global rank 0. A failure is logged, and training goes on.

    Lightning runs ModelCheckpoint after all other callbacks. So the end of an epoch only makes a conversion due, and
    whichever hook comes next starts it.
    """

    def __init__(self, dirpath: Path, save_every_n_epochs: int, run_after_train_epoch: bool = True) -> None:
        super().__init__()
        if save_every_n_epochs < 1:
            raise ValueError(f"save_every_n_epochs must be 1 or more, but is {save_every_n_epochs}")
        self.dirpath = dirpath
        self.save_every_n_epochs = save_every_n_epochs
        self.run_after_train_epoch = run_after_train_epoch
        self._is_due = False
        self._validated_epoch: int | None = None
        # The path and step of the save that is converted, or is being converted.
        self._taken: tuple[str, int] | None = None
        self._thread: threading.Thread | None = None

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}({os.fspath(self.dirpath)})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_thread": None}

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # By default, the save that follows a validation is made only now.
        self._note_end(trainer, counts=self.run_after_train_epoch or self._validated_epoch == trainer.current_epoch)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_epoch = trainer.current_epoch
            self._note_end(trainer, counts=not self.run_after_train_epoch)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_if_due(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._start_if_due(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The new save is about to overwrite or delete the one that is being read.
        self._wait()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._start_if_due(trainer)
        self._wait()

    def _note_end(self, trainer: Any, *, counts: bool) -> None:
        # Saves of the weights alone do not call `on_save_checkpoint`.
        if any(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks):
            self._wait()
        is_deepspeed = any(kind.__name__ == "DeepSpeedStrategy" for kind in type(trainer.strategy).__mro__)
        is_nth = (trainer.current_epoch + 1) % self.save_every_n_epochs == 0
        self._is_due |= counts and is_nth and is_deepspeed and trainer.is_global_zero

    def _start_if_due(self, trainer: Any) -> None:
        if not self._is_due:
            return
        self._is_due = False
        savers = trainer.checkpoint_callbacks
        offers = [(getattr(it, name, ""), it) for name in ("last_model_path", "best_model_path") for it in savers]
        path, saver = next((offer for offer in offers if offer[0]), (None, None))
        if path is None:
            logger.warning("there is nothing to convert: no ModelCheckpoint has saved yet")
            return
        step = getattr(saver, "_last_global_step_saved", trainer.global_step)
        if (path, step) == self._taken:
            return
        self._wait()
        self._taken = (path, step)
        self._thread = threading.Thread(target=self._convert, args=(path,), name="reslice-convert")
        self._thread.start()

    def _convert(self, path: str) -> None:
        try:
            zero.convert_zero_to_fp32(path, os.path.join(self.dirpath, "converted.ckpt"))
        except Exception as error:
            self._taken = None
            logger.error("cannot convert %s: %s", path, error)

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
