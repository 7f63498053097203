"""A worker's end of a pipe. Receiving only claims a message, so it holds up nothing behind it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

import torch

from amonarch.protocol.commands import ClosePipe, Collect, OpenPipe, PipeClaim, PipeSend
from amonarch.protocol.data import memory_of
from amonarch.protocol.debugging import Prompted, Resumed, SessionId
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failed, Failure, how_it_ended
from amonarch.shipping.exceptions import pickle_error
from amonarch.worker import rng
from amonarch.worker.context import Context, format_error
from amonarch.worker.debug.channel import ProducerSessions, Switchboard
from amonarch.worker.debug.remains import PROMPT_PATIENCE
from amonarch.worker.functions.loading import Function
from amonarch.worker.functions.results import Bundle, keep_promise
from amonarch.worker.pipes import spawning
from amonarch.worker.pipes.producer import (
    LastCall,
    Parcel,
    Produce,
    ProducerEnded,
    Room,
    ShowFrames,
    Taken,
    ToProducer,
)
from amonarch.worker.poison import Missing
from amonarch.worker.threads import start_vital

UNREAD_BYTES = 256 << 20
_SAMPLED = 1 << 14
_CLOSING_PATIENCE = 60.0
_THREAD = "amonarch-pipe"

_closing: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from amonarch.worker.pipes.producer import main; main(int(sys.argv.pop()))"
)


class Claim(Bundle):
    """The pipe's next message, once it comes. Its `answer` is `None` if the data has ended."""

    def __init__(self) -> None:
        super().__init__(None)
        self.failure: Failure | None = None
        self.arrived: concurrent.futures.Future[None] = concurrent.futures.Future()


class _Producer:
    """Matches claims with messages, in order. After `ending`, every further claim gets that."""

    def __init__(self, context: Context, command: OpenPipe) -> None:
        self.name = command.name
        self._context = context
        self._blank = Failure(context.ident, 0, context.rank, "", origin=command.origin)
        self._changed = threading.Condition()
        self._claims: deque[Claim] = deque()
        self._messages: deque[Parcel] = deque()
        self._ending: ProducerEnded | None = None
        self._unread_bytes = 0
        self._claimed = 0
        self._was_sent_to = False
        self._closed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._closer: threading.Thread | None = None
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._relay = ProducerSessions(context.shared.board, self.tell)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, start: Produce) -> None:
        self.tell(start)
        ours, theirs = Pipe()
        with theirs:
            # In a group of its own, so that closing the pipe ends its DataLoader's workers too.
            self._process = process = subprocess.Popen(
                [sys.executable, "-uPc", _BOOTSTRAP, str(theirs.fileno()), json.dumps(sys.path)],
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        try:
            # Started now, so that closing needs no thread that may not be had.
            self._closer = start_vital(self._wind_down, _THREAD)
            reader = start_vital(lambda: self._read(ours), _THREAD)
            start_vital(lambda: self._write(ours, reader), _THREAD)
            start_vital(lambda: self._reap(process, reader), _THREAD)
        except Exception:
            self._kill()
            process.wait()
            self._outgoing.put(None)
            raise

    def tell(self, message: ToProducer) -> None:
        self._outgoing.put(pickle.dumps(message, protocol=5))

    def claim(self) -> Claim:
        with self._changed:
            self._claims.append(claim := Claim())
            self._claimed += 1
            self._match()
        return claim

    def send(self, message: Parcel | Failure) -> None:
        try:
            payload = pickle.dumps(message, protocol=5)
        except MemoryError as error:
            payload = pickle.dumps(self._context.fail(error))
        with self._changed:
            self._changed.wait_for(lambda: self._ending or self._unread_bytes < UNREAD_BYTES)
            if self._ending is None:
                self._was_sent_to = True
                self._unread_bytes += len(payload)
                self._outgoing.put(payload)

    def end(self, ending: ProducerEnded) -> None:
        with self._changed:
            if self._ending is not None:
                return
            if ending.text:
                failure = self._blank._replace(text=ending.text, exception=ending.exception)
                self._context.shared.reply(Failed(failure))
                ending = ProducerEnded(upstream=failure)
            self._ending = ending
            self._context.shared.forward_output()
            self._match()
            self._changed.notify_all()

    def close(self) -> None:
        """Lets the producer read what it was sent and answer what was claimed, and then ends it."""
        # Finalizers call this, so it leaves `_changed` alone: its holder may be sending. No claim
        # follows a close, and two closes can meet only when the producer has ended already.
        closer, self._closer = self._closer, None
        if closer is not None:
            self.tell(LastCall(self._claimed))
            _closing.add(closer)
            self._closed.put(None)

    def _wind_down(self) -> None:
        self._closed.get()
        with self._changed:
            while self._ending is None and (self._was_sent_to or self._claims):
                if not (self._changed.wait(_CLOSING_PATIENCE) or self._relay.paused):
                    error = TimeoutError(
                        f"the pipe {self.name} was closed, and its producer neither read nor "
                        f"returned for {_CLOSING_PATIENCE:g} s, so it was killed"
                    )
                    self.end(ProducerEnded(f"TimeoutError: {error}", pickle_error(error)))
        self.end(ProducerEnded())
        self._kill()

    def _kill(self) -> None:
        with self._changed, contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process is not None and self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _match(self) -> None:
        while self._claims and (self._messages or self._ending is not None):
            claim = self._claims.popleft()
            if self._messages:
                skeleton, claim.items = self._messages.popleft()
                metas, samples = map(Meta.of, claim.items), map(_sample, claim.items)
                claim.answer = (skeleton, [*metas], [*samples])
                self.tell(Room())
            elif self._ending is not None:
                claim.failure = self._ending.upstream
            claim.arrived.set_result(None)

    def _read(self, connection: Connection) -> None:
        try:
            while True:
                self._hear(pickle.loads(connection.recv_bytes()))
        except (EOFError, OSError):
            pass
        except Exception as error:  # no memory for a message, and later ones must not skip it
            self.end(ProducerEnded(format_error(error), pickle_error(error)))
            self._kill()
        self._relay.close()

    def _hear(self, message: Parcel | ProducerEnded | Taken | Prompted | Resumed) -> None:
        if isinstance(message, ProducerEnded):
            if message.lingers:
                self._context.shared.remains.add(self._blank.ident, 0, _Lingering(self))
            self.end(message)
            return
        with self._changed:
            if isinstance(message, Taken):
                self._unread_bytes -= message.nbytes
            elif isinstance(message, Prompted | Resumed):
                self._relay.pass_on(message)
            else:
                self._messages.append(message)
                self._match()
            self._changed.notify_all()

    def _write(self, connection: Connection, reader: threading.Thread) -> None:
        with contextlib.suppress(OSError):
            for payload in iter(self._outgoing.get, None):
                connection.send_bytes(payload)
        reader.join()
        connection.close()

    def _reap(self, process: subprocess.Popen[bytes], reader: threading.Thread) -> None:
        # Left unreaped at first, so that its id is not reused before its group is killed.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        self._kill()
        with self._changed:
            code = process.wait()
        spawning.remove_semaphores(process.pid)
        reader.join(timeout=5)  # for what it sent before it went
        error = RuntimeError(f"the process of the pipe {self.name} {how_it_ended(code)}")
        self.end(ProducerEnded(f"RuntimeError: {error}", pickle_error(error)))
        self._outgoing.put(None)


def _sample(tensor: torch.Tensor) -> int:
    """A checksum of some elements. Where it differs between ranks, so do their tensors."""
    if not tensor.is_cpu or not tensor.numel():
        return 0
    try:
        some = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1]
        some = some.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    except RuntimeError:  # no memory, which the reader of the message will hear of
        return 0
    return zlib.crc32(memory_of(some, some.nbytes))


class _Lingering:
    """The frames of a failed producer. They are in its process, which ends when this is freed."""

    def __init__(self, producer: _Producer) -> None:
        self._producer = producer
        weakref.finalize(self, producer.close)

    def open(self, board: Switchboard) -> SessionId | None:
        self._producer.tell(ShowFrames())
        return self._producer._relay.await_post_mortem(PROMPT_PATIENCE)


def finish_closing() -> None:
    for thread in list(_closing):
        thread.join()


class WorkersPipe:
    """The ref's value. The producer's own threads do not hold it, so deleting the ref ends it."""

    def __init__(self, producer: _Producer) -> None:
        self.producer = producer
        weakref.finalize(self, producer.close)


def _message(
    context: Context, skeleton: bytes, tensors: Sequence[torch.Tensor]
) -> Parcel | Failure:
    if failure := context.poison.first(tensors):
        return failure
    try:
        values = [context.device.download(tensor) for tensor in tensors]
        context.device.finish(context.device.record())
    except Exception as error:
        return context.fail(error)
    return Parcel(skeleton, values)


def open_pipe(
    context: Context, command: OpenPipe, function: Function, *tensors: torch.Tensor
) -> Sequence[WorkersPipe]:
    producer, layout = _Producer(context, command), command.layout
    arguments = _message(context, command.arguments, tensors)
    if isinstance(arguments, Failure):
        producer.end(ProducerEnded(upstream=arguments))
        return [WorkersPipe(producer)]
    sizes = dict(zip(layout.names, layout.sizes, strict=True))
    seed = rng.seed_for(context.rank, command.seed)
    coords = layout.coords(context.rank)
    try:
        producer.start(Produce(function.spec, arguments, coords, sizes, command.max_messages, seed))
    except Exception as error:
        producer.end(ProducerEnded(upstream=context.fail(error)))
    return [WorkersPipe(producer)]


def send(
    context: Context, command: PipeSend, pipe: WorkersPipe, *tensors: torch.Tensor
) -> tuple[()]:
    if not isinstance(pipe, Missing):
        pipe.producer.send(_message(context, command.skeleton, tensors))
    return ()


def claim(context: Context, command: PipeClaim, pipe: WorkersPipe) -> Sequence[Claim | Missing]:
    return [pipe if isinstance(pipe, Missing) else pipe.producer.claim()]


def collect(context: Context, command: Collect, claim: Claim) -> Sequence[object]:
    failure, slots = context.poison.failure_of(claim), command.promise.slots
    if failure is None:
        claim.arrived.result()
        failure = claim.failure
    if failure is None:
        try:
            if claim.answer is None:
                raise EOFError(f"the pipe {command.name} has ended; read it with `async for`")
            name, skeleton = f"the pipe {command.name}", claim.answer[0]
            found, claim.items = list(claim.items), ()
            return keep_promise(name, command.promise, skeleton, found, ())
        except Exception as error:
            failure = context.fail(error)
    return [context.poison.filler(slot.meta if slot else None, failure) for slot in slots]


def close(context: Context, command: ClosePipe, pipe: WorkersPipe) -> tuple[()]:
    if not isinstance(pipe, Missing):
        pipe.producer.close()
    return ()
