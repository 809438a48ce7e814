"""An index, as the elements to read and what to do with them."""

import numbers
import operator
from typing import Any, NamedTuple

_KINDS = "a lazy tensor takes integers, slices, lists of positions, masks of one dimension, ... and None"


class Selection(NamedTuple):
    """`[::-2, [3, 1, 3]]` of `(5, 4)` reads rows 0, 2 and 4 of columns 1 and 3, and takes `[::-1, [1, 0, 1]]`."""

    # The box to read: a start, a stop and a step for each dimension.
    ranges: list[tuple[int, int, int]]
    # For each dimension that a list indexes: the runs of positions to read.
    runs: dict[int, list[tuple[int, int]]]
    # The index that gives the result from what is read.
    rest: tuple[Any, ...]


def select(index: Any, shape: tuple[int, ...]) -> Selection:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = sum(part is Ellipsis for part in parts)
    indexed = sum(part is not None for part in parts) - ellipses
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if indexed > len(shape):
        raise IndexError(f"{indexed} indices are too many for the shape {shape}")

    ranges = [(0, length, 1) for length in shape]
    runs: dict[int, list[tuple[int, int]]] = {}
    rest: list[Any] = []
    dim = 0
    for part in parts:
        if part is None or part is Ellipsis:
            rest.append(part)
            dim += 0 if part is None else len(shape) - indexed
            continue
        if isinstance(part, slice):
            chosen = range(shape[dim])[part]
            direction = -1 if chosen.step < 0 else 1
            chosen = chosen[::direction]
            ranges[dim] = (chosen[0], chosen[-1] + 1, min(chosen.step, shape[dim])) if chosen else (0, 0, 1)
            rest.append(slice(None, None, direction))
        elif isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) > 0:
            runs[dim], places = _runs(part, dim, shape[dim])
            rest.append(places)
        else:
            position = _position(part, dim, shape[dim])
            ranges[dim] = (position, position + 1, 1)
            rest.append(0)
        dim += 1
    return Selection(ranges, runs, tuple(rest))


def refuse_old_torch_spellings(index: Any) -> None:
    """torch has deprecated these, and takes them otherwise than numpy does."""
    if isinstance(index, list) and not all(
        isinstance(item, numbers.Integral) or _is_numpy_bool(item) for item in index
    ):
        raise IndexError("torch takes a list of lists or tensors as a tuple; give a tuple, or one tensor")
    parts = index if isinstance(index, tuple) else (index,)
    if any(str(getattr(part, "dtype", "")).endswith("uint8") for part in parts):
        raise IndexError("torch takes a uint8 index as a mask; give bool for a mask, or int64 for positions")


def _is_numpy_bool(item: Any) -> bool:
    return str(getattr(item, "dtype", "")) == "bool" and item.ndim == 0


def arrange(elements: Any, rest: tuple[Any, ...], *, as_torch: bool) -> Any:
    """`elements[rest]`, as a numpy array even where that is one element."""
    import numpy

    if not any(part is Ellipsis for part in rest):
        rest = (*rest, ...)
    if not as_torch:
        return elements[rest]
    # numpy counts an integer beside a list as another list, which may put their dimension first. torch does not.
    elements = elements[tuple(slice(None) if isinstance(part, numpy.ndarray) else part for part in rest)]
    kept = [part for part in rest if not isinstance(part, int)]
    if len(kept) - 1 == elements.ndim:
        # Nor does an ellipsis of no dimensions part two lists there.
        kept = [*(part for part in kept if part is not Ellipsis), ...]
    return elements[tuple(slice(None) if part is None or isinstance(part, slice) else part for part in kept)]


def _runs(part: Any, dim: int, length: int) -> tuple[list[tuple[int, int]], Any]:
    """The runs that hold each position of `part` once, and where each position lies in them."""
    import numpy

    positions = numpy.asarray(part.cpu() if hasattr(part, "cpu") else part)
    if positions.dtype == bool:
        if positions.shape != (length,):
            raise IndexError(f"a mask of the shape {positions.shape} does not fit dimension {dim}, of length {length}")
        (positions,) = positions.nonzero()
    if positions.size == 0:
        return [(0, 0)], positions.astype("int64")
    if positions.dtype.kind not in "iu":
        raise IndexError(_KINDS)
    for extreme in (positions.min(), positions.max()):
        _position(extreme, dim, length)
    distinct, places = numpy.unique(positions.astype("int64") % length, return_inverse=True)
    (gaps,) = (numpy.diff(distinct) > 1).nonzero()
    starts, lasts = distinct[numpy.r_[0, gaps + 1]], distinct[numpy.r_[gaps, -1]]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True)), places.reshape(positions.shape)


def _position(part: Any, dim: int, length: int) -> int:
    is_bool = isinstance(part, bool) or str(getattr(part, "dtype", "")).endswith("bool")
    if is_bool or not hasattr(part, "__index__"):
        raise IndexError(_KINDS)
    position = operator.index(part)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for dimension {dim}, of length {length}")
    return position % length
