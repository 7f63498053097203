"""Workers' stdout and stderr, labelled and written to the controller's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from amonarch.protocol.replies import Printed


class Output:
    def __init__(self, label: Callable[[int], str]) -> None:
        self._label = label

    def add(self, rank: int, printed: Printed) -> None:
        label = self._label(rank)
        text = "".join(f"[{label}] {line}\n" for line in printed.text.splitlines())
        # The user's stream may be closed or unable to encode; that must not stop the controller.
        with contextlib.suppress(Exception):
            stream = getattr(sys, printed.stream)
            stream.write(text)
            stream.flush()
