"""Moves the save's bytes into the model's tensors."""

import types
from typing import Any

import numpy
import torch

from .. import _checkpoint, _native
from .._options import Call, Progress
from . import slots
from .slots import Slot

# Tensors that cannot be read in place pass through main memory: this many bytes at a time, or one larger tensor.
_BATCH_BYTES = 32 << 20

# A tensor of the save, and the rank's tensor that gets its values.
_Move = tuple[_native.Tensor, Any]


def fill(pairs: list[tuple[Slot, _native.Tensor]], progress: Progress | None) -> None:
    moves = [(saved, slots.local(slot.tensor)) for slot, saved in pairs if saved.nbytes > 0]
    in_place, staged = _by_route(moves)
    report, total = progress or (lambda *_: None), sum(saved.nbytes for saved, _ in moves)

    # One call, so that the threads share the work and a checksum over many tensors is checked.
    arrays = [(saved, _memory_of(target)) for saved, target in in_place]
    done = sum(saved.nbytes for saved, _ in in_place)
    _native.read_into(Call(progress=lambda now, _: report(min(now, done), total)), arrays)
    for slot, _ in pairs:
        if not slot.tensor.is_inference():
            # Or autograd would not notice that a graph's weights have changed.
            torch.autograd.graph.increment_version(slot.tensor)

    for batch in _batches(staged):
        report(done, total)
        _copy(batch)
        done += sum(saved.nbytes for saved, _ in batch)
    report(done, total)


def _by_route(moves: list[_Move]) -> tuple[list[_Move], list[_Move]]:
    """Those that can be read straight into the model's memory, and the others."""
    plain: list[_Move] = []
    staged: list[_Move] = []
    for move in moves:
        (plain if _is_plain(*move) else staged).append(move)
    in_place, end = [], 0
    for saved, target in sorted(plain, key=lambda move: int(move[1].data_ptr())):
        # One weight may be a slice of another, and two threads must not write one byte.
        if target.data_ptr() < end:
            staged.append((saved, target))
        else:
            in_place.append((saved, target))
            end = target.data_ptr() + saved.nbytes
    # Back in the model's order, which is mostly that of the files.
    order = {id(target): place for place, (_, target) in enumerate(moves)}
    return sorted(in_place, key=lambda move: order[id(move[1])]), staged


def _is_plain(saved: _native.Tensor, target: Any) -> bool:
    """Whether `target` is a run of main memory that is to hold just the bytes of `saved`."""
    is_dense = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
    has_no_flags = not (target.is_conj() or target.is_neg())
    return is_dense and has_no_flags and target.data_ptr() != 0 and str(target.dtype) == f"torch.{saved.dtype}"


def _memory_of(tensor: Any) -> Any:
    """A numpy array over the bytes of `tensor`. `Tensor.numpy` would forbid resizing its storage ever after."""
    interface = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": (tensor.data_ptr(), False)}
    return numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def _batches(moves: list[_Move]) -> list[list[_Move]]:
    batches: list[list[_Move]] = []
    size = 0
    for move in moves:
        size += move[0].nbytes
        if not batches or size > _BATCH_BYTES:
            batches.append([])
            size = move[0].nbytes
        batches[-1].append(move)
    return batches


def _copy(batch: list[_Move]) -> None:
    values = _checkpoint.read_all([(saved, "torch") for saved, _ in batch])
    for (_, target), value in zip(batch, values, strict=True):
        with torch.inference_mode(target.is_inference()):
            target.copy_(value)
