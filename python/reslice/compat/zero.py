"""Stand-ins for the ZeRO converters of DeepSpeed and Lightning."""

import os
from typing import TYPE_CHECKING, Any

from .. import _checkpoint
from .._errors import NotFoundError
from .._options import Opening, Path
from ._common import is_folder, overwrite

if TYPE_CHECKING:
    from ._callback import ConvertAfterSaveCallback

__all__ = ["ConvertAfterSaveCallback", "convert_zero_to_fp32", "get_fp32_state_dict_from_zero_checkpoint"]


def convert_zero_to_fp32(ckpt_dir: Path, out_path: Path, max_retries: int = 5) -> None:
    """Write a Lightning file with the fp32 weights of a ZeRO save. No pickle is run, so no retry is ever needed."""
    overwrite("converted", ckpt_dir, out_path, to="lightning", state="model", dtype="fp32", only_tracked=True)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Path, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """The fp32 weights of a ZeRO save, as torch tensors; with `lazy_mode`, each is read by its `contiguous()`."""
    if tag is not None and not is_folder(os.path.join(checkpoint_dir, tag)):
        raise NotFoundError(f"{os.path.join(checkpoint_dir, tag)} does not exist")
    options: Opening = {"tag": tag, "exclude_frozen": exclude_frozen_parameters, "dtype": "fp32", "only_tracked": True}
    if not lazy_mode:
        return _checkpoint.load(checkpoint_dir, framework="torch", **options)
    tied: dict[int, _Gathered] = {}
    opened = _checkpoint.open(checkpoint_dir, framework="torch", **options)
    return {name: tied.setdefault(lazy._tensor.identity, _Gathered(lazy)) for name, lazy in opened.items()}


class _Gathered:
    """What DeepSpeed's callers expect of a lazy tensor."""

    def __init__(self, lazy: _checkpoint.LazyTensor) -> None:
        import torch

        self.shape = torch.Size(lazy.shape)
        self.dtype = getattr(torch, lazy.dtype)
        self.contiguous = lazy.read


def __getattr__(name: str) -> Any:
    # The class derives from Lightning's, which only those who ask for it should have to import.
    if name == "ConvertAfterSaveCallback":
        from ._callback import ConvertAfterSaveCallback

        return ConvertAfterSaveCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
