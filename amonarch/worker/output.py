"""Forwards the worker's stdout and stderr, from Python or from C.

They go to files rather than pipes: a writer never blocks, and the last words survive a crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable

from amonarch.protocol.replies import Printed

_libc = ctypes.CDLL(None)
_KEPT_BYTES = 1 << 20
_PUNCH_HOLE_KEEP_SIZE = 0x3


class Output:
    def __init__(self, prefix: str, reply: Callable[[Printed], None]) -> None:
        self._reply = reply
        self._lock = threading.Lock()
        self._files = {
            name: os.open(f"{prefix}.{name}", os.O_RDWR) for name in ("stdout", "stderr")
        }
        self._sent = dict.fromkeys(self._files, 0)

    def forward(self, final: bool = False, flush: bool = True) -> None:
        """Sends whole lines; with `final`, an unfinished one too."""
        if flush:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            _libc.fflush(None)
        with self._lock:
            for name, file in self._files.items():
                start = self._sent[name]
                size = os.fstat(file).st_size - start
                if size <= 0:
                    continue
                skipped = max(0, size - _KEPT_BYTES)
                data = os.pread(file, size - skipped, start + skipped)
                if not (final or skipped):
                    data = data[: data.rfind(b"\n") + 1]
                self._sent[name] += skipped + len(data)
                notice = f"... {skipped} bytes of output left out ...\n" if skipped else ""
                if data:
                    self._reply(Printed(name, notice + data.decode(errors="replace")))
                _free_disk(file, self._sent[name] - _KEPT_BYTES)


def _free_disk(file: int, end: int) -> None:
    if end > 0 and sys.platform == "linux":
        _libc.fallocate(file, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(end))
