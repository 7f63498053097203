"""The table of paused threads, and the conversation with each."""

from __future__ import annotations

import linecache
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, OnDemand, is_awaited, on_settled, settle
from amonarch.controller.sites import name_cells
from amonarch.errors import AmonarchError, MeshClosed, UsageError
from amonarch.protocol.debugging import (
    CtrlC,
    DebugInput,
    Kind,
    Prompted,
    Resumed,
    SessionId,
    Unfinished,
    WayOut,
)

T = TypeVar("T")

_log = logging.getLogger("amonarch")

MakeError = Callable[[], AmonarchError]
_Input = str | WayOut | Unfinished | None


def _outcome(outcome: T | MakeError) -> T:
    if callable(outcome):
        raise outcome()
    return outcome


class DebugSession:
    """One pause of one stream, with its `rank`, `coords` and `stream`. It lasts through stepping,
    and ends when the code runs on.

    `filename`, `lineno` and `function` follow the selected frame. `output` is what pdb wrote last.
    `coords` are those of the whole mesh, whichever view gave the session.
    """

    filename: str
    lineno: int
    function: str
    output: str

    def __init__(self, table: Sessions, rank: int, first: Prompted) -> None:
        self.rank = rank
        self.coords = table.controller.layout.coords(rank)
        self.stream = first.stream
        self._table = table
        self._id = first.session
        self._kind = first.kind
        #: The program has taken it, so no console opens for it.
        self._claimed = first.kind is Kind.POST_MORTEM
        self._invited = self._spoken_to = self._announced = False
        #: Stands for its prompt among the places that a future can wait for.
        self._place = rank, f"session {first.session}"
        self._ended: Future[None] = Future(_outcome)
        self._error: MakeError | None = None
        #: Lines and their futures. The first is with the worker.
        self._inputs: deque[tuple[_Input, Future[object]]] = deque()
        self._note(first)

    def __repr__(self) -> str:
        state = "" if self.paused else " (over)"
        return f"<DebugSession {self._describe()}{state}>"

    @property
    def paused(self) -> bool:
        """Whether the stream is still paused in this session."""
        return not self._ended.done()

    def command(self, line: str) -> Future[str]:
        """Runs one pdb command. Gives what it printed, once pdb prompts again or has let go."""
        check_line(line)
        self._table.driven()
        if not self.paused and self._error is None:
            raise UsageError(
                f"the session on rank {self.rank} is over; get the next with mesh.debugger.next()"
            )
        return self._send(line, str)

    def resume(self) -> Future[None]:
        """Continues, up to the next breakpoint. Safe to repeat."""
        self._table.driven()
        return self._send(WayOut.CONTINUE, lambda _: None)

    def console(self) -> Future[None]:
        """Hands the session to the prompt of the terminal or notebook, until it is over."""
        self._claimed, self._invited = False, True
        self._table.on_pause()
        blocked = self._table.controller.observer.blocked
        ended: Future[None] = Future(_outcome, lambda _: blocked(lambda: [self._place]))
        on_settled(self._ended, lambda: settle(ended, None))
        return ended

    @property
    def _is_busy(self) -> bool:
        return any(not isinstance(line, Unfinished) for line, _ in list(self._inputs))

    def _interrupt(self) -> None:
        self._table.controller.tell(self.rank, DebugInput(self._id, CtrlC()))

    def _describe(self) -> str:
        who = f"rank {self.rank} ({self._table.controller.coords_of(self.rank)})"
        part = f"stream {self.stream}" if self._kind is Kind.STREAM else self.stream
        part = "post-mortem" if self._kind is Kind.POST_MORTEM else part
        return name_cells(f"{who}, {part}, in {self.function} at {self.filename}:{self.lineno}")

    @property
    def _location(self) -> str:
        """As pdb would show it on stopping here."""
        if not self._spoken_to:
            return self.output
        source = linecache.getline(self.filename, self.lineno).strip()
        return f"> {self.filename}({self.lineno}){self.function}()\n" + (
            source and f"-> {source}\n"
        )

    def _note(self, prompted: Prompted) -> None:
        self.filename, self.lineno, self.function = prompted.where
        self.output, self._prompt = prompted.output, prompted.prompt
        self._prompted_at = time.monotonic()

    def _send(self, line: _Input, finish: Callable[[str], T]) -> Future[T]:
        future = Future(lambda outcome: finish(_outcome(outcome)))
        with self._table.changed:
            if self.paused:
                self._inputs.append((line, future))
                if len(self._inputs) == 1:
                    self._send_first()
            else:
                settle(future, self._error or "")
        return future

    def _send_first(self) -> None:
        self._table.controller.tell(self.rank, DebugInput(self._id, self._inputs[0][0]))

    def _prompted(self, prompted: Prompted) -> None:
        if not (self._inputs and isinstance(self._inputs[0][0], Unfinished)):
            self._note(prompted)
            self._spoken_to = True
        if self._inputs:
            settle(self._inputs.popleft()[1], prompted.output)
        if self._inputs:
            self._send_first()

    def _end(self, outcome: str | MakeError) -> None:
        self._error = None if isinstance(outcome, str) else outcome
        settle(self._ended, None)
        while self._inputs:
            settle(self._inputs.popleft()[1], outcome)
            outcome = self._error or ""


def check_line(line: str) -> None:
    if not isinstance(line, str):
        raise TypeError(f"a pdb command is a string such as 'p x', not {line!r}")
    if "\n" in line.rstrip("\n"):
        raise ValueError("a pdb command is one line; send each line on its own")


class Sessions:
    """`changed` guards it all. The controller's lock must not be taken while that is held."""

    def __init__(self, controller: Backend, on_pause: Callable[[], None]) -> None:
        self.controller = controller
        self.on_pause = on_pause
        self.changed = threading.Condition()
        self.mode = "auto"
        self.post_mortem = os.environ.get("AMONARCH_POST_MORTEM", "0") not in ("", "0")
        #: Set when nobody is left to answer a pause.
        self.running_on = False
        self.drivers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._paused: dict[tuple[int, SessionId], DebugSession] = {}
        self._ended_at: dict[tuple[int, str | None], float] = {}
        self._waiters: dict[Future[DebugSession], Sequence[int]] = {}
        self._skipped = False
        self._stopped: MakeError | None = None

    def paused(self) -> list[DebugSession]:
        with self.changed:
            return sorted(self._paused.values(), key=lambda session: session.rank)

    def find(self, rank: int, session: SessionId) -> DebugSession | None:
        return self._paused.get((rank, session))

    def held(self, within: float) -> set[tuple[int, str | None]]:
        """The streams that are paused, or were in the last `within` seconds."""
        with self.changed:
            since = time.monotonic() - within
            recent = {place for place, at in self._ended_at.items() if at > since}
            return recent | held_by(self.paused())

    def driven(self) -> None:
        """Notes that this thread uses the API, and so may be the one to resume."""
        with self.changed:
            self.drivers.add(threading.current_thread())

    def set_mode(self, mode: str) -> None:
        with self.changed:
            self.mode = mode
            self.drivers.clear()
            if mode == "ignore":
                self.detach()
        self.on_pause()

    def next(self, ranks: Sequence[int]) -> Future[DebugSession]:
        """It takes a session only while it is awaited, so that a timeout swallows none."""
        waiter: Future[DebugSession] = OnDemand(_outcome, lambda it: self._offer(it, ranks))
        self._offer(waiter, ranks)
        return waiter

    def detach(self) -> None:
        for session in self.paused():
            session._send(WayOut.DETACH, str)

    def received(self, rank: int, event: Prompted | Resumed) -> None:
        with self.changed:
            session = self._paused.get((rank, event.session))
            if isinstance(event, Resumed):
                if session is not None:
                    self._remove(session, event.output)
            elif session is not None:
                session._prompted(event)
            elif self.running_on or (self.mode == "ignore" and event.kind is not Kind.POST_MORTEM):
                self.controller.tell(rank, DebugInput(event.session, WayOut.DETACH))
                self._note_skipped(event)
            else:
                self._paused[rank, event.session] = DebugSession(self, rank, event)
                waiters, self._waiters = self._waiters, {}
                for waiter in filter(is_awaited, waiters):
                    self._offer(waiter, waiters[waiter])
                self.on_pause()
            self.changed.notify_all()

    def lost(self, rank: int, error: MakeError) -> None:
        with self.changed:
            for session in self.paused():
                if session.rank == rank:
                    self._remove(session, error)

    def stopped(self, why: str) -> None:
        with self.changed:
            self._stopped = lambda: MeshClosed(why)
            for session in self.paused():
                self._remove(session, self._stopped)
            while self._waiters:
                settle(self._waiters.popitem()[0], self._stopped)

    def _note_skipped(self, event: Prompted) -> None:
        if self.mode == "auto" and not self._skipped:
            self._skipped = True
            _log.warning(
                "amonarch: the mesh is closing, so the breakpoint at %s:%d was passed over. "
                "To stop there, await the call's result before closing.",
                *event.where[:2],
            )

    def _remove(self, session: DebugSession, outcome: str | MakeError) -> None:
        del self._paused[session.rank, session._id]
        self._ended_at.update(dict.fromkeys(held_by([session]), time.monotonic()))
        session._end(outcome)
        self.changed.notify_all()

    def _offer(self, waiter: Future[DebugSession], ranks: Sequence[int]) -> None:
        with self.changed:
            if waiter.done():
                return
            for session in self._paused.values():
                if not session._claimed and session.rank in ranks:
                    session._claimed = settle(waiter, session)
                    return
            if self._stopped is not None:
                settle(waiter, self._stopped)
            elif is_awaited(waiter):
                self._waiters.pop(waiter, None)
                others = {w: its for w, its in self._waiters.items() if is_awaited(w)}
                self._waiters = others | {waiter: ranks}


def held_by(sessions: Sequence[DebugSession]) -> set[tuple[int, str | None]]:
    """The ranks and streams that cannot go on. No stream means a pipe."""
    return {
        (session.rank, None if session._kind is Kind.PIPE else session.stream)
        for session in sessions
        if session._kind is not Kind.POST_MORTEM
    }
