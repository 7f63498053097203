"""Workers' stdout, stderr and logging: bounded, merged, labelled and written to ours."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator

from amonarch.controller.merging import Merger, label
from amonarch.protocol.geometry import Layout
from amonarch.protocol.log_lines import LogLine, keep_records
from amonarch.protocol.replies import Printed

# Longer than a heartbeat, with which the other ranks' copies of a line may come.
_MERGE_WINDOW = 0.4
_BURST = 1 << 19
_PER_SECOND = 1 << 15
_LINE_COST = 40  # about a label's length
_TAIL = 2000
_FLOOD_PERIOD = 1.0
_HANDLER_PATIENCE = 0.1

#: Lines are written in a copy of this. Jupyter reads from it which cell they belong to.
context = contextvars.Context()

#: A stream's name, and its text or a log record.
_Line = tuple[str, str | LogLine]


class OutputWriter:
    def __init__(self, layout: Layout, clock: Callable[[], float] = time.monotonic) -> None:
        self._label = functools.lru_cache(256)(functools.partial(label, layout))
        self._clock = clock
        self._lock = threading.RLock()
        self._merger: Merger[_Line] = Merger()
        self._allowances: dict[tuple[int, str], _Allowance] = {}
        self._flooding: dict[tuple[int, str], float] = {}

    def add(self, rank: int, printed: Printed) -> None:
        source, now = (rank, printed.stream), self._clock()
        # First of all, so that records which nobody will see do not count as a flood.
        text = keep_records(printed.text, _is_enabled)
        with self._lock:
            allowance = self._allowances.setdefault(source, _Allowance(now))
            self._hold(source, allowance.admit(text, printed.left_out, now), now)
            if allowance.exceeded:
                self._flooding.setdefault(source, now)

    def write_due(self) -> None:
        """Called at least ten times a second."""
        now = self._clock()
        self._write(now - _MERGE_WINDOW, now - _FLOOD_PERIOD)

    def write_all(self) -> None:
        self._write(math.inf, math.inf)

    def _hold(self, source: tuple[int, str], text: str, now: float) -> None:
        rank, stream = source
        for line in _lines(text):
            self._merger.add(rank, (stream, line), now)

    def _write(self, lines_until: float, floods_until: float) -> None:
        # Held while writing: a future must not settle while another thread has its lines in hand.
        with self._lock:
            for source, since in list(self._flooding.items()):
                if since <= floods_until:
                    del self._flooding[source]
                    self._hold(source, self._allowances[source].summary(), since)
            if self._merger:
                merged = self._merger.take(lines_until)
                lines = [(self._label(tuple(ranks)), *line) for line, ranks in merged]
                context.copy().run(_emit, lines)


class _Allowance:
    """Lets a burst of one rank's stream through, then a steady rate. Of the rest, keeps the end."""

    def __init__(self, now: float) -> None:
        self._credit = float(_BURST)
        self._credited_at = now
        self._left_out = 0
        self._tail = ""

    @property
    def exceeded(self) -> bool:
        return bool(self._left_out or self._tail)

    def admit(self, text: str, left_out: int, now: float) -> str:
        self._credit = min(_BURST, self._credit + (now - self._credited_at) * _PER_SECOND)
        self._credited_at = now
        if left_out:
            self._left_out += left_out + len(self._tail.encode())
            self._tail = ""
        end = 0
        while end < len(text) and self._credit > 0 and not self.exceeded:
            limit = min(len(text), end + int(self._credit) + _TAIL)
            start, end = end, text.find("\n", end, limit) + 1 or limit
            self._credit -= end - start + _LINE_COST
        if end < len(text):
            unfinished = self._tail and not self._tail.endswith("\n")
            rest = self._tail + ("\n" if unfinished else "") + text[end:]
            cut = max(0, len(rest) - _TAIL)
            cut = cut and (rest.find("\n", cut - 1, -1) + 1 or cut)
            self._left_out += len(rest[:cut].encode())
            self._tail = rest[cut:]
        return text[:end]

    def summary(self) -> str:
        notice = f"... {self._left_out:,} bytes of output left out ...\n" if self._left_out else ""
        text, self._left_out, self._tail = notice + self._tail, 0, ""
        return text


def _is_enabled(level: int, logger: str) -> bool:
    return logging.getLogger(logger).isEnabledFor(level)


def _lines(text: str) -> Iterator[str | LogLine]:
    for line in text.removesuffix("\n").split("\n") if text else ():
        before, mark, after = line.partition("\x1e")
        record = LogLine.decode(mark + after) if mark else None
        if record is None or before:
            # A progress bar redraws itself after each carriage return.
            yield (before if record else line).rstrip("\r").rpartition("\r")[2]
        if record is not None:
            yield record


def _emit(lines: list[tuple[str, str, str | LogLine]]) -> None:
    for (stream, plain), run in itertools.groupby(lines, lambda e: (e[1], isinstance(e[2], str))):
        if plain:
            _print(stream, "".join(f"[{who}] {line}\n" for who, _, line in run))
            continue
        records = [_record(who, line) for who, _, line in run if isinstance(line, LogLine)]
        with contextlib.ExitStack() as held:
            if _lock_handlers({record.name for record in records}, held):
                _log(records)
                continue
        try:
            threading.Thread(target=_log, args=(records,), name="amonarch-logging").start()
        except RuntimeError:
            _print("stderr", "".join(f"{record.getMessage()}\n" for record in records))


def _print(name: str, text: str) -> None:
    # The user's stream may be closed; that must not stop the controller.
    with contextlib.suppress(Exception):
        stream = getattr(sys, name)
        try:
            stream.write(text)
        except UnicodeEncodeError as error:
            stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        stream.flush()


def _record(who: str, line: LogLine) -> logging.LogRecord:
    name = logging.getLevelName(line.level)
    fields = {"name": line.logger, "levelno": line.level, "levelname": name, "ranks": who}
    return logging.makeLogRecord(fields | {"msg": f"[{who}] {line.message}"})


def _lock_handlers(names: set[str], held: contextlib.ExitStack) -> bool:
    """False if one is busy: `log.info("%f", loss)` holds its lock while it waits for us."""
    for name in names:
        logger: logging.Logger | None = logging.getLogger(name)
        while logger is not None:
            for lock in filter(None, (handler.lock for handler in logger.handlers)):
                if not lock.acquire(timeout=_HANDLER_PATIENCE):
                    return False
                held.callback(lock.release)
            logger = logger.parent if logger.propagate else None
    return True


def _log(records: list[logging.LogRecord]) -> None:
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.hasHandlers():
            with contextlib.suppress(Exception):  # from a user's filter or handler
                logger.handle(record)
        elif record.levelno >= logging.WARNING:
            who = f"[{vars(record)['ranks']}] "
            message = record.getMessage().removeprefix(who)
            _print("stderr", f"{who}{record.levelname}:{record.name}:{message}\n")
