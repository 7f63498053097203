"""How the members of a communicator decide doubts, on a thread that no stream waits for.

An aborted kernel looks finished, and may have sent garbage to a peer whose own kernel was not
aborted. So a launch is good only when every member has seen its kernel end with no abort, and has
said that its inputs were good. Members say so over gloo, for as many launches as they have ready.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from amonarch.protocol.replies import Failure
from amonarch.worker.comms.groups import Group
from amonarch.worker.devices import Device, DeviceEvent
from amonarch.worker.doubts import Doubt, Doubts, DoubtSet
from amonarch.worker.threads import Job, start_vital

#: Makes a failure of the command that it was made in, on any thread.
Blame = Callable[[BaseException], Failure]
#: What is known of an input when it is launched.
Standing = tuple[Failure | None, DoubtSet]

# More than a device queues, so it holds a stream back only when gloo is the slower one.
_MOST_OPEN = 2048
_IDLE_SECONDS = 5.0


class Launch(NamedTuple):
    """Every member has as many `inputs`, and `doubts` are about the results at those positions.

    They follow the inputs of member `sender` alone, if that is set. `ended` is called once the
    device has done with the launch. `graph` is the `Context.graph` that made it.
    """

    event: DeviceEvent
    inputs: Sequence[Standing]
    doubts: Sequence[Doubt]
    blame: Blame
    sender: int | None = None
    ended: Job | None = None
    graph: int | None = None


class Verdicts:
    """`give_up` ends the group for an error, and returns why."""

    def __init__(
        self,
        group: Group,
        device: Device,
        doubts: Doubts,
        give_up: Callable[[Exception, Blame], Failure],
    ) -> None:
        self._group, self._device, self._doubts, self._give_up = group, device, doubts, give_up
        self._open: deque[Launch] = deque()
        self._changed = threading.Condition()
        self._has_thread = False
        self._when_empty: list[Job] = []

    def expect(self, launch: Launch) -> None:
        """In the order of launches. If it raises, the launch was not taken."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._open) < _MOST_OPEN or self._is_at(launch.graph)
            )
            if not self._has_thread:
                start_vital(self._serve, "amonarch-verdicts")
                self._has_thread = True
            self._open.append(launch)
            self._changed.notify_all()

    def oldest(self) -> Launch | None:
        with self._changed:
            return self._open[0] if self._open else None

    def awaited(self) -> Launch | None:
        """The oldest that a stream waits for. One that only sends has no results to doubt."""
        with self._changed:
            return next((launch for launch in self._open if launch.doubts), None)

    def drain(self, graph: int | None = None) -> None:
        """Waits for the verdicts, up to the first launch of `graph`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._open or self._is_at(graph))

    def _is_at(self, graph: int | None) -> bool:
        return graph is not None and self._open[0].graph == graph

    def close(self, then: Job) -> None:
        """Calls `then` once no launch is open."""
        with self._changed:
            self._when_empty.append(then)
            self._changed.notify_all()
            if self._has_thread:
                return
            self._when_empty.pop()
        then()

    def _serve(self) -> None:
        self._device.join()
        #: For the first of the open launches, which have ended here, the failures of their inputs.
        ready: list[list[Failure | None]] = []
        while self._has_work():
            self._round(ready)

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._open or self._when_empty, _IDLE_SECONDS)
            if self._open:
                return True
            self._has_thread, jobs, self._when_empty = False, self._when_empty, []
        for then in jobs:
            then()
        return False

    def _round(self, ready: list[list[Failure | None]]) -> None:
        with self._changed:
            launches = list(self._open)
        try:
            for launch in launches[len(ready) :]:
                if ready and not self._has_ended(launch):
                    break
                self._conclude(launch, ready)
            outcomes = self._agree(launches, ready)
        except Exception as error:
            failure = self._give_up(error, launches[0].blame)
            outcomes = [
                [own if own and launches[0].sender is None else failure for own in ready[0]]
            ]
        for launch, failures in zip(launches, outcomes, strict=False):
            self._doubts.decide(launch.doubts, failures)
        del ready[: len(outcomes)]
        with self._changed:
            for _ in outcomes:
                self._open.popleft()
            self._changed.notify_all()

    def _has_ended(self, launch: Launch) -> bool:
        upstream = {doubts for _, doubts in launch.inputs}
        return self._device.has_fired(launch.event) and all(map(self._doubts.are_decided, upstream))

    def _conclude(self, launch: Launch, ready: list[list[Failure | None]]) -> None:
        upstream = {doubts: self._doubts.settle(doubts) for doubts in {d for _, d in launch.inputs}}
        ready.append([earliest(known, upstream[doubts]) for known, doubts in launch.inputs])
        try:
            self._device.finish(launch.event)
        finally:
            if launch.ended is not None:
                launch.ended()

    def _agree(
        self, launches: Sequence[Launch], ready: Sequence[Sequence[Failure | None]]
    ) -> list[list[Failure | None]]:
        """The outcomes of the launches that are ready on every member."""
        group = self._group
        group.check()  # after the events, since an abort is noted before it ends a kernel
        ours = torch.tensor([len(ready), any(map(any, ready))], device="cpu")
        counts, failed = zip(*group.gather(ours).tolist(), strict=True)
        count = min(counts)
        if not any(failed):
            return [[] for _ in range(count)]
        said = group.gather_failures([*itertools.chain(*ready[:count])])
        positions = zip(*said, strict=True)
        return [
            [
                earliest(*causes) if launch.sender is None else causes[launch.sender]
                for causes in itertools.islice(positions, len(launch.inputs))
            ]
            for launch in launches[:count]
        ]


def earliest(*failures: Failure | None) -> Failure | None:
    return min(filter(None, failures), default=None)
