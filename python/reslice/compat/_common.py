"""What the stand-ins share."""

from typing import Any, Literal

from .. import _native
from .._calls import written
from .._options import Call, Path, calling


def overwrite(files: Literal["converted", "resharded", "of one rank"], src: Path, dst: Path, **options: Any) -> None:
    """Write as the frameworks do: each file replaces its namesake, and no other is touched."""
    with calling(options) as call:
        written(_native.overwrite(call, files, src, dst))


def is_file(path: Path) -> bool:
    return _native.is_file(Call(), path)


def is_folder(path: Path) -> bool:
    return _native.is_folder(Call(), path)


def list_folder(path: Path) -> list[str]:
    return _native.list_folder(Call(), path)
