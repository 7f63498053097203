"""Makes another thread raise, or call a function, at its next step of Python."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from amonarch.torch_compat.patches import Patch

_NAP = 0.05
_CONDITION_WAIT = threading.Condition.wait.__code__
_pending: dict[int, Callable[[FrameType], None]] = {}
_current_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))


class Target:
    """Stands for the thread that creates it, so that other threads can break into that one."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self._state = _current_state()

    def throw(self, error: type[BaseException]) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self.ident), ctypes.py_object(error)
        )

    def call(self, callback: Callable[[FrameType], None]) -> None:
        """`callback` gets the running frame. It must not raise, and must set any trace function."""
        _pending[self.ident] = callback
        if sys.version_info >= (3, 12):
            _monitor()
        else:
            ctypes.pythonapi._PyEval_SetTrace(ctypes.c_void_p(self._state), _traced, None)


def _arrive(frame: FrameType) -> None:
    if (callback := _pending.pop(threading.get_ident(), None)) is not None:
        sys.settrace(None)
        callback(frame)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object, ctypes.c_int, ctypes.c_void_p)
def _traced(_: int, frame: FrameType, event: int, argument: int) -> int:
    _arrive(frame)
    return 0


def _monitor() -> None:
    monitoring = vars(sys)["monitoring"]
    tool, events = 4, monitoring.events  # an id that Python assigns to no kind of tool

    def stepped(*_: object) -> None:
        _arrive(sys._getframe(1))
        if not _pending:
            monitoring.set_events(tool, 0)
            if _pending:  # a request came in between
                monitoring.set_events(tool, events.LINE | events.JUMP)

    if monitoring.get_tool(tool) is None:
        monitoring.use_tool_id(tool, "amonarch")
        monitoring.register_callback(tool, events.LINE, stepped)
        monitoring.register_callback(tool, events.JUMP, stepped)
    monitoring.set_events(tool, events.LINE | events.JUMP)


@Patch.WAITS.once
def make_waits_preemptible(in_function: Callable[[], bool]) -> None:
    """Cuts each wait of a remote function into short ones, so that it can be interrupted.

    Python can wake only the main thread from a wait in C. This covers `time.sleep`, `Thread.join`,
    and what is built on `threading.Condition`: events, queues and futures.
    """
    real_lock = vars(threading)["_allocate_lock"]

    def allocate_lock() -> object:
        # `Condition.wait` parks on a new lock. Napping in the wait itself could miss a notify.
        waiting = sys._getframe(1).f_code is _CONDITION_WAIT and in_function()
        return _NappingLock(real_lock()) if waiting else real_lock()

    def napping_join(
        join: Callable[..., None], self: threading.Thread, timeout: float | None = None
    ) -> None:
        # Not `join(_NAP)`: an interrupt in there makes Python 3.11 take the thread for ended.
        deadline, nap = time.monotonic() + (math.inf if timeout is None else timeout), 1e-4
        while in_function() and self.is_alive() and self is not threading.current_thread():
            if time.monotonic() >= deadline:
                return
            time.sleep(nap := min(2 * nap, _NAP / 10))
        join(self, timeout)

    Patch.WAITS.wrap(threading.Thread, "join", napping_join)
    Patch.WAITS.set(time, "sleep", _NappingSleep(time.sleep, in_function))
    Patch.WAITS.set(threading, "_allocate_lock", allocate_lock)


class _NappingSleep:
    """Like the builtin, and unlike a function, it does not become a method in a class's body."""

    def __init__(self, sleep: Callable[[float], None], in_function: Callable[[], bool]) -> None:
        functools.update_wrapper(self, sleep)
        self._sleep = sleep
        self._in_function = in_function

    def __call__(self, seconds: float, /) -> None:
        if not (isinstance(seconds, int | float) and seconds > _NAP and self._in_function()):
            return self._sleep(seconds)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._sleep(min(left, _NAP))

    def __reduce__(self) -> str:
        return "sleep"


class _NappingLock:
    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self.release = lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = time.monotonic() + ((math.inf if timeout < 0 else timeout) if blocking else 0)
        while not self._lock.acquire(timeout=max(0, min(deadline - time.monotonic(), _NAP))):
            if time.monotonic() >= deadline:
                return False
        return True
