"""The process that runs a pipe's function, beside a worker."""

from __future__ import annotations

import contextlib
import inspect
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from amonarch.protocol.commands import FunctionSpec
from amonarch.protocol.data import Data
from amonarch.protocol.debugging import DebugInput, Event, Kind
from amonarch.protocol.replies import Failure, Reply
from amonarch.shipping import opaque
from amonarch.shipping.exceptions import pickle_error
from amonarch.shipping.generators import reseed
from amonarch.shipping.objects import fill, lift
from amonarch.worker.context import format_error
from amonarch.worker.debug import runner
from amonarch.worker.debug.channel import Switchboard
from amonarch.worker.debug.remains import OwnFrames
from amonarch.worker.functions.loading import Function
from amonarch.worker.pipes import spawning


class Produce(NamedTuple):
    """The first thing that a producer hears."""

    function: FunctionSpec
    arguments: Parcel
    ranks: dict[str, int]
    sizes: dict[str, int]
    max_messages: int
    seed: int


class Parcel(NamedTuple):
    """A user's message, in either direction."""

    skeleton: bytes
    tensors: list[Any]


class Room(NamedTuple):
    """To the producer: the reader has taken a message."""


class LastCall(NamedTuple):
    """To the producer: the pipe is closed, after asking for this many messages in all."""

    wanted: int


class ShowFrames(NamedTuple):
    """To a producer that has failed: open a post-mortem."""


ToProducer = Produce | Parcel | Failure | Room | LastCall | ShowFrames | DebugInput


class Taken(NamedTuple):
    """From the producer: it has read this many more bytes."""

    nbytes: int


class ProducerEnded(NamedTuple):
    """From the producer. It raised if there is `text`, or was sent a value that had failed."""

    text: str = ""
    exception: bytes = b""
    upstream: Failure | None = None
    #: It stays, for a post-mortem, until it is killed.
    lingers: bool = False


class _Upstream(BaseException):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Closed(BaseException):
    """Unwinds a producer that sends to a closed pipe."""


class _NoMore(EOFError):
    pass


class ProducerPipe:
    """What a pipe's function talks through. `ranks` are its worker's coordinates."""

    def __init__(self, connection: Connection, start: Produce) -> None:
        self.ranks = start.ranks
        self.sizes = start.sizes
        self._connection = connection
        self._sending = threading.Lock()
        self._room = threading.Semaphore(start.max_messages)
        self._frames: OwnFrames | None = None
        #: Each message with its size, and `None` after the last.
        self._inbox: queue.SimpleQueue[tuple[Parcel | Failure, int] | None] = queue.SimpleQueue()
        self._sent = 0
        self._wanted: int | None = None

    def send(self, value: object) -> None:
        """Waits while the reader is `max_messages` behind."""
        if self._wanted is None:
            self._room.acquire()
        if self._wanted is not None and self._sent >= self._wanted:
            if self._inbox.qsize() > 1:  # more than the end: it must get to read the rest
                return
            raise _Closed
        self._sent += 1
        skeleton, tensors = lift(value, (torch.Tensor,))
        self._post(Parcel(skeleton, [Data.snapshot(tensor) for tensor in tensors]))

    def recv(self) -> Any:
        """Waits for the controller's next `send`. Raises `EOFError` once the pipe is closed."""
        if (item := self._inbox.get()) is None:
            self._inbox.put(None)
            raise _NoMore("the pipe was closed")
        message, nbytes = item
        self._post(Taken(nbytes))
        if isinstance(message, Failure):
            raise _Upstream(message)
        return fill(*message)

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(_NoMore):
            while True:
                yield self.recv()

    def _post(self, message: Parcel | ProducerEnded | Taken | Reply | Event) -> None:
        payload = pickle.dumps(message, protocol=5)
        with self._sending:
            self._connection.send_bytes(payload)

    def _hear(self, board: Switchboard, payload: bytes) -> None:
        match message := pickle.loads(payload):
            case Parcel() | Failure():
                self._inbox.put((message, len(payload)))
            case Room():
                self._room.release()
            case LastCall():
                self._inbox.put(None)
                self._wanted = message.wanted
                self._room.release()
            case DebugInput():
                board.deliver(message)
            case ShowFrames() if self._frames is not None:
                self._frames.open(board)

    def _listen(self, board: Switchboard) -> None:
        try:
            while True:
                self._hear(board, self._connection.recv_bytes())
        finally:
            os.killpg(0, signal.SIGKILL)  # the worker is gone; so go, with any children


def _produce(
    function: Callable[..., object],
    pipe: ProducerPipe,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> None:
    result = function(pipe, *args, **kwargs)
    if inspect.isgenerator(result):
        for value in result:
            pipe.send(value)


def main(descriptor: int) -> None:
    opaque.in_worker = True
    spawning.install()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    start: Produce = pickle.loads(connection.recv_bytes())
    pipe = ProducerPipe(connection, start)
    board, producing = (
        Switchboard(pipe._post),
        runner.Runner(f"pipe {start.function.name}", Kind.PIPE),
    )
    runner.install(board)
    runner.bind(producing)
    threading.Thread(target=pipe._listen, args=[board], name="amonarch-pipe", daemon=True).start()
    ended = ProducerEnded()
    try:
        reseed(torch.default_generator, start.seed)
        args, kwargs = fill(*start.arguments)
        producing.run(_produce, (Function(start.function).load(), pipe, args, kwargs), {})
    except (_Closed, _NoMore):
        pass
    except _Upstream as upstream:
        ended = ProducerEnded(upstream=upstream.failure)
    except BaseException as error:
        pipe._frames = OwnFrames.of(producing.name, error)
        ended = ProducerEnded(format_error(error), pickle_error(error), lingers=bool(pipe._frames))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    pipe._post(ended)
    if ended.lingers:
        threading.Event().wait()
