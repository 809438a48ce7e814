"""Reading tensors: lazily with `open`, or all at once with `load`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _frameworks, _indexing, _native
from ._frameworks import Framework
from ._options import Call, Opening, Path, Running, calling, check

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LazyTensor:
    """A tensor that has not been read. Indexing it, as numpy would, reads just those elements."""

    def __init__(self, tensor: _native.Tensor, framework: Framework) -> None:
        self._tensor = tensor
        self._framework = framework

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

    def read(self, framework: Framework | None = None) -> Any:
        """All of it, as a tensor of `framework`; by default that of its checkpoint."""
        _frameworks.check(framework or self._framework)
        return read_all([(self._tensor, framework or self._framework)])[0]

    def __getitem__(self, index: Any) -> Any:
        selection = _indexing.select(index, self.shape)
        part = self._tensor.select(selection.ranges)
        (data,) = _native.read(Call(), [part])
        if selection.reversed_dims and data.size:
            import numpy

            data = numpy.flip(data.reshape(*part.shape, -1), selection.reversed_dims).flatten()
        result = _frameworks.make(self._framework, data, self.dtype, selection.shape)
        return result[()] if selection.is_scalar and self._framework == "numpy" else result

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


class Checkpoint(Mapping[str, LazyTensor]):
    """The lazy tensors of a save by name, and what else it holds. `open` makes one."""

    def __init__(self, opened: _native.Checkpoint, framework: Framework) -> None:
        self._tensors = {name: LazyTensor(tensor, framework) for name, tensor in opened.tensors()}
        self._extras = opened.extras()
        self._framework = framework
        self.path: str = opened.path
        self.format: str = opened.format
        self.step: int | None = opened.step
        self.world_size: int | None = opened.world_size
        self.metadata: dict[str, str] = opened.metadata

    @cached_property
    def extras(self) -> dict[str, Any]:
        """The save's plain data, under its own keys. Tensors among it are lazy."""
        extras: dict[str, Any] = self._extras.build(lambda tensor, _: LazyTensor(tensor, self._framework))
        return extras

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path}: {self.format}, step {self.step}, {len(self)} tensors>"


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


def open(src: Path, *, framework: Framework = "numpy", **options: Unpack[Opening]) -> Checkpoint:
    """Choose the save under `src`, and read its headers. Its tensors will be read as those of `framework`."""
    _frameworks.check(framework)
    return Checkpoint(_open(src, options), framework)


def load(src: Path, *, framework: Framework = "numpy", **options: Unpack[Opening]) -> StateDict:
    """Read a state dict: whole tensors, or with `to_strategy` and `rank`, that rank's slices.

    `like` may be a live state dict. Tied tensors share their memory; MindSpore's come as Parameters.
    """
    _frameworks.check(framework)
    opened = _open(src, options)
    named, extras = opened.tensors(), opened.extras()
    with calling({"progress": options.get("progress")}) as call:
        tensors = read_all([(tensor, framework) for _, tensor in named], call)
    state = StateDict(zip((name for name, _ in named), tensors, strict=True))
    if framework == "mindspore":
        import mindspore

        state.update({name: mindspore.Parameter(tensor, name=name) for name, tensor in state.items()})
    state.step = opened.step
    state._read_extras = lambda: _read_tree(extras, framework, Call())
    return state


def load_tree(file: Path, *, framework: Framework = "numpy", **options: Unpack[Running]) -> Any:
    """Read all that a `torch.save` file holds, nested as it was saved. Objects of unknown classes come as Records."""
    _frameworks.check(framework)
    with calling(options, Running) as call:
        return _read_tree(_native.Tree(call, file), framework, call)


def read_all(tensors: Sequence[tuple[_native.Tensor, Framework]], call: Call | None = None) -> list[Any]:
    """Read tensors in one go, and those that are tied only once."""
    distinct = {(tensor.identity, framework): tensor for tensor, framework in tensors}
    # Backwards, so that each array can be let go once a framework has copied it.
    arrays = _native.read(call or Call(), list(distinct.values()))[::-1]
    made = {key: _frameworks.make(key[1], arrays.pop(), it.dtype, tuple(it.shape)) for key, it in distinct.items()}
    return [made[tensor.identity, framework] for tensor, framework in tensors]


def _read_tree(tree: _native.Tree, framework: Framework, call: Call) -> Any:
    wanted: list[tuple[_native.Tensor, Framework]] = []
    plain = tree.build(lambda tensor, is_numpy: wanted.append((tensor, "numpy" if is_numpy else framework)))
    if not wanted:
        return plain
    tensors = iter(read_all(wanted, call))
    return tree.build(lambda *_: next(tensors))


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
