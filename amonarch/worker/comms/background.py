"""Waits in short steps, between which the caller can see that it should leave."""

from __future__ import annotations

import datetime
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_POLL = datetime.timedelta(milliseconds=50)


class Background(Generic[T]):
    """A wait that cannot be ended, on a thread of its own, so that its caller can leave."""

    def __init__(self, job: Callable[[], T]) -> None:
        self._running = threading.Lock()
        self._running.acquire()
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=[job], name="amonarch-wait", daemon=True).start()

    def _run(self, job: Callable[[], T]) -> None:
        try:
            self.result = job()
        except Exception as error:
            self._error = error
        finally:
            self._running.release()

    def finishes_soon(self) -> bool:
        if not self._running.acquire(timeout=_POLL.total_seconds()):
            return False
        if self._error is not None:
            raise self._error
        return True


def finishes_soon(work: dist.Work | Background[T]) -> bool:
    if isinstance(work, Background):
        return work.finishes_soon()
    try:
        work.wait(_POLL)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True
