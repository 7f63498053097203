"""Launches a worker's device collectives in the order of issue, across its streams.

Two ranks that launched on two NCCL communicators in opposite orders could deadlock.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any


class Turnstile:
    def __init__(self) -> None:
        self._line: deque[Any] = deque()
        self._moved = threading.Condition()

    def enqueue(self, ticket: Any) -> None:
        with self._moved:
            self._line.append(ticket)

    @contextlib.contextmanager
    def turn(self, ticket: Any) -> Iterator[None]:
        """Waits for earlier tickets. One that was never enqueued passes at once."""
        with self._moved:
            in_line = ticket in self._line
            self._moved.wait_for(lambda: not in_line or self._line[0] == ticket)
        try:
            yield
        finally:
            if in_line:
                with self._moved:
                    self._line.popleft()
                    self._moved.notify_all()
