"""Chaining steps across workers, with no help from the controller once they are issued.

A step's result is a small tensor, its token. A step that takes a token runs after the step that
made it, and is skipped if that failed. So the order holds through `close()`, awaited or not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from amonarch.api.mesh import facade_of
from amonarch.api.stream import Stream
from amonarch.controller.future import Future
from amonarch.errors import UsageError
from amonarch.functions.calls import Invocation, pickled
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, place_of, ref_of
from amonarch.handles.issue import submit
from amonarch.handles.mesh import Mesh, place_on
from amonarch.handles.place import Place
from amonarch.handles.refs import Ref
from amonarch.movement.collectives import reduce
from amonarch.movement.transfers import move
from amonarch.protocol.commands import Fetch, Output, Promise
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
    place: Place, step: Callable[..., list[torch.Tensor]], results: Sequence[Meta], *args: object
) -> list[Handle]:
    """Calls `step`, which returns a list of tensors, on every rank of `place`."""
    name = f"checkpoint {step.__name__.strip('_')}"
    arguments, handles = pickled(name, (args, {}))
    function, names = pickled(name, step)[0], ["a tensor"] * len(handles)
    # If it drew a seed, a run that saves would part ways with one that does not.
    call = Invocation(
        place, name, function, arguments, handles, names, is_users=False, random=False
    )
    skeleton, _ = lift([_PromisedTensor() for _ in results], (_PromisedTensor,))
    made: list[Handle] = call.promised(Promise(skeleton, tuple(map(Output, results))))
    return made


def position(place: Place) -> Handle:
    """Each rank's place in the order of its mesh."""
    with Stream(place.stream_name).activate(), facade_of(place.mesh).activate() as mesh:
        return mesh.rank()


def hand_over(handles: Sequence[Handle], place: Place) -> Sequence[Handle]:
    """Copies to another stream of the same ranks. The stream that they leave does not wait."""
    return move(handles, place.layout, place, place.layout)


def gather(token: Handle, leader: Place) -> Handle:
    """Every rank's token, stacked, on the one rank of `leader`."""
    row = background(place_of(token).mesh)
    stacked = _stack(token if place_of(token) is row else hand_over([token], row)[0])
    gathered: Handle = move([stacked], first_of(row.mesh).layout, leader, leader.layout)[0]
    return gathered


def spread(token: Handle, place: Place) -> Handle:
    """A token on every rank of `place` that follows the leader's `token`."""
    row = background(place.mesh)
    # By way of one rank, so that the leader needs no link of its own to each of the others.
    stacked = _stack(move([token], place_of(token).layout, row, first_of(row.mesh).layout)[0])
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
