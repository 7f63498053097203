"""The way into a user's function: the one place where it can be paused or interrupted."""

from __future__ import annotations

import bdb
import os
import pdb
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeVar

from amonarch.protocol.debugging import Kind, WayOut
from amonarch.torch_compat.patches import Patch, after_fork
from amonarch.worker.debug import preempt
from amonarch.worker.debug.channel import Switchboard, is_prompting
from amonarch.worker.debug.frames import nearest_of_ours
from amonarch.worker.debug.remote_pdb import RemotePdb

T = TypeVar("T")


class _BoundRunner(threading.local):
    runner: Runner | None = None


_thread = _BoundRunner()
_board: Switchboard | None = None
_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


class Runner:
    """Belongs to the thread that calls `run`. `interrupt` and `pause` are for other threads."""

    def __init__(self, name: str, kind: Kind = Kind.STREAM) -> None:
        self.name = name
        self._kind = kind
        self._lock = threading.Lock()
        self._target: preempt.Target | None = None
        #: The frame of `run`, while it is in a function.
        self.entry: FrameType | None = None
        self._pdb: RemotePdb | None = None
        #: The threads that paused during the running function, which may be waiting for them.
        self.paused_threads: tuple[str, ...] = ()
        #: What functions run inside, while they are watched for NaNs.
        self.watch: AbstractContextManager[object] | None = None

    def run(
        self, function: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> T:
        if self._target is None:
            self._target = preempt.Target()
            _runners.add(self)
        self.paused_threads = ()
        try:
            try:
                self.entry = sys._getframe()
                if bdb.Breakpoint.bplist and _board is not None:
                    self._debugger(self.entry).run_to_breakpoints()
                if self.watch is None:
                    return function(*args, **kwargs)
                with self.watch:
                    return function(*args, **kwargs)
            finally:
                # Python delivers an interrupt only at a call or a loop, and there is none before
                # the lock is held. None is sent afterwards, and one on its way lands in this call.
                # Not `with`: Python 3.14 can raise between taking a lock and guarding its block.
                try:
                    self._lock.acquire()
                finally:
                    self.entry = None
                    self._lock.release()
                _take_interrupt()
        finally:
            if self._pdb is not None:
                self._pdb.finish()
                self._pdb = None

    def interrupt(self) -> bool:
        """False if no function is running."""
        with self._lock:
            if self.entry is None or self._target is None:
                return False
            if (debugger := self._pdb) is not None and debugger.channel.reading:
                debugger.channel.leave(WayOut.INTERRUPT)
            else:
                self._target.throw(KeyboardInterrupt)
            return True

    def pause(self) -> None:
        with self._lock:
            busy = self._pdb is not None and self._pdb.interacting
            if self.entry is not None and self._target is not None and not busy:
                self._target.call(self._break_in)

    def await_pause(self, deadline: float) -> None:
        while self.entry is not None and time.monotonic() < deadline:
            if (debugger := self._pdb) is not None and debugger.channel.waiting.is_set():
                return
            time.sleep(0.005)

    def debugger_at(self, frame: FrameType) -> RemotePdb | None:
        """`None` in a function that was called from the prompt."""
        if self._pdb is not None and self._pdb.interacting:
            return None
        for other in list(_runners) if self._kind is Kind.THREAD else ():
            other.paused_threads = tuple({*other.paused_threads, self.name})
        return self._debugger(nearest_of_ours(frame))

    def _break_in(self, frame: FrameType) -> None:
        if self.entry is not None:
            self._debugger(self.entry).break_in(frame)

    def _debugger(self, entry: FrameType | None) -> RemotePdb:
        assert _board is not None
        if self._pdb is None:
            self._pdb = RemotePdb(_board, self._kind, self.name)
        self._pdb.entry = entry
        return self._pdb


def _take_interrupt() -> None:
    """Does nothing, but Python delivers a pending interrupt at any call."""


def in_function() -> bool:
    return (_thread.runner is not None and _thread.runner.entry is not None) or is_prompting()


def bind(runner: Runner) -> None:
    """Names this thread's sessions, also outside `run`, as in a custom op's kernel."""
    _thread.runner = runner


@Patch.BREAKPOINTS.once
def install(board: Switchboard) -> None:
    """Sends this process's `breakpoint()` and `pdb.set_trace()` to the controller."""
    global _board
    _board = board
    Patch.BREAKPOINTS.set(pdb, "set_trace", _set_trace)
    if sys.version_info >= (3, 14):
        Patch.BREAKPOINTS.set(pdb, "set_trace_async", _set_trace_async)
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        Patch.BREAKPOINTS.set(sys, "breakpointhook", _set_trace)
    after_fork(_disconnect)


def _disconnect() -> None:
    global _board
    _board = None


def _set_trace(*, header: str | None = None, commands: Iterable[str] | None = None) -> None:
    frame = sys._getframe(1)
    if _editor_is_attached():
        sys.modules["pydevd"].settrace(stop_at_frame=frame, trace_only_current_thread=True)
    elif debugger := _prepared(frame, header, commands):
        debugger.set_trace(frame)


def _editor_is_attached() -> bool:
    """debugpy puts only its engine, pydevd, into the processes that a program starts."""
    engine = sys.modules["pydevd"].get_global_debugger() if "pydevd" in sys.modules else None
    return bool(getattr(engine, "is_attached", bool)())


async def _set_trace_async(
    *, header: str | None = None, commands: Iterable[str] | None = None
) -> None:
    if sys.version_info >= (3, 14) and (
        debugger := _prepared(frame := sys._getframe(1), header, commands)
    ):
        await debugger.set_trace_async(frame)


def _prepared(
    frame: FrameType, header: str | None, commands: Iterable[str] | None
) -> RemotePdb | None:
    if _board is None:
        print(
            "amonarch: skipped a breakpoint in a forked process; for a DataLoader, "
            "debug with num_workers=0",
            file=sys.stderr,
        )
        return None
    if isinstance(commands, str):  # pdb would run each letter, and `c` or `q` may be among them
        raise TypeError(f"`commands` is a list of lines, such as [{commands!r}]")
    if _thread.runner is None:
        _thread.runner = Runner(f"thread {threading.current_thread().name}", Kind.THREAD)
    if debugger := _thread.runner.debugger_at(frame):
        debugger.rcLines.extend(commands or ())
        if header is not None:
            debugger.message(header)
    return debugger
