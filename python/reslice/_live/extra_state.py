"""What modules save with `get_extra_state`, which may be a tensor or any plain data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree

from .. import _native
from .._checkpoint import LazyTensor
from .._errors import CheckpointError, UnsupportedError
from .._options import Call, logger
from .._records import Global, Record
from .slots import EXTRA_STATE, unwrapped


def take(model: Any, saved: dict[str, _native.Tensor], path: str) -> list[tuple[Any, Any]]:
    """Each module with what its `set_extra_state` is to get. The tensors in that are taken out of `saved`."""
    takers = {
        unwrapped(f"{prefix}.{EXTRA_STATE}".lstrip(".")): module
        for prefix, module in model.named_modules()
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state
    }
    states = {
        unwrapped(name): LazyTensor(saved.pop(name), "torch") for name in list(saved) if unwrapped(name) in takers
    }
    if wanted := takers.keys() - states.keys():
        states |= _in_torch_file(path, wanted)
        # The tensors within a dict have names of their own.
        for name in list(saved):
            module, separator, _ = unwrapped(name).partition(f"{EXTRA_STATE}.")
            if separator and module + EXTRA_STATE in states:
                del saved[name]
    if absent := [name for name in takers if name not in states]:
        logger.warning("%d modules keep their own extra state, as no %s was found", len(absent), absent[0])
    return [(takers[name], _pytree.tree_map_only(LazyTensor, LazyTensor.read, it)) for name, it in states.items()]


def _in_torch_file(path: str, wanted: set[str]) -> dict[str, Any]:
    """The `wanted` plain data of the file's one state dict that has any."""
    if not _native.is_file(Call(), path):
        return {}
    try:
        root = _native.Tree(Call(), path).build(lambda tensor, _: LazyTensor(tensor, "torch"))
    except (CheckpointError, UnsupportedError):  # A file of another format.
        return {}
    nests = [root, *root.values()] if isinstance(root, Mapping) else []
    dicts = ({unwrapped(str(key)): it for key, it in nest.items()} for nest in nests if isinstance(nest, Mapping))
    holders = [state for state in dicts if wanted & state.keys()]
    if len(holders) != 1:
        return {}
    return {name: it for name, it in holders[0].items() if name in wanted and _is_plain(it)}


def _is_plain(value: Any) -> bool:
    return not any(isinstance(leaf, Record | Global) for leaf in _pytree.tree_leaves(value))
