"""Reads the workers' replies from links and relays, and hands them on in the order of sending."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from amonarch.controller.controller import Controller
from amonarch.controller.relays import Relay
from amonarch.controller.shell.peers import WorkerPeer
from amonarch.protocol.codec import Garbled, decode
from amonarch.protocol.data import Unreceived
from amonarch.protocol.debugging import Event
from amonarch.protocol.relaying import Unpark
from amonarch.protocol.replies import Answer, Crashed, Drained, Hello, Printed, Progress, Reply
from amonarch.protocol.supervision import LAST_WORDS
from amonarch.transport.link import LinkError

_RETIRING_PERIOD = 0.02
_NEWS = (Hello, Drained, Crashed)


class ReplyReader:
    """Replies about a worker's own life go to `news`, and all others to the controller's inbox.

    `garbled` hears of a worker that has sent a message which cannot be read.
    """

    def __init__(
        self,
        controller: Controller,
        news: Callable[[WorkerPeer, Hello | Drained | Crashed], None],
        garbled: Callable[[WorkerPeer, Exception], None],
    ) -> None:
        self.relays: set[Relay] = set()
        self.relayed_bytes = 0
        self._controller = controller
        self._news = news
        self._garbled = garbled
        self._by_serial: dict[int, WorkerPeer] = {}
        self._last_retiring = 0.0

    def receive(self, peer: WorkerPeer) -> None:
        try:
            self._take_replies(peer)
        except (Garbled, LinkError) as error:
            self._garbled(peer, error)

    def _take_replies(self, peer: WorkerPeer) -> None:
        for body, attachments in peer.link.receive():
            reply = decode(body, attachments)
            if attachments and isinstance(reply, Answer) and Unreceived in map(type, attachments):
                reply = Answer(reply.ident, _no_room(peer.rank, sum(map(len, attachments))))
            peer.heard += 1
            if peer.replies_through is not None and isinstance(reply, Answer):
                peer.parked[reply.ident] = reply
            else:
                self._take(peer, reply)
            while peer.early and peer.early[0][0] <= peer.heard and not peer.lost:
                self._take_relayed([peer], peer.early.popleft()[1])

    def _take(self, peer: WorkerPeer, reply: Reply | Event) -> None:
        if isinstance(reply, _NEWS):
            self._news(peer, reply)
        else:
            if isinstance(reply, Printed):
                peer.printed = (peer.printed + reply.text[-LAST_WORDS:])[-LAST_WORDS:]
            self._controller.inbox.received(peer.rank, reply)
            if isinstance(reply, Progress):
                self._retire_streams()

    def forget(self, peer: WorkerPeer) -> None:
        self._by_serial.pop(peer.serial, None)

    def expect(self, peer: WorkerPeer, relay: Relay | None, serial: int) -> None:
        """Its short replies will come through `relay`, if it has one, under this number."""
        self._by_serial[serial] = peer
        peer.replies_through, peer.serial = relay, serial
        if relay is not None and relay not in self.relays:
            relay.heard = self._receive_merged
            self.relays = {relay, *(other for other in self.relays if not other.is_cut)}

    def _receive_merged(self, body: bytes, counts: dict[int, int]) -> None:
        self.relayed_bytes += len(body)
        in_turn = []
        for serial, count in counts.items():
            if (peer := self._by_serial.get(serial)) is None:
                continue  # it is lost
            if count > peer.heard or peer.early:
                peer.early.append((count, body))
            else:
                in_turn.append(peer)
        if in_turn:
            self._take_relayed(in_turn, body)

    def _take_relayed(self, peers: list[WorkerPeer], body: bytes) -> None:
        """One reply, which all of `peers` gave."""
        try:
            reply = decode(body, ())
        except Garbled as error:
            for peer in peers:
                self._garbled(peer, error)
            return
        if isinstance(reply, Progress):
            for peer in peers:
                peer.pulse.relayed = True
            self._controller.inbox.received_alike([peer.rank for peer in peers], reply)
            self._retire_streams()
        elif isinstance(reply, Unpark):
            for peer in peers:
                self._take(peer, peer.parked.pop(reply.ident))
        elif isinstance(reply, Answer) and _can_be_shared(reply.value):
            self._controller.inbox.received_alike([peer.rank for peer in peers], reply)
        else:
            for peer in peers:  # each gets a value of its own, which the program may write
                self._take(peer, reply if peer is peers[0] else decode(body, ()))

    def _retire_streams(self) -> None:
        if (now := time.monotonic()) - self._last_retiring > _RETIRING_PERIOD:
            self._last_retiring = now
            self._controller.retire_streams()


def _can_be_shared(value: object) -> bool:
    """Of fetched tensors, `fetch_all` copies those that several ranks share."""
    return value is None or (type(value) is list and {*map(type, value)} == {torch.Tensor})


def _no_room(rank: int, nbytes: int) -> MemoryError:
    return MemoryError(
        f"the controller has no memory for the {nbytes:,} bytes that rank {rank} sent. The workers "
        "keep their tensors; free some memory, or fetch less at a time"
    )
