"""A worker without its I/O: messages in, replies out."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from amonarch.protocol.commands import (
    AbortGroup,
    AskStatus,
    Batch,
    Exit,
    Message,
    PeerLost,
    Replaced,
    Restore,
)
from amonarch.protocol.replies import Answer, Drained, Posted, Progress
from amonarch.worker import pipes
from amonarch.worker.context import Shared
from amonarch.worker.debug.inspector import Inspector
from amonarch.worker.restoring import restore
from amonarch.worker.stream import Stream

# A fraction of the controller's window: often enough to keep it open, and rare enough to be free.
_REPORT_COMMANDS = 1 << 13
_REPORT_BYTES = 16 << 20
_STATUS_PATIENCE = 0.05


class Worker:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._streams: dict[str, Stream] = {}
        self.inspector = Inspector(shared, self._streams, self._after_streams)
        self._unreported_commands = 0
        self._unreported_bytes = 0

    def handle(self, message: Message) -> None:
        """Never waits for a stream."""
        shared = self._shared
        match message:
            case Batch():
                if shared.device.asynchronous:
                    shared.turnstile.admit(message, shared.rank, shared.device.type)
                execute = self.inspector.execute
                for name, first, nbytes, commands in message.runs:
                    self._stream(name).enqueue(execute, message.epoch, first, nbytes, commands)
            case AskStatus():
                self._after_streams(
                    lambda: shared.reply(Answer(message.ident, self._status())), _STATUS_PATIENCE
                )
            case PeerLost():
                shared.groups.peer_lost(message.failure)
            case AbortGroup():
                shared.groups.abort(message)
            case Posted():
                shared.groups.board.received(message)
            case Replaced():
                shared.groups.replaced(message)
            case Restore():
                restore(shared, message)
            case Exit():
                self._after_streams(self._drained, None)
            case _:
                self.inspector.handle(message)

    def report_progress(self) -> None:
        self._unreported_commands = self._unreported_bytes = 0
        self._shared.reply(Progress(self._progress()))

    def _progress(self) -> dict[str, int]:
        return {name: s.first_uncompleted_ident for name, s in list(self._streams.items())}

    def _stream(self, name: str) -> Stream:
        if name not in self._streams:
            self._streams[name] = Stream(self._shared, name, self._completed)
        return self._streams[name]

    def _completed(self, commands: int, nbytes: int) -> None:
        self._unreported_commands += commands
        self._unreported_bytes += nbytes
        if self._unreported_commands > _REPORT_COMMANDS or self._unreported_bytes > _REPORT_BYTES:
            self.report_progress()

    def _after_streams(self, then: Callable[[], None], patience: float | None) -> None:
        """Calls `then` once the streams have run what they hold now, or patience has run out."""
        idle = [threading.Event() for _ in self._streams]
        for stream, event in zip(self._streams.values(), idle, strict=True):
            stream.when_idle(event.set)

        def wait() -> None:
            start = time.monotonic()
            for event in idle:
                event.wait(None if patience is None else start + patience - time.monotonic())
            then()

        threading.Thread(target=wait, name="amonarch-waiter", daemon=True).start()

    def _drained(self) -> None:
        self._shared.remains.release()
        self._shared.env.clear()  # closes the files that users' objects hold
        pipes.finish_closing()
        self._shared.forward_output(final=True)
        self._shared.reply(Drained())

    def _status(self) -> dict[str, Any]:
        tensors = [v for v in list(self._shared.env.values()) if isinstance(v, torch.Tensor)]
        storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
        streams = list(self._streams.items())
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "tensors": len(tensors),
            "tensor_bytes": sum(storage.nbytes() for storage in storages),
            "first_uncompleted_ident": {"main": 0} | self._progress(),
            "running": {name: what for name, s in streams if (what := s.running())},
        }
