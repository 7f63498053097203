"""Serves `amonarch debug`, `status` and `stacks` from inside a controller."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from amonarch.debugger.console import POLL, Complete, Console, Withdrawn
from amonarch.debugger.rendezvous import JsonSocket
from amonarch.debugger.sessions import Sessions
from amonarch.debugger.stacks import ask_each, collect, describe_all
from amonarch.debugger.status.sheet import as_text, sheet_of
from amonarch.debugger.status.survey import Chronicle, Poller
from amonarch.errors import AmonarchError
from amonarch.protocol.debugging import AskActivity, Pause, WayOut
from amonarch.torch_compat.patches import after_fork
from amonarch.transport import runtime_directory

_log = logging.getLogger("amonarch")
_serials = itertools.count()
_ANSWER_PATIENCE = 5.0
_ACCEPT_PAUSE = 0.1
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_after_fork() -> None:
    """A child that held a listener would make a dead controller's socket look alive."""
    for listener in _listeners:
        listener.close()


class _Client:
    """The screen of an attached `amonarch debug`."""

    def __init__(self, wire: JsonSocket) -> None:
        self._wire = wire

    def write(self, text: str) -> None:
        self._wire.send(text=text)

    def read(self, prompt: str, wanted: Callable[[], bool], complete: Complete) -> str | None:
        self._wire.send(prompt=prompt)
        while wanted():
            message = self._wire.receive(POLL) or {}
            if "line" in message:
                return None if message["line"] is None else str(message["line"])
            if "complete" in message:
                self._wire.send(words=complete(message["complete"]))
        self._wire.send(withdrawn=True)
        raise Withdrawn

    def wait(self, done: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        while not done():
            if "interrupt" in (self._wire.receive(0) or {}):
                interrupt()


class Server:
    def __init__(self, table: Sessions, chronicle: Chronicle) -> None:
        self._chronicle = chronicle
        self._table = table
        self._controller = table.controller
        self._listening: tuple[socket.socket, Path] | None = None
        self._attachment = threading.Lock()

    @property
    def attached(self) -> bool:
        return self._attachment.locked()

    def start(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            path = runtime_directory.directory() / f"{os.getpid()}-{next(_serials)}.sock"
            path.unlink(missing_ok=True)  # left by a killed process with the same id
            listener.bind(str(path))
            listener.listen()
        except OSError as error:
            listener.close()
            _log.warning("amonarch: `amonarch debug` will not find this program: %s", error)
            return
        self._listening = (listener, path)
        after_fork(_close_after_fork)
        _listeners.add(listener)
        threading.Thread(
            target=self._accept, args=[listener], name="amonarch-server", daemon=True
        ).start()

    def stop(self) -> None:
        if self._listening is not None:
            (listener, path), self._listening = self._listening, None
            with contextlib.suppress(OSError):
                path.unlink()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`, as closing would not
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while self._listening is not None:
            try:
                connection, _ = listener.accept()
                threading.Thread(
                    target=self._serve, args=[connection], name="amonarch-client", daemon=True
                ).start()
            except (OSError, RuntimeError):  # it has stopped, or is short of descriptors or threads
                time.sleep(_ACCEPT_PAUSE if self._listening else 0)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, KeyError, AmonarchError):
            wire = JsonSocket(connection)
            wire.send(program=" ".join(sys.argv), mesh=str(self._controller.layout))
            request = wire.receive(_ANSWER_PATIENCE) or {}
            if request["command"] == "debug":
                self._debug(wire, bool(request.get("pause")))
            elif request["command"] == "status":
                self._status(wire, bool(request.get("watch")), bool(request.get("all")))
            else:
                wire.send(text=self._stacks() + "\n")
            wire.send(done=True)

    def _debug(self, wire: JsonSocket, pause: bool) -> None:
        table = self._table
        if not self._attachment.acquire(blocking=False):
            wire.send(error="another `amonarch debug` is attached; leave that one first")
            return
        try:
            if pause:
                collect(ask_each(self._controller, Pause), _ANSWER_PATIENCE)
            console, idle = Console(table, _Client(wire), table.paused), False
            while self._listening is not None:
                if table.paused():
                    idle = False
                    wire.receive(0)  # drops a line for a prompt that was taken back
                    console.step()
                    continue
                console.write_late()
                wire.receive(4 * POLL)  # raises if the client has gone
                if not (idle or table.paused()):
                    idle = True
                    wire.send(text="Waiting for a breakpoint. Ctrl-C detaches.\n", idle=True)
            wire.send(text="The mesh has closed.\n")
        finally:
            for session in table.paused():
                if not session._claimed:
                    session._send(WayOut.DETACH, str)
            self._attachment.release()

    def _stacks(self) -> str:
        controller = self._controller
        survey = collect(ask_each(controller, AskActivity), _ANSWER_PATIENCE)
        paused = [f"Paused: {session._describe()}" for session in self._table.paused()]
        return "\n".join([describe_all(controller, survey, controller.layout.ranks), *paused])

    def _status(self, wire: JsonSocket, watch: bool, every_rank: bool) -> None:
        poller = Poller(self._chronicle, self._controller.layout)
        if not watch:
            wire.send(text=as_text(sheet_of(poller.look(), every_rank)) + "\n")
        while watch and self._listening is not None:
            wire.send(sheet=sheet_of(poller.look(), every_rank))
            wire.receive(poller.interval())  # raises if the client has gone
