"""The timer that sends the commands which no full batch or fetch has taken along."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

SHORTEST_TICK = 0.001
_LONGEST_TICK = 0.016
_IDLE_TICK = 0.1


class BatchTimer:
    """Its ticks grow longer under a steady flow. While it `is_idle`, new work must `wake` it.

    `flush` says whether there was any work, and `has_relays` whether any supervisor relays.
    """

    def __init__(self, flush: Callable[[], bool], has_relays: Callable[[], bool]) -> None:
        self.is_idle = False
        self._flush = flush
        self._has_relays = has_relays
        self._next: asyncio.TimerHandle | None = None
        self._length = SHORTEST_TICK
        self._last_work = 0.0

    def start(self) -> None:
        """On the controller's loop."""
        self._loop = asyncio.get_running_loop()
        self._tick()

    def wake(self) -> None:
        assert self._next is not None
        self._next.cancel()
        self._length = SHORTEST_TICK
        if self._has_relays():  # a fetch may be about to take the work along, which saves a message
            self._next = self._loop.call_later(SHORTEST_TICK, self._tick)
        else:
            self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        # Set before the flush: work that this flush misses will then wake us.
        self.is_idle = now - self._last_work > _IDLE_TICK
        # Many workers take many ticks to answer, and one wake costs less than those.
        self.is_idle |= self._length == SHORTEST_TICK and self._has_relays()
        if self._flush():
            self.is_idle, self._last_work = False, now
            delay, self._length = self._length, min(2 * self._length, _LONGEST_TICK)
        else:
            self._length = SHORTEST_TICK
            delay = _IDLE_TICK if self.is_idle else SHORTEST_TICK
        self._next = self._loop.call_later(delay, self._tick)
