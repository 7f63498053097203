"""What workers tell each other through the controller: it needs no port, and is authenticated."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.distributed as dist

from amonarch.protocol.replies import Posted

T = TypeVar("T")

_POLL = 0.05


class Noticeboard:
    """What has been posted for this worker, by name. A name with a reader is not kept here."""

    def __init__(self, post: Callable[[Posted], None]) -> None:
        self.post = post
        #: Each gets a `None` for every new entry. Not a `Condition`: functions wait here, and an
        #: interrupt can leave its lock held.
        self.waiters: set[queue.SimpleQueue[None]] = set()
        self._lock = threading.Lock()
        self.entries: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._readers: dict[str, Callable[[str, bytes], None]] = {}

    def subscribe(self, name: str, reader: Callable[[str, bytes], None]) -> None:
        """`reader` gets each key and value, earlier ones too. It must not wait for a stream."""
        with self._lock:
            self._readers[name] = reader
            earlier = self.entries.pop(name, {})
        for key, value in earlier.items():
            reader(key, value)

    def forget(self, topic: str) -> None:
        """Drops its reader, and the entries of the groups whose labels start with it."""
        quoted = repr((topic,))[:-3]  # a store's name is the repr of a tuple, label first
        with self._lock:
            self._readers.pop(topic, None)
            for name in [name for name in self.entries if name.startswith(quoted)]:
                del self.entries[name]

    def received(self, posted: Posted, only_if_open: bool = False) -> None:
        with self._lock:
            if only_if_open and posted.name not in self.entries:
                return
            if (reader := self._readers.get(posted.name)) is None:
                self.entries[posted.name][posted.key] = posted.value
                for waiter in list(self.waiters):
                    waiter.put(None)
                return
        reader(posted.key, posted.value)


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
        self._entries = board.entries[name]

    def set(self, key: str, value: str | bytes) -> None:
        raw = value.encode() if isinstance(value, str) else bytes(value)
        self._board.post(Posted(self._name, self._members, key, raw))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        self._board.waiters.add(news := queue.SimpleQueue[None]())
        try:
            while not self.check(keys):
                if self._aborted.is_set():
                    raise RuntimeError("the group was aborted")
                with contextlib.suppress(queue.Empty):
                    news.get(timeout=_POLL)
        finally:
            self._board.waiters.discard(news)

    def close(self) -> None:
        self._board.entries.pop(self._name, None)

    def clone(self) -> RelayedStore:
        return self


class GatheringStore(RelayedStore):
    """For members that all say as many things. This one is member `index`.

    The first collects what they say and passes it on, so the controller relays two messages for
    each member, and not one for each pair.
    """

    def __init__(
        self,
        board: Noticeboard,
        name: str,
        members: tuple[int, ...],
        aborted: threading.Event,
        index: int,
    ) -> None:
        super().__init__(board, name, members, aborted)
        self._index = index
        self._turns = itertools.count()
        #: What this member set last.
        self.own_value = b""

    def gather(self, ours: T) -> list[T]:
        """Every member's value, which JSON must be able to carry."""
        key, first, others = f"turn {next(self._turns)}", self._members[:1], self._members[1:]
        if self._index:
            said = json.dumps(ours).encode()
            self._board.post(Posted(self._name, first, f"{key} of {self._index}", said))
            return list(json.loads(self.get(key)))
        values = [ours, *(json.loads(self.get(f"{key} of {i + 1}")) for i in range(len(others)))]
        if others:
            self._board.post(Posted(self._name, others, key, json.dumps(values).encode()))
        return values

    def set(self, key: str, value: str | bytes) -> None:
        self.own_value = raw = value.encode() if isinstance(value, str) else bytes(value)
        for their_key, their_value in self.gather((key, raw.hex())):
            self._entries[their_key] = bytes.fromhex(their_value)
