"""The timer that sends the commands which no full batch or fetch has taken along."""

from __future__ import annotations

import asyncio

from amonarch.controller.controller import Controller
from amonarch.controller.shell.alarm import Alarm

SHORTEST_TICK = 0.001
_IDLE_TICK = 0.1


class BatchTimer:
    """A steady flow keeps putting it off, so that the controller's thread sleeps on.

    Torch frees the GIL often but briefly. A thread that wakes misses it for milliseconds, and each
    op meanwhile pays for waking that thread again.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._alarm: Alarm | None = None

    def start(self) -> None:
        """On the controller's loop."""
        self._loop, self._alarm = asyncio.get_running_loop(), Alarm()
        self._loop.add_reader(self._alarm.descriptor, self._ring, self._alarm)
        self._tick()

    def restart(self) -> None:
        """From any thread, for a batch's first command."""
        if self._alarm is not None:
            self._alarm.set(self._controller.batch_patience)

    def close(self) -> None:
        """Once the loop has ended and the controller takes no more commands."""
        if self._alarm is not None:
            self._alarm.close()

    def _ring(self, alarm: Alarm) -> None:
        if alarm.has_rung() and not self._controller.flush_due():
            alarm.set(SHORTEST_TICK)

    def _tick(self) -> None:
        """For output, and for deletes that no command has taken along."""
        self._controller.inbox.output.write_due()
        self._controller.flush_due()
        self._loop.call_later(_IDLE_TICK, self._tick)
