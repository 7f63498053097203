"""Where the members of a group exchange addresses: through the controller, so with no port."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from amonarch.protocol.replies import Posted

_POLL = 0.05


class Noticeboard:
    """What has been posted for this worker's groups, by their names."""

    def __init__(self, post: Callable[[Posted], None]) -> None:
        self.post = post
        self.changed = threading.Condition()
        self._entries: dict[str, dict[str, bytes]] = {}

    def entries(self, name: str) -> dict[str, bytes]:
        return self._entries.setdefault(name, {})

    def received(self, posted: Posted) -> None:
        with self.changed:
            self.entries(posted.name)[posted.key] = posted.value
            self.changed.notify_all()


class RelayedStore(dist.Store):
    """As much of a store as gloo and NCCL use. A wait ends when `aborted` is set."""

    def __init__(
        self, board: Noticeboard, name: str, members: tuple[int, ...], aborted: threading.Event
    ) -> None:
        super().__init__()
        self._board = board
        self._name = name
        self._members = members
        self._aborted = aborted
        self._entries = board.entries(name)

    def set(self, key: str, value: Any) -> None:
        self._board.post(Posted(self._name, self._members, key, bytes(value)))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: Sequence[str], timeout: Any = None) -> None:
        with self._board.changed:
            while not self._board.changed.wait_for(lambda: self.check(keys), _POLL):
                if self._aborted.is_set():
                    raise RuntimeError("the group was aborted while it connected")

    def clone(self) -> RelayedStore:
        return self
