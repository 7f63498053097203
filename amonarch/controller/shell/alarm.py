"""A timer that one thread can put off without waking the thread that waits for it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time

_libc = ctypes.PyDLL(None, use_errno=True)  # whose calls keep the GIL
_TimerSpec = ctypes.c_long * 4


class Alarm:
    """`descriptor` becomes readable when it rings. Python has `os.timerfd_create` from 3.13 on."""

    def __init__(self) -> None:
        self.descriptor = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def set(self, seconds: float) -> None:
        """Replaces the time that was set before."""
        spec = _TimerSpec(0, 0, *divmod(max(int(seconds * 1e9), 1), 10**9))
        _libc.timerfd_settime(self.descriptor, 0, spec, None)

    def has_rung(self) -> bool:
        """True once for each ring, unless it has been set again since."""
        with contextlib.suppress(BlockingIOError):
            return bool(os.read(self.descriptor, 8))
        return False

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)
