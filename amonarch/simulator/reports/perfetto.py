"""A simulation as trace events, in the form of `mesh.trace`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy

from amonarch.debugger.trace import name_event, source_of
from amonarch.protocol.geometry import coords_text, sender_of
from amonarch.simulator.model.timing import Track
from amonarch.simulator.model.work import Awaiting, Receiving, Work
from amonarch.simulator.reports.outcome import Cohort, Outcome

Event = dict[str, object]

#: Up to this many, each rank has its tracks. Beyond, one stands for all that do the same work.
MOST_RANKS = 16


def events(outcome: Outcome, ranks: Sequence[int], since: int = 0) -> Iterator[Event]:
    """For the tasks from number `since` on."""
    return _Drawing(outcome, ranks, since).events()


class _Drawing:
    def __init__(self, outcome: Outcome, ranks: Sequence[int], since: int) -> None:
        self._cohort = outcome.cohort_of
        self._timing = timing = outcome.timing
        self._graph = timing.graph
        self._since = since
        self._began = timing.issued[since - 1] if since else 0.0
        self._source = functools.cache(lambda origin: source_of(timing.graph.origins[origin]))
        self._stand_ins: dict[int, int] = {}
        for rank in ranks:
            self._stand_ins.setdefault(timing.cohorts.of_rank[rank], rank)
        self._merged = len(ranks) > MOST_RANKS
        self._ranks = list(self._stand_ins.values() if self._merged else dict.fromkeys(ranks))
        self._arrows = 0

    def events(self) -> Iterator[Event]:
        yield from self._controller()
        for rank in self._ranks:
            cohort, coords = self._cohort(rank), self._graph.layout.coords(rank)
            label = f"rank {rank} ({coords_text(coords)})"
            if self._merged and len(cohort.ranks) > 1:
                label += f", like {cohort.label}"
            yield name_event("process", rank + 1, 0, label)
            for stream, track in cohort.tracks.items():
                yield name_event("thread", rank + 1, self._thread(rank, stream), f"stream {stream}")
                yield from self._slices(rank, stream, track)
            yield from self._counter(rank, cohort)

    def _thread(self, rank: int, stream: str) -> int:
        return ((rank + 1) << 16) + list(self._cohort(rank).tracks).index(stream)

    def _ids(self, rank: int, stream: str) -> Event:
        return {"pid": rank + 1, "tid": self._thread(rank, stream)}

    def _controller(self) -> Iterator[Event]:
        graph, issued, since = self._graph, self._timing.issued, self._since
        yield name_event("process", 0, 0, "controller")
        yield name_event("thread", 0, 0, "program")
        if since >= len(issued):
            return
        yield _slice("traced block", self._began, self._timing.time, {}) | {"pid": 0, "tid": 0}
        yield name_event("thread", 0, 1, "waits")
        waits = graph.works_of(Awaiting)
        for task in since + numpy.flatnonzero(waits[graph.tasks.work[since:]]):
            source = self._source(graph.tasks.origin[task])
            yield _slice("wait", issued[task - 1], issued[task], source) | {"pid": 0, "tid": 1}

    def _slices(self, rank: int, stream: str, track: Track) -> Iterator[Event]:
        graph, ids = self._graph, self._ids(rank, stream)
        chosen = track.tasks >= self._since
        tasks, start, end = track.tasks[chosen], track.start[chosen], track.end[chosen]
        work, _, origin, follows, _ = (column[tasks] for column in graph.tasks)
        columns = [column.tolist() for column in (tasks, start, end, work, origin, follows)]
        for task, began, ended, number, line, back in zip(*columns, strict=True):
            args = self._source(line) | {"ident": task}
            yield _slice(graph.works[number].name, began, ended, args) | ids
            if back and task - back >= self._since:
                yield from self._arrow(task - back, graph.works[number], rank, began, ids)

    def _arrow(
        self, cause: int, work: Work, rank: int, began: float, ids: dict[str, object]
    ) -> Iterator[Event]:
        """From the task that another waited for."""
        if isinstance(work, Receiving):
            if rank not in work.route.target.ranks:
                return
            rank = sender_of(work.route.source, work.route.target, rank)
            if self._merged:
                rank = self._stand_ins.get(self._timing.cohorts.of_rank[rank], rank)
            if rank not in self._ranks:
                return
        stream = self._graph.lanes[self._graph.tasks.lane[cause]].stream
        track = self._cohort(rank).tracks[stream]
        left = float(track.start[numpy.searchsorted(track.tasks, cause)])
        self._arrows += 1
        kind = "send" if isinstance(work, Receiving) else "borrow"
        flow = {"name": kind, "cat": kind, "id": self._arrows}
        yield flow | {"ph": "s", "ts": _microseconds(left)} | self._ids(rank, stream)
        yield flow | {"ph": "f", "bp": "e", "ts": _microseconds(began)} | ids

    def _counter(self, rank: int, cohort: Cohort) -> Iterator[Event]:
        changes, began = cohort.changes, self._began
        first = max(0, int(numpy.searchsorted(changes.time, began)) - 1)
        times = numpy.maximum(changes.time[first:], began).tolist()
        counter = {"ph": "C", "pid": rank + 1, "tid": 0, "name": "memory"}
        for time, level in zip(times, changes.levels[first:].tolist(), strict=True):
            yield counter | {"ts": _microseconds(time), "args": {"bytes": level}}


def _slice(name: str, start: float, end: float, args: Event) -> Event:
    began = _microseconds(start)
    duration = round(_microseconds(end) - began, 3)
    return {"ph": "X", "name": name, "ts": began, "dur": duration, "args": args}


def _microseconds(seconds: float) -> float:
    """In whole nanoseconds, as Perfetto reads them, or neighbours could overlap by one."""
    return round(seconds * 1e9) / 1000
