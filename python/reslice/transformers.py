"""A callback for transformers' Trainer that converts its saves while training goes on."""

from __future__ import annotations

import pathlib
import threading
from typing import TYPE_CHECKING, Any

from . import _calls, _signatures
from ._options import Path, Writing, check, logger
from ._reports import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["ConvertAfterSaveCallback"]


class ConvertAfterSaveCallback(TrainerCallback):
    """Converts each save of a Trainer to `dst`, which is fixed or holds `{step}`, as `reslice.watch` would.

    `every` takes only the steps that are multiples of it. The work is done on a thread of global rank 0. A failure is
    logged, and training goes on. `reports` has the report of each conversion.
    """

    def __init__(self, dst: Path, *, every: int | None = None, **options: Unpack[Writing]) -> None:
        check(options, Writing)
        if every is not None and every < 1:
            raise ValueError(f"every must be 1 or more, but is {every}")
        self.dst, self.every, self.options = dst, every, options
        self.reports: list[Report] = []
        self._thread: threading.Thread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_thread": None}

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % (self.every or 1) == 0:
            self._start(args, state)
        # Before `on_train_end`, Trainer may delete the last save to keep only the best.
        if control.should_training_stop:
            self._wait()

    # A save follows one of these three hooks, and may delete the one that is being read.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self._wait()

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Whether the model is the best so far is worked out after this hook.
        if control.should_save or args.save_strategy == "best":
            self._wait()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._wait()
        # Other ranks may still have been writing the last save when it was looked at.
        if args.world_size > 1:
            self._start(args, state)
            self._wait()

    def _start(self, args: Any, state: Any) -> None:
        if state.is_world_process_zero:
            self._wait()
            save = (args.output_dir, state.global_step)
            self._thread = threading.Thread(target=self._convert, args=save, name="reslice-convert")
            self._thread.start()

    def _convert(self, root: str, step: int) -> None:
        try:
            self._refuse_later_saves(root, step)
            self.reports += _calls.watch(root, self.dst, once=True, every=self.every, **self.options)
        except Exception as error:
            logger.error("cannot convert the saves in %s: %s", root, error)

    def _refuse_later_saves(self, root: str, step: int) -> None:
        """A fixed destination follows the highest step, which must not be that of an earlier job."""
        if "{step}" in str(self.dst):
            return
        for folder in pathlib.Path(root).glob("checkpoint-*"):
            number = folder.name.removeprefix("checkpoint-")
            if number.isdecimal() and int(number) > step:
                raise ValueError(f"{folder} is from an earlier job, and would be taken in place of step {step}")

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None


_signatures.spell_out_keywords(globals())
