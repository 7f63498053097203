"""Imports torch once, forks workers when the controller says so, and ends them when it goes.

It must never open a socket of nng's or touch CUDA: neither survives a fork.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from amonarch.host.children import Child
from amonarch.host.relay import HostRelay
from amonarch.protocol import supervision
from amonarch.protocol.supervision import End, Ended, Leave, Ping, Pong, Start, Started, Vitals
from amonarch.transport.access import format_address
from amonarch.transport.runtime_directory import tidy_after

_PARENT_CHECK = 0.25


class ControllerLine:
    """The supervisor's end of its connection to the controller. Raises `OSError` once it is cut."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unread = b""

    def send(self, *reports: supervision.Report) -> None:
        self.connection.sendall(b"".join(map(supervision.to_line, reports)))

    @property
    def has_order(self) -> bool:
        return b"\n" in self._unread

    def receive(self) -> supervision.Order | supervision.Report:
        while not self.has_order:
            if not (data := self.connection.recv(1 << 16)):
                raise ConnectionResetError("the connection was closed")
            self._unread += data
            if len(self._unread) > supervision.LONGEST_LINE and not self.has_order:
                raise ConnectionError("the controller's line is garbled: a message has no end")
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return supervision.from_line(line, supervision.Order)
        except ValueError as error:
            raise ConnectionError(f"the controller's line is garbled: {error}") from None


class Supervisor:
    """`memory` holds the shared rings of a local mesh, and `parent` is its controller.

    With `relay`, a second connection to the controller, it relays for its workers. `variables` has
    additions to some ranks' environments.
    """

    def __init__(
        self,
        line: ControllerLine,
        relay: socket.socket | None,
        variables: Mapping[int, Mapping[str, str]],
        memory: int | None = None,
        parent: int | None = None,
    ) -> None:
        self._poller = select.poll()  # `select.select` takes no descriptor above 1,023
        self._relay = None if relay is None else HostRelay(relay, self._poller, self._end_serial)
        self._variables = variables
        self._told: dict[int, Vitals] = {}
        self._line = line
        self._memory = memory
        self._parent = parent
        self._children: list[Child] = []
        #: The controller's process id, until it says `Leave`.
        self._controller = parent

    def run(self) -> Leave:
        """Until the controller says to leave, or is gone: then it raises `OSError`."""
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        gc.freeze()  # or each worker's collector would copy the pages that they share
        poller = self._poller
        for descriptor in (self._line.connection.fileno(), woken):
            poller.register(descriptor, select.POLLIN)
        try:
            # A child of the controller may hold the line open, so the parent is watched as well.
            while self._parent in (None, os.getppid()):
                line = self._line
                patience = 0 if line.has_order else _PARENT_CHECK
                ready = dict(poller.poll(1000 * patience))
                if self._relay is not None:
                    self._relay.serve(ready)
                if woken in ready:
                    os.read(woken, 4096)
                    self._reap()
                if line.has_order or line.connection.fileno() in ready:
                    order = line.receive()
                    if isinstance(order, Leave):
                        self._controller = None
                        return order
                    self._obey(order)
                elif self._relay is not None and self._relay.is_cut:
                    raise ConnectionResetError("the relay's connection was closed")
            raise ConnectionResetError("the controller has exited")
        finally:
            for child in self._children:
                child.kill()
            for child in self._children:
                child.bury()
            if self._controller is not None:
                tidy_after(self._controller)

    def _obey(self, order: object) -> None:
        match order:
            case Start():
                if order.secret:  # by the way that the line took, which may be a tunnel or a NAT
                    host = self._line.connection.getpeername()[0]
                    order = order._replace(address=format_address(host, int(order.address)))
                self._controller = order.controller
                try:
                    self._children.append(child := self._fork(order))
                except OSError as error:  # which must not end the other workers
                    why = f"its supervisor could not start it: {error}"
                    self._line.send(Ended(order.rank, order.serial, 1, why))
                else:
                    self._line.send(Started(order.rank, order.serial, child.pid))
            case End():
                for child in self._children:
                    if child.start.rank == order.rank:
                        child.kill()
            case Ping():
                if self._relay is not None:
                    self._relay.report(heartbeats=True)
                # Only news, since each report costs the controller time.
                before, self._told = self._told, {c.pid: c.vitals() for c in self._children}
                news = [vitals for pid, vitals in self._told.items() if vitals != before.get(pid)]
                self._line.send(*news, Pong())

    def _fork(self, start: Start) -> Child:
        inherited = [self._line.connection.fileno()]
        inherited += [fd for child in self._children for fd in child.descriptors]
        variables = self._variables.get(start.rank, {})
        if self._relay is None:
            return Child(start, self._memory, None, variables, inherited)
        with self._relay.add(start.serial) as theirs:  # if the fork fails, closing this removes it
            inherited += self._relay.descriptors
            return Child(start, self._memory, theirs, variables, inherited)

    def _end_serial(self, serial: int) -> None:
        for child in self._children:
            if child.start.serial == serial:
                child.kill()

    def _reap(self) -> None:
        for child in [child for child in self._children if child.has_exited()]:
            self._children.remove(child)
            if self._relay is not None:
                self._relay.remove(child.start.serial)
            output = child.last_output()
            self._line.send(Ended(child.start.rank, child.start.serial, child.bury(), output))


def supervise_local_mesh(config: dict[str, Any]) -> NoReturn:
    line = ControllerLine(socket.socket(fileno=config["line"]))
    relay = None if config["relay"] is None else socket.socket(fileno=config["relay"])
    try:
        with contextlib.suppress(ConnectionError):
            Supervisor(line, relay, {}, config["memory"], config["controller"]).run()
    except Exception:
        traceback.print_exc()
    finally:
        shutil.rmtree(config["directory"], ignore_errors=True)
        os._exit(0)
