"""Stand-ins for wall-x's checkpoint helpers."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from .. import _checkpoint, _native
from .._errors import CheckpointError, DamagedError, IncompleteError, NotFoundError
from .._frameworks import Borrower, framework_of
from .._options import Call, Path, logger
from ._common import is_file, is_folder, list_folder, read_file

__all__ = ["load_state_dict", "read_global_step", "reshape_compatible_state_dict", "resolve_checkpoint_dir"]

_TORCH_FILE = "pytorch_model_fsdp.bin"
# In the order in which wall-x prefers them. It does not read shards itself.
_WEIGHT_FILES = (_TORCH_FILE, "model.safetensors", "model.safetensors.index.json")


def resolve_checkpoint_dir(checkpoint_path: Path) -> str:
    """The folder with the weights: a file's folder, this one, or else the newest of its subfolders that is intact.

    The newest has the highest step in its `global_step.pth`, and then the latest time. Names do not count.
    """
    path = os.fspath(checkpoint_path)
    if is_file(path):
        path = os.path.dirname(path) or os.curdir
    if not is_folder(path):
        raise NotFoundError(f"{path} does not exist")
    if _weights_in(path):
        return path
    saves, faults = [], []
    for folder in (os.path.join(path, name) for name in list_folder(path)):
        if is_folder(folder) and (weights := _weights_in(folder)):
            try:
                step = read_global_step(folder)
            except CheckpointError as fault:
                faults.append(_passed_over(folder, fault))
                continue
            # A bucket's folders have no time.
            time = os.path.getmtime(folder) if os.path.isdir(folder) else 0
            saves.append((-1 if step is None else step, time, folder, weights))
    for _, _, folder, weights in sorted(saves, reverse=True):
        try:
            for _, tensor in _native.Checkpoint(Call(), weights).tensors():
                tensor.check()
            return folder
        except CheckpointError as fault:
            faults.append(_passed_over(folder, fault))
    if faults:
        raise IncompleteError(f"no save in {path} is intact: {'; '.join(faults)}")
    return path


def _weights_in(folder: Path) -> str | None:
    return next(filter(is_file, (os.path.join(folder, name) for name in _WEIGHT_FILES)), None)


def _passed_over(folder: str, fault: Exception) -> str:
    logger.warning("passed over %s: %s", folder, fault)
    return str(fault)


def read_global_step(checkpoint_path: Path) -> int | None:
    """The step in the folder's `global_step.pth`; None if there is no such file."""
    file = os.path.join(checkpoint_path, "global_step.pth")
    if not is_file(file):
        return None
    payload = _checkpoint.load_tree(file)
    if not isinstance(payload, Mapping) or "global_step" not in payload:
        raise DamagedError(f"{file} has no `global_step`")
    step = payload["global_step"]
    return int(step.item() if framework_of(step) else step)


def load_state_dict(checkpoint_path: Path, model_class: Any) -> dict[str, Any]:
    """The saved state dict, passed through `model_class.convert_to_fused` unless it is fused already.

    Its names are the file's own, and entries that are no tensors stay.
    """
    weights = os.fspath(checkpoint_path)
    if is_folder(weights):
        weights = _weights_in(resolve_checkpoint_dir(weights)) or weights
    state: dict[str, Any]
    if os.path.basename(weights) == _TORCH_FILE:
        state = _checkpoint.load_tree(weights, framework="torch")
        if isinstance(state, dict) and "state_dict" in state:
            state = state["state_dict"]
    elif weights.endswith(".safetensors"):
        state = read_file(weights, "torch")
    else:
        state = _checkpoint.load(weights, framework="torch")
    return state if model_class.is_fused(state) else model_class.convert_to_fused(state)


def reshape_compatible_state_dict(
    state_dict: Mapping[str, Any], model_sd: Mapping[str, Any], log_fn: Callable[[str], object] | None = None
) -> dict[str, Any]:
    """Crop tensors to the model's shapes, and pad them with the model's values.

    Those that the model lacks, or that have another number of dimensions, are left out. `log_fn` is told of each.
    """
    log, aligned, misfits = log_fn or (lambda _: None), {}, []
    for name, tensor in state_dict.items():
        if name not in model_sd:
            log(f"left out {name}: the model has no such name")
            continue
        have, want = (list(getattr(value, "shape", ())) for value in (tensor, model_sd[name]))
        if len(have) != len(want):
            log(f"left out {name}: {have} has another number of dimensions than {want}")
            continue
        aligned[name] = tensor
        if have != want:
            misfits.append(name)
    for name in misfits:
        aligned[name] = _fitted(name, state_dict[name], model_sd[name], log)
    return aligned


def _fitted(name: str, tensor: Any, model_tensor: Any, log: Callable[[str], object]) -> Any:
    borrower, framework = Borrower(), framework_of(tensor) or "torch"
    if framework == "torch":
        tensor = tensor.to(model_tensor.dtype)
    needs_padding = any(have < want for have, want in zip(tensor.shape, model_tensor.shape, strict=True))
    template = borrower.borrow(model_tensor, with_data=needs_padding)
    call = Call(warn=lambda text: log(" ".join(text.removeprefix("`like`: 1 ").split())))
    ((_, fitted),) = _native.fit(call, [(name, borrower.borrow(tensor))], [(name, template)])
    return _checkpoint.read_all([(fitted, framework)])[0]
