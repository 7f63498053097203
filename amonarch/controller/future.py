"""A result that is on its way, for any thread and any event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from amonarch.torch_compat.tasks import modes_kept

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

BLOCKED_POLL = 0.25

_log = logging.getLogger("amonarch")
_PENDING, _CANCELLED = object(), object()


class Future(Generic[T_co]):
    """Work that is under way, whether or not you wait for it. Await it, or call `result()`, as
    often as you like and from any loop or thread.

    It works with asyncio's functions, and under uvloop and trio. A timeout of `wait_for` ends only
    that wait.
    """

    def __init__(
        self,
        finish: Callable[[Any], T_co],
        while_blocked: Callable[[Future[object]], None] | None = None,
    ):
        # `finish` turns the outcome into a result or an error. It runs in the consumer's thread,
        # so a failure counts as seen only when somebody looks.
        self._finish: Callable[[Any], T_co] | None = finish
        self._while_blocked = while_blocked
        self._before_waiting: Callable[[], None] | None = None
        self._outcome: object = _PENDING
        self._value: T_co
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._finishing = threading.RLock()
        self._listeners: dict[object, list[Callable[[], object]]] = {}

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "pending"
        return f"<amonarch.Future {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future cannot be pickled or sent to a worker; await it first")

    def __format__(self, spec: str) -> str:
        if spec:
            raise TypeError("a Future has no value to format; await it, or call result()")
        return repr(self)

    if not TYPE_CHECKING:  # or any attribute would pass

        def __getattr__(self, name):
            raise AttributeError(
                f"a Future has no attribute {name!r}; for its value, await it or call result()"
            )

    def done(self) -> bool:
        """Whether it has succeeded, failed or been cancelled."""
        return self._outcome is not _PENDING

    def cancelled(self) -> bool:
        """Whether it was cancelled."""
        return self._outcome is _CANCELLED

    def cancel(self, msg: object = None) -> bool:
        """Drops the answer. The work goes on."""
        return self._settle(_CANCELLED)

    def result(self, timeout: float | None = None) -> T_co:
        """Blocks this thread until the result is there."""
        error = self.exception(timeout)
        if error is None:
            return self._value
        try:
            raise error
        except BaseException:
            error.__traceback__ = None  # a bare `raise` adds no frame, so users see only theirs
            raise
        finally:
            del error, self  # or the traceback would hold the caller's tensors in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Blocks this thread until the work has succeeded or failed."""
        if self._outcome is _PENDING:
            self._block(timeout)
        if self._outcome is _CANCELLED:
            raise asyncio.CancelledError
        with self._finishing:
            if self._finish is not None:
                try:
                    self._value = self._finish(self._outcome)
                except Exception as error:
                    self._error = error
                self._finish = self._outcome = None
        return self._error

    def add_done_callback(
        self,
        callback: Callable[[Future[T_co]], object],
        *,
        context: contextvars.Context | None = None,
    ) -> None:
        """Runs `callback(self)` on the caller's loop, or on a new thread if there is none."""
        schedule = loop_scheduler() or _on_new_thread
        run = (contextvars.copy_context() if context is None else context).run
        self._listen(callback, lambda: schedule(lambda: run(callback, self)))

    def remove_done_callback(self, callback: object) -> int:
        """Takes back a callback that has not run."""
        with self._lock:
            return len(self._listeners.pop(_key(callback), ()))

    def __await__(self) -> Generator[object, None, T_co]:
        if self._outcome is _PENDING:
            if self._before_waiting is not None:
                self._before_waiting()
            woken, wake = _waiter()
            waits.add(wait := Wait(self, woken if isinstance(woken, asyncio.Future) else None))
            try:
                self._listen(wake, wake)
                with modes_kept():
                    yield from woken.__await__()
            except BaseException:
                self.remove_done_callback(wake)
                raise
            finally:
                waits.discard(wait)
                del wait
        try:
            return self.result()
        except BaseException as error:
            error.__traceback__ = None
            raise
        finally:
            del self

    def _settle(self, outcome: object) -> bool:
        with self._lock:
            if self._outcome is not _PENDING:
                return False
            self._outcome = outcome
            listeners, self._listeners = self._listeners, {}
        for notify in itertools.chain.from_iterable(listeners.values()):
            # A listener's loop may have been closed since.
            with contextlib.suppress(RuntimeError):
                notify()
        return True

    def _listen(self, name: object, notify: Callable[[], object]) -> None:
        with self._lock:
            if self._outcome is _PENDING:
                self._listeners.setdefault(_key(name), []).append(notify)
                return
        notify()

    def _block(self, timeout: float | None) -> None:
        if self._before_waiting is not None:
            self._before_waiting()
        settled = threading.Lock()
        settled.acquire()
        waits.add(wait := Wait(self, None))
        try:
            self._listen(settled, settled.release)
            if timeout is not None:
                if not settled.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX)):
                    raise TimeoutError(f"no result after {timeout} s; the work goes on")
                return
            while not settled.acquire(timeout=BLOCKED_POLL) and self._outcome is _PENDING:
                if self._while_blocked is not None:
                    self._while_blocked(self)
        finally:
            waits.discard(wait)
            self.remove_done_callback(settled)


class Wait:
    """Somebody's wait for `future`: a task of asyncio's, which `woken` wakes, or else a thread."""

    __slots__ = ("context", "future", "thread", "woken")

    def __init__(self, future: Future[object], woken: asyncio.Future[None] | None) -> None:
        self.future, self.woken = future, woken
        self.thread, self.context = threading.get_ident(), contextvars.copy_context()


#: Those now going on. The debugger looks here for a cell that waits for paused work.
waits: set[Wait] = set()


class OnDemand(Future[T]):
    """`demand` is called with it each time that somebody has begun to wait for it."""

    def __init__(self, finish: Callable[[Any], T], demand: Callable[[Future[T]], None]) -> None:
        super().__init__(finish)
        self._demand = demand

    def _listen(self, name: object, notify: Callable[[], object]) -> None:
        super()._listen(name, notify)
        self._demand(self)


class _ByEquality:
    """A key for a callback that has no hash."""

    def __init__(self, callback: object) -> None:
        self.callback = callback

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByEquality) and other.callback == self.callback


def _key(callback: object) -> object:
    try:
        hash(callback)
    except TypeError:
        return _ByEquality(callback)
    return callback


def settle(future: Future[object], outcome: object) -> bool:
    """False if it had been settled or cancelled already."""
    return future._settle(outcome)


def before_waiting(future: Future[object], check: Callable[[], None]) -> None:
    """`check` may raise to refuse each wait."""
    future._before_waiting = check


def report_blocked(future: Future[object]) -> None:
    """This thread is blocked on something that needs `future`. It raises if that cannot end."""
    if future._while_blocked is not None and not future.done():
        future._while_blocked(future)


def unread_outcome(future: Future[object]) -> tuple[object] | None:
    """What it was settled with, unless `result()` has been worked out from that."""
    return None if future._finish is None else (future._outcome,)


def on_settled(future: Future[object], notify: Callable[[], object]) -> None:
    """Calls `notify` on whichever thread settles the future."""
    future._listen(notify, notify)


def outlast(future: Future[object], patience: float | None = None) -> None:
    """Blocks until it has settled or patience has run out, without looking at how."""
    if not future.done():
        with contextlib.suppress(TimeoutError):
            future._block(patience)


def is_awaited(future: Future[object]) -> bool:
    return bool(future._listeners)


def combine(parts: Sequence[Future[U]], finish: Callable[[list[U]], T]) -> Future[T]:
    """A future of `finish` applied to the results of all `parts`."""

    def while_blocked(_: Future[object]) -> None:
        for part in parts:
            report_blocked(part)

    whole: Future[T] = Future(lambda _: finish([part.result() for part in parts]), while_blocked)

    settled = itertools.count(1)

    def count() -> None:
        if next(settled) == len(parts):
            settle(whole, None)

    for part in parts:
        on_settled(part, count)
    if not parts:
        settle(whole, None)
    return whole


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def loop_scheduler() -> Callable[[Callable[[], object]], object] | None:
    """How another thread runs a function on the caller's loop, if it has one."""
    if (loop := _running_loop()) is not None:
        return loop.call_soon_threadsafe
    if (trio := sys.modules.get("trio")) is not None:
        with contextlib.suppress(RuntimeError):
            run_soon = trio.lowlevel.current_trio_token().run_sync_soon
            return lambda callback: run_soon(_guarded, callback)
    return None


def _on_new_thread(callback: Callable[[], object]) -> None:
    # Not the controller's thread: a callback that blocked there would stop every message.
    threading.Thread(target=_guarded, args=(callback,), name="amonarch-callback").start()


def _guarded(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        _log.exception("a Future's callback raised")


def _waiter() -> tuple[Awaitable[object], Callable[[], object]]:
    """An awaitable of the caller's loop, and a function that wakes it from any thread."""
    if (loop := _running_loop()) is not None:
        woken = loop.create_future()
        return woken, lambda: loop.call_soon_threadsafe(_wake, woken)
    schedule = loop_scheduler()
    if schedule is None:
        raise RuntimeError("a Future can be awaited under asyncio or trio; else call result()")
    event = sys.modules["trio"].Event()
    return event.wait(), lambda: schedule(event.set)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
