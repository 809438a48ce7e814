"""Stand-ins for wall-x's checkpoint helpers."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from .. import _checkpoint, _native
from .._errors import DamagedError, NotFoundError
from .._frameworks import Borrower, framework_of
from .._options import Call, Path
from ._common import is_file, is_folder

__all__ = ["load_state_dict", "read_global_step", "reshape_compatible_state_dict", "resolve_checkpoint_dir"]

_WEIGHT_FILES = ("pytorch_model_fsdp.bin", "model.safetensors")


def resolve_checkpoint_dir(checkpoint_path: Path) -> str:
    """The folder with the weights: a file's folder, this one, or its subfolder with the newest intact weights."""
    path = os.fspath(checkpoint_path)
    if is_file(path):
        path = os.path.dirname(path) or os.curdir
    if not is_folder(path):
        raise NotFoundError(f"{path} does not exist")
    if any(is_file(os.path.join(path, name)) for name in _WEIGHT_FILES):
        return path
    try:
        found = _native.Checkpoint(Call(), path).path
    except NotFoundError:
        return path
    return found if is_folder(found) else path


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
    """The weights as torch tensors, passed through `model_class.convert_to_fused` unless they are fused already."""
    state: dict[str, Any] = _checkpoint.load(checkpoint_path, framework="torch")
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
