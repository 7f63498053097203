"""`mesh.trace`: a timeline in the Chrome JSON format, which Perfetto opens."""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import linecache
import os
import time
from collections.abc import Iterable, Iterator, Sequence

from amonarch.controller.backend import Backend, TraceEvent
from amonarch.controller.future import Future
from amonarch.controller.outbox import Run
from amonarch.controller.sites import Site, caller, origin_of
from amonarch.debugger.stacks import only_answer
from amonarch.errors import AmonarchError, UsageError
from amonarch.protocol.commands import Fetch
from amonarch.protocol.debugging import Slice, StartTrace, StopTrace
from amonarch.protocol.replies import Origin

#: A rank's answer: its slices, and how many commands it left out.
_Recorded = tuple[list[Slice], int]

_MOST_SITES = 2_000_000
_PATIENCE_AFTER_ERROR = 0.5


class Trace:
    """Leaving the block waits for its work. After an error, it writes what has run by then."""

    def __init__(
        self, controller: Backend, ranks: Sequence[int], path: str | os.PathLike[str]
    ) -> None:
        self._controller = controller
        self._ranks = ranks
        self._path = os.path.abspath(path)
        self._site = caller()

    def __enter__(self) -> None:
        controller = self._controller
        controller.check_open()
        if controller.tracer is not None:
            raise UsageError("these workers are being traced already; end that block first")
        open(self._path, "w").close()  # so that a bad path fails before the work, not after it
        self._runs: list[tuple[int, list[Site]]] = []
        self._flushes: list[tuple[int, int, int, Site]] = []
        self._fetches: dict[int, int] = {}
        self._waits: list[tuple[int, int, int]] = []
        self._room = _MOST_SITES
        self._began = time.time_ns()
        controller.ask(self._ranks, StartTrace, lambda _: None)
        controller.tracer = self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        asked, recorded = self._stop(raised), {}
        try:
            for rank, future in asked.items():
                with contextlib.suppress(AmonarchError, TimeoutError):
                    recorded[rank] = future.result(4 * _PATIENCE_AFTER_ERROR if raised else None)
        finally:
            self._write(recorded)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised is not None:  # a cancelled task could not await
            return self.__exit__(raised)
        asked, recorded = self._stop(None), {}
        try:
            for rank, future in asked.items():
                with contextlib.suppress(AmonarchError):  # a lost rank has an empty track
                    recorded[rank] = await future
        finally:
            self._write(recorded)

    def sent(self, runs: list[Run], began: int) -> None:
        issued = [run for run in runs if run.sites]
        if issued and self._room > 0:
            count = sum(len(run.sites) for run in issued)
            self._room -= count
            self._runs += [(run.first, run.sites) for run in issued]
            self._flushes.append((began, time.time_ns(), count, issued[-1].sites[-1]))
            for run in issued:  # a fetch always ends its run
                if type(next(c for c in reversed(run.commands) if type(c) is not int)) is Fetch:
                    self._fetches[run.first + len(run.sites) - 1] = began

    def answered(self, ident: int) -> None:
        if ident in self._fetches:
            self._waits.append((self._fetches.pop(ident), time.time_ns(), ident))

    def _stop(self, raised: object) -> dict[int, Future[_Recorded]]:
        stop = functools.partial(StopTrace, patience=_PATIENCE_AFTER_ERROR if raised else None)
        try:
            return {rank: self._controller.ask([rank], stop, only_answer) for rank in self._ranks}
        except AmonarchError:  # closed inside the block
            return {}
        finally:
            self._controller.tracer = None
            self._ended = time.time_ns()

    def _write(self, recorded: dict[int, _Recorded]) -> None:
        write_events(self._path, self._controller.timeline(self._ranks, self._events(recorded)))

    def _events(self, recorded: dict[int, _Recorded]) -> Iterator[TraceEvent]:
        source = functools.cache(source_of)
        yield name_event("process", 0, 0, "controller")
        yield name_event("thread", 0, 0, "program")
        yield self._slice(0, 0, "traced block", self._began, self._ended, source(self._site))
        for start, end, count, site in self._flushes:
            yield self._slice(0, 0, "send", start, end, source(site) | {"commands": count})
        busy_until: list[int] = []  # slices of one track must not overlap, and waits do
        for start, end, ident in sorted(self._waits):
            row = next((at for at, then in enumerate(busy_until) if then <= start), len(busy_until))
            if row == len(busy_until):
                busy_until.append(end)
                yield name_event("thread", 0, row + 1, "waits")
            busy_until[row] = end
            yield self._slice(0, row + 1, "wait", start, end, source(self._site_of(ident)))
        for rank in self._ranks:
            slices, left_out = recorded.get(rank, ([], 0))
            label = f"rank {rank} ({self._controller.coords_of(rank)})"
            label += f", last {left_out} commands left out" if left_out else ""
            pid = rank + 1
            yield name_event("process", pid, 0, label)
            streams = dict.fromkeys(["main", *(each.stream for each in slices)])
            # Perfetto takes thread ids to be unique across processes.
            tids = {stream: (pid << 16) + at for at, stream in enumerate(streams)}
            for stream, tid in tids.items():
                yield name_event("thread", pid, tid, f"stream {stream}")
            for each in sorted(slices, key=lambda each: (each.start, -each.end)):
                args = source(each.origin or self._site_of(each.ident)) | {"ident": each.ident}
                yield self._slice(pid, tids[each.stream], each.name, each.start, each.end, args)

    def _site_of(self, ident: int) -> Site | Origin:
        at = bisect.bisect_right(self._runs, ident, key=lambda run: run[0])
        first, sites = self._runs[at - 1] if at else (ident, [])
        return sites[ident - first] if ident - first < len(sites) else ()

    def _slice(
        self, pid: int, tid: int, name: str, start: int, end: int, args: dict[str, object]
    ) -> dict[str, object]:
        times = {"ts": (start - self._began) / 1000, "dur": (end - start) / 1000}
        return {"ph": "X", "pid": pid, "tid": tid, "name": name, **times, "args": args}


def write_events(path: str | os.PathLike[str], events: Iterable[TraceEvent]) -> None:
    with open(path, "w") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for position, event in enumerate(events):
            file.write(f"{',' if position else ''}\n{json.dumps(event)}")
        file.write("\n]}\n")


def name_event(kind: str, pid: int, tid: int, name: str) -> dict[str, object]:
    return {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_name", "args": {"name": name}}


def source_of(where: Site | Origin) -> dict[str, object]:
    if len(where) == 2:
        where = origin_of(where)
    if not where:
        return {}
    filename, line, _ = where
    return {"source": f"{filename}:{line}", "line": linecache.getline(filename, line).strip()}
