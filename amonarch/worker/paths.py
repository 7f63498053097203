"""A worker's two paths to the controller: its own link, and its supervisor's relay."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from amonarch.protocol.relaying import SWITCH
from amonarch.transport.link import Received


class Arrivals:
    """Puts the messages of both paths back in the order in which they were sent. No I/O."""

    def __init__(self) -> None:
        self._by_link: deque[Received] = deque()
        self._by_relay: deque[Received] = deque()
        self._current, self._other = self._by_link, self._by_relay

    def from_link(self, message: Received) -> Iterator[Received]:
        self._by_link.append(message)
        return self._in_turn()

    def from_relay(self, bodies: Iterable[bytes]) -> Iterator[Received]:
        self._by_relay.extend((body, []) for body in bodies)
        return self._in_turn()

    def _in_turn(self) -> Iterator[Received]:
        while self._current:
            if self._current[0][0] == SWITCH:
                self._current.popleft()
                self._current, self._other = self._other, self._current
            else:
                yield self._current.popleft()
