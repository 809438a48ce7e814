"""Filling a live torch model. Only `load_into` imports this, since it needs torch.

`slots` finds the model's tensors, `matching` pairs them with the save's, `meta` gives memory to those that have none,
and `filling` moves the bytes. Nothing is changed until the first two, and the planning of `meta`, have passed.
"""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _native
from .._options import Path, calling
from . import filling, matching, meta, slots
from .matching import Matched


def load_into(model: Any, src: Path, is_strict: bool, device: Any, options: Mapping[str, Any]) -> Matched:
    device = None if device is None else torch.device(device)
    held = slots.find(model)
    with calling(options) as call:
        opened = _native.Checkpoint.for_model(call, src, slots.outline(held), slots.config_of(model))
    matched = matching.match(model, held, opened, is_strict=is_strict)
    buffers = meta.compute_buffers(model)

    with torch.no_grad():
        meta.materialize(model, [slot.tensor for slot, _ in matched.pairs], buffers, device)
        filling.fill(matched.pairs, options.get("progress"))
    for module, state in matched.extra_states:
        module.set_extra_state(state)
    return matched
