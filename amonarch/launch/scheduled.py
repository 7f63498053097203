"""Workers whose supervisors an engine starts, such as Ray or Slurm."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import queue
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import anyio

from amonarch.launch.listening import Listening
from amonarch.launch.options import Options
from amonarch.protocol.supervision import LAST_WORDS

T = TypeVar("T")

_log = logging.getLogger("amonarch")
_TICK = 0.05
_RELEASE_PATIENCE = 30.0
# The door is open before they start, so to try for longer would only hide a firewall.
_CONNECT_PATIENCE = 30


class FailedStart(NamedTuple):
    """`how` continues "rank 3 could not start: it"."""

    how: str
    output: str = ""


class Standing(NamedTuple):
    """`waiting` tells the user what for. While `queued`, the wait does not count."""

    failures: Mapping[int, FailedStart] = {}
    waiting: str = ""
    queued: bool = False


class Engine(Protocol):
    """Its methods may block. They are called in turn, on a thread of their own."""

    name: str
    #: The most seconds between looks. They are more frequent at first.
    longest_pause: float

    def place(self, ranks: Sequence[int], command: list[str], key: str) -> None:
        """Has one supervisor on each host serve `ranks`, in place of what ran for them before.

        `command` is Python's arguments for that, but for `--rank` and `--env`.
        """

    def look(self, ranks: Sequence[int]) -> Standing:
        """How it stands with those that have yet to join."""

    def release(self) -> None:
        """Gives back all that was asked for."""


class Scheduled(Listening):
    def __init__(
        self,
        engine: Engine,
        size: int,
        options: Options,
        address: str,
        interface: str | None,
        ports: Iterable[int] | None,
    ) -> None:
        self._key = secrets.token_hex(32)
        super().__init__(size, options, address, self._key, interface, ports)
        self._engine = engine
        self._standing = Standing()

    async def run(self) -> None:
        thread = _EngineThread()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(super().run)
                await self._keep_placed(thread)
        finally:
            with anyio.CancelScope(shield=True):
                await self._release(thread)

    def is_queued(self) -> bool:
        return self._standing.queued

    def absence(self, ranks: Sequence[int]) -> str:
        if any(rank in self.guests for rank in ranks):
            return super().absence(ranks)
        running = f"{self._engine.name} has started them; can their hosts reach {self.address}?"
        return "\n".join([self._standing.waiting or running, *self.refusals])

    def epitaph(self, rank: int, printed: str) -> str:
        post = self.posts[rank]
        if post.line is None and post.output is not None:
            return f"Its output:\n{post.output}" if post.output else "It printed nothing."
        return super().epitaph(rank, printed)

    def _absent(self) -> dict[int, int]:
        """The ranks that have no supervisor and need one, with their posts' serials."""
        return {rank: self.posts[rank].serial for rank in self.vacant() if rank not in self.guests}

    async def _keep_placed(self, thread: _EngineThread) -> None:
        placed: dict[int, int] = {}
        absent: dict[int, int] = {}
        placed_at = next_look = 0.0
        while True:
            await anyio.sleep(_TICK)
            before, absent = absent, self._absent()
            if absent != before:
                continue  # a restart may be halfway through a host's ranks
            try:
                if fresh := dict(absent.items() - placed.items()):
                    placed |= fresh
                    await thread.call(self._engine.place, sorted(fresh), self._command(), self._key)
                    placed_at = next_look = anyio.current_time()
                elif absent and anyio.current_time() >= next_look:
                    self._take(await thread.call(self._engine.look, list(absent)), absent)
                    pause = max(0.2, (anyio.current_time() - placed_at) / 8)
                    next_look = anyio.current_time() + min(pause, self._engine.longest_pause)
                elif not absent:
                    self._standing = Standing()
            except Exception as error:
                how = f"was refused by {self._engine.name}."
                failure = FailedStart(how, str(error).strip() or repr(error))
                self._take(Standing(dict.fromkeys(fresh or absent, failure)), absent)

    def _command(self) -> list[str]:
        options = [f"--connect={self.address}", f"--timeout={_CONNECT_PATIENCE}"]
        return ["-P", "-m", "amonarch", "worker", *options]

    def _take(self, standing: Standing, asked: Mapping[int, int]) -> None:
        if standing.waiting not in ("", self._standing.waiting):
            _log.warning("amonarch: %s", standing.waiting)
        self._standing = standing
        absent = self._absent()  # as of now, since the engine took its time
        for rank, failure in standing.failures.items():
            if absent.get(rank) == asked[rank]:
                self.posts[rank].output = failure.output[-LAST_WORDS:].strip()
                self.exited(rank, failure.how)

    async def _release(self, thread: _EngineThread) -> None:
        try:
            with anyio.fail_after(_RELEASE_PATIENCE):
                await thread.call(self._engine.release)
        except Exception as error:
            name = self._engine.name
            _log.warning("amonarch: %s may still hold the mesh's resources: %r", name, error)
        finally:
            thread.stop()


class _EngineThread:
    """Not a pool's, since a mesh may close at exit, when pools take no more work."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="amonarch-engine", daemon=True).start()

    async def call(self, function: Callable[..., T], *args: object) -> T:
        """It runs even if the caller is cancelled, so `release` follows a slow `place`."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def job() -> None:
            try:
                outcome.set_result(function(*args))
            except Exception as error:
                outcome.set_exception(error)

        self._calls.put(job)
        return await asyncio.wrap_future(outcome)

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while job := self._calls.get():
            job()


def check_count(name: str, count: int | None, least: int) -> None:
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{name} must be an integer of {least} or more, not {count!r}")
