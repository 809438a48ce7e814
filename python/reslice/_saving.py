"""Writing tensors and plain data that are in memory."""

from __future__ import annotations

import collections
import copyreg
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _frameworks, _native
from ._calls import written
from ._options import Path, Saving, calling, check
from ._records import Global, Record
from ._reports import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

_REDUCED = (collections.OrderedDict, collections.Counter, collections.defaultdict, set, frozenset, bytearray, complex)
_TORCH_VALUES = ("Size", "dtype", "device")


def save(obj: Any, dst: Path, **options: Unpack[Saving]) -> Report:
    """Write tensors and plain data, so that `dst` is either as it was or complete.

    The format is `to`, or else the one that the name of `dst` implies. A torch file takes any nesting of tensors
    and plain data; the others take mappings of tensors. No tensor may change until this returns.
    """
    check(options, Saving)
    if options.get("to") is None and os.fspath(dst).endswith(".ckpt") and isinstance(obj, Mapping):
        if any(_frameworks.framework_of(value) == "mindspore" for value in obj.values()):
            options["to"] = "mindspore"
    borrower = _frameworks.Borrower()
    return _write(obj, dst, options, lambda value: _plain(value, borrower))


def save_any(obj: Any, dst: Path) -> Report:
    """`torch.save`, but atomic: objects of any class are pickled, and `dst` is replaced."""
    borrower = _frameworks.Borrower()

    def describe(value: Any) -> Any:
        return borrower.borrow(value) if _frameworks.framework_of(value) == "torch" else _reduced(value)

    # The objects are the caller's own, and torch.save would take them all.
    return _write(obj, dst, {"to": "torch", "force": True, "allow": "code"}, describe)


def _write(obj: Any, dst: Path, options: Mapping[str, Any], describe: Callable[[Any], Any]) -> Report:
    with calling(options) as call:
        return written(_native.write_tree(call, obj, describe, dst))


def _plain(value: Any, borrower: _frameworks.Borrower) -> Any:
    """`value` in terms that the native module knows, if it is a tensor or plain data."""
    if _frameworks.framework_of(value):
        return borrower.borrow(value)
    if type(value).__module__ in ("numpy", "ml_dtypes") and getattr(value, "shape", None) == ():
        return value.item()
    is_torch_value = type(value).__module__ == "torch" and type(value).__name__ in _TORCH_VALUES
    if is_torch_value or type(value) in (*_REDUCED, collections.deque) or isinstance(value, type):
        return _reduced(value)
    if isinstance(value, Mapping):
        return dict(value)
    kind: Any = next((kind for kind in (list, tuple, int, float) if isinstance(value, kind)), None)
    if kind is not None:
        return kind(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"cannot save a {type(value).__name__}: it is neither a tensor nor plain data")


def _reduced(value: Any) -> Record | Global:
    """What pickle would write for `value`."""
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return _named(value, value.__qualname__)
    if type(value) is collections.deque:
        return Record(collections.deque, (list(value), value.maxlen))
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return _named(value, reduced)
    callee, args = reduced[:2]
    state, items, entries = (*reduced[2:], None, None, None)[:3]
    is_new = getattr(callee, "__name__", None) == "__newobj__"
    record = Record(args[0], args[1:], state) if is_new else Record(callee, args, state)
    record.is_new = is_new
    record.items = None if items is None else list(items)
    record.entries = None if entries is None else dict(entries)
    return record


def _named(value: Any, name: str) -> Global | Record:
    module = getattr(value, "__module__", None) or type(value).__module__
    found: Any = sys.modules.get(module)
    result: Global | Record | None = None
    for part in name.split("."):
        found = getattr(found, part, None)
        result = Global(module, part) if result is None else Record(getattr, (result, part))
    if result is None or found is not value:
        raise TypeError(f"cannot save {value!r}: it cannot be imported as {module}.{name}")
    return result
