"""Joins what workers say of themselves to what the controller knows of them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, outlast, unread_outcome
from amonarch.controller.sites import Site, name_cells, origin_of, short_line
from amonarch.debugger.sessions import DebugSession, Sessions
from amonarch.debugger.status.facts import RankFacts, State
from amonarch.debugger.status.sheet import as_text, sheet_of
from amonarch.protocol.debugging import Kind
from amonarch.protocol.geometry import Layout
from amonarch.protocol.messages import AskStatus
from amonarch.protocol.replies import Failure

Report = Mapping[str, Any]

_PATIENCE = 2.0
_SHORTEST_INTERVAL = 1.0
#: The part of its time that a process may spend on a live view.
_BUDGET = 0.005


class RankStatus(RankFacts):
    """What one rank holds and is doing. Printing it gives a table.

    Attributes:
        rank: Its number in the whole mesh. `coords` has its coordinates, and `host` and `pid` say
            where its worker is.
        state: "busy", "idle", "paused" at a prompt, or "waiting" for a peer or another stream.
        busy: The share of the last second or two in which it was working, from 0 to 1.
        history: That share for each of the last 30 seconds, with the latest last.
        commands_per_second: How many it has finished lately. A call or a replay is one command.
        queued: The commands that it has received and not yet run to their end.
        first_uncompleted_ident: For each stream, the number of the first such command.
        running: For each stream that is in a command, that command's name.
        line: Your line that a remote function has reached, or else the one that issued its work.
        tensors: How many tensors your program has handles for. `tensor_bytes` is their memory.
        process_bytes: The worker's resident memory, with what is behind an `OpaqueRef`.
        device_bytes: The GPU's memory in use, as its driver counts it, out of `device_capacity`.
            Both are `None` on the CPU.
        failure: Its latest error in one line, whether or not anything has awaited it, or `None`.
        loss: The same for the latest loss of its worker.
    """

    def __str__(self) -> str:
        return as_text(sheet_of([self]))


class MeshStatus(list[RankStatus]):
    """A list with a `RankStatus` for each rank, which prints as a table."""

    def __repr__(self) -> str:
        return as_text(sheet_of(self))


class Chronicle:
    """One controller's memory of what has happened to its ranks."""

    def __init__(self, sessions: Sessions) -> None:
        self.controller: Backend = sessions.controller
        self._sessions = sessions
        self._failures: dict[int, tuple[Failure, Site | None, float]] = {}
        self._losses: dict[int, tuple[str, float]] = {}

    def failed(self, failure: Failure, site: Site | None) -> None:
        brief = failure._replace(text=_summary(failure.text), exception=b"")
        self._failures[failure.rank] = brief, site, time.monotonic()

    def lost(self, rank: int) -> None:
        if (failure := self.controller.lost_ranks().get(rank)) is not None:
            self._losses[rank] = failure.text.partition("\n")[0], time.monotonic()

    def status(self, layout: Layout, reports: Mapping[int, Report]) -> MeshStatus:
        """A rank with no report is lost or silent."""
        held = [each for each in self._sessions.paused() if each._kind is not Kind.POST_MORTEM]
        paused = {session.rank: session for session in held}
        return MeshStatus(
            self._rank(rank, layout, reports.get(rank), paused.get(rank)) for rank in layout.ranks
        )

    def _rank(
        self, rank: int, layout: Layout, report: Report | None, pause: DebugSession | None
    ) -> RankStatus:
        fields = dict(report or {})
        fields.pop("cost", None)
        frame, ident = fields.pop("place", (None, None))
        is_working = fields.pop("is_working", False)
        state: State
        if report is None:
            state = "lost" if rank in self.controller.lost_ranks() else "silent"
        elif pause is not None:
            state, frame = "paused", (pause.filename, pause.lineno)
        elif is_working or fields.get("busy", 0) >= 0.02:
            state = "busy"
        elif fields["running"]:
            state = "waiting"
        else:
            state = "busy" if fields.get("commands_per_second", 0) >= 10 else "idle"
        line = None if state in ("idle", "lost", "silent") else self._line(rank, frame, ident)
        fields |= {"failure": self._failure(rank), "loss": self._loss(rank, state)}
        return RankStatus(rank, layout.coords(rank), **fields, state=state, line=line)

    def _line(self, rank: int, frame: Sequence[Any] | None, ident: int | None) -> str | None:
        if not frame:
            site = None if ident is None else self.controller.site_of(rank, ident)
            # The command may have finished since the rank reported.
            site = site or self.controller.last_finished(rank)
            frame = None if site is None else _origin_of(site)
        return short_line(frame[0], frame[1]) if frame else None

    def _failure(self, rank: int) -> str | None:
        """One line. A task that awaited it may well have ended with nobody to see that."""
        if rank not in self._failures:
            return None
        failure, site, at = self._failures[rank]
        origin = failure.origin or (site and _origin_of(site))
        where = name_cells(f", issued at {origin[0]}:{origin[1]}") if origin else ""
        return f"{failure.text}{where}, {time.monotonic() - at:.0f} s ago"

    def _loss(self, rank: int, state: State) -> str | None:
        if rank not in self._losses:
            return None
        text, at = self._losses[rank]
        since = "" if state == "lost" else " (replaced since)"
        return f"its worker {text}{since}, {time.monotonic() - at:.0f} s ago"


class Poller:
    """Asks again and again for a live view, which must go on when ranks are lost or silent."""

    def __init__(self, chronicle: Chronicle, layout: Layout) -> None:
        self._chronicle, self._layout = chronicle, layout
        #: Those that have not answered in time. Each is asked alone, and once.
        self._late: dict[int, Future[Mapping[int, Report]]] = {}
        self._workers_cost = self._spent = 0.0

    def look(self) -> MeshStatus:
        """It blocks for a few seconds at most, and raises `MeshClosed` at the end."""
        lost = self._chronicle.controller.lost_ranks()
        ranks = [rank for rank in self._layout.ranks if rank not in lost and rank not in self._late]
        reports = _answered(self._ask(ranks), _PATIENCE)
        if reports is None:
            self._late.update({rank: self._ask([rank]) for rank in ranks})
        reports, deadline = dict(reports or {}), time.monotonic() + _PATIENCE * (reports is None)
        for rank, future in list(self._late.items()):
            reports.update(_answered(future, deadline - time.monotonic()) or {})
            if future.done():
                del self._late[rank]
        self._workers_cost = max((each.get("cost", 0.0) for each in reports.values()), default=0.0)
        return self._chronicle.status(self._layout, reports)

    def interval(self) -> float:
        """How long this thread should now sleep, given what it has spent since it last asked."""
        before, self._spent = self._spent, time.thread_time()
        cost = max(self._spent - before if before else 0.0, self._workers_cost)
        return min(max(cost / _BUDGET, _SHORTEST_INTERVAL), 10.0)

    def _ask(self, ranks: Sequence[int]) -> Future[Mapping[int, Report]]:
        return self._chronicle.controller.ask(
            ranks, AskStatus, lambda answers: answers[0], while_closing=True
        )


def _answered(future: Future[Mapping[int, Report]], patience: float) -> Mapping[int, Report] | None:
    """Without raising a loss, which would then count as one that the program has seen."""
    outlast(future, patience)
    if not future.done() or getattr((unread_outcome(future) or (None,))[0], "failure", None):
        return None
    with contextlib.suppress(MemoryError):
        return future.result()
    return None


_origin_of = functools.lru_cache(maxsize=1024)(origin_of)


def _summary(report: str) -> str:
    """The error's class and the first line of its message, out of a traceback."""
    last = report.rpartition("Traceback (most recent call last):\n")[2]
    first = next((line for line in last.splitlines() if line[:1].strip()), "an error")
    return first.rstrip(":")[:200]
