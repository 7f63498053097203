"""Closes TLS listeners around a race in nng 1.11, which aborts the process.

Closing a listener cancels its pending accept on one of nng's threads, while its reaper thread frees
the listener. The reaper waits for a cancellation that has not begun, but not for one that is just
ending. nng does not show when it has ended, so the reaper is kept busy for far longer than that.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Iterator

import pynng

_CANCELLING_SECONDS = 0.02
_LONGEST_HOLD = 2.0
_names = itertools.count()


def close_listeners(sockets: Iterable[pynng.Socket]) -> None:
    """Many take no longer than one."""
    if listeners := [listener for socket in sockets for listener in socket.listeners]:
        with _reaper_held():
            for listener in listeners:
                listener.close()
            time.sleep(_CANCELLING_SECONDS)


@contextlib.contextmanager
def _reaper_held() -> Iterator[None]:
    """It is the thread that reports the end of a connection, such as one within this process."""
    held, released = threading.Event(), threading.Event()

    def hold(_: pynng.Pipe) -> None:
        held.set()
        released.wait(_LONGEST_HOLD)

    address = f"inproc://amonarch-{next(_names)}"
    with pynng.Pair0(listen=address), pynng.Pair0() as socket:
        socket.add_post_pipe_remove_cb(hold)
        socket.dial(address, block=True).close()
        try:
            held.wait(_LONGEST_HOLD)
            yield
        finally:
            released.set()
