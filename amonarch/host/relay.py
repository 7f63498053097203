"""A supervisor's relay: one message from the controller to many workers, and one reply for all."""

from __future__ import annotations

import functools
import pickle
import select
import socket
from collections.abc import Callable

from amonarch.protocol.relaying import HEARTBEAT, NOTE, Fanout, Merged
from amonarch.transport.wire import Wire, framed


class HeldReplies:
    """Holds the answers to a question until all have come, as its future would. No I/O."""

    def __init__(self) -> None:
        #: Whether something is held that the controller could act on.
        self.is_due = False
        self._owing: dict[int, set[int]] = {}
        self._answers: dict[tuple[int, bytes], dict[int, int]] = {}
        self._heartbeats: dict[int, tuple[bytes, int]] = {}

    def expect(self, ident: int, serials: list[int]) -> None:
        if serials:
            self._owing.setdefault(ident, set()).update(serials)

    def add(self, serial: int, ident: int, count: int, body: bytes) -> None:
        if ident == HEARTBEAT:
            self._heartbeats[serial] = body, count
        else:
            self._answers.setdefault((ident, body), {})[serial] = count
            self._stop_expecting(serial, ident)

    def forget(self, serial: int) -> None:
        self._heartbeats.pop(serial, None)
        for ident in list(self._owing):
            self._stop_expecting(serial, ident)
        self.is_due = True

    def _stop_expecting(self, serial: int, ident: int) -> None:
        owing = self._owing.get(ident, set())
        owing.discard(serial)
        if not owing:
            self._owing.pop(ident, None)
            self.is_due = True

    def take(self, *, heartbeats: bool) -> Merged:
        """Fetches in the order of issue, then the questions that skip the streams, then `LAST`."""
        keys = sorted(self._answers, key=lambda key: (key[0] < 0, abs(key[0])))
        merged = [(key[1], self._answers[key]) for key in keys]
        self._answers, self.is_due = {}, False
        if heartbeats:
            alike: dict[bytes, dict[int, int]] = {}
            for serial, (body, count) in self._heartbeats.items():
                alike.setdefault(body, {})[serial] = count
            merged += alike.items()
            self._heartbeats.clear()
        return merged


class HostRelay:
    """Never waits. Each worker has its own queue, so one that does not read holds up no other.

    The controller's window bounds those queues. `cut_off` is told of a worker whose wire has ended.
    """

    def __init__(
        self, connection: socket.socket, poller: select.poll, cut_off: Callable[[int], None]
    ) -> None:
        self._poller = poller
        self._cut_off = cut_off
        self._held = HeldReplies()
        self._workers: dict[int, Wire] = {}
        self._serials: dict[int, int] = {}
        self._controller = self._watched(connection)

    @property
    def descriptors(self) -> list[int]:
        return [self._controller.descriptor, *self._serials]

    @property
    def is_cut(self) -> bool:
        return self._controller.is_cut

    def add(self, serial: int) -> socket.socket:
        """The worker's end of a new wire."""
        ours, theirs = socket.socketpair()
        wire = self._workers[serial] = self._watched(ours)
        self._serials[wire.descriptor] = serial
        return theirs

    def remove(self, serial: int) -> None:
        """What the worker had answered still counts, so it goes ahead of the news of its end."""
        if (wire := self._workers.pop(serial, None)) is not None:
            self._take_notes(serial, wire)
            del self._serials[wire.descriptor]
            self._poller.unregister(wire.descriptor)
            wire.close()
            self._held.forget(serial)
            self.report(heartbeats=False)

    def serve(self, ready: dict[int, int]) -> None:
        """`ready` is what the poller has found."""
        for descriptor, events in ready.items():
            if descriptor == self._controller.descriptor:
                self._flush(self._controller, events)
                self._fan_out()
            elif (serial := self._serials.get(descriptor)) is not None:
                self._flush(wire := self._workers[serial], events)
                if not self._take_notes(serial, wire):
                    self.remove(serial)
                    self._cut_off(serial)
        if self._held.is_due:
            self.report(heartbeats=False)

    def report(self, *, heartbeats: bool) -> None:
        """With `heartbeats`, even an empty message goes, to show that the wire works."""
        if (merged := self._held.take(heartbeats=heartbeats)) or heartbeats:
            self._controller.send(framed(pickle.dumps(merged)))

    def _watched(self, connection: socket.socket) -> Wire:
        self._poller.register(connection, select.POLLIN)
        both = select.POLLIN | select.POLLOUT
        return Wire(connection, functools.partial(self._poller.modify, connection.fileno(), both))

    def _flush(self, wire: Wire, events: int) -> None:
        if events & select.POLLOUT and wire.flush():
            self._poller.modify(wire.descriptor, select.POLLIN)

    def _fan_out(self) -> None:
        for message in self._controller.receive():
            fanout: Fanout = pickle.loads(message)
            serials, asked, body = fanout
            present, frame = [serial for serial in serials if serial in self._workers], framed(body)
            for ident in asked:
                self._held.expect(ident, present)
            for serial in present:
                self._workers[serial].send(frame)

    def _take_notes(self, serial: int, wire: Wire) -> bool:
        """False if no more can come."""
        for note in wire.receive():
            if len(note) < NOTE.size:
                return False
            ident, count = NOTE.unpack_from(note)
            self._held.add(serial, ident, count, note[NOTE.size :])
        return not wire.is_cut
