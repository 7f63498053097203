"""The file that pdb reads and writes, whose other end is the controller."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from amonarch.protocol.debugging import (
    CtrlC,
    DebugInput,
    Event,
    Kind,
    Prompted,
    Resumed,
    SessionId,
    Unfinished,
    WayOut,
)
from amonarch.protocol.replies import Reply
from amonarch.worker.debug.load import meter
from amonarch.worker.threads import start_vital

_LONGEST_OUTPUT = 1 << 20
_STANDARD = ("stdin", "stdout", "stderr")


class Switchboard:
    """Connects a process's sessions to the controller."""

    def __init__(self, send: Callable[[Reply | Event], None]) -> None:
        self.routes: dict[SessionId, Callable[[DebugInput], None]] = {}
        self._serials = itertools.count()
        self._outgoing: queue.SimpleQueue[Reply | Event] = queue.SimpleQueue()
        # Not sent by the paused thread, where an interrupt could land halfway through a message.
        self.post = self._outgoing.put
        start_vital(lambda: self._send(send), "amonarch-pdb")

    def new_id(self) -> SessionId:
        return os.getpid(), next(self._serials)

    def deliver(self, message: DebugInput) -> None:
        if (route := self.routes.get(message.session)) is not None:
            route(message)

    def _send(self, send: Callable[[Reply | Event], None]) -> None:
        while True:
            send(self._outgoing.get())


class ProducerSessions:
    """Speaks for the sessions of a pipe's producer. `send` takes their input to it."""

    def __init__(self, board: Switchboard, send: Callable[[DebugInput], None]) -> None:
        self._board = board
        self._send = send
        self._open: set[SessionId] = set()
        self._closed = False
        self._post_mortems: queue.SimpleQueue[SessionId | None] = queue.SimpleQueue()

    @property
    def paused(self) -> bool:
        return bool(self._open)

    def pass_on(self, event: Prompted | Resumed) -> None:
        new = event.session not in self._open
        if isinstance(event, Prompted):
            self._open.add(event.session)
            self._board.routes[event.session] = self._send
        else:
            self._open.discard(event.session)
            self._board.routes.pop(event.session, None)
        self._board.post(event)
        if new and isinstance(event, Prompted) and event.kind is Kind.POST_MORTEM:
            self._post_mortems.put(event.session)

    def close(self) -> None:
        for session in list(self._open):
            self.pass_on(Resumed(session, ""))
        self._closed = True
        self._post_mortems.put(None)

    def await_post_mortem(self, patience: float) -> SessionId | None:
        try:
            return None if self._closed else self._post_mortems.get(timeout=patience)
        except queue.Empty:
            return None


class Prompter(Protocol):
    """The debugger that a channel belongs to."""

    def where(self) -> tuple[str, int, str]: ...
    def endings(self, line: str) -> list[str]: ...
    def ctrl_c(self) -> None:
        """Called on another thread."""


class Channel(io.TextIOBase):
    """A session begins with the first read, and lasts until `end`.

    Once `leaving` is set every read finds the end of input, which unwinds nested prompts.
    """

    def __init__(self, board: Switchboard, kind: Kind, stream: str, owner: Prompter) -> None:
        self.session: SessionId | None = None
        self.leaving: WayOut | None = None
        self.reading = False
        #: Set once the prompt is on its way.
        self.waiting = threading.Event()
        self._board, self._kind, self._stream, self._owner = board, kind, stream, owner
        self._written: list[str] = []
        self._inbox: queue.SimpleQueue[DebugInput] = queue.SimpleQueue()

    def write(self, text: str) -> int:
        self._written.append(text)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        if self.leaving is not None:
            return ""
        if self.session is None:
            self.session, self._inbox = self._board.new_id(), queue.SimpleQueue()
            self._board.routes[self.session] = self._deliver
        output, newline, prompt = self._take().rpartition("\n")
        place = (self.session, self._kind, self._stream, self._owner.where())
        try:
            self.reading = True  # first, or pdb would swallow an interrupt that answers the prompt
            self._board.post(Prompted(*place, output + newline, prompt))
            self.waiting.set()
            while isinstance(line := meter.waiting(self._inbox.get).line, Unfinished):
                self._board.post(Prompted(*place, " ".join(self._owner.endings(line.line)), prompt))
        finally:
            self.reading = False
            self.waiting.clear()
        if isinstance(line, WayOut):
            self.leaving = line
        return line + "\n" if isinstance(line, str) else ""

    def _deliver(self, message: DebugInput) -> None:
        if not isinstance(message.line, CtrlC):
            self._inbox.put(message)
        elif not self.reading:
            self._owner.ctrl_c()

    def close(self) -> None:
        """Stays open: `exit()` in `interact` closes stdin."""

    def leave(self, how: WayOut) -> None:
        if (session := self.session) is not None:
            self._inbox.put(DebugInput(session, how))

    def end(self) -> None:
        session, output = self.session, self._take()
        if session is not None:
            self._board.routes.pop(session, None)
            self._board.post(Resumed(session, "" if self.leaving else output))
        elif output:  # of commands that ran on with no prompt
            print(output, end="", file=sys.__stdout__, flush=True)
        self.session = self.leaving = None

    def _take(self) -> str:
        text, self._written = "".join(self._written), []
        if (extra := len(text) - _LONGEST_OUTPUT) > 0:
            half = _LONGEST_OUTPUT // 2
            return f"{text[:half]}\n... {extra} characters left out ...\n{text[-half:]}"
        return text

    @contextlib.contextmanager
    def as_standard_streams(self) -> Iterator[None]:
        """For this thread alone: other streams keep printing to the worker's output."""
        try:
            _divert(self, True)
            yield
        finally:
            _divert(self, False)


def is_prompting() -> bool:
    """Whether this thread is in a session, as it is when it runs one of its commands."""
    return _diverted.channel is not None


def _divert(channel: Channel, on: bool) -> None:
    _diverted.channel = channel if on else None
    try:
        _installing.acquire()  # not `with`, which an interrupt can leave locked in Python 3.14
        (_diverting.add if on else _diverting.discard)(channel)
        for name in _STANDARD:
            stream = getattr(sys, name)
            if _diverting and not isinstance(stream, _PerThread):
                setattr(sys, name, _PerThread(stream))
            elif not _diverting and isinstance(stream, _PerThread):
                setattr(sys, name, stream._usual)
    finally:
        _installing.release()


class _Diverted(threading.local):
    channel: Channel | None = None


class _PerThread:
    def __init__(self, usual: object) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> object:
        return getattr(_diverted.channel or self._usual, name)


_diverted = _Diverted()
_diverting: set[Channel] = set()
_installing = threading.Lock()
