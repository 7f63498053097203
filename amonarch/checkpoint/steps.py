"""Chaining steps across workers, with no help from the controller once they are issued.

A step's result is a small tensor, its token. A step that takes a token runs after the step that
made it, and is skipped if that failed. So the order holds through `close()`, awaited or not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch

from amonarch.api.stream import Stream
from amonarch.checkpoint.pieces import Partition, storable
from amonarch.controller.future import Future
from amonarch.errors import UsageError
from amonarch.functions.calls import Invocation
from amonarch.functions.packing import pickled
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, place_of, ref_of, spread_of, wrap
from amonarch.handles.issue import submit
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.movement.collectives import reduce
from amonarch.movement.parts import coordinate, part_of
from amonarch.movement.redistribution import redistribute
from amonarch.movement.sending import send
from amonarch.protocol.commands import Fetch, Output, Promise
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.shipping.objects import lift

T = TypeVar("T")

STREAM = "amonarch.checkpoint"
TOKEN = Meta.contiguous((1,), torch.uint8, "cpu")


class _PromisedTensor:
    """Stands for a tensor in a promise."""


def new_token() -> torch.Tensor:
    return TOKEN.empty().zero_()


def refuse_in_block(what: str) -> None:
    if (capture := open_capture()) is not None:
        raise UsageError(f"{what} cannot be part of {capture.name}; call it after that has ended")


def background(mesh: Mesh) -> Place:
    """The mesh's ranks in one row, on the stream that checkpoints have to themselves."""
    return place_on(mesh.flatten("rank"), STREAM)


def first_of(mesh: Mesh) -> Place:
    return place_on(background(mesh).mesh.slice(rank=0), STREAM)


def run(
    place: Place,
    step: Callable[..., list[torch.Tensor]],
    results: Sequence[Meta | Signature],
    *args: object,
) -> list[Handle]:
    """Calls `step`, which returns a list of tensors, on every rank of `place`."""
    name = f"checkpoint {step.__name__.strip('_')}"
    arguments, handles = pickled(name, (args, {}))
    function, names = pickled(name, step)[0], ["a tensor"] * len(handles)
    # If it drew a seed, a run that saves would part ways with one that does not.
    call = Invocation(
        place, name, function, arguments, handles, names, is_users=False, random=False
    )
    signatures = [r if isinstance(r, Signature) else place.signature(r) for r in results]
    skeleton, _ = lift([_PromisedTensor() for _ in results], (_PromisedTensor,))
    promise = Promise(skeleton, tuple(Output(s.meta) for s in signatures))
    refs = list(map(ref_of, call.promised(promise)))
    for ref, signature in zip(refs, signatures, strict=True):
        ref.signature = signature  # nothing else has seen the ref yet
    return list(map(wrap, refs))


def signature_of(place: Place, tiling: Partition, dtype: torch.dtype, device: str) -> Signature:
    part, whole = (Meta.contiguous(s, dtype, device) for s in (tiling.part_shape, tiling.shape))
    return place.signature(part, tiling.spread, whole)


def snapshot(handles: Sequence[Handle]) -> list[Handle]:
    """Copies of the `storable` parts of one mesh's tensors, on its background stream.

    They are in host memory, since a device may have no room to hold its state twice.
    """
    by_place: dict[Place, list[int]] = {}
    for at, handle in enumerate(handles):
        by_place.setdefault(place_of(handle), []).append(at)
    copies: dict[int, Handle] = {}
    for place, positions in by_place.items():
        some = [handles[at] for at in positions]
        with scope.changed(stream=place.stream_name):
            some = redistribute(some, [storable(spread_of(handle)) for handle in some])
            on_host = [h if h.is_cpu else cast(Handle, part_of(h).cpu()) for h in some]
        copies.update(zip(positions, hand_over(on_host, background(place.mesh)), strict=True))
    return [copies[at] for at in range(len(handles))]


def position(place: Place) -> Handle:
    """Each rank's place in the order of its mesh."""
    return coordinate(place, place.layout, place.layout.names)


def hand_over(handles: Sequence[Handle], place: Place) -> Sequence[Handle]:
    """Copies to another stream of the same ranks. The stream that they leave does not wait."""
    return _move(handles, place.layout, place, place.layout)


def _move(handles: Sequence[Handle], source: Layout, place: Place, target: Layout) -> list[Handle]:
    """What arrives are plain handles of the parts."""
    return send(handles, source, place, target, [place.unknown] * len(handles))


def gather(token: Handle, leader: Place) -> Handle:
    """Every rank's token, stacked, on the one rank of `leader`."""
    row = background(place_of(token).mesh)
    stacked = _stack(token if place_of(token) is row else hand_over([token], row)[0])
    return _move([stacked], first_of(row.mesh).layout, leader, leader.layout)[0]


def spread(token: Handle, place: Place) -> Handle:
    """A token on every rank of `place` that follows the leader's `token`."""
    row = background(place.mesh)
    # By way of one rank, so that the leader needs no link of its own to each of the others.
    stacked = _stack(_move([token], place_of(token).layout, row, first_of(row.mesh).layout)[0])
    return stacked if place is row else hand_over([stacked], place)[0]


def _stack(token: Handle) -> Handle:
    with Stream(place_of(token).stream_name).activate():
        return reduce(token, "rank", "stack")


def watch(handles: Sequence[Handle], result: T) -> Future[T]:
    """Like `ready`, but the future keeps none of the handles alive."""
    groups: dict[Place, list[Ref]] = {}
    for handle in handles:
        groups.setdefault(place_of(handle), []).append(ref_of(handle))
    fetches = [
        Step(place.lane, Fetch(tuple(ref.id for ref in refs), ()), refs)
        for place, refs in groups.items()
    ]
    controller = place_of(handles[0]).controller
    future = controller.future(lambda _: result)
    submit(controller, fetches, future)
    return future
