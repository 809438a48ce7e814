"""Stand-ins for VeOmni's helpers that find the save to resume from. Each rank reads for itself, with no barrier."""

import os

from .. import _native
from .._options import Call, Path
from ._common import is_folder

__all__ = ["dcp_get_last_iteration", "get_checkpoint_path", "get_last_iteration"]


def get_checkpoint_path(output_dir: Path, is_local_rank0: bool, ckpt_manager: str) -> str | None:
    """`output_dir/checkpoints/global_step_N` or None: by the folders for "dcp", and else by the tracker."""
    root = os.path.join(output_dir, "checkpoints")
    step = dcp_get_last_iteration(output_dir) if ckpt_manager == "dcp" else _native.tracked_step(Call(), root)
    path = os.path.join(root, f"global_step_{step}")
    # A tracker says 0 also when nothing has been saved.
    return None if step is None or (step == 0 and not is_folder(path)) else path


def dcp_get_last_iteration(output_dir: Path) -> int | None:
    """The newest step that is complete; None if no save was ever finished. Raises if all that were are damaged."""
    return _native.newest_step(Call(), os.path.join(output_dir, "checkpoints"))


def get_last_iteration(output_dir: Path, is_rank0: bool) -> int:
    """The step that the tracker names; 0 if there is no tracker."""
    return _native.tracked_step(Call(), os.path.join(output_dir, "checkpoints")) or 0
