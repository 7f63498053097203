"""How busy this worker is. Streams report each run and each wait, and never each op."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_HISTORY_SECONDS = 30
_RECENT_SECONDS = 1.0


class _Tally(NamedTuple):
    at: float
    busy: float
    commands: int


class Meter:
    """The worker is busy while any stream has an unfinished run, and is not `waiting` in it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        # Sets, so that the end of a run mends what an interrupt has left half done.
        self._in_runs: set[int] = set()
        self._waiting: set[int] = set()
        self._runs = self._commands = 0
        self._busy, self._since = 0.0, clock()
        self._readings = collections.deque[_Tally](maxlen=_HISTORY_SECONDS + 1)

    def working(self) -> set[int]:
        """The threads that are inside a run, and not waiting."""
        with self._lock:
            return self._in_runs - self._waiting

    def begin_run(self) -> None:
        with self._lock:
            self._catch_up()
            self._runs += 1
            self._in_runs.add(threading.get_ident())

    def leave_run(self) -> None:
        """This thread has issued all of it, which a device may still have to finish."""
        self._in_runs.discard(thread := threading.get_ident())
        self._waiting.discard(thread)

    def finish_run(self, commands: int) -> None:
        with self._lock:
            self._catch_up()
            self._runs -= 1
            self._commands += commands

    def waiting(self, wait: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls something that waits for a peer, another stream or a person."""
        thread = threading.get_ident()
        if thread not in self._in_runs or thread in self._waiting:
            return wait(*args, **kwargs)
        try:
            with self._lock:
                self._catch_up()
                self._waiting.add(thread)
            return wait(*args, **kwargs)
        finally:
            with self._lock:
                self._catch_up()
                self._waiting.discard(thread)

    def _catch_up(self) -> None:
        now = self._clock()
        if self._runs > len(self._waiting):
            self._busy += now - self._since
        self._since = now

    def tick(self, under_way: int) -> None:
        """`under_way` counts the commands that unfinished runs have completed."""
        if not self._readings or self._clock() - self._readings[-1].at >= 0.95:
            self._readings.append(self._read(under_way))

    def report(self, under_way: int) -> dict[str, object]:
        readings, now = list(self._readings), self._read(under_way)
        older = [each for each in readings if now.at - each.at >= _RECENT_SECONDS]
        start = older[-1] if older else next(iter(readings), now)
        seconds = now.at - start.at
        return {
            "busy": _share(start, now),
            "commands_per_second": max(now.commands - start.commands, 0) / (seconds or 1.0),
            "history": tuple(round(_share(*pair), 2) for pair in itertools.pairwise(readings)),
        }

    def _read(self, under_way: int) -> _Tally:
        with self._lock:
            self._catch_up()
            return _Tally(self._since, self._busy, self._commands + under_way)


def _share(start: _Tally, end: _Tally) -> float:
    return min((end.busy - start.busy) / (end.at - start.at), 1.0) if end.at > start.at else 0.0


#: The process's, so that a wait can be reported from wherever it happens.
meter = Meter()


def as_waiting(handler: Callable[P, T]) -> Callable[P, T]:
    return functools.partial(meter.waiting, handler)
