"""A backend whose commands go into a record, with no outbox, window or work for each rank."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import anyio.lowlevel

from amonarch.api.mesh import DeviceMesh
from amonarch.api.worlds import whole_mesh
from amonarch.controller.backend import Backend, Spectator, TraceEvent
from amonarch.controller.future import Future, combine, settle
from amonarch.controller.interrupts import Uninterrupted
from amonarch.controller.ledger import Answers
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, caller, origin_of
from amonarch.errors import AmonarchError, NoValues
from amonarch.fake_cuda.support import stand_ins_for
from amonarch.functions.rehearsal import Audience
from amonarch.handles.mesh import world_of
from amonarch.protocol.commands import AnyCommand, Fetch
from amonarch.protocol.debugging import AskActivity, StartTrace
from amonarch.protocol.geometry import Layout
from amonarch.protocol.messages import AskStatus, Message
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.record import Record, Tables
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.model.work import Awaiting
from amonarch.simulator.recording.answers import Placeholder, Sent, answer_fetch, statuses
from amonarch.simulator.recording.handlers import execute
from amonarch.simulator.recording.machine import Issued, Machine
from amonarch.simulator.recording.ordering import AWAITS, Ordering
from amonarch.simulator.recording.replays import one_by_one
from amonarch.simulator.reports import perfetto
from amonarch.simulator.reports.outcome import Outcome
from amonarch.torch_compat.tasks import modes_kept

T = TypeVar("T")

#: The task that answers a fetch, and its answer.
Fetched = tuple[int, Sent] | AmonarchError

_BATCH = 512
_CLOSED = "the simulated mesh was closed; make a new Simulator. Its report() still works"


class _Answered(Future[T]):
    """It is settled at once, but yields all the same, or a loop of awaits would starve others."""

    def __await__(self) -> Generator[object, None, T]:
        with modes_kept():
            yield from anyio.lowlevel.checkpoint().__await__()
        return (yield from super().__await__())


def _answered(result: Callable[[], T]) -> Future[T]:
    future = _Answered(lambda _: result())
    settle(future, None)
    return future


class SimulatedController(Backend):
    def __init__(
        self, layout: Layout, device: str, hardware: HardwareSpec, placeholder: Placeholder
    ) -> None:
        super().__init__(layout)
        self.machine = Machine(Tables(), Record(), device)
        self.hardware = hardware
        self._placeholder = placeholder
        self._ordering = Ordering(self.machine, layout, self._run)
        # One queue for all lanes, so that each delete keeps its place in the program.
        self._queue: deque[int | tuple[Lane, AnyCommand, Site]] = deque()
        self._lanes: dict[tuple[Sequence[int], str], Lane] = {}
        self._lane_numbers: dict[Lane, int] = {}
        self._sites: dict[tuple[int, int], tuple[int, Site]] = {}
        self._fetched: dict[int, Fetched] = {}
        self._files: dict[str, bytes] = {}
        self._traced_since = 0
        self._lock = threading.RLock()
        self._draining = False
        self.mesh = whole_mesh(self, device, stand_ins_for(device))

    def lane(self, ranks: Sequence[int], stream: str) -> Lane:
        lane = Lane(ranks, stream)
        lane.pending = self._queue  # type: ignore[assignment]
        return self._lanes.setdefault((ranks, stream), lane)

    def issue(self, lane: Lane, command: AnyCommand, site: Site) -> None:
        self.check_open()
        self._queue.append((lane, command, site))
        if len(self._queue) >= _BATCH:
            self.drain()

    def submit_asking(
        self, entries: Sequence[Entry], askers: Mapping[int, Future[object]], *, now: bool = False
    ) -> None:
        with self._lock, Uninterrupted():
            self.check_open()
            for same in one_by_one(entries, lambda entry: entry.command):
                lane, command, site, _ = same[0]
                if len(same) > 1:
                    ranks = sorted(rank for entry in same for rank in entry.lane.ranks)
                    lane = self.lane(tuple(ranks), lane.stream)
                self._queue.append(command if type(command) is int else (lane, command, site))
            if askers or len(self._queue) >= _BATCH:
                self.drain()
            outcomes: dict[Future[object], list[Fetched]] = {}
            for position, future in askers.items():
                fetched = self._fetched.get(id(entries[position].command))
                outcomes.setdefault(future, []).append(fetched or self._stuck())
            self._fetched.clear()
        for future, outcome in outcomes.items():
            settle(future, outcome)

    @contextlib.contextmanager
    def room_for(self, lanes: Iterable[Lane]) -> Iterator[None]:
        with self._lock, Uninterrupted():
            yield

    def _stuck(self) -> AmonarchError:
        if self._ordering.held:
            return self._ordering.deadlock()
        return AmonarchError("a finalizer cannot wait for a simulated mesh; wait elsewhere")

    def future(
        self, finish: Callable[[Answers], T], forecast: Callable[[], T] | None = None
    ) -> Future[T]:
        if forecast is not None:
            return _answered(forecast)

        def conclude(outcome: AmonarchError | list[Fetched]) -> T:
            if isinstance(outcome, AmonarchError):
                raise outcome
            answers: Answers = []
            for fetched in outcome:
                if isinstance(fetched, AmonarchError):
                    raise fetched
                self._wait_for(fetched[0])
                answers.append(fetched[1])
            return finish(answers)

        return _Answered(conclude)

    def _wait_for(self, task: int) -> None:
        """The program has looked at an answer, so what it issues next comes after that."""
        with self._lock, Uninterrupted():
            self.drain()
            nobody = Issued(self.machine.tables.lane((), ""), None, self._origin(caller()))
            self.machine.task(nobody, Awaiting("wait"), after=task)

    def drain(self) -> None:
        with self._lock, Uninterrupted():
            if self._draining:  # a user's finalizer issued work in the middle of it
                return
            self._draining = True
            try:
                self._take_queue()
            finally:
                self._draining = False

    def _take_queue(self) -> None:
        queue, machine, ordering = self._queue, self.machine, self._ordering
        lanes, held = self._lane_numbers, ordering.held
        while queue:
            item = queue.popleft()
            if isinstance(item, int):
                (ordering.feed if held else machine.delete)(item)
                continue
            lane, command, site = item
            if lane not in lanes:
                lanes[lane] = machine.tables.lane(lane.ranks, lane.stream)
            if held or type(command) in AWAITS:
                ordering.feed(Issued(lanes[lane], command, self._origin(site)))
            elif type(command) is tuple:
                machine.run_op(lanes[lane], command, self._origin(site))
            else:
                self._run(Issued(lanes[lane], command, self._origin(site)))

    def _origin(self, site: Site) -> int:
        # By id, since code is slow to hash. Each entry keeps its code alive.
        key = (id(site[0]), site[1])
        if key not in self._sites:
            self._sites[key] = (self.machine.tables.origins.number(origin_of(site)), site)
        return self._sites[key][0]

    def _run(self, issued: Issued[object]) -> None:
        execute(self.machine, issued)
        if type(issued.command) is Fetch:
            answer = answer_fetch(self.machine, cast(Issued[Fetch], issued), self._placeholder)
            task = self.machine.record.task_count - 1
            self._fetched[id(issued.command)] = (
                answer if isinstance(answer, NoValues) else (task, answer)
            )

    def task_count(self) -> int:
        """Of all that was issued so far."""
        self.drain()
        return self.machine.record.task_count

    def graph(self) -> TaskGraph:
        with self._lock:
            self.drain()
            if self._ordering.held:
                raise self._ordering.deadlock()
            return TaskGraph(self.layout, self.machine.tables, self.machine.record)

    def ask(
        self,
        ranks: Sequence[int],
        message: Callable[[int], Message],
        finish: Callable[[Answers], T],
        *,
        while_closing: bool = False,
    ) -> Future[T]:
        """Nothing is running, paused or lost."""
        question = message(0)
        answers: Sequence[object] = [None] * len(ranks)
        with self._lock:
            self.check_open()
            self.drain()
            if isinstance(question, AskStatus):
                answers = statuses(self.machine, ranks)
            elif isinstance(question, AskActivity):
                answers = [[] for _ in ranks]
            elif isinstance(question, StartTrace):
                self._traced_since = self.machine.record.task_count
        return _answered(lambda: finish([dict(zip(ranks, answers, strict=True))]))

    def spectator(self) -> Spectator:
        return Audience(world_of(self.mesh))

    def timeline(
        self, ranks: Sequence[int], measured: Iterable[TraceEvent]
    ) -> Iterable[TraceEvent]:
        return perfetto.events(Outcome(self.graph(), self.hardware), ranks, self._traced_since)

    def will_write(self, path: str, text: bytes) -> None:
        self._files[path] = text

    def unwritten(self, path: str) -> bytes | None:
        return self._files.get(path)

    def stop(self, *, drain: bool) -> Future[None]:
        self.refuse_more(_CLOSED)
        self.obligations.clear()
        self.observer.stopped(_CLOSED)
        return combine([], lambda _: None)


def simulate(
    layout: Layout, device: str, hardware: HardwareSpec, placeholder: Placeholder = lambda _: None
) -> tuple[SimulatedController, DeviceMesh]:
    controller = SimulatedController(layout, device, hardware, placeholder)
    return controller, controller.mesh
