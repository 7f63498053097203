"""`coalescing`: many commands as one message, or none at all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from amonarch.controller.future import settle
from amonarch.errors import MeshClosed
from amonarch.handles.capture import Capture, capturing, open_capture

_MADE = "it was made in a coalescing() block that raised. The outermost block begins at:"
_NEVER_SENT = "this call was never sent: its coalescing() block raised"


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Inside the block, work is held back. It goes as one message when the outermost block ends.

    If the block raises, nothing is sent, its borrows are undone, and the tensors made in it count
    as dropped. A fetch, a blocking read, `pipe.recv()` and a second controller are refused inside.
    The block belongs to its task. Until it ends, other tasks may not use what it has written, or
    write what it has read.
    """
    if (outer := open_capture()) is not None:
        mark = outer.mark()
        try:
            yield
        except BaseException:
            outer.roll_back(mark, _MADE, _NEVER_SENT)
            raise
        return
    capture = Capture()
    with contextlib.ExitStack() as sending:
        try:
            with capturing(capture):
                yield
            if capture.controller is not None:
                lanes = (entry.lane for entry in capture.entries)
                sending.enter_context(capture.controller.room_for(lanes))
        except BaseException:
            capture.abandon(_MADE, _NEVER_SENT)
            raise
        _send(capture)


def _send(capture: Capture) -> None:
    # Held until their commands are out, or a delete could overtake them.
    survivors = capture.survivors()
    capture.release_claims()
    if capture.controller is not None:
        futures = {id(entry): future for entry, future in capture.askers}
        askers = {at: futures[id(e)] for at, e in enumerate(capture.entries) if id(e) in futures}
        try:
            capture.controller.submit_asking(capture.entries, askers, now=True)
        except MeshClosed as closed:
            for future in futures.values():
                settle(future, closed)
            raise
    del survivors
    capture.forget()
