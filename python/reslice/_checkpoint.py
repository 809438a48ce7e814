"""Reading tensors: lazily with `open`, or all at once with `load`."""

from __future__ import annotations

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _frameworks, _indexing, _native
from ._errors import OptionError
from ._frameworks import Framework, Spelling
from ._options import Call, Opening, Path, Running, calling, check

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The dtypes whose names in safetensors are not just short for torch's.
_CODES = {"bool": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4"}


class LazyTensor:
    """A tensor that has not been read. Indexing it, as numpy would, reads just those elements."""

    def __init__(self, tensor: _native.Tensor, framework: Framework, device: Any = None) -> None:
        self._tensor = tensor
        self._framework = framework
        self._device = device

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self._tensor.shape)

    @property
    def dtype(self) -> str:
        """torch's name for it, such as `bfloat16`."""
        return self._tensor.dtype

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def get_shape(self) -> list[int]:
        """`shape`, as safetensors gives it."""
        return self._tensor.shape

    def get_dtype(self) -> str:
        """safetensors' name for `dtype`, such as `BF16`."""
        return _safetensors_code(self.dtype)

    def read(self, framework: Spelling | None = None) -> Any:
        """All of it, as a tensor of `framework`; by default that of its checkpoint."""
        return read_all([(self._tensor, _frameworks.named(framework or self._framework))], device=self._device)[0]

    def __getitem__(self, index: Any) -> Any:
        if self._framework == "torch":
            _indexing.refuse_old_torch_spellings(index)
        selection = _indexing.select(index, self.shape)
        part = self._tensor.select(selection.ranges)
        for dim, runs in selection.runs.items():
            part = part.take(dim, runs)
        (data,) = _native.read(Call(), [part])
        # Opaque elements of the right size, since numpy does not know every dtype.
        elements = data.view(f"V{max(1, data.size // max(1, math.prod(part.shape)))}").reshape(part.shape)
        elements = _indexing.arrange(elements, selection.rest, as_torch=self._framework == "torch")
        # One reversed element counts as contiguous, but torch refuses its stride.
        data = elements.flatten() if elements.size == 1 else elements.ravel()
        result = _frameworks.make(self._framework, data.view("uint8"), self.dtype, elements.shape)
        is_scalar = not elements.shape and not any(part is Ellipsis for part in selection.rest)
        return result[()] if is_scalar and self._framework == "numpy" else _frameworks.to_device(result, self._device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.read("numpy")
        return array if dtype is None else array.astype(dtype, copy=False)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a lazy tensor has no truth value; read it first")

    def __repr__(self) -> str:
        return f"<LazyTensor {self.dtype} {list(self.shape)}>"


class Metadata(dict[str, str]):
    """The texts in a file's header. Calling it gives what safetensors' `metadata()` does."""

    def __call__(self) -> dict[str, str] | None:
        return dict(self) or None

    def __reduce__(self) -> tuple[Any, ...]:
        # torch.load would refuse a file that names this class.
        return OrderedDict, (), None, None, iter(self.items())


class Checkpoint(Mapping[str, LazyTensor]):
    """The lazy tensors of a save by name, and what else it holds. `open` makes one.

    It also has the methods of `safetensors.safe_open`, and closes at the end of a `with` block.
    """

    def __init__(self, opened: _native.Checkpoint, framework: Framework, device: Any = None) -> None:
        self._tensors = {name: LazyTensor(tensor, framework, device) for name, tensor in opened.tensors()}
        self._extras: _native.Tree | None = opened.extras()
        self._framework = framework
        self._device = device
        self.path: str = opened.path
        self.format: str = opened.format
        self.step: int | None = opened.step
        self.world_size: int | None = opened.world_size
        self.metadata = Metadata(opened.metadata)

    @cached_property
    def extras(self) -> dict[str, Any]:
        """The save's plain data, under its own keys. Tensors among it are lazy."""
        extras: dict[str, Any] = self._while_open().build(lambda it, _: LazyTensor(it, self._framework, self._device))
        return extras

    def get_slice(self, name: str) -> LazyTensor:
        """The lazy tensor of this name."""
        return self[name]

    def get_tensor(self, name: str) -> Any:
        """Read the tensor of this name."""
        return self[name].read()

    def get_tensors(self) -> dict[str, Any]:
        """Read every tensor."""
        tensors = read_all([(lazy._tensor, self._framework) for lazy in self.values()], device=self._device)
        return dict(zip(self, tensors, strict=True))

    def offset_keys(self) -> list[str]:
        """The names, in the save's own order."""
        return list(self)

    def close(self) -> None:
        """Let go of the files. A lazy tensor that the caller still has keeps its own, and can still be read."""
        self._tensors, self._extras = {}, None
        vars(self).pop("extras", None)

    def _while_open(self) -> _native.Tree:
        if self._extras is None:
            raise OptionError(f"{self.path} is closed")
        return self._extras

    def __enter__(self) -> Checkpoint:
        self._while_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> LazyTensor:
        self._while_open()
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        self._while_open()
        return iter(self._tensors)

    def __len__(self) -> int:
        self._while_open()
        return len(self._tensors)

    def __repr__(self) -> str:
        held = "closed" if self._extras is None else f"{len(self)} tensors"
        return f"<Checkpoint {self.path}: {self.format}, step {self.step}, {held}>"


class StateDict(dict[str, Any]):
    """The tensors that `load` has read, by name. Its copies and pickles are OrderedDicts of them."""

    step: int | None = None
    _read_extras: Callable[[], dict[str, Any]] = dict

    @cached_property
    def extras(self) -> dict[str, Any]:
        """The save's plain data, under its own keys. Tensors among it are read when this is first asked for."""
        return self._read_extras()

    def __reduce__(self) -> tuple[Any, ...]:
        # torch.load would refuse a file that names this class.
        return OrderedDict, (), None, None, iter(self.items())


def open(src: Path, framework: Spelling = "numpy", device: Any = None, **options: Unpack[Opening]) -> Checkpoint:
    """Choose the save under `src`, and read its headers. Its tensors will be read as those of `framework`."""
    framework = _frameworks.named(framework)
    _frameworks.check_device(framework, device)
    return Checkpoint(_open(src, options), framework, device)


def load(src: Path, *, framework: Spelling = "numpy", device: Any = None, **options: Unpack[Opening]) -> StateDict:
    """Read a state dict: whole tensors, or with `to_strategy` and `rank`, that rank's slices.

    `like` may be a live state dict. Tied tensors share their memory; MindSpore's come as Parameters.
    """
    framework = _frameworks.named(framework)
    _frameworks.check_device(framework, device)
    opened = _open(src, options)
    named, extras = opened.tensors(), opened.extras()
    with calling({"progress": options.get("progress")}) as call:
        tensors = read_all([(tensor, framework) for _, tensor in named], call, device)
    state = StateDict(zip((name for name, _ in named), tensors, strict=True))
    if framework == "mindspore":
        import mindspore

        state.update({name: mindspore.Parameter(tensor, name=name) for name, tensor in state.items()})
    state.step = opened.step
    state._read_extras = lambda: read_tree(extras, framework, Call())
    return state


def load_tree(file: Path, *, framework: Spelling = "numpy", **options: Unpack[Running]) -> Any:
    """Read all that a `torch.save` file holds, nested as it was saved. Objects of unknown classes come as Records."""
    framework = _frameworks.named(framework)
    with calling(options, Running) as call:
        return read_tree(_native.Tree(call, file), framework, call)


def read_all(
    tensors: Sequence[tuple[_native.Tensor, Framework]], call: Call | None = None, device: Any = None
) -> list[Any]:
    """Read tensors in one go, and those that are tied only once."""
    distinct = {(tensor.identity, framework): tensor for tensor, framework in tensors}
    # Backwards, so that each array can be let go once a framework has copied it.
    arrays = _native.read(call or Call(), list(distinct.values()))[::-1]
    made = {key: _frameworks.make(key[1], arrays.pop(), it.dtype, tuple(it.shape)) for key, it in distinct.items()}
    for key, tensor in made.items():
        made[key] = _frameworks.to_device(tensor, device)
    return [made[tensor.identity, framework] for tensor, framework in tensors]


def read_tree(tree: _native.Tree, framework: Framework, call: Call) -> Any:
    wanted: list[tuple[_native.Tensor, Framework]] = []
    plain = tree.build(lambda tensor, is_numpy: wanted.append((tensor, "numpy" if is_numpy else framework)))
    if not wanted:
        return plain
    tensors = iter(read_all(wanted, call))
    return tree.build(lambda *_: next(tensors))


def _safetensors_code(dtype: str) -> str:
    if dtype in _CODES:
        return _CODES[dtype]
    return re.sub(r"^(bf|f|u|i|c)[a-z]*", r"\1", dtype).upper()


def _open(src: Path, options: Mapping[str, Any]) -> _native.Checkpoint:
    check(options, Opening)
    like = options.get("like")
    if not isinstance(like, Mapping):
        with calling(options) as call:
            return _native.Checkpoint(call, src)
    # These come after `like` in the order of the edits.
    later = {name: options.get(name) for name in ("strict", "dtype", "keep_dtype")}
    with calling({name: value for name, value in options.items() if name not in ("like", *later)}) as call:
        opened = _native.Checkpoint(call, src)
    shapes, borrower = {name: tensor.shape for name, tensor in opened.tensors()}, _frameworks.Borrower()
    tensors = {
        name: it for name, it in like.items() if _frameworks.framework_of(it) or not name.endswith("_extra_state")
    }
    # A tensor that is replaced whole, under any of its names, need not be fetched from its device.
    fits: dict[object, bool] = {}
    for name, tensor in tensors.items():
        if name in shapes:
            view = _frameworks.view(tensor)
            fits[view] = fits.get(view, True) and shapes[name] == list(tensor.shape)
    template = [
        (name, borrower.borrow(it, with_data=not fits.get(_frameworks.view(it)))) for name, it in tensors.items()
    ]
    with calling(later) as call:
        return opened.fitted(call, template)
