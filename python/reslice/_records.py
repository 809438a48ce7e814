"""Stand-ins for the classes and objects that a pickle names. Nothing is imported or called to make them."""

import collections
import reprlib
import struct
from typing import Any, NamedTuple


class Global(NamedTuple):
    """The name of a class or a function."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Record:
    """An object that pickle would make as `callee(*args, **kwargs)`, and then give `state`, `items` and `entries`.

    The object's own attributes are in `state`, and can also be read as the record's: `extras["args"].lr`.
    An object that is a kind of dict can be indexed.
    """

    __slots__ = ("args", "callee", "entries", "is_new", "items", "kwargs", "state")

    def __init__(self, callee: Any, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.callee = callee
        self.args = args
        self.state = state
        self.kwargs: dict[str, Any] | None = None
        self.items: list[Any] | None = None
        self.entries: dict[Any, Any] | None = None
        # Whether pickle would call `callee.__new__`, and not `callee` itself.
        self.is_new = False

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and not name.startswith("__"):
            for holder in (self.state, self.entries):
                if isinstance(holder, dict) and name in holder:
                    return holder[name]
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return (self.entries or {})[key]

    # Or `__getitem__` would make it look like a sequence.
    __iter__ = None

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        parts = [(name, getattr(self, name)) for name in ("args", "kwargs", "state", "items", "entries")]
        shown = [f"{name}={reprlib.repr(value)}" for name, value in parts if value is not None]
        return f"Record({', '.join([str(self.callee), *shown])})"


_BUILTINS = ("builtins", "__builtin__")
_FACTORIES = {"dict": dict, "list": list, "set": set, "int": int, "long": int, "float": float}
_NUMPY_SCALAR = (Global("numpy.core.multiarray", "scalar"), Global("numpy._core.multiarray", "scalar"))
_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_STRUCT_CODES |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


def empty_mapping(name: str, factory: Any) -> dict[Any, Any]:
    """An OrderedDict, a Counter or a defaultdict, whose factory is kept only if it is a built-in type."""
    if name == "defaultdict":
        is_builtin = isinstance(factory, Global) and factory.module in _BUILTINS
        return collections.defaultdict(_FACTORIES.get(factory.name) if is_builtin else None)
    return collections.Counter() if name == "Counter" else collections.OrderedDict()


def plain_if_known(record: Record) -> Any:
    """The Python number that a numpy scalar or a complex number stands for; any other record as it is."""
    match record.callee, record.args:
        case Global(module, "complex"), (float(real), float(imaginary)) if module in _BUILTINS:
            return complex(real, imaginary)
        case Global() as callee, (Record(args=(str(code), *_), state=(_, str(order), *_)), bytes(data)):
            if callee in _NUMPY_SCALAR and code in _STRUCT_CODES and len(data) == int(code[1]):
                return struct.unpack((">" if order == ">" else "<") + _STRUCT_CODES[code], data)[0]
    return record


def big_int(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def int_bytes(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
