"""Gives memory to a model that was built on the `meta` device, and values to the buffers that no save holds."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import UnsupportedError
from .._options import logger
from . import slots

Initializer = Callable[[Any], object]


def compute_buffers(model: Any) -> list[tuple[Any, Any]]:
    """Each non-persistent buffer that is on `meta`, with the values that the model gives it. Changes nothing."""
    computed, unknown, suspect, attributes = {}, [], [], []
    for prefix, module, initialize in _initializers(model, "", None):
        attributes += [
            prefix + name for name, it in vars(module).items() if isinstance(it, torch.Tensor) and it.is_meta
        ]
        unsaved = module._non_persistent_buffers_set
        buffers = {name: it for name, it in module._buffers.items() if it is not None and name in unsaved}
        values = _initial_values(module, buffers, initialize) if buffers and initialize else {}
        for name, buffer in buffers.items():
            if buffer.is_meta and name in values:
                computed[id(buffer)] = (buffer, values[name])
            elif buffer.is_meta:
                unknown.append(prefix + name)
            elif name in values and not torch.allclose(
                buffer.cpu().double(), values[name].double(), rtol=0.01, atol=1e-7
            ):
                suspect.append(prefix + name)
    if unknown:
        raise UnsupportedError(
            f"no save holds these buffers, and no reset_parameters sets them: {', '.join(unknown)}."
            " They are on the meta device; give them their values first"
        )
    if suspect:
        logger.warning(
            "no save holds these buffers, and they lack their initial values, as after to_empty: %s."
            " load_into sets those that are left on the meta device",
            ", ".join(suspect),
        )
    if attributes:
        logger.warning(
            "these are neither parameters nor buffers, and stay on the meta device: %s", ", ".join(attributes)
        )
    return list(computed.values())


def _initializers(
    module: Any, prefix: str, inherited: Initializer | None
) -> Iterator[tuple[str, Any, Initializer | None]]:
    """Each module, with what initializes it: the nearest transformers model around it, or else its own method."""
    inherited = module._init_weights if hasattr(type(module), "_init_weights") else inherited
    own = getattr(type(module), "reset_parameters", None)

    def initialize(stand_in: Any) -> None:
        for step in filter(None, (own, inherited)):
            step(stand_in)

    yield prefix, module, initialize if own or inherited else None
    for name, child in module.named_children():
        yield from _initializers(child, f"{prefix}{name}.", inherited)


def _initial_values(module: Any, buffers: dict[str, Any], initialize: Initializer) -> dict[str, Any]:
    """Those of `buffers` that `initialize` sets: they come out the same whether they start as zeros or as ones."""
    results = []
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        for start in (0, 1):
            stand_in = _stand_in(module)
            for name, buffer in buffers.items():
                stand_in._buffers[name] = torch.full(buffer.shape, start, dtype=buffer.dtype)
            try:
                initialize(stand_in)
            except Exception as error:  # The model's own code, which may need real weights.
                logger.debug("cannot initialize a %s: %s", type(module).__name__, error)
                return {}
            results.append(stand_in._buffers)
    first, second = results

    def is_set(name: str) -> bool:
        value = first.get(name)
        if value is None or value.is_meta or slots.is_distributed(buffers[name]):
            return False
        return bool(value.shape == buffers[name].shape and torch.equal(value, second[name]))

    return {name: first[name] for name in buffers if is_set(name)}


def _stand_in(module: Any) -> Any:
    """A copy of `module` whose tensors are on `meta`, so that initializing it costs nothing and harms nothing."""

    def hollow(tensor: Any) -> Any:
        return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    # Not `copy.copy`, since FSDP2's classes make an instance of another class.
    stand_in = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            value = hollow(value)
        vars(stand_in)[name] = copy.copy(value) if type(value) in (dict, set) else value
    vars(stand_in).update(
        _parameters={name: hollow(it) for name, it in module._parameters.items()},
        _buffers={name: hollow(it) for name, it in module._buffers.items()},
        _modules={name: None if it is None else _stand_in(it) for name, it in module._modules.items()},
    )
    return stand_in


def materialize(model: Any, tensors: list[Any], buffers: list[tuple[Any, Any]], device: Any) -> None:
    """Move the `meta` ones of `tensors`, which are about to be filled, and the computed `buffers` to `device`."""
    if device is None:
        meshes = (tensor.device_mesh.device_type for tensor in tensors if slots.is_distributed(tensor))
        devices = (tensor.device for tensor in model.parameters() if not tensor.is_meta)
        device = next(meshes, None) or next(devices, "cpu")
    hollow = [tensor for tensor in tensors if tensor.is_meta]
    # All memory is taken first, so that a lack of it leaves the model as it was.
    moves = [(tensor, torch.empty_like(tensor, device=device)) for tensor in hollow]
    moves += [(buffer, values.to(device, buffer.dtype)) for buffer, values in buffers]
    while moves:
        _become(*moves.pop())
    if any(map(slots.is_distributed, hollow)):
        # This is where FSDP2 pads its shards and takes note of their memory.
        model._apply(lambda tensor: tensor)


def _become(tensor: Any, new: Any) -> None:
    """`tensor` stays the same object, so its ties hold, and an optimizer that has it goes on working."""
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    vars(new).update(vars(tensor) | vars(new))
    torch.utils.swap_tensors(tensor, new)
