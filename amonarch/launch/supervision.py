"""The controller's side of supervisors: what all launchers have in common."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from amonarch.controller.liveness import check_interval
from amonarch.controller.relays import Relay
from amonarch.launch.options import Options
from amonarch.protocol import supervision
from amonarch.protocol.replies import how_it_ended
from amonarch.protocol.supervision import End, Ended, Leave, Ping, Pong, Start, Started, Vitals
from amonarch.torch_compat.patches import after_fork

#: All that a peer can make reading or writing raise.
CUT = (
    *(OSError, ValueError, anyio.BrokenResourceError, anyio.ClosedResourceError),
    *(anyio.EndOfStream, anyio.IncompleteRead, anyio.DelimiterNotFound),
)
_LEAVING_PATIENCE = 5.0
_Listener = Callable[[Started | Ended | Vitals], None]


class SupervisorLine:
    """The connection to one supervisor. `silence` is how long it has owed an answer.

    A `relay` is part of it: if either fails, the supervisor is given up with all its workers.
    """

    def __init__(self, stream: ByteStream, lost_after: float) -> None:
        self.silence = 0.0
        self.relay: Relay | None = None
        self._has_spoken = False
        self._relay_arrivals, self._relay_silence = 0, 0.0
        self._stream = stream
        self._reader = BufferedByteReceiveStream(stream)
        self._lost_after = lost_after
        self._interval = check_interval(lost_after)
        self._unsent: list[supervision.Order] = []
        self._has_unsent = anyio.Event()
        self._asked = False

    @property
    def is_silent(self) -> bool:
        return max(self.silence, self._relay_silence) + 3 * self._interval >= self._lost_after

    def order(self, order: supervision.Order) -> None:
        self._unsent.append(order)
        self._has_unsent.set()

    async def send(self, *orders: supervision.Order) -> None:
        await self._stream.send(b"".join(map(supervision.to_line, orders)))

    async def receive(self) -> object:
        line = await self._reader.receive_until(b"\n", supervision.LONGEST_LINE)
        return supervision.from_line(line, supervision.Report)

    async def attend(self, heard: _Listener, until_silent: bool = False) -> None:
        """Until the line is cut."""
        async with anyio.create_task_group() as tasks:

            async def until_cut(job: Callable[..., Awaitable[None]], *args: object) -> None:
                with contextlib.suppress(*CUT):
                    await job(*args)
                tasks.cancel_scope.cancel()

            tasks.start_soon(until_cut, self._read, heard)
            tasks.start_soon(until_cut, self._write)
            tasks.start_soon(until_cut, self._ping, until_silent)

    async def dismiss(self, refusal: str = "") -> None:
        """Waits for the supervisor to have ended its workers."""
        patience = 0 if self.is_silent else _LEAVING_PATIENCE
        with anyio.move_on_after(patience, shield=True), contextlib.suppress(*CUT):
            await self.send(Leave(refusal))
            while True:
                await self._stream.receive()

    async def _read(self, heard: _Listener) -> None:
        while True:
            report = await self.receive()
            self._has_spoken, self.silence = True, 0.0  # it may be forking many workers
            if isinstance(report, Pong):
                self._asked = False
                self._check_relay()
            elif isinstance(report, Started | Ended | Vitals):
                heard(report)
            else:
                raise ValueError(f"a supervisor that has joined sent {type(report).__name__}")

    def _check_relay(self) -> None:
        """Something comes through it for each `Pong`."""
        if self.relay is not None:
            before, self._relay_arrivals = self._relay_arrivals, self.relay.arrivals
            unheard = before == self._relay_arrivals
            self._relay_silence = self._relay_silence + self._interval if unheard else 0.0

    async def _write(self) -> None:
        while True:
            await self._has_unsent.wait()
            orders, self._unsent, self._has_unsent = self._unsent, [], anyio.Event()
            # TLS cannot go on after half a write, and `Leave` is still to come. This never waits
            # for the peer: with one ping at a time, the kernel's buffer has room.
            with anyio.CancelScope(shield=True):
                await self.send(*orders)

    async def _ping(self, until_silent: bool) -> None:
        # A supervisor speaks when spoken to, so nothing piles up while the controller is stopped.
        # Workers can go on beside a silent supervisor, unless their commands pass through it.
        while not (self.is_silent and (until_silent or (self.relay and self._has_spoken))):
            if self._asked:
                self.silence += self._interval
            else:
                self._asked = True
                self.order(Ping())
            await anyio.sleep(self._interval)


@dataclasses.dataclass
class Post:
    """A rank's present worker. It has a `line` once a supervisor has been told to start it."""

    serial: int
    address: str
    secret: str = dataclasses.field(default="", repr=False)
    line: SupervisorLine | None = None
    host: str = ""
    pid: int | None = None
    vitals: Vitals | None = None
    output: str | None = None
    over: bool = False


class Supervised:
    """A launcher, but for how supervisors come to be."""

    def __init__(self, size: int, options: Options) -> None:
        self.size = size
        self.options = options
        self.posts: dict[int, Post] = {}
        self.exited: Callable[[int, str], None] = lambda rank, how: None
        self.relayed: Callable[[int, Relay | None, int], None] = lambda rank, relay, serial: None
        self.together: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self._serials = itertools.count()

    def post(self, rank: int, address: str, secret: str = "") -> None:
        self.posts[rank] = Post(next(self._serials), address, secret)

    def vacant(self) -> list[int]:
        """The ranks that wait for a supervisor to start their workers."""
        return [rank for rank, post in self.posts.items() if post.line is None and not post.over]

    def order_start(
        self, rank: int, line: SupervisorLine, host_name: str, **placement: Any
    ) -> None:
        post, options = self.posts[rank], self.options
        post.line, post.host = line, host_name
        post.vitals = Vitals(rank, post.serial, 0, False, "")
        start = Start(
            *(rank, post.serial, self.size),
            address=post.address,
            secret=post.secret,
            heartbeat=check_interval(options.lost_after),
            stall_after=options.stall_after,
            controller=os.getpid(),
            lost_after=options.lost_after,
            **placement,
        )
        self.relayed(rank, line.relay, post.serial)
        line.order(start)

    def heard(self, report: Started | Ended | Vitals) -> None:
        post = self.posts.get(report.rank)
        if post is None or post.serial != report.serial or post.over:
            return  # of a worker that is already lost
        if isinstance(report, Started):
            post.pid = report.pid
        elif isinstance(report, Vitals):
            post.vitals, post.output = report, report.output or None
        else:
            post.output = report.output
            self.exited(report.rank, how_it_ended(report.code))

    def line_cut(self, line: SupervisorLine, how: str) -> None:
        with self.together:
            for rank, post in list(self.posts.items()):
                if post.line is line and not post.over:
                    self.exited(rank, how)

    def vitals(self, rank: int) -> Vitals | None:
        post = self.posts[rank]
        return None if post.line is None or post.line.is_silent else post.vitals

    def end(self, rank: int) -> None:
        if (post := self.posts.get(rank)) is not None:  # or `start` raised
            post.over = True
            if post.line is not None:
                post.line.order(End(rank))

    def epitaph(self, rank: int, printed: str) -> str:
        post = self.posts[rank]
        output = (printed if post.output is None else post.output).rstrip()
        where = f"on host {post.host}" if post.host else "with no host yet"
        process = f", pid {post.pid}" if post.pid else ""
        said = f"Its last output:\n{output}" if output else "It printed nothing."
        return f"{where}{process}. {said}"

    def is_queued(self) -> bool:
        return False

    def awaited(self, ranks: Sequence[int]) -> Sequence[int]:
        return ranks

    def absence(self, ranks: Sequence[int]) -> str:
        return "Raise start_timeout, if torch takes that long to import."


_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(connection: socket.socket) -> socket.socket:
    """A child that held it, such as a DataLoader's, would hide this process's death."""
    after_fork(_let_go_after_fork)
    _private.add(connection)
    return connection


def _let_go_after_fork() -> None:
    if _private:
        with open(os.devnull) as nothing:
            for descriptor in {connection.fileno() for connection in _private} - {-1}:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
