"""A worker's main thread, which does its I/O."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence

import torch

from amonarch.protocol.codec import decode, encode
from amonarch.protocol.data import landing_zone
from amonarch.protocol.debugging import Event
from amonarch.protocol.relaying import HEARTBEAT, LAST, LONGEST_REPLY, NOTE, Unpark
from amonarch.protocol.replies import Answer, Crashed, Drained, Hello, Printed, Reply
from amonarch.protocol.supervision import Start
from amonarch.shipping import opaque
from amonarch.shipping.custom_ops import teach_cloudpickle
from amonarch.transport.link import Link, Received, map_shared
from amonarch.transport.wire import Wire, framed
from amonarch.worker.comms.peers import Peers
from amonarch.worker.comms.registry import Groups
from amonarch.worker.context import Shared
from amonarch.worker.debug import preempt, runner
from amonarch.worker.devices import Cuda, Device
from amonarch.worker.hosted import spmd
from amonarch.worker.output import OutputRelay
from amonarch.worker.paths import Arrivals
from amonarch.worker.worker import Worker

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_UNSENT_OUTPUT_BYTES = 4 << 20
_MESSAGE_BYTES = 200  # what one takes in a queue, beside its text
# Routers forget a connection that has been idle for some minutes.
_LONGEST_QUIET = 60.0


class Process:
    """`outputs` are the files behind stdout and stderr. The supervisor reads `frames_sent`.

    `relay` leads to the supervisor, if that relays for its workers.
    """

    def __init__(
        self,
        start: Start,
        outputs: Sequence[int],
        memory: int | None,
        frames_sent: memoryview,
        relay: socket.socket | None,
    ) -> None:
        rank, size = start.rank, start.size
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(start.local_rank), WORLD_SIZE=str(size))
        os.environ["LOCAL_WORLD_SIZE"] = str(start.local_size)
        torch.set_num_threads(start.threads)
        _keep_freed_memory()
        opaque.in_worker = True
        teach_cloudpickle()
        device = Device() if start.gpu is None else Cuda(start.gpu)
        self._start = start
        self._frames_sent = frames_sent
        shared_memory = None if memory is None else map_shared(memory, rank)
        self._link = Link(_leave, self._wake_to_flush, landing_zone, shared_memory)
        self._wire = None if relay is None else Wire(relay, self._wake_to_flush)
        self._arrivals = Arrivals()
        self._heartbeat_mark, self._link_quiet_until = 0, 0.0
        self._backed_up, self._signal_backed_up = os.pipe()
        os.set_blocking(self._signal_backed_up, False)
        self._output = OutputRelay(outputs, self._send_output, self._has_room_for_output)
        self._output_mark = self._unsent_output = 0
        groups = Groups(
            Peers(rank, device, start.host, self._reply_uninterrupted, start.lost_after)
        )
        forward = self._output.forward
        shared = Shared(rank, size, device, groups, self._reply, forward, start.stall_after)
        if memory is not None and not device.asynchronous:
            shared.reply_borrowed = lambda reply: self._send(reply, self._link.send_borrowed)
        self._board = shared.board
        runner.install(shared.board)
        spmd.install()
        preempt.make_waits_preemptible(runner.in_function)
        self._worker = Worker(shared)

    def run(self) -> None:
        self._link.dial(self._start.address, self._start.secret, attempts=3)
        self._reply(Hello())
        try:
            self._serve()
        except Exception:
            self._reply(Crashed.by_exception())
            signal.pause()  # until the controller has read that, and ends us

    def _reply(self, reply: Reply | Event) -> None:
        # Sent by the thread that has it: handing it to this one would add to every round trip.
        self._send(reply, self._link.send)

    def _send(
        self, reply: Reply | Event, by_link: Callable[[bytes, list[memoryview]], None]
    ) -> None:
        body, attachments = self._encode(reply)
        if self._wire is None or not isinstance(reply, Answer | Drained):
            by_link(body, attachments)
        elif isinstance(reply, Drained):
            self._note(LAST, body)
        elif attachments or len(body) > LONGEST_REPLY:
            by_link(body, attachments)
            self._note(reply.ident, encode(Unpark(reply.ident))[0])
        else:
            self._note(reply.ident, body)

    def _note(self, ident: int, body: bytes) -> None:
        assert self._wire is not None
        self._wire.send(framed(NOTE.pack(ident, self._link.messages_sent) + body))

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
        link, wire = self._link, self._wire
        readable, writable = link.readable_fd, link.writable_fd
        poller = select.poll()
        poller.register(readable, select.POLLIN)
        poller.register(self._backed_up, select.POLLIN)
        if wire is not None:
            poller.register(wire.descriptor, select.POLLIN)
        next_heartbeat = 0.0
        while True:
            now = time.monotonic()
            if now >= next_heartbeat:
                next_heartbeat = now + self._start.heartbeat
                self._output.forward(flush=False)
                self._send_heartbeat(now)
                self._frames_sent[0] = link.frames_sent
                self._worker.tick()
                if opaque.wants_collection:
                    opaque.wants_collection = False
                    gc.collect()
            for ready, events in poller.poll(1000 * (next_heartbeat - now)):
                if ready == readable:
                    self._receive()
                    continue
                if wire is not None and ready == wire.descriptor:
                    self._handle(self._arrivals.from_relay(wire.receive()))
                    if wire.is_cut:
                        _leave()
                    if not events & select.POLLOUT:
                        continue
                if ready == self._backed_up:
                    os.read(ready, 4096)
                poller.register(writable, 0 if link.flush() else select.POLLIN)
                if wire is not None:
                    sending = 0 if wire.flush() else select.POLLOUT
                    poller.register(wire.descriptor, select.POLLIN | sending)

    def _send_heartbeat(self, now: float) -> None:
        """Not behind an earlier one, or they would pile up for a stopped controller."""
        link, wire = self._link, self._wire
        if wire is not None and now < self._link_quiet_until:
            if not wire.is_backed_up:
                self._note(HEARTBEAT, encode(self._worker.heartbeat())[0])
        elif link.has_sent(self._heartbeat_mark):
            self._worker.report_progress()
            self._heartbeat_mark = link.mark
            # Some take the link even if there is a relay, so that a cut of the link alone shows.
            self._link_quiet_until = now + min(self._start.lost_after / 4, _LONGEST_QUIET)

    def _receive(self) -> None:
        for message in self._link.receive():
            self._handle([message] if self._wire is None else self._arrivals.from_link(message))

    def _handle(self, messages: Iterable[Received]) -> None:
        for message in messages:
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
