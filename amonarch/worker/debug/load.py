"""How busy this worker is. Streams report each run and each wait, and never each op."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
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
        #: The threads that are inside a run and at work.
        self.working: set[int] = set()
        self._clock = clock
        self._lock = threading.Lock()
        self._active = self._commands = 0
        self._busy, self._since = 0.0, clock()
        self._readings = collections.deque[_Tally](maxlen=_HISTORY_SECONDS + 1)

    def change(self, runs: int, commands: int = 0) -> None:
        with self._lock:
            now = self._clock()
            self._busy += now - self._since if self._active else 0.0
            self._since = now
            self._active += runs
            self._commands += commands

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a peer, another stream or a person."""
        thread = threading.get_ident()
        if thread not in self.working:
            yield
            return
        self.change(-1)
        try:
            self.working.discard(thread)
            yield
        finally:
            self.working.add(thread)
            self.change(1)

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
            now = self._clock()
            busy = self._busy + (now - self._since if self._active else 0.0)
            return _Tally(now, busy, self._commands + under_way)


def _share(start: _Tally, end: _Tally) -> float:
    return min((end.busy - start.busy) / (end.at - start.at), 1.0) if end.at > start.at else 0.0


#: The process's, so that a wait can be reported from wherever it happens.
meter = Meter()


def as_waiting(handler: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(handler)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with meter.waiting():
            return handler(*args, **kwargs)

    return run
