"""Loading a save into a live model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ._options import Naming, Path, check

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Loaded(NamedTuple):
    """What `load_into` did. The two lists are empty unless `strict` was false."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    path: str
    step: int | None


def load_into(model: Any, src: Path, *, strict: bool = True, device: Any = None, **options: Unpack[Naming]) -> Loaded:
    """Fill the parameters and buffers of a torch model from the save under `src`, with no second copy of them.

    The model keeps its dtypes, devices and ties. Tensors on `meta` are moved to `device`, and a rank of FSDP2 reads
    only its own shards. Whatever does not fit raises MismatchError before anything is changed; with `strict=False`,
    tensors that only one side has are passed over.
    """
    check(options, Naming)
    if not hasattr(model, "named_modules"):
        raise TypeError(f"load_into takes a torch module and then a path, but got a {type(model).__name__} first")
    from . import _live

    matched = _live.load_into(model, src, strict is None or bool(strict), device, options)
    return Loaded(matched.missing, matched.unexpected, matched.path, matched.step)
