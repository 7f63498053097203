"""Helps torch's optimizers with handles: where their counters go, and which ops they choose."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.dispatch.activation import activated
from amonarch.handles import scope
from amonarch.handles.aliases import bytes_of
from amonarch.handles.handle import HANDLE_TYPES, Handle, place_of, ref_of, signature_of
from amonarch.torch_compat.dispatcher import Function
from amonarch.torch_compat.modules import OPTIMIZER_GROUPING, make_optimizer_state
from amonarch.torch_compat.patches import Patch

#: By device and dtype, the members of each list and their positions in it.
Groups = dict[tuple[object, ...], tuple[object, list[int]]]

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
def choose_lists_to_step() -> None:
    Patch.FOREACH.wrap(*OPTIMIZER_GROUPING, _group)
    Patch.FOREACH.wrap(sys.modules[torch.optim.Adam.__module__], "adam", _adam)


class _GroupKey(tuple[object, ...]):
    """A device and a dtype, which several groups may have."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def _group(
    group: Callable[..., Groups], lists: Sequence[Sequence[Any]], with_indices: bool = False
) -> Groups:
    """Torch steps all the parameters of one device and dtype with each op.

    But meshes share a device's name, and a GPU's kernel loses one of two writes to an element.
    """
    parameters = lists[0] if lists else ()
    if HANDLE_TYPES.isdisjoint(map(type, parameters)):
        return group(lists, with_indices)
    signatures = [signature_of(p) if type(p) in HANDLE_TYPES else None for p in parameters]
    turns, parts = _turns(parameters), defaultdict[tuple[int, object], list[int]](list)
    for at, signature in enumerate(signatures):
        if signature is None:
            parts[0, None].append(at)
        else:
            parts[turns[at] if signature.meta.device == "cuda" else 0, signature.place].append(at)
    if len(parts) == 1:
        return group(lists, with_indices)
    groups: Groups = {}
    for _, part in sorted(parts.items(), key=lambda item: item[0][0]):
        chosen = [[tensors[at] for at in part] if tensors else [] for tensors in lists]
        for key, (members, indices) in group(chosen, with_indices).items():
            groups[_GroupKey(key)] = members, [part[at] for at in indices]
    return groups


def _turns(parameters: Sequence[Any]) -> list[int]:
    """Those that may overlap get different numbers, which rise in the order of the list."""
    turns, by_memory = [0] * len(parameters), defaultdict[Hashable, list[int]](list)
    for at, parameter in enumerate(parameters):
        if type(parameter) in HANDLE_TYPES:
            by_memory[(ref := ref_of(parameter)).storage or ref].append(at)
    for sharing in by_memory.values():
        if len(sharing) == 1:
            continue
        spans = {at: bytes_of(ref_of(parameters[at])) for at in sharing}
        clusters, end = list[list[int]](), 0
        for at in sorted(sharing, key=lambda at: spans[at].start):
            if spans[at].start >= end:
                clusters.append([])
            clusters[-1].append(at)
            end = max(end, spans[at].stop)
        for cluster in clusters:
            for turn, at in enumerate(sorted(cluster)):
                turns[at] = turn
    return turns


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
        and not any(_turns(parameters))
        and sum(signature.meta.nbytes for signature in signatures) <= _SMALL_BYTES * len(parameters)
    )
