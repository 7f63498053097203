"""The frames of a worker's last few failures, for post-mortems.

`status()` does not count their tensors. Running out of memory frees them, and the frames of that
failure are not kept. A failed producer's process stays until its pipe is closed or its frames are
freed.
"""

from __future__ import annotations

import bdb
import contextlib
import threading
from collections import deque
from types import FrameType, TracebackType
from typing import NamedTuple, Protocol

import torch

from amonarch.protocol.debugging import Kind, SessionId
from amonarch.worker.debug.channel import Switchboard
from amonarch.worker.debug.frames import is_ours, outwards
from amonarch.worker.debug.remote_pdb import RemotePdb
from amonarch.worker.debug.runner import Runner

KEPT = 4
PROMPT_PATIENCE = 10.0
_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class Frames(Protocol):
    """A failure's frames, which are freed with this object."""

    def open(self, board: Switchboard) -> SessionId | str | None:
        """Starts a session, and returns once it has prompted. A string says why it cannot."""


class OwnFrames(NamedTuple):
    stream: str
    error: BaseException
    trace: TracebackType

    @classmethod
    def of(cls, stream: str, error: BaseException) -> OwnFrames | None:
        """`None` unless the error came out of a user's function, and is worth a look."""
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code is not Runner.run.__code__:
            trace = trace.tb_next
        while trace is not None and is_ours(trace.tb_frame):
            trace = trace.tb_next
        if trace is None or isinstance(error, (bdb.BdbQuit, *_OUT_OF_MEMORY)):
            return None
        return cls(stream, error, trace)

    def open(self, board: Switchboard) -> SessionId | str | None:
        # On a thread of its own, so that the streams go on.
        debugger = RemotePdb(board, Kind.POST_MORTEM, self.stream)

        def examine() -> None:
            _examining.add(debugger)
            try:
                debugger.post_mortem(self.error, self.trace)
            finally:
                _examining.remove(debugger)

        try:
            threading.Thread(target=examine, daemon=True).start()
        except RuntimeError:
            return "its worker can start no thread for the session; end some, and try again"
        debugger.channel.waiting.wait(PROMPT_PATIENCE)
        return debugger.channel.session


_examining: set[RemotePdb] = set()


def interrupt_post_mortems() -> list[str]:
    """Ends the commands that post-mortems are running."""
    busy = [debugger for debugger in list(_examining) if debugger.evaluating]
    for debugger in busy:
        debugger.ctrl_c()
    return ["post-mortem"] * len(busy)


class Remains:
    def __init__(self) -> None:
        self._kept: deque[tuple[tuple[int, int], Frames]] = deque(maxlen=KEPT)
        self._callers: deque[FrameType] = deque()

    def keep(self, ident: int, step: int, stream: str, error: BaseException) -> None:
        if (frames := OwnFrames.of(stream, error)) is not None:
            self.add(ident, step, frames)
            self._callers.extend(filter(_returns, outwards(frames.trace.tb_frame.f_back)))

    def add(self, ident: int, step: int, frames: Frames) -> None:
        self._kept.append(((ident, step), frames))

    def release(self) -> None:
        self._kept.clear()
        self.tidy()

    def tidy(self) -> None:
        """A kept frame keeps its callers, and their locals could hold the values of other work."""
        for _ in range(len(self._callers)):
            with contextlib.suppress(IndexError):
                frame = self._callers.popleft()
                try:
                    frame.clear()
                except RuntimeError:  # it has not returned yet
                    self._callers.append(frame)

    def open(self, board: Switchboard, failed: tuple[int, int]) -> SessionId | str:
        """The new session, or why there is none."""
        frames = dict(list(self._kept)).get(failed)
        return (frames and frames.open(board)) or (
            f"its frames are not kept. A worker keeps those of its last {KEPT} failures in remote "
            "functions and open pipes, until release_frames() or running out of memory; a torch "
            "op has none. Run it again, or put breakpoint() before the failing line"
        )


def _returns(frame: FrameType) -> bool:
    """False for the stream's endless loop, and for the thread's frames around it."""
    return is_ours(frame) and frame.f_back is not None and is_ours(frame.f_back)
