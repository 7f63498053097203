"""`copy_weights`: from one module's workers to another's."""

from __future__ import annotations

from typing import cast

import torch
from torch import nn

from amonarch.checkpoint import steps
from amonarch.checkpoint.leaves import check_storable, identity
from amonarch.checkpoint.pieces import storable
from amonarch.controller.future import Future, combine
from amonarch.errors import LocalTensor, UsageError, WrongMesh
from amonarch.handles import scope
from amonarch.handles.handle import Handle, place_of, spread_of
from amonarch.handles.issue import check_access
from amonarch.handles.mesh import place_on
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Split, Spread, is_own
from amonarch.models.slots import tensors_in_state, upload_parts
from amonarch.models.weights import refuse_misfit
from amonarch.movement.resharding import reshard
from amonarch.movement.sending import send


def copy_weights(source: nn.Module, target: nn.Module) -> Future[None]:
    """Copies the state dict of `source` over that of `target`, from worker to worker, one tensor at
    a time. Returns a future.

    The modules may be on any views of the same workers and on any streams, in any shardings and
    dtypes. The source may also be local. Later work on either module follows the copy, so the
    future need not be awaited.
    """
    steps.refuse_in_block("copy_weights()")
    for module in (source, target):
        if not isinstance(module, nn.Module):
            raise TypeError(f"copy_weights() takes two modules, not a {type(module).__name__}")
    with torch.no_grad():
        pairs = _pairs(tensors_in_state(source), tensors_in_state(target))
        for old, new in pairs:  # one at a time, so that little is in transit
            value = _brought(old.detach(), place_of(new), spread_of(new))
            with scope.changed(stream=place_of(new).stream_name):
                new.copy_(value)
    return steps.watch([new for _, new in pairs], None) if pairs else combine([], lambda _: None)


def _brought(tensor: torch.Tensor, place: Place, like: Spread) -> torch.Tensor:
    spread = tuple(r if isinstance(r, Split) else Copies.EQUAL for r in storable(like))
    if not isinstance(tensor, Handle):
        return upload_parts(place, tensor, spread)
    stream = place_of(tensor).stream_name
    with scope.changed(stream=stream):
        moved = cast(
            list[Handle], reshard([tensor], lambda _: spread, place_on(place.mesh, stream))
        )
    if stream != place.stream_name:
        moved = send(moved, place.layout, place, place.layout, [spread])
    return moved[0]


def _pairs(
    source: dict[str, torch.Tensor], target: dict[str, torch.Tensor]
) -> list[tuple[torch.Tensor, Handle]]:
    """Checks everything before anything is copied."""
    shared = [(key, source[key].shape, target[key].shape) for key in target if key in source]
    refuse_misfit(
        "the weights of the source",
        missing=[key for key in target if key not in source],
        extra=[key for key in source if key not in target],
        misshapen=[(key, given, own) for key, given, own in shared if given != own],
        remedy="Give copy_weights() two modules with the same state dict",
    )
    first_keys: dict[object, str] = {}
    pairs = []
    for key, new in target.items():
        check_storable(old := source[key], f"the source's {key}")
        if not isinstance(new, Handle):
            raise LocalTensor(
                f"the target's {key} is local; parallelize() the target, or fetch() the source"
            )
        check_access([new], [f"the target's {key}"], [0])
        if isinstance(old, Handle):
            check_access([old], [f"the source's {key}"])
            if place_of(old).world is not place_of(new).world:
                raise WrongMesh(
                    "copy_weights() was given modules on meshes that were started separately; "
                    "save() one, and load() it into the other"
                )
            if any(map(is_own, spread_of(old))):
                raise UsageError(
                    f"each rank has its own {key} in the source; make one value of it with "
                    "assemble(), or with reduce_()"
                )
        if (first := first_keys.setdefault(identity(new), key)) == key:
            pairs.append((old, new))
        elif identity(source[first]) != identity(old):
            raise UsageError(
                f"the target ties {key} to {first}, and the source does not; untie them"
            )
    return pairs
