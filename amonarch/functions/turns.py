"""Messages that go to their readers in order, each once, though some readers give up waiting."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import contextvars
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

from amonarch.controller.future import (
    Future,
    combine,
    is_awaited,
    on_settled,
    report_blocked,
    settle,
)

T = TypeVar("T")


class Delivery(NamedTuple, Generic[T]):
    """A message that has been asked for. `early`, if any, gives it without waiting for `future`."""

    future: Future[T]
    early: Callable[[], T] | None = None


class _Seat(NamedTuple):
    """`woken` settles when its reader should look again. `watch` reports the reader's end."""

    ticket: int
    woken: Future[None]
    watch: object
    #: Its reader has found that the message is not there yet, and so did not mean to skip it.
    polled: bool = False


class Turns(Generic[T]):
    """The reader in seat `n` is due message `n`. When one leaves, those behind it move up."""

    def __init__(self) -> None:
        #: Held to ask for messages. That takes the controller's lock, so `_lock` cannot serve.
        self.asking = threading.RLock()
        self._lock = threading.RLock()
        self._tickets = itertools.count()
        self._seats: list[_Seat] = []
        self._messages: list[Delivery[T]] = []
        self._arrived = 0
        self._dropped: deque[int] = deque()

    def next(self, ask: Callable[[], Delivery[T]]) -> Future[T]:
        """The first message that nobody waits for. `ask` asks for one more."""
        turn = Turn(self, next(self._tickets), ask)
        self.sit(turn)
        return turn

    def spare(self) -> Delivery[T] | None:
        """The first message that nobody waits for. It stays so while `asking` is held."""
        with self._lock:
            self._clear_dropped()
            at = len(self._seats)
            return self._messages[at] if at < len(self._messages) else None

    def add(self, message: Delivery[T]) -> None:
        with self._lock:
            self._messages.append(message)
        on_settled(message.future, self._advance)

    def remove(self, spare: Delivery[T]) -> None:
        with self._lock:
            self._pop(self._messages.index(spare, len(self._seats)))

    def sit(self, turn: Turn[T]) -> Future[None]:
        """Keeps the seat of `turn`, or gives it back. The future says when to `serve` it."""
        with self.asking:
            while True:
                with self._lock:
                    if turn.is_settled():  # by another thread
                        return combine([], lambda _: None)
                    self._clear_dropped()
                    at = self._seat_of(turn.ticket)
                    if at is None and self.spare() is not None:
                        at = self._position(turn.ticket)
                        self._seats.insert(at, self._new_seat(turn))
                    if at is not None:
                        if at < self._arrived:
                            settle(self._seats[at].woken, None)
                        elif self._seats[at].woken.done():  # an earlier reader has come back
                            self._seats[at] = self._new_seat(turn)
                        return self._seats[at].woken
                self.add(turn.ask())

    def serve(self, turn: Turn[T]) -> None:
        """Settles `turn`, if its message is there."""
        with self._lock:
            at = self._seat_of(turn.ticket)
            if at is not None and at < self._arrived and settle(turn, self._messages[at]):
                del self._seats[at]
                self._pop(at)

    def could_serve(self, turn: Turn[T]) -> bool:
        """Without giving a seat back, so that a mere look holds no message up."""
        with self.asking:
            if self._seat_of(turn.ticket) is None and self.spare() is None:
                self.add(turn.ask())
            with self._lock:
                self._clear_dropped()
                if self._position(turn.ticket) < self._arrived:
                    return True
                if (at := self._seat_of(turn.ticket)) is not None:
                    self._seats[at] = self._seats[at]._replace(polled=True)
                return False

    def leave(self, ticket: int) -> None:
        with self._lock:
            if (at := self._seat_of(ticket)) is not None:
                settle(self._seats.pop(at).woken, None)  # for anyone else who waits on that turn
                self._wake_last()

    def _clear_dropped(self) -> None:
        while self._dropped:
            ticket = self._dropped.popleft()
            if (at := self._seat_of(ticket)) is not None and not self._seats[at].polled:
                del self._seats[at]  # a reader that was thrown away unread skips its message
                self._pop(at)
            self.leave(ticket)

    def _position(self, ticket: int) -> int:
        return bisect.bisect_left(self._seats, ticket, key=lambda seat: seat.ticket)

    def _seat_of(self, ticket: int) -> int | None:
        with self._lock:
            at = self._position(ticket)
            return at if at < len(self._seats) and self._seats[at].ticket == ticket else None

    def _new_seat(self, turn: Turn[T]) -> _Seat:
        ticket, dropped = turn.ticket, self._dropped
        watch = weakref.ref(turn, lambda _: dropped.append(ticket))
        return _Seat(ticket, Future(lambda _: None, self._while_blocked), watch)

    def _pop(self, at: int) -> None:
        del self._messages[at]
        self._arrived -= at < self._arrived
        self._advance()

    def _advance(self) -> None:
        with self._lock:
            messages = self._messages
            while self._arrived < len(messages) and messages[self._arrived].future.done():
                self._arrived += 1
                self._wake_last()

    def _wake_last(self) -> None:
        if served := min(self._arrived, len(self._seats)):
            settle(self._seats[served - 1].woken, None)

    def _while_blocked(self, _: Future[object]) -> None:
        for future, _early in self._messages[self._arrived : self._arrived + 1]:
            report_blocked(future)


class Turn(Future[T]):
    """A reader. Its message is fixed only when it is read, so a wait that ends early takes none."""

    def __init__(self, turns: Turns[T], ticket: int, ask: Callable[[], Delivery[T]]) -> None:
        super().__init__(lambda message: message.future.result())
        self.ticket = ticket
        self.ask = ask
        self._turns = turns
        self._was_awaited = False

    def __repr__(self) -> str:
        return super().__repr__() if self.is_settled() else "<amonarch.Future unread>"

    def is_settled(self) -> bool:
        return super().done()

    def done(self) -> bool:
        try:
            return self.is_settled() or self._turns.could_serve(self)
        except Exception:  # which `result` will raise
            return True

    def cancel(self, msg: object = None) -> bool:
        """Leaves the message for the next reader."""
        cancelled = super().cancel(msg)
        self._turns.leave(self.ticket)
        return cancelled

    def exception(self, timeout: float | None = None) -> BaseException | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while not self.is_settled():
                woken = self._turns.sit(self)
                try:
                    woken.result(None if deadline is None else deadline - time.monotonic())
                except TimeoutError:
                    raise TimeoutError(f"no message after {timeout} s; none is lost") from None
                self._turns.serve(self)
        finally:
            self._turns.leave(self.ticket)
        return super().exception()

    def __await__(self) -> Generator[object, None, T]:
        self._was_awaited = True
        try:
            while not self.is_settled():
                yield from self._turns.sit(self).__await__()
                self._turns.serve(self)
        finally:
            self._turns.leave(self.ticket)
        try:
            return self.result()
        finally:
            del self

    def add_done_callback(
        self, callback: Callable[[Future[T]], object], *, context: contextvars.Context | None = None
    ) -> None:
        super().add_done_callback(callback, context=context)
        self._pursue()

    def remove_done_callback(self, callback: object) -> int:
        """This is how `asyncio.wait` gives up."""
        removed = super().remove_done_callback(callback)
        if removed and not is_awaited(self):
            self._turns.leave(self.ticket)
        return removed

    def _pursue(self, _: object = None) -> None:
        """Waits on behalf of the callbacks."""
        if is_awaited(self):
            woken = self._turns.sit(self)
            self._turns.serve(self)
            if not self.is_settled():
                woken.remove_done_callback(self._pursue)
                woken.add_done_callback(self._pursue)

    @property
    def _asyncio_future_blocking(self) -> None:
        """asyncio reads this just before it wraps an awaitable in a task.

        If that task is cancelled before its first step, as `wait_for(..., 0)` does, nothing else
        tells us. Two turns of the loop from now, it has had that step.
        """
        with contextlib.suppress(RuntimeError):
            soon = asyncio.get_running_loop().call_soon
            self._was_awaited = False
            soon(soon, self._leave_unless_awaited)

    def _leave_unless_awaited(self) -> None:
        if not self._was_awaited:
            self._turns.leave(self.ticket)
