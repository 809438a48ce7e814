"""The tensors of a model, and the part of each that this rank holds."""

import re
from typing import Any, NamedTuple

import torch

from .. import _frameworks, _native
from .._errors import UnsupportedError

EXTRA_STATE = "_extra_state"
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")

# For each dimension, the runs of positions that a rank holds, in the order in which it holds them.
Share = list[list[tuple[int, int]]]


class Slot(NamedTuple):
    """A parameter or a buffer. One that is tied has several names."""

    names: list[str]
    tensor: Any


def find(model: Any) -> list[Slot]:
    """The tensors of the model's state dict."""
    _refuse_unfillable(model)
    own = {_identity(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    slots: dict[object, Slot] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if name.rpartition(".")[2] == EXTRA_STATE:
            continue
        # FSDP2's hook has just put its shards in the place of gathered weights.
        if _identity(value) not in own:
            own |= {_identity(tensor): tensor for tensor in model.parameters()}
        tensor = own.get(_identity(value))
        if tensor is None or tensor.is_quantized or tensor.layout != torch.strided:
            raise UnsupportedError(f"{name} is no dense parameter or buffer of the model; use load and load_state_dict")
        slots.setdefault(_identity(value), Slot([], tensor)).names.append(name)
    return list(slots.values())


def _identity(tensor: Any) -> object:
    is_plain = (
        isinstance(tensor, torch.Tensor) and not is_distributed(tensor) and not torch.nn.parameter.is_lazy(tensor)
    )
    # Empty tensors all have one address.
    return _frameworks.view(tensor) if is_plain and tensor.numel() > 0 else id(tensor)


def _refuse_unfillable(model: Any) -> None:
    for module in model.modules():
        if any(kind.__name__ == "FullyShardedDataParallel" for kind in type(module).__mro__):
            raise UnsupportedError("the first FSDP keeps its weights in flat buffers; load before wrapping the model")
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise UnsupportedError("Accelerate keeps this model's weights outside it; load before offloading them")
    for name, parameter in model.named_parameters():
        if torch.nn.parameter.is_lazy(parameter):
            raise UnsupportedError(f"{name} has no shape yet; run the model once before loading")
        if hasattr(parameter, "ds_tensor"):
            raise UnsupportedError(f"ZeRO-3 has partitioned {name}; load before deepspeed.initialize")


def unwrapped(name: str) -> str:
    """`name` without what DDP, `torch.compile` and activation checkpointing put in."""
    return _WRAPPERS.sub("", name)


def outline(slots: list[Slot]) -> list[tuple[str, _native.Tensor]]:
    """The names and shapes, for the native module."""
    return [(name, _native.Tensor("uint8", list(slot.tensor.shape), None)) for slot in slots for name in slot.names]


def config_of(model: Any) -> str | None:
    """The `config.json` of the outermost transformers model in `model`."""
    for module in model.modules():
        config = vars(module).get("config")
        if getattr(config, "model_type", None) and hasattr(config, "to_json_string"):
            return str(config.to_json_string(use_diff=False))
    return None


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    """What this rank holds of `tensor`, in the same memory."""
    return (tensor.detach().to_local() if is_distributed(tensor) else tensor).detach()


def share_of(slot: Slot) -> Share:
    """Where this rank's elements lie in the whole tensor."""
    tensor = slot.tensor
    if not is_distributed(tensor):
        return [[(0, length)] for length in tensor.shape]
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        return [[(0, 0)] for _ in tensor.shape]
    # Each placement cuts what those before it have left, so the positions are cut just as the elements are.
    positions = [torch.arange(length, device="cpu") for length in tensor.shape]
    for axis, (placement, place) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
        if placement.is_partial():
            raise UnsupportedError(f"{slot.names[0]} is a partial sum over ranks")
        if not placement.is_replicate():
            groups = _chunks(positions[placement.dim], int(getattr(placement, "split_factor", 1)))
            positions[placement.dim] = torch.cat([_chunks(group, mesh.size(axis))[place] for group in groups])
    if [len(it) for it in positions] != list(local(tensor).shape):
        raise UnsupportedError(f"{slot.names[0]} is not cut as its placements {tensor.placements} say")
    return [_runs(it) for it in positions]


def _chunks(positions: Any, count: int) -> list[Any]:
    """`torch.chunk`, with empty chunks for the ranks that get nothing."""
    size = -(-len(positions) // count)
    return [positions[index * size : (index + 1) * size] for index in range(count)]


def _runs(positions: Any) -> list[tuple[int, int]]:
    if len(positions) == 0:
        return [(0, 0)]
    gaps = (positions.diff() != 1).nonzero().flatten() + 1
    return [(int(run[0]), int(run[-1]) + 1) for run in positions.tensor_split(gaps.tolist())]
