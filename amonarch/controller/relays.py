"""The controller's end of supervisors' relays, and which path each message takes."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from amonarch.protocol.relaying import LONGEST_COMMANDS, SWITCH, Fanout, Merged
from amonarch.transport.link import Link
from amonarch.transport.wire import Wire, framed


class Relay:
    """The connection to one supervisor's relay. All but `send` is for the controller's loop."""

    def __init__(self, connection: socket.socket) -> None:
        #: Given each reply, with the serials and the counts of the workers that gave it.
        self.heard: Callable[[bytes, dict[int, int]], None] = lambda body, counts: None
        #: How often something has arrived, even part of a message.
        self.arrivals = 0
        self.messages_sent = 0
        self._loop = asyncio.get_running_loop()
        self._wire = Wire(connection, self._backed_up)
        self._is_open = True
        self._untaken: deque[tuple[bytes, dict[int, int]]] = deque()
        self._loop.add_reader(self._wire.descriptor, self._receive)

    @property
    def is_cut(self) -> bool:
        return self._wire.is_cut

    def send(self, fanout: Fanout) -> None:
        self.messages_sent += 1
        self._wire.send(framed(pickle.dumps(fanout)))

    def _receive(self) -> None:
        self.arrivals += 1
        self.hear_out()

    def hear_out(self) -> None:
        """Takes what has arrived. A reply may end a worker, which calls this again."""
        for message in self._wire.receive():
            merged: Merged = pickle.loads(message)
            self._untaken += merged
        while self._untaken:
            self.heard(*self._untaken.popleft())
        if self._wire.is_cut:
            self.close()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._wire.descriptor)
            self._loop.remove_writer(self._wire.descriptor)
            self._wire.close()

    def _backed_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._send_rest, context=contextvars.Context())

    def _send_rest(self) -> None:
        if not self._is_open:
            return
        if self._wire.flush():
            self._loop.remove_writer(self._wire.descriptor)
        else:
            self._loop.add_writer(self._wire.descriptor, self._send_rest)


class Paths:
    """The ways to one worker. `serial` is its name on the `relay`, if it has one and is ready."""

    link: Link
    relay: Relay | None = None
    serial = -1
    #: Whether the worker expects its next message from the relay.
    on_relay = False


class Router:
    """Sends short messages through relays, and long ones through each worker's own link."""

    def __init__(self) -> None:
        # A switch of paths must stay next to the message that it is for.
        self._lock = threading.RLock()

    def send(
        self,
        workers: Iterable[Paths],
        body: bytes,
        attachments: Sequence[memoryview],
        asked: list[int],
    ) -> None:
        """All the `workers` will answer the idents in `asked`."""
        is_short = not attachments and len(body) <= LONGEST_COMMANDS
        audiences: dict[Relay, list[int]] = {}
        latest, serials = None, []
        with self._lock:
            for worker in workers:
                if (relay := worker.relay) is None:
                    worker.link.send(body, attachments)
                    continue
                if relay is not latest:
                    latest, serials = relay, audiences.setdefault(relay, [])
                if is_short:
                    serials.append(worker.serial)
                    if not worker.on_relay:
                        worker.on_relay = True
                        worker.link.send(SWITCH)
                else:
                    if worker.on_relay:
                        worker.on_relay = False
                        serials.append(worker.serial)
                    worker.link.send(body, attachments)
            for relay, serials in audiences.items():
                if serials:
                    relay.send((serials, asked, body) if is_short else (serials, [], SWITCH))
