"""Workers' stdout and stderr, labelled and written to the controller's."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable

from amonarch.protocol.replies import Printed


class Output:
    def __init__(self, label: Callable[[int], str]) -> None:
        self._label = label
        self._held: deque[tuple[int, Printed]] = deque()

    def add(self, rank: int, printed: Printed) -> None:
        self._held.append((rank, printed))

    def write_due(self) -> None:
        """Called at least ten times a second."""
        self.write_all()

    def write_all(self) -> None:
        while self._held:
            rank, printed = self._held.popleft()
            label = self._label(rank)
            text = "".join(f"[{label}] {line}\n" for line in printed.text.splitlines())
            # The user's stream may be closed or unable to encode; that must not stop us.
            with contextlib.suppress(Exception):
                stream = getattr(sys, printed.stream)
                stream.write(text)
                stream.flush()
