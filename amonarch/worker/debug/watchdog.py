"""What each stream is doing, and for how long. It is read from outside, at no cost to a stream."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from amonarch.protocol.debugging import Activity, Stalled
from amonarch.protocol.geometry import receivers_of, sender_of
from amonarch.worker.comms import transfers
from amonarch.worker.comms.groups import Group
from amonarch.worker.debug.frames import OUR_FILES, called_by, is_library, nearest_of_ours, outwards
from amonarch.worker.debug.load import meter
from amonarch.worker.nccl import transfers as device_transfers
from amonarch.worker.nccl.communicators import Communicator

if TYPE_CHECKING:
    from amonarch.worker.stream import StreamServer

_COLLECTIVES = tuple(
    os.path.join(OUR_FILES, "worker", name) for name in ("comms", "hosted", "nccl", "shared_memory")
)
_SENDS = {transfers.send.__code__, device_transfers.send.__code__}
_RECEIVES = {transfers.receive.__code__, device_transfers.receive.__code__}
_DEEPEST_STACK = 40


class _Sighting:
    def __init__(self, position: tuple[int, ...]) -> None:
        self.position = position
        self.since = self.reported = time.monotonic()


class Watchdog:
    def __init__(self, stall_after: float) -> None:
        self._stall_after = stall_after
        self._sightings: dict[str, _Sighting] = {}

    def check(self, name: str, stream: StreamServer) -> Stalled | None:
        sighting, now = self._sight(name, stream), time.monotonic()
        if sighting is None or now - sighting.reported < self._stall_after:
            return None
        sighting.reported = now
        return Stalled(name, _ident(stream), self._stall_after)

    def activity(self, name: str, stream: StreamServer) -> Activity | None:
        context, sighting = stream.context, self._sight(name, stream)
        if sighting is None:
            return None
        frame = sys._current_frames().get(stream.work.thread.ident or 0)
        group: Group | None = _group_in_use(frame)
        waits_for: list[tuple[int, str | None]] = [
            (rank, name)
            for hosted in list(context.hosted_groups.values())
            if hosted.in_call
            for rank in hosted.members
        ]
        waits_for += context.shared.communicators.awaited_by(name)
        if route := _local(frame, _RECEIVES, "route"):
            if context.rank in route.target.ranks:
                sender = sender_of(route.source, route.target, context.rank)
                waits_for.append((sender, route.source_stream))
        elif route := _local(frame, _SENDS, "route"):
            receivers = receivers_of(route.source, route.target, context.rank)
            waits_for += [(rank, route.target_stream) for rank in receivers]
        elif group is not None:
            waits_for += [(rank, name) for rank in group.members]
        if context.running is None and group is None and _is_waiting(frame):
            waits_for.append((context.rank, None))  # for a borrow, a pipe or its turn
        if context.runner.entry is not None:
            waits_for += [(context.rank, thread) for thread in context.runner.paused_threads]
        return Activity(
            stream=name,
            ident=_ident(stream),
            step=context.step,
            name=stream.running() or "work on the device",
            seconds=time.monotonic() - sighting.since,
            origin=context.origin,
            stack=_stack(context.runner.entry, frame),
            waits_for=tuple(dict.fromkeys(waits_for)),
            in_collective=group is not None or route is not None,
        )

    def _sight(self, name: str, stream: StreamServer) -> _Sighting | None:
        context = stream.context
        if stream.running() is None and stream.first_uncompleted_ident >= context.ident:
            self._sightings.pop(name, None)
            return None
        position = (context.ident, context.step, stream.first_uncompleted_ident)
        sighting = self._sightings.get(name)
        if sighting is None or sighting.position != position:
            sighting = self._sightings[name] = _Sighting(position)
        return sighting


def place_of_work(streams: Iterable[StreamServer]) -> tuple[tuple[object, ...], int | None]:
    """The user's line that the worker is in, if it knows one; and its present or last command."""
    working = meter.working()

    def urgency(stream: StreamServer) -> tuple[bool, bool, int]:
        return (
            stream.work.thread.ident in working,
            bool(stream.running()),
            stream.context.ident,
        )

    if (stream := max(streams, key=urgency, default=None)) is None:
        return (), None
    context = stream.context
    if not stream.running():
        return (), context.ident - 1
    if (entry := context.runner.entry) is not None:
        frames = called_by(entry, sys._current_frames().get(stream.work.thread.ident or 0))
        for frame in frames:
            if not is_library(frame):
                return (frame.f_code.co_filename, frame.f_lineno), context.ident
    return context.origin, context.ident


def _ident(stream: StreamServer) -> int:
    return stream.context.ident if stream.running() else stream.first_uncompleted_ident


def _local(frame: FrameType | None, functions: set[CodeType], name: str) -> Any:
    """A variable of the innermost of these functions on the stack."""
    found = (each.f_locals.get(name) for each in outwards(frame) if each.f_code in functions)
    return next(found, None)


def _group_in_use(frame: FrameType | None) -> Group | None:
    """The one that the stream is waiting for, on sockets, on shared memory or to connect NCCL."""
    for each in outwards(frame):
        if each.f_code.co_filename.startswith(_COLLECTIVES):
            for name in ("self", "group"):
                if isinstance(found := each.f_locals.get(name), Group):
                    return found
                if isinstance(found, Communicator):
                    return found.group
    return None


def _is_waiting(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code is threading.Condition.wait.__code__


def _stack(entry: FrameType | None, frame: FrameType | None) -> str:
    """The user's frames: of a function, or else of an import or a custom op."""
    frames = called_by(entry or (frame and nearest_of_ours(frame)), frame)
    if entry is None and all(map(is_library, frames)):
        frames = []
    frames = frames[:_DEEPEST_STACK]
    lines = ((each, each.f_lineno or each.f_code.co_firstlineno) for each in reversed(frames))
    return "".join(traceback.StackSummary.extract(lines).format())
