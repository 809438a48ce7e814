"""numpy's basic indexing, as the elements to read and what to do with them."""

import operator
from typing import Any, NamedTuple


class Selection(NamedTuple):
    """`[::-2, 3, None]` of `(5, 4)` reads the rows 0, 2 and 4 of column 3, reverses them, and has the shape (3, 1)."""

    ranges: list[tuple[int, int, int]]
    reversed_dims: tuple[int, ...]
    shape: tuple[int, ...]
    is_scalar: bool


def select(index: Any, shape: tuple[int, ...]) -> Selection:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    indexed = sum(part is not None for part in parts) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if indexed > len(shape):
        raise IndexError(f"{indexed} indices are too many for the shape {shape}")
    place = ellipses[0] if ellipses else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(shape) - indexed)

    ranges: list[tuple[int, int, int]] = []
    reversed_dims, lengths = [], []
    for part in parts:
        dim = len(ranges)
        if part is None:
            lengths.append(1)
        elif isinstance(part, slice):
            chosen = range(shape[dim])[part]
            lengths.append(len(chosen))
            if chosen.step < 0:
                reversed_dims.append(dim)
                chosen = chosen[::-1]
            ranges.append((chosen[0], chosen[-1] + 1, min(chosen.step, shape[dim])) if chosen else (0, 0, 1))
        else:
            position = _position(part, dim, shape[dim])
            ranges.append((position, position + 1, 1))
    return Selection(ranges, tuple(reversed_dims), tuple(lengths), not lengths and not ellipses)


def _position(part: Any, dim: int, length: int) -> int:
    is_bool = isinstance(part, bool) or str(getattr(part, "dtype", "")).endswith("bool")
    if is_bool or getattr(part, "ndim", 0) > 0 or not hasattr(part, "__index__"):
        raise IndexError("a lazy tensor takes integers, slices, ... and None; read a box first, and then index that")
    position = operator.index(part)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for dimension {dim}, of length {length}")
    return position % length
