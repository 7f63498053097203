"""The saves and loads under way, so that those of one directory take effect in program order."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

from amonarch.checkpoint.manifest import Manifest
from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, on_settled
from amonarch.handles.handle import Handle, place_of
from amonarch.torch_compat.patches import after_fork


class Pending(NamedTuple):
    """`tokens` are made, and `finished` settles, when it is done with the directory.

    A save has the other two.
    """

    directory: str
    tokens: Sequence[Handle]
    finished: Future[None]
    manifest: Manifest | None = None
    outcome: Future[None] | None = None

    @property
    def controller(self) -> Backend:
        return place_of(self.tokens[0]).controller


#: Held while a save or load is issued: two threads' steps must not interleave on a stream.
issuing = threading.RLock()

# Directories belong to the process, not to a controller. Entries go on the controller's thread,
# which must not wait for `issuing`, so each access is a single operation on the dict.
_under_way: dict[object, Pending] = {}


def add(pending: Pending) -> None:
    after_fork(_under_way.clear)
    key = object()
    _under_way[key] = pending
    on_settled(pending.finished, lambda: _under_way.pop(key, None))


def since_last_save(directory: str, controller: Backend | None) -> list[Pending]:
    """That save, if it is under way, and the loads after it. The save waits for all before it."""
    found: list[Pending] = []
    for pending in _under_way.copy().values():
        if pending.directory == directory and controller in (None, pending.controller):
            found = [*found, pending] if pending.manifest is None else [pending]
    return found
