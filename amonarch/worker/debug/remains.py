"""The frames of a worker's last few failures, for post-mortems."""

from __future__ import annotations

import bdb
import contextlib
import threading
from collections import deque
from types import FrameType, TracebackType
from typing import NamedTuple

import torch

from amonarch.protocol.debugging import Kind, SessionId
from amonarch.worker.debug.channel import Switchboard
from amonarch.worker.debug.frames import is_ours, outwards
from amonarch.worker.debug.remote_pdb import RemotePdb
from amonarch.worker.debug.runner import Runner

KEPT = 4
_PROMPT_PATIENCE = 10.0


class _Kept(NamedTuple):
    failed: tuple[int, int]
    stream: str
    error: BaseException
    trace: TracebackType


class Remains:
    def __init__(self) -> None:
        self._kept: deque[_Kept] = deque(maxlen=KEPT)
        self._callers: deque[FrameType] = deque()

    def keep(self, ident: int, step: int, stream: str, error: BaseException) -> None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            self.release()  # a retry needs that memory
            return
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code is not Runner.run.__code__:
            trace = trace.tb_next
        if trace is not None and trace.tb_next is not None and not isinstance(error, bdb.BdbQuit):
            self._kept.append(_Kept((ident, step), stream, error, trace.tb_next))
            self._callers.extend(filter(_returns, outwards(trace.tb_frame)))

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
        """Starts a session on a thread of its own, so that the streams go on."""
        kept = next((each for each in list(self._kept) if each.failed == failed), None)
        if kept is None:
            return (
                f"its frames are not kept. A worker keeps those of its last {KEPT} failures in "
                "remote functions, until release_frames() or running out of memory, and none for "
                "a torch op or a pipe. Run it again, or put breakpoint() before the failing line"
            )
        debugger = RemotePdb(board, Kind.POST_MORTEM, kept.stream)
        arguments = (kept.error, kept.trace)
        threading.Thread(target=debugger.post_mortem, args=arguments, daemon=True).start()
        debugger.channel.waiting.wait(_PROMPT_PATIENCE)
        return debugger.channel.session or "pdb did not start; see the worker's output"


def _returns(frame: FrameType) -> bool:
    """False for the stream's endless loop, and for the thread's frames around it."""
    return is_ours(frame) and frame.f_back is not None and is_ours(frame.f_back)
