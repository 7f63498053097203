"""Which line of a forward pass made a node of autograd's graph."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch.autograd.graph import Node

T = TypeVar("T")

_native: Any = torch._C
_REMEMBERED = 1 << 17
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)

#: Takes whether it is on, and whether it looks for NaNs. No patch sees this one.
set_anomaly_mode: Callable[[bool, bool], None] = _native.set_anomaly_enabled


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the pass that is running has ended well."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return int(_native._autograd._get_sequence_nr())


def is_older_than(number: int) -> bool:
    """Whether the node whose backward is running had been made by then."""
    node = _native._current_autograd_node()
    return node is not None and node._sequence_nr() < number


class Lineage(Generic[T]):
    """For one thread. Autograd numbers each node just before the op of its forward runs."""

    def __init__(self) -> None:
        self._latest: dict[int, T | None] = {}
        self._older: dict[int, T | None] = {}

    def note(self, where: T | None) -> None:
        """An op is running, below autograd."""
        self._latest.setdefault(_native._autograd._get_sequence_nr() - 1, where)
        if len(self._latest) > _REMEMBERED:
            self._older, self._latest = self._latest, {}

    def origin(self, node: Node) -> T | None:
        number = node._sequence_nr()
        return self._latest.get(number) or self._older.get(number)

    @staticmethod
    def noted_by_torch(node: Node) -> tuple[str, int, str] | None:
        """The user's line, if the node was made in anomaly mode."""
        metadata: Any = node.metadata
        frames = filter(None, map(_FRAME.search, reversed(metadata.get("traceback_", ()))))
        theirs = next((frame for frame in frames if not frame[1].startswith(_LIBRARIES)), None)
        return theirs and (theirs[1], int(theirs[2]), theirs[3])
