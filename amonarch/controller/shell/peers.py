"""One worker, as the controller's loop knows it."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable

from amonarch.controller.liveness import Pulse
from amonarch.controller.relays import Paths, Relay
from amonarch.controller.shell.timer import SHORTEST_TICK
from amonarch.protocol.data import landing_zone
from amonarch.protocol.replies import Answer
from amonarch.transport.link import Link, LinkError


class WorkerPeer(Paths):
    """Its replacement is another peer with another link, so nothing late can reach that one.

    `soon` calls a function on the loop, from any thread. `link_down` is called in that way.
    """

    def __init__(
        self,
        rank: int,
        lost_after: float,
        shared_memory: memoryview | None,
        soon: Callable[..., None],
        link_down: Callable[[WorkerPeer], None],
    ) -> None:
        self.rank = rank
        #: Its supervisor's relay. Messages to it take that only once the worker has greeted.
        self.replies_through: Relay | None = None
        #: How many of the link's messages have been read.
        self.heard = 0
        #: Replies that came through the relay, each with how many messages it must wait for.
        self.early: deque[tuple[int, bytes]] = deque()
        #: Long answers, by ident, until the relay says that it is their turn.
        self.parked: dict[int, Answer] = {}
        self.pulse = Pulse(lost_after)
        self.printed = ""
        self.waited = 0.0
        self.greeted = self.drained = self.lost = False
        # The descriptors that the loop watches. nng opens each when it is first asked for it.
        self._readable: int | None = None
        self._writable: int | None = None
        self._is_polling = False
        self.link = Link(
            functools.partial(soon, link_down, self),
            functools.partial(soon, self._send_rest),
            landing_zone,
            shared_memory,
        )

    def listen(self, receive: Callable[[WorkerPeer], None]) -> None:
        descriptor = self.link.readable_fd
        asyncio.get_running_loop().add_reader(descriptor, receive, self)
        self._readable = descriptor

    def disconnect(self) -> None:
        """The link is then left to close."""
        if not self.lost:
            self.lost = True
            for descriptor in (self._readable, self._writable):
                if descriptor is not None:
                    asyncio.get_running_loop().remove_reader(descriptor)
            self.link.stop_sending()
            self.relay = None
            self.parked.clear()

    def _send_rest(self) -> None:
        if self.lost:
            return
        loop = asyncio.get_running_loop()
        if self.link.flush():
            if self._writable is not None:
                loop.remove_reader(self._writable)
                self._writable = None
            return
        try:
            descriptor = self.link.writable_fd  # which becomes readable when there is room
            loop.add_reader(descriptor, self._send_rest)
            self._writable = descriptor
        except (OSError, LinkError):  # there is no descriptor left to wait on
            if not self._is_polling:
                self._is_polling = True
                loop.call_later(SHORTEST_TICK, self._poll)

    def _poll(self) -> None:
        self._is_polling = False
        self._send_rest()
