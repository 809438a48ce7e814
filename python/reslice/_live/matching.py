"""Pairs the model's tensors with the save's, and names all that do not fit. Nothing here changes the model."""

import re
from typing import Any, NamedTuple

import numpy
import torch

from .. import _native
from .._errors import MismatchError
from .._options import Call, logger
from . import extra_state, slots
from .slots import Slot, unwrapped

# Two copies of a tied weight are compared this many bytes at a time.
_COMPARED_BYTES = 8 << 20
_NAMES_SHOWN = 20


class Matched(NamedTuple):
    path: str
    step: int | None
    # Each tensor of the model, and this rank's elements of it in the save.
    pairs: list[tuple[Slot, _native.Tensor]]
    extra_states: list[tuple[Any, Any]]
    missing: list[str]
    unexpected: list[str]


def match(model: Any, held: list[Slot], opened: _native.Checkpoint, *, is_strict: bool) -> Matched:
    saved = _with_adapter_name(model, held, dict(opened.tensors()))
    pairs, missing, misshapen, quantized, untied = [], [], [], [], []
    for slot in held:
        copies = {name: saved.pop(name) for name in slot.names if name in saved}
        if not copies:
            missing += slot.names
            continue
        for copy in copies.values():
            copy.check()
        shape = list(slot.tensor.shape)
        if odd := [
            f"{name}: {it.shape} in the save, {shape} in the model" for name, it in copies.items() if it.shape != shape
        ]:
            misshapen += odd
            continue
        name, first = next(iter(copies.items()))
        if _needs_scales(first, slot.tensor):
            quantized.append(f"{name}: {first.dtype} in the save, {_dtype(slot.tensor)} in the model")
            continue
        share = slots.share_of(slot)
        distinct = {copy.identity: copy for copy in copies.values()}
        own, *others = (_cut(copy, share).cast_floats(_dtype(slot.tensor)) for copy in distinct.values())
        if not all(_are_equal(own, other) for other in others):
            untied.append(" and ".join(copies))
        pairs.append((slot, own))
    extra_states = extra_state.take(model, saved, opened.path)
    unexpected = _unexpected(model, list(saved))

    lacks = _listed("missing from the save", missing) + _listed("not in the model", unexpected)
    faults = _listed("of another shape", misshapen) + _listed("quantized on one side only", quantized)
    faults += _listed("tied in the model, but with different values in the save", untied)
    if faults or (lacks and is_strict) or (held and not pairs):
        advice = ""
        if not faults:
            advice = _advice(bool(pairs), bool(missing and unexpected))
        raise MismatchError(f"{opened.path} does not fit the model, which is unchanged:{faults}{lacks}{advice}")
    if lacks:
        logger.warning("%s fits only a part of the model:%s", opened.path, lacks)
    return Matched(opened.path, opened.step, pairs, extra_states, missing, unexpected)


def _with_adapter_name(model: Any, held: list[Slot], saved: dict[str, _native.Tensor]) -> dict[str, _native.Tensor]:
    """peft saves an adapter without its name, so such tensors are given that of the model's active one."""
    adapter = getattr(model, "active_adapter", None)
    if not isinstance(adapter, str) or not any(
        name.endswith((".lora_A.weight", ".lora_embedding_A")) for name in saved
    ):
        return saved
    # As `get_peft_model_state_dict` in `utils/save_and_load.py`, peft 0.22.
    name_of_adapter = re.escape(adapter)
    spellings = {
        rf"\.lora_magnitude_vector\.{name_of_adapter}\.weight$": ".lora_magnitude_vector",
        rf"(\.lora_\w+|\.trainable_tokens_delta)\.{name_of_adapter}(?=\.|$)": r"\1",
        rf"\.modules_to_save\.{name_of_adapter}(?=\.)": "",
    }
    live_names = {}
    for name in (name for slot in held for name in slot.names if name not in saved):
        for pattern, short in spellings.items():
            if re.search(pattern, name):
                live_names[re.sub(pattern, short, name)] = name
    return {live_names.get(name, name): tensor for name, tensor in saved.items()}


def _advice(has_pairs: bool, has_both_kinds: bool) -> str:
    if not has_pairs:
        return "\nno name fits; see `strip_prefix` and `rename`"
    if has_both_kinds:
        return "\nif these are the same tensors under other names, use `rename`; strict=False loads the rest"
    return "\nstrict=False loads the rest"


def _listed(kind: str, lines: list[str]) -> str:
    if not lines:
        return ""
    more = [f"and {len(lines) - _NAMES_SHOWN} more"] if len(lines) > _NAMES_SHOWN else []
    return "\n    ".join([f"\n  {len(lines)} {kind}:", *lines[:_NAMES_SHOWN], *more])


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _needs_scales(saved: _native.Tensor, tensor: Any) -> bool:
    """Whether a plain cast of this weight would give numbers that mean nothing."""
    dtypes = {saved.dtype, _dtype(tensor)}
    is_narrow = any(dtype.startswith(("float8", "float4", "int8", "uint8", "int4")) for dtype in dtypes)
    return is_narrow and len(dtypes) > 1 and isinstance(tensor, torch.nn.Parameter)


def _cut(tensor: _native.Tensor, share: slots.Share) -> _native.Tensor:
    for dim, runs in enumerate(share):
        if runs != [(0, tensor.shape[dim])]:
            tensor = tensor.take(dim, runs)
    return tensor


def _are_equal(a: _native.Tensor, b: _native.Tensor) -> bool:
    if a.dtype != b.dtype:
        return False
    pieces = [[a, b]]
    if a.nbytes > _COMPARED_BYTES:
        rows = a.shape[0]
        step = max(1, rows * _COMPARED_BYTES // a.nbytes)
        pieces = [[it.take(0, [(row, min(row + step, rows))]) for it in (a, b)] for row in range(0, rows, step)]
    return all(numpy.array_equal(*_native.read(Call(), piece)) for piece in pieces)


def _unexpected(model: Any, names: list[str]) -> list[str]:
    """Those of the save's other `names` that are not just what an older release of the model used to save."""
    buffers = {unwrapped(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    patterns = {
        it for module in model.modules() for it in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    # As `modeling_utils.py` of transformers 5.27, which has one such buffer where there was one in each layer.
    if any(name.endswith("rotary_emb.inv_freq") for name in buffers):
        patterns.add(r"rotary_emb\.inv_freq$")
    others = (name for name in names if unwrapped(name) not in buffers)
    return [name for name in others if not any(re.search(pattern, name) for pattern in patterns)]
