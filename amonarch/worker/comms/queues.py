"""Where sent tensors wait until they are received."""

from __future__ import annotations

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

UNRECEIVED_BYTES = 256 << 20


class BoundedQueue(Generic[T]):
    """A queue whose one sender is held back by `UNRECEIVED_BYTES`.

    That cannot deadlock: what fills it was issued earlier, and so were the receives that empty it.
    """

    def __init__(self) -> None:
        self._items: deque[tuple[T, int]] = deque()
        self._nbytes = 0
        self._changed = threading.Condition()

    def is_empty(self) -> bool:
        return not self._items

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._nbytes < UNRECEIVED_BYTES)

    def put(self, item: T, nbytes: int) -> None:
        with self._changed:
            self._items.append((item, nbytes))
            self._nbytes += nbytes
            self._changed.notify_all()

    def peek(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._items)
            return self._items[0][0]

    def drop(self) -> None:
        with self._changed:
            self._nbytes -= self._items.popleft()[1]
            self._changed.notify_all()
