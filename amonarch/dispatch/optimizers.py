"""Helps torch's optimizers with handles: where their counters go, and which ops they choose."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.dispatch.activation import activated
from amonarch.handles import scope
from amonarch.handles.handle import HANDLE_TYPES, Handle, place_of, ref_of, signature_of
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.modules import make_optimizer_state
from amonarch.torch_compat.patches import Patch

_MANY_PARAMETERS = 32
#: Up to this mean size, issuing an op takes longer than running it.
_SMALL_BYTES = 64 << 10


@Patch.FUSED_COUNTERS.once
def keep_counters_on_mesh() -> None:
    register_optimizer_step_pre_hook(_make_state_on_mesh)


def _make_state_on_mesh(optimizer: Optimizer, *_: object) -> None:
    """A fused optimizer counts its steps on the GPU: outside `activate()`, on the controller's."""
    for group in optimizer.param_groups:
        if not (group.get("fused") or group.get("capturable")):
            continue
        for parameter in group["params"]:
            new = isinstance(parameter, Handle) and not optimizer.state.get(parameter)
            if new and parameter.is_cuda and parameter.grad is not None:
                with activated(place_of(parameter).mesh), torch.no_grad():
                    make_optimizer_state(optimizer, {**group, "params": [parameter]})


@Patch.FOREACH.once
def step_small_parameters_together() -> None:
    Patch.FOREACH.wrap(sys.modules[torch.optim.Adam.__module__], "adam", _adam)


def _adam(adam: Function, *lists: Any, **options: Any) -> object:
    """On a CPU, torch issues nine ops for each parameter, where on a GPU it does for all at once.

    The values are the same either way. The second needs memory for one more copy of them all.
    """
    is_default = options.get("foreach") is None and options.get("fused") is None
    if is_default and len(lists) == 6 and _are_many_and_small(*lists):
        has_tensors = any(isinstance(value, torch.Tensor) for value in options.values())
        if not (has_tensors or options.get("differentiable") or options.get("capturable")):
            options["foreach"] = True
    return adam(*lists, **options)


def _are_many_and_small(parameters: Sequence[Any], *others: Sequence[Any]) -> bool:
    """And whether one op can take them all, with their gradients, state and counters."""
    if len(parameters) < _MANY_PARAMETERS:
        return False
    alike, counters = [tensors for tensors in others[:-1] if tensors], others[-1]
    if not all(HANDLE_TYPES.issuperset(map(type, x)) for x in (parameters, *alike)):
        return False
    signatures, place = [*map(signature_of, parameters)], place_of(parameters[0])
    counted_at = {place_of(c) if type(c) in HANDLE_TYPES else None for c in counters}
    return (
        scope.current().direct == place.stream_name
        and scope.active_mesh() in (None, place.mesh)
        and counted_at in ({place}, {None})
        and all(s.place is place and s.meta.device == "cpu" and not s.sharded for s in signatures)
        # In half precision, the CPU's `_foreach_mul_` rounds its number first, and `mul_` does not.
        and all(signature.meta.dtype.itemsize >= 4 for signature in signatures)
        and all([*map(signature_of, tensors)] == signatures for tensors in alike)
        and len({*map(ref_of, parameters)}) == len(parameters)
        and sum(signature.meta.nbytes for signature in signatures) <= _SMALL_BYTES * len(parameters)
    )
