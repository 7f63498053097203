"""A worker without its I/O: messages in, replies out."""

from __future__ import annotations

import functools
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable

import psutil
import torch

from amonarch.protocol.commands import Replay
from amonarch.protocol.messages import (
    AbortGroup,
    AskStatus,
    Batch,
    Exit,
    Message,
    PeerLost,
    Replaced,
    Restore,
    Retire,
)
from amonarch.protocol.replies import Answer, Crashed, Drained, Posted, Progress
from amonarch.worker.context import Shared
from amonarch.worker.debug.inspector import Inspector
from amonarch.worker.debug.load import meter
from amonarch.worker.debug.watchdog import place_of_work
from amonarch.worker.nccl import transfers
from amonarch.worker.pipes import pipe as pipes
from amonarch.worker.restoring import restore
from amonarch.worker.stream import StreamServer
from amonarch.worker.threads import Job, Spare

# A fraction of the controller's window: often enough to keep it open, and rare enough to be free.
_REPORT_COMMANDS = 1 << 13
_REPORT_BYTES = 16 << 20
_STATUS_PATIENCE = 0.05
# The controller retires streams when it hears of progress, so it must hear soon if many are made.
_REPORT_STREAMS = 8
_DEVICE_FAULT = (
    "cannot use its GPU any more ({}). The usual cause is an index out of range; to get an error "
    "with its line, run the program on a mesh with device='cpu'. It ran"
)
_NO_THREADS = "could not start threads for two streams that a compiled function runs together,"


class Worker:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._streams: dict[str, StreamServer] = {}
        #: Those whose definitions are still in use. They go on where they stopped.
        self._retired: weakref.WeakValueDictionary[str, StreamServer] = (
            weakref.WeakValueDictionary()
        )
        self._spare = Spare(self._guard)
        self._unreported_streams = 0
        self.inspector = Inspector(shared, self._streams, self._after_streams, self._spare)
        self._unreported_commands = 0
        self._unreported_bytes = 0

    def handle(self, message: Message) -> None:
        """Never waits for a stream."""
        shared = self._shared
        match message:
            case Batch():
                if shared.device.asynchronous:
                    shared.turnstile.admit(message, shared.rank, shared.device.type)
                self._take_batch(message)
            case AskStatus():
                self._after_streams(
                    lambda: shared.reply(Answer(message.ident, self._status())),
                    _STATUS_PATIENCE,
                )
            case PeerLost():
                shared.groups.peer_lost(message.failure)
                shared.communicators.review()
            case AbortGroup():
                shared.groups.abort(message)
                shared.communicators.review()
            case Posted():
                shared.groups.peers.board.received(message)
            case Replaced():
                shared.groups.replaced(message)
            case Restore():
                restore(shared, message)
            case Retire():
                self._retire(message.stream)
            case Exit():
                self._after_streams(self._drained, None)
            case _:
                self.inspector.handle(message)

    def tick(self) -> None:
        """At each heartbeat."""
        self._shared.communicators.review()
        self.inspector.tick()
        meter.tick(self._under_way())

    def report_progress(self) -> None:
        self._unreported_commands = self._unreported_bytes = self._unreported_streams = 0
        self._shared.reply(self.heartbeat())

    def heartbeat(self) -> Progress:
        return Progress(self._progress())

    def _progress(self) -> dict[str, int]:
        return {name: s.first_uncompleted_ident for name, s in list(self._streams.items())}

    def _take_batch(self, batch: Batch) -> None:
        execute = self.inspector.execute
        on_spare: list[tuple[int, str]] = []
        for name, first, nbytes, commands in batch.runs:
            stream = self._streams.get(name)
            refs = [command for command in commands if type(command) is int] if not stream else []
            if stream is None and len(refs) == len(commands):
                self._spare.put(functools.partial(self._delete, refs))
                continue
            stream = stream or self._open_stream(name)
            if not stream.work.find_thread():
                on_spare += {(c.serial, name) for c in commands if type(c) is Replay}
            stream.enqueue(execute, batch.epoch, first, nbytes, commands)
        if on_spare and len({serial for serial, _ in on_spare}) < len(set(on_spare)):
            self._shared.reply(Crashed(_NO_THREADS))  # a replay's parts wait for each other

    def _delete(self, refs: list[int]) -> None:
        """For a stream that has nothing else to do, and so needs no thread."""
        for ref in refs:
            self._shared.env.pop(ref, None)

    def _open_stream(self, name: str) -> StreamServer:
        self._unreported_streams += 1
        if self._unreported_streams > _REPORT_STREAMS:
            self.report_progress()
        stream = self._retired.pop(name, None)
        self._streams[name] = stream or StreamServer(
            self._shared, name, self._completed, self._spare
        )
        return self._streams[name]

    def _retire(self, name: str) -> None:
        """No stream is running a command of that one's, nor the other half of its sends."""
        shared = self._shared
        if (stream := self._streams.pop(name, None)) is not None:
            self._retired[name] = stream
            for hosted in stream.context.hosted_groups.values():
                hosted.retire()
            while stream.context.channels:
                stream.context.channels.popitem()[1].put(None, 0)
            stream.rest()
        for streams in [streams for streams in list(shared.mailboxes) if name in streams]:
            del shared.mailboxes[streams]
        transfers.retire(shared, name)
        shared.groups.retire(name)
        shared.communicators.review()

    def _completed(self, commands: int, nbytes: int) -> None:
        self._unreported_commands += commands
        self._unreported_bytes += nbytes
        if self._unreported_commands > _REPORT_COMMANDS or self._unreported_bytes > _REPORT_BYTES:
            self.report_progress()

    def _after_streams(self, then: Callable[[], None], patience: float | None) -> None:
        """Calls `then` once the streams have run what they hold now, or patience has run out."""
        queues = [*(stream.when_idle for stream in self._streams.values()), self._spare.put]
        idle = [threading.Event() for _ in queues]
        for when_idle, event in zip(queues, idle, strict=True):
            when_idle(event.set)

        def wait() -> None:
            start = time.monotonic()
            for event in idle:
                event.wait(None if patience is None else start + patience - time.monotonic())
            then()

        self._spare.run_aside(wait)

    def _guard(self, job: Job) -> None:
        try:
            job()
        except torch.AcceleratorError as error:
            self._shared.reply(Crashed(_DEVICE_FAULT.format(str(error).partition("\n")[0])))
        except BaseException:
            self._shared.reply(Crashed.by_exception())

    def _drained(self) -> None:
        self._shared.remains.release()
        self._shared.env.clear()  # closes the files that users' objects hold
        pipes.finish_closing()
        self._shared.forward_output(final=True)
        self._shared.reply(Drained())

    def _under_way(self) -> int:
        return sum(stream.under_way() for stream in list(self._streams.values()))

    def _status(self) -> dict[str, object]:
        began = time.thread_time()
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
            "is_working": bool(meter.working()),
            "place": place_of_work(stream for _, stream in streams),
            "queued": sum(stream.queued() for _, stream in streams),
            "process_bytes": psutil.Process().memory_info().rss,
            **self._shared.device.memory(),
            **meter.report(self._under_way()),
            "cost": time.thread_time() - began,
        }
