"""Stand-ins for the checkpoint helpers of ColossalAI 0.0.1 to 0.1.1.

`tp_rank` and `pp_rank` are by default ColossalAI's own if it is running, and else 0.
"""

import os
import re
import sys
from typing import Any

from .. import _calls, _checkpoint, _saving
from .._errors import CheckpointError, DamagedError, NotFoundError
from .._options import Path, logger
from .._records import Record
from ._common import is_folder, list_folder

__all__ = [
    "get_checkpoint_path",
    "get_latest_checkpoint_path",
    "get_latest_checkpoint_pattern",
    "load_checkpoint",
    "save_checkpoint",
]


def get_checkpoint_path(
    checkpoint_dir: Path, epoch: int, suffix: str = "", *, tp_rank: int | None = None, pp_rank: int | None = None
) -> str:
    """The path of this rank's file of that epoch."""
    return os.path.join(checkpoint_dir, f"epoch{epoch}-{_ranks(tp_rank, pp_rank)}{suffix}.pt")


def get_latest_checkpoint_pattern(
    suffix: str = "", *, tp_rank: int | None = None, pp_rank: int | None = None
) -> re.Pattern[str]:
    """Matches the whole name of each of this rank's files. Its group is the epoch."""
    return re.compile(rf"epoch(\d+)-{_ranks(tp_rank, pp_rank)}{re.escape(suffix)}\.pt\Z")


def get_latest_checkpoint_path(
    checkpoint_dir: Path, suffix: str = "", *, tp_rank: int | None = None, pp_rank: int | None = None
) -> str:
    """This rank's file of the newest epoch that every rank has saved, so that all ranks resume from the same one."""
    names = list_folder(checkpoint_dir) if is_folder(checkpoint_dir) else []
    pattern = get_latest_checkpoint_pattern(suffix, tp_rank=tp_rank, pp_rank=pp_rank)
    own = {int(match[1]): name for name in names if (match := pattern.match(name))}
    epoch = max(own, default=None)
    if own and any(map(get_latest_checkpoint_pattern(suffix, tp_rank=0, pp_rank=0).match, names)):
        found = _calls.latest(checkpoint_dir, suffix=suffix or None)
        epoch = found["step"] if found else None
    elif own:
        logger.warning("%s holds only some ranks, so epoch %d is not known to be complete", checkpoint_dir, epoch)
    if epoch is None or epoch not in own:
        wanted = f"epoch{'*' if epoch is None else epoch}-{_ranks(tp_rank, pp_rank)}{suffix}.pt"
        raise NotFoundError(f"{os.fspath(checkpoint_dir)} has no {wanted}")
    return os.path.join(checkpoint_dir, own[epoch])


def save_checkpoint(
    checkpoint_path: Path, epoch: int, model: Any, optimizer: Any, lr_scheduler: Any = None, **kwargs: Any
) -> None:
    """Write this rank's file, and make its folder. A file that is there is replaced in one step."""
    get_state = getattr(model, "state_dict_for_save_checkpoint", None) or model.state_dict
    checkpoint = {"epoch": epoch, "model": get_state(), "optimizer": optimizer.state_dict(), **kwargs}
    if lr_scheduler is not None:
        checkpoint["lr_scheduler"] = lr_scheduler.state_dict()
    _saving.save_any(checkpoint, checkpoint_path)


def load_checkpoint(
    checkpoint_path: Path,
    model: Any,
    optimizer: Any,
    lr_scheduler: Any = None,
    finetune: bool = False,
    strict: bool = True,
) -> tuple[int, dict[str, Any]]:
    """Load this rank's file, and return its epoch and the entries that were not used.

    With `finetune`, only the model is loaded, and the epoch is 0.
    """
    try:
        checkpoint = _checkpoint.load_tree(checkpoint_path, framework="torch")
    except CheckpointError as error:
        raise DamagedError(f"Checkpoint is corrupted: {error}") from error
    # Before anything is loaded, so that a bad file leaves the model as it was.
    for key in ("model",) if finetune else ("epoch", "model", "optimizer"):
        if not isinstance(checkpoint, dict) or key not in checkpoint:
            raise DamagedError(f"Checkpoint is corrupted: {os.fspath(checkpoint_path)} has no `{key}`")
    model.load_state_dict(checkpoint.pop("model"), strict=strict)
    if finetune:
        return 0, checkpoint
    optimizer.load_state_dict(checkpoint.pop("optimizer"))
    if lr_scheduler is not None and "lr_scheduler" in checkpoint:
        _load_scheduler(lr_scheduler, checkpoint.pop("lr_scheduler"))
    return checkpoint.pop("epoch"), checkpoint


def _load_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """A warm-up scheduler saves the one that follows it as an object, whose state goes into the live one."""
    for name, saved in list(state.items()):
        if isinstance(saved, Record) and hasattr(scheduler, name):
            live = state[name] = getattr(scheduler, name)
            if hasattr(live, "load_state_dict") and isinstance(saved.state, dict):
                _load_scheduler(live, {key: value for key, value in saved.state.items() if key != "optimizer"})
    scheduler.load_state_dict(state)


def _ranks(tp_rank: int | None, pp_rank: int | None) -> str:
    tp_rank = _own_rank("TENSOR") if tp_rank is None else tp_rank
    return f"tp{tp_rank}-pp{_own_rank('PIPELINE') if pp_rank is None else pp_rank}"


def _own_rank(mode_name: str) -> int:
    # Later releases keep the same context under `legacy`.
    for package in ("colossalai", "colossalai.legacy"):
        context = getattr(sys.modules.get(f"{package}.core"), "global_context", None)
        modes = getattr(sys.modules.get(f"{package}.context"), "ParallelMode", None)
        if context is not None and modes is not None and context.is_initialized(getattr(modes, mode_name)):
            return int(context.get_local_rank(getattr(modes, mode_name)))
    return 0
