"""Bytes to the tensors of numpy, torch and MindSpore, and back. Each is imported only when it is asked for."""

import sys
from collections.abc import Callable
from typing import Any, Literal, cast

from . import _native
from ._errors import OptionError, UnsupportedError

Framework = Literal["numpy", "torch", "mindspore"]
Spelling = Framework | Literal["np", "pt", "pytorch", "ms"]

_SPELLINGS = {"np": "numpy", "pt": "torch", "pytorch": "torch", "ms": "mindspore"}

# Two 4-bit values in a byte come as that byte where a framework has no such dtype.
_PACKED = {"float4_e2m1fn_x2": "uint8", "int4_x2": "int8"}


def named(framework: str) -> Framework:
    """The framework of this name, which may be spelled as safetensors spells it."""
    name = _SPELLINGS.get(framework, framework)
    if name not in _MAKERS:
        raise OptionError(f"there is no framework {framework!r}; the choices are {', '.join(_MAKERS)}")
    return cast(Framework, name)


def check_device(framework: Framework, device: Any) -> None:
    if framework != "torch" and str(device) not in ("None", "cpu"):
        raise OptionError(f"device={device!r} needs framework='torch'")


def to_device(tensor: Any, device: Any) -> Any:
    return tensor.to(device) if device is not None and framework_of(tensor) == "torch" else tensor


def make(framework: Framework, data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """A tensor of `data`, a flat numpy array of bytes. numpy and torch take it over without a copy."""
    return _MAKERS[framework](data, dtype, shape)


def _numpy(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    element: Any = _PACKED.get(dtype, dtype)
    if dtype.startswith(("bfloat", "float8", "complex32")):
        import ml_dtypes

        element = getattr(ml_dtypes, dtype, None)
        if element is None:
            raise UnsupportedError(f"numpy has no dtype {dtype}; use framework='torch'")
    return data.view(element).reshape(shape)


def _torch(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    element = getattr(torch, dtype, None) or getattr(torch, _PACKED.get(dtype, dtype), None)
    if element is None:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {dtype}; use framework='numpy'")
    if data.size == 0:
        return torch.empty(shape, dtype=element, device="cpu")
    return torch.from_numpy(data).view(element).reshape(shape).detach()


def _mindspore(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import mindspore

    if dtype.startswith(("float8", "complex32")):
        raise UnsupportedError(f"MindSpore cannot take the dtype {dtype}; use framework='numpy'")
    array = _numpy(data, dtype, shape)
    if dtype == "bfloat16":
        return mindspore.Tensor(array.astype("float32"), dtype=mindspore.bfloat16)
    return mindspore.Tensor(array, dtype=mindspore.qint4x2 if dtype == "int4_x2" else None)


_MAKERS: dict[str, Callable[[Any, str, tuple[int, ...]], Any]] = {
    "numpy": _numpy,
    "torch": _torch,
    "mindspore": _mindspore,
}


def framework_of(value: object) -> Framework | None:
    """Whose tensor `value` is. A framework that has not been imported cannot have made it."""
    classes: dict[Framework, str] = {"numpy": "ndarray", "torch": "Tensor", "mindspore": "Tensor"}
    for name, attribute in classes.items():
        if isinstance(value, getattr(sys.modules.get(name), attribute, ())):
            return name
    return None


class Borrower:
    """Gives the native module a view of live tensors. Those that are tied give the same one."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Any, _native.Tensor]] = {}

    def borrow(self, tensor: Any, *, with_data: bool = True) -> _native.Tensor:
        framework = framework_of(tensor)
        if framework is None:
            raise TypeError(f"expected a tensor of numpy, torch or MindSpore, but got a {type(tensor).__name__}")
        key = (view(tensor), with_data)
        if key not in self._known:
            data = _bytes(framework, tensor) if with_data else None
            # The tensor is kept, or another could take its address.
            self._known[key] = tensor, _native.Tensor(_dtype(framework, tensor), list(tensor.shape), data)
        return self._known[key][1]


def view(tensor: Any) -> object:
    """What tied tensors have in common."""
    if framework_of(tensor) != "torch" or not _is_dense(tensor):
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _is_dense(tensor: Any) -> bool:
    """Whether a torch tensor has all of its elements, and has them in its own storage."""
    is_plain = str(tensor.layout) == "torch.strided" and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    # Wrappers such as DTensor have no address.
    return is_plain and (tensor.numel() == 0 or tensor.data_ptr() != 0)


def _dtype(framework: Framework, tensor: Any) -> str:
    if framework == "numpy":
        return str(tensor.dtype.name)
    name = str(tensor.dtype).lower().removeprefix("torch.")
    return "int4_x2" if (framework, name) == ("mindspore", "int4") else name


def _bytes(framework: Framework, tensor: Any) -> Any:
    import numpy

    if 0 in tensor.shape:
        return numpy.empty(0, "uint8")
    if framework == "mindspore":
        return numpy.frombuffer(tensor.get_bytes(), "uint8")
    if framework == "numpy":
        if tensor.dtype.hasobject:
            raise UnsupportedError("no checkpoint holds arrays of objects")
        dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder("=")
        return numpy.ascontiguousarray(tensor, dtype).reshape(-1).view("uint8")
    import torch

    if not _is_dense(tensor):
        raise UnsupportedError("cannot take the values of a sparse, quantized, meta or distributed tensor")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A dimension of length 1 may have any stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
