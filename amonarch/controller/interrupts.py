"""Keeps Ctrl-C out of the few steps that must happen whole."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it, at ten times the cost
import threading
from types import FrameType
from typing import Any


class Uninterrupted:
    """Holds SIGINT back until the block ends. A batch sent to half its ranks would hang them."""

    __slots__ = ("_handler", "_held")

    def __enter__(self) -> None:
        self._held: tuple[int, FrameType | None] | None = None
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._hold)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held is not None:
                self._handler(*self._held)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held = (number, frame)
