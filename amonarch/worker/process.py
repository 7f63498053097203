"""A worker's main thread, which does its I/O."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import signal
import time
from collections.abc import Sequence

import torch

from amonarch.protocol.codec import decode, encode
from amonarch.protocol.data import landing_zone
from amonarch.protocol.debugging import Event
from amonarch.protocol.replies import Answer, Crashed, Hello, Printed, Reply
from amonarch.protocol.supervision import Start
from amonarch.shipping import opaque
from amonarch.shipping.custom_ops import teach_cloudpickle
from amonarch.transport.link import Link, map_shared
from amonarch.worker.comms.groups import Groups
from amonarch.worker.context import Shared
from amonarch.worker.debug import preempt, runner
from amonarch.worker.devices import Cuda, Device
from amonarch.worker.output import OutputRelay
from amonarch.worker.worker import Worker

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_UNSENT_OUTPUT_BYTES = 4 << 20
_MESSAGE_BYTES = 200  # what one takes in a queue, beside its text


class Process:
    """`outputs` are the files behind stdout and stderr. The supervisor reads `frames_sent`."""

    def __init__(
        self, start: Start, outputs: Sequence[int], memory: int | None, frames_sent: memoryview
    ) -> None:
        rank, size = start.rank, start.size
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(start.local_rank), WORLD_SIZE=str(size))
        torch.set_num_threads(start.threads)
        _keep_freed_memory()
        opaque.in_worker = True
        teach_cloudpickle()
        device = Device() if start.gpu is None else Cuda(start.gpu)
        self._start = start
        self._frames_sent = frames_sent
        shared_memory = None if memory is None else map_shared(memory, rank)
        self._link = Link(_leave, self._wake_to_flush, landing_zone, shared_memory)
        self._backed_up, self._signal_backed_up = os.pipe()
        os.set_blocking(self._signal_backed_up, False)
        self._output = OutputRelay(outputs, self._send_output, self._has_room_for_output)
        self._output_mark = self._unsent_output = 0
        groups = Groups(rank, device, start.host, self._reply_uninterrupted, start.lost_after)
        forward = self._output.forward
        shared = Shared(rank, size, device, groups, self._reply, forward, start.stall_after)
        if memory is not None and not device.asynchronous:
            shared.reply_borrowed = lambda reply: self._link.send_borrowed(*self._encode(reply))
        self._board = shared.board
        runner.install(shared.board)
        preempt.make_waits_preemptible(runner.in_function)
        self._worker = Worker(shared)

    def run(self) -> None:
        self._link.dial(self._start.address, self._start.secret)
        self._reply(Hello())
        try:
            self._serve()
        except Exception:
            self._reply(Crashed.by_exception())
            signal.pause()  # until the controller has read that, and ends us

    def _reply(self, reply: Reply | Event) -> None:
        # Sent by the thread that has it: handing it to this one would add to every round trip.
        self._link.send(*self._encode(reply))

    def _reply_uninterrupted(self, reply: Reply) -> None:
        """On a function's thread, an interrupt could land halfway through the message."""
        (self._board.post if runner.in_function() else self._reply)(reply)

    def _encode(self, reply: Reply | Event) -> tuple[bytes, list[memoryview]]:
        try:
            return encode(reply)
        except MemoryError:
            if not isinstance(reply, Answer):
                raise
            why = f"rank {self._start.rank} has no memory to send its answer; fetch less at a time"
            return encode(Answer(reply.ident, MemoryError(why)))

    def _send_output(self, printed: Printed) -> None:
        self._reply(printed)
        self._output_mark = self._link.mark
        self._unsent_output += len(printed.text) + _MESSAGE_BYTES

    def _has_room_for_output(self) -> bool:
        if self._link.has_sent(self._output_mark):
            self._unsent_output = 0
        return self._unsent_output < _UNSENT_OUTPUT_BYTES

    def _wake_to_flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._signal_backed_up, b"!")

    def _serve(self) -> None:
        link = self._link
        readable, writable = link.readable_fd, link.writable_fd
        poller = select.poll()
        poller.register(readable, select.POLLIN)
        poller.register(self._backed_up, select.POLLIN)
        next_heartbeat, last_heartbeat = 0.0, link.mark
        while True:
            now = time.monotonic()
            if now >= next_heartbeat:
                next_heartbeat = now + self._start.heartbeat
                self._output.forward(flush=False)
                if link.has_sent(last_heartbeat):  # or they would pile up for a stopped controller
                    self._worker.report_progress()
                    last_heartbeat = link.mark
                self._frames_sent[0] = link.frames_sent
                self._worker.tick()
                if opaque.wants_collection:
                    opaque.wants_collection = False
                    gc.collect()
            for ready, _ in poller.poll(1000 * (next_heartbeat - now)):
                if ready == readable:
                    self._receive()
                    continue
                if ready == self._backed_up:
                    os.read(ready, 4096)
                poller.register(writable, 0 if link.flush() else select.POLLIN)

    def _receive(self) -> None:
        for message in self._link.receive():
            self._worker.handle(decode(*message))


def _keep_freed_memory() -> None:
    """Glibc would give a step's activations back to the system, and fault them in again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _leave() -> None:
    """The controller is gone. This ends the worker's children too."""
    os.killpg(0, signal.SIGKILL)
