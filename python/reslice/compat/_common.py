"""What the stand-ins share."""

from collections.abc import Iterable
from typing import Any, Literal

from .. import _native
from .._calls import written
from .._checkpoint import read_all
from .._frameworks import Framework
from .._options import Call, Path, calling


def overwrite(files: Literal["converted", "resharded", "of one rank"], src: Path, dst: Path, **options: Any) -> None:
    """Write as the frameworks do: each file replaces its namesake, and no other is touched."""
    with calling(options) as call:
        written(_native.overwrite(call, files, src, dst))


def read_file(file: Path, framework: Framework, names: Iterable[str] | None = None) -> dict[str, Any]:
    """The tensors of one file, or those of these names, whatever save the file is a part of."""
    # `per_file` says that a rank's file is meant to be read alone.
    with calling({"state": "all", "per_file": True}) as call:
        tensors = dict(_native.Checkpoint(call, file).tensors())
    names = list(tensors if names is None else names)
    return dict(zip(names, read_all([(tensors[name], framework) for name in names]), strict=True))


def is_file(path: Path) -> bool:
    return _native.is_file(Call(), path)


def is_folder(path: Path) -> bool:
    return _native.is_folder(Call(), path)


def list_folder(path: Path) -> list[str]:
    return _native.list_folder(Call(), path)
