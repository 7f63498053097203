"""Forwards the worker's stdout, stderr and logging, from Python or from C.

They go to files rather than pipes: a writer never blocks, and the last words survive a crash.

The root logger has our handler, so in a remote function `logging.basicConfig` does nothing without
`force=True`. The records of a pipe's producer arrive as plain stderr.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

from amonarch.protocol.log_lines import LogLine
from amonarch.protocol.replies import Printed

_libc = ctypes.CDLL(None)
_HEAD_BYTES = 1 << 20
_TAIL_BYTES = 1 << 14
_UNFINISHED_PATIENCE = 2.0
_PUNCH_HOLE_KEEP_SIZE = 0x3
_EMPTIED = "... `> /dev/{0}` emptied this worker's output, and may have lost some; use >> ...\n"


class OutputRelay:
    """While `has_room()` is false, as when the controller is stopped, output waits in its files."""

    def __init__(
        self, files: Sequence[int], reply: Callable[[Printed], None], has_room: Callable[[], bool]
    ) -> None:
        self._reply = reply
        self._has_room = has_room
        self._lock = threading.Lock()
        self._files = list(map(_File, ("stdout", "stderr"), files))
        # The controller's logging decides what is shown, and its level may change at any time.
        logging.root.setLevel(logging.INFO)
        self._log = _LogHandler(self._files[1])
        logging.root.addHandler(self._log)

    def forward(self, final: bool = False, flush: bool = True) -> None:
        """Sends what is new. Without `flush` or `final`, a line may wait a while for its end."""
        if flush:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            _libc.fflush(None)
        with self._lock:
            if not (final or self._has_room()):
                for file in self._files:
                    file.keep_ends()
                return
            self._log.note_dropped()
            for file in self._files:
                for printed in file.read(unfinished=final or flush):
                    self._reply(printed)


class _File:
    def __init__(self, stream: str, descriptor: int) -> None:
        self._stream = stream
        self._descriptor = descriptor
        self._sent = 0
        self._last = b""
        self._mid_line = False
        self._waiting_since: float | None = None

    def read(self, unfinished: bool) -> list[Printed]:
        """What was written since the last time; of a flood, its start and its end."""
        parts, left_out = [], 0
        if self._was_emptied():
            self._sent, self._last, self._mid_line = 0, b"", False
            parts.append(Printed(self._stream, _EMPTIED.format(self._stream)))
        start, end = self._sent, os.fstat(self._descriptor).st_size
        if end <= start:
            return parts
        if end - start > _HEAD_BYTES + _TAIL_BYTES:
            head = os.pread(self._descriptor, _HEAD_BYTES, start)
            head = head[: head.rfind(b"\n") + 1] or head
            parts.append(self._take(head))
            data = os.pread(self._descriptor, _TAIL_BYTES, end - _TAIL_BYTES)
            data = data[data.find(b"\n", 0, -1) + 1 :]
            left_out = end - len(data) - self._sent
        else:
            data = os.pread(self._descriptor, end - start, start)
        if not unfinished:
            data = self._due(data)
        if data or left_out:
            parts.append(self._take(data, left_out))
        self._free_disk(0, self._sent - _HEAD_BYTES)
        return parts

    def keep_ends(self) -> None:
        """Frees what the next `read` would leave out."""
        start = 0 if self._was_emptied() else self._sent
        self._free_disk(start + _HEAD_BYTES, os.fstat(self._descriptor).st_size - _HEAD_BYTES)

    def unsent(self) -> int:
        return os.fstat(self._descriptor).st_size - self._sent

    def _was_emptied(self) -> bool:
        size = len(self._last)
        return size > 0 and os.pread(self._descriptor, size, self._sent - size) != self._last

    def _due(self, data: bytes) -> bytes:
        """Whole lines; or an unfinished one that has waited long, as a progress bar does."""
        if whole := data[: data.rfind(b"\n") + 1]:
            return whole
        self._waiting_since = self._waiting_since or time.monotonic()
        return data if time.monotonic() - self._waiting_since > _UNFINISHED_PATIENCE else b""

    def _take(self, data: bytes, left_out: int = 0) -> Printed:
        self._sent += left_out + len(data)
        self._last = data[-64:]
        # The end of a line that was sent without one is not a blank line.
        text = data.removeprefix(b"\n") if self._mid_line else data
        self._mid_line, self._waiting_since = not data.endswith(b"\n"), None
        return Printed(self._stream, text.decode(errors="replace"), left_out)

    def _free_disk(self, start: int, end: int) -> None:
        if end > start and sys.platform == "linux":
            span = ctypes.c_int64(start), ctypes.c_int64(end - start)
            _libc.fallocate(self._descriptor, _PUNCH_HOLE_KEEP_SIZE, *span)


class _LogHandler(logging.Handler):
    def __init__(self, stderr: _File) -> None:
        super().__init__()
        self._stderr = stderr
        self._dropped = 0

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the usual lock, which a paused stream could hold. Each record is one write.
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if _already_printed(record):
            return
        if record.levelno < logging.WARNING and self._stderr.unsent() > _HEAD_BYTES // 2:
            self._dropped += 1  # or records that may not even be shown would crowd out the rest
            return
        try:
            _write(LogLine(record.levelno, record.name, self.format(record)))
        except Exception:
            self.handleError(record)

    def note_dropped(self) -> None:
        if dropped := self._dropped:
            self._dropped -= dropped
            _write(LogLine(logging.INFO, "root", f"... {dropped:,} log records left out ..."))


def _write(line: LogLine) -> None:
    os.write(2, f"{line.encode()}\n".encode(errors="backslashreplace"))


def _already_printed(record: logging.LogRecord) -> bool:
    """Whether a handler of the user's writes this record to a stream that is forwarded."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        for handler in logger.handlers:
            stream = getattr(handler, "stream", None)
            if stream in (sys.stdout, sys.stderr) and record.levelno >= handler.level:
                return True
        logger = logger.parent
    return False
