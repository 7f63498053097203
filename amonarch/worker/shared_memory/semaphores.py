"""The C library's semaphores, in memory that several processes map.

They are also the fences: on any CPU, whoever takes one sees all that was written before its post.
"""

from __future__ import annotations

import ctypes
import errno
import os
import time
from collections.abc import Callable

#: Room for any library's `sem_t`, on a cache line of its own.
SEMAPHORE_BYTES = 128

_POLL = 0.05
#: A little more than it takes to wake a sleeping peer.
_SPIN = 150e-6
_LONGEST_REST = 128

# Calls that cannot block keep Python's lock, which would be slow to get back.
_quick, _blocking = ctypes.PyDLL(None), ctypes.CDLL(None, use_errno=True)
_post, _try_wait = _quick.sem_post, _quick.sem_trywait
_Timespec = ctypes.c_long * 2


class Semaphore:
    """Its owner must keep the memory at `address` mapped.

    If it `may_spin`, a wait polls briefly before it sleeps, for as long as that pays. After each
    spin that does not, twice as many waits go without.
    """

    def __init__(self, address: int, may_spin: bool = False) -> None:
        self._pointer = ctypes.c_void_p(address)
        self._may_spin = may_spin
        self._rest = self._rested = 0

    def create(self) -> None:
        """With a count of zero. One process does this, before any other uses it."""
        if _blocking.sem_init(self._pointer, 1, 0):
            raise _error()

    def post(self) -> None:
        _post(self._pointer)

    def take(self, check: Callable[[], None]) -> None:
        """Sleeps until there is a post. `check` is called now and then, and may raise."""
        while not self.take_within(_POLL):
            check()

    def take_within(self, seconds: float) -> bool:
        if _try_wait(self._pointer) == 0:
            return True
        if seconds <= 0:
            return False
        if self._may_spin and self._spin():
            return True
        if hasattr(_blocking, "sem_clockwait"):
            deadline = _timespec(time.monotonic() + seconds)
            failed = _blocking.sem_clockwait(self._pointer, time.CLOCK_MONOTONIC, deadline)
        else:  # before glibc 2.30
            failed = _blocking.sem_timedwait(self._pointer, _timespec(time.time() + seconds))
        if failed and ctypes.get_errno() not in (errno.ETIMEDOUT, errno.EINTR):
            raise _error()
        return not failed

    def _spin(self) -> bool:
        if self._rested < self._rest:
            self._rested += 1
            return False
        deadline = time.perf_counter() + _SPIN
        while time.perf_counter() < deadline:
            if _try_wait(self._pointer) == 0:
                self._rest = 0
                return True
        self._rest, self._rested = min(2 * self._rest + 1, _LONGEST_REST), 0
        return False


def _timespec(seconds: float) -> ctypes.Array[ctypes.c_long]:
    return _Timespec(*divmod(int(seconds * 1e9), 1_000_000_000))


def _error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
