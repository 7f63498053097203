"""Where Ctrl-C lands: not in the few steps that must happen whole, and promptly elsewhere."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it, at ten times the cost
import _thread
import asyncio
import functools
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

# How long a task has to reach an `await`, and so be cancelled as asyncio would have it.
_GRACE = 0.25


class Uninterrupted:
    """Holds SIGINT back until the block ends. A batch sent to half its ranks would hang them."""

    __slots__ = ("_handler", "_held")

    def __enter__(self) -> None:
        self._held: tuple[int, FrameType | None] | None = None
        self._handler: _Handler | None = None
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._hold)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held is not None:
                self._handler(*self._held)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held = (number, frame)


def reach_tasks_that_do_not_await() -> None:
    """`asyncio.run` only cancels its task on Ctrl-C, and a training loop may never await."""
    handler = signal.getsignal(signal.SIGINT)
    if (
        isinstance(handler, functools.partial)
        and getattr(handler.func, "__qualname__", "") == "Runner._on_sigint"
        and threading.current_thread() is threading.main_thread()
    ):
        signal.signal(signal.SIGINT, _Insistent(handler, handler.keywords["main_task"]))


class _Insistent:
    """Cancels as the runner's handler does if the loop gets a turn in time, and else raises."""

    def __init__(self, handler: _Handler, main_task: asyncio.Task[object]) -> None:
        self._handler = handler
        self._loop = main_task.get_loop()
        self._pending: asyncio.Handle | None = None
        main_task.add_done_callback(self._retire)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (pending := self._pending) is not None:
            self._pending = None
            pending.cancel()
            raise KeyboardInterrupt
        if asyncio.current_task(self._loop) is None:
            self._handler(number, frame)
            return
        # Not yet cancelled, so that code which catches the interrupt can still await a save.
        self._pending = self._loop.call_soon_threadsafe(self._cancel)
        _thread.start_new_thread(self._insist, (self._pending,))  # a `Thread` would take locks

    def _cancel(self) -> None:
        self._pending = None
        self._handler(signal.SIGINT, None)

    def _insist(self, pending: asyncio.Handle) -> None:
        time.sleep(_GRACE)
        if self._pending is pending:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _retire(self, _: object) -> None:
        """The runner puts the default back only if it finds its own handler."""
        if signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)
