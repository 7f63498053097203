"""The controller's own event loop: links, the batch timer, liveness, start and stop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import torch

from amonarch.controller import exits
from amonarch.controller.controller import Controller
from amonarch.controller.future import Future, on_settled, settle
from amonarch.controller.interrupts import reach_tasks_that_do_not_await
from amonarch.controller.launcher import Launcher, not_launched
from amonarch.controller.liveness import Pulse, check_interval
from amonarch.controller.relays import Paths, Relay, Router
from amonarch.errors import AmonarchError, MeshClosed, WorkerLost
from amonarch.protocol.codec import Garbled, decode, encode
from amonarch.protocol.data import Unreceived, landing_zone
from amonarch.protocol.debugging import Event
from amonarch.protocol.geometry import Layout
from amonarch.protocol.messages import Batch, Exit, Message
from amonarch.protocol.relaying import Unpark
from amonarch.protocol.replies import Answer, Crashed, Drained, Hello, Printed, Progress, Reply
from amonarch.protocol.supervision import LAST_WORDS
from amonarch.transport.link import Link, LinkError

_SHORTEST_TICK = 0.001
_LONGEST_TICK = 0.016
_IDLE_TICK = 0.1
_RETIRING_PERIOD = 0.02
_EXIT_CODE_PATIENCE = 0.3
_CLOSED = "the mesh is closed; fetch what you need before closing, or start a new mesh"


class _Peer(Paths):
    """One worker. Its replacement is another, with another link, so nothing late can reach that."""

    def __init__(self, rank: int, lost_after: float) -> None:
        self.rank = rank
        #: Its supervisor's, from the start. It is sent to once the worker has greeted.
        self.replies_through: Relay | None = None
        #: How many of the link's messages have been read.
        self.heard = 0
        #: Replies that came through the relay, each with how many messages it must wait for.
        self.early: deque[tuple[int, bytes]] = deque()
        #: Long answers, by ident, until the relay says that it is their turn.
        self.parked: dict[int, Answer] = {}
        #: Those that the loop watches, by what it calls. nng opens each when first asked for it.
        self.descriptors: dict[Callable[[_Peer], None], int] = {}
        self.polling = False
        self.pulse = Pulse(lost_after)
        self.printed = ""
        self.waited = 0.0
        self.greeted = False
        self.drained = False
        self.lost = False


class Shell:
    def __init__(
        self,
        layout: Layout,
        launcher: Launcher,
        lost_after: float,
        stall_after: float,
        start_timeout: float,
    ) -> None:
        self.controller = Controller(layout, self)
        self.started: Future[None] = Future(_raise_if_error)
        self._stopped: Future[None] = Future(_raise_if_error)
        self._launcher = launcher
        self._lost_after = lost_after
        self._stall_after = max(stall_after, 1.0)  # heartbeats are a quarter of a second apart
        self.controller.stall_after = self._stall_after
        self._start_timeout = start_timeout
        self._peers: list[_Peer] = []
        #: Those that the launcher knows of. It hears of a replacement a moment later.
        self._launched: dict[int, _Peer] = {}
        self._router = Router()
        self._relayed_bytes = 0
        self._relays: set[Relay] = set()
        self._by_serial: dict[int, _Peer] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop: anyio.Event | None = None
        self._stopping = False
        self._draining = False
        self._start_error: AmonarchError | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tick_length = _SHORTEST_TICK
        self._last_work = self._last_retiring = 0.0
        self._idle = False
        self._thread = threading.Thread(target=self._run, name="amonarch-controller", daemon=True)
        # An editor's debugger holds every other thread at a breakpoint, where `show` needs answers.
        vars(self._thread)["pydev_do_not_trace"] = True

    def start(self) -> None:
        if self._thread.ident is None:
            reach_tasks_that_do_not_await()
            exits.watch(self.controller, self.disown)
            try:
                self._thread.start()
            except RuntimeError:
                exits.forget(self.controller)  # or the exit would wait for it to stop
                raise

    @property
    def frames_sent(self) -> int:
        relayed = sum(relay.messages_sent for relay in list(self._relays))
        return relayed + sum(peer.link.frames_sent for peer in self._peers)

    @property
    def bytes_received(self) -> int:
        return self._relayed_bytes + sum(peer.link.bytes_received for peer in self._peers)

    def send(self, ranks: Sequence[int], message: Message) -> None:
        try:
            body, attachments = encode(message)
            asked = self._asked_by(message, ranks) if self._relays else []
            self._router.send(map(self._peers.__getitem__, ranks), body, attachments, asked)
        except MemoryError:
            # Large data takes no memory to encode, so there is none left at all. A worker that
            # went on without the message would give wrong answers.
            for peer in (self._peers[rank] for rank in ranks):
                peer.relay = None
                peer.link.stop_sending()
                self._soon(self._lose, peer, "missed a message, as the controller had no memory,")

    def _asked_by(self, message: Message, ranks: Sequence[int]) -> list[int]:
        """A relay holds the answers to these until it has them all. It passes others on at once."""
        asking = self.controller.asking
        if type(message) is Batch:  # whose ranks all get the same commands
            return [ident for ident, asked in asking.items() if ranks[0] in asked]
        return [ident for ident in [getattr(message, "ident", None)] if ident in asking]

    def work_pending(self) -> None:
        if self._idle:
            self._idle = False
            self._soon(self._wake)

    def replace(self, rank: int) -> None:
        try:
            peer = self._peers[rank] = self._new_peer(rank)
        except Exception as error:  # what is sent meanwhile goes to the old link, which is closed
            self._soon(self.controller.inbox.worker_lost, rank, not_launched(error))
        else:
            self._soon(self._launch, peer)

    def stop(self, *, drain: bool) -> Future[None]:
        controller = self.controller
        controller.observer.ending(controller.inbox.failures.first_unseen if drain else None)
        controller.refuse_more(_CLOSED)
        if drain and self.started.done():
            self._soon(self._drain)
        else:
            self._stopping = True
            self._soon(self._halt)

        def finish(_: None) -> None:
            exits.forget(self.controller)
            if drain:
                self.controller.raise_unseen()

        if not drain:
            on_settled(self._stopped, lambda: exits.forget(self.controller))
        future = Future(finish)
        on_settled(self._stopped, lambda: settle(future, None))
        return future

    def disown(self) -> None:
        """In a forked child, which has neither the loop's thread nor workers to stop."""
        self.controller.disown()
        self._router = Router()
        for peer in self._peers:
            peer.relay = None
        self._loop, self._stopped = None, Future(_raise_if_error)
        settle(self._stopped, None)

    def _soon(self, callback: Callable[..., None], *args: object) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                # Not in the caller's context, whose activation the timer would then hold forever.
                self._loop.call_soon_threadsafe(callback, *args, context=contextvars.Context())

    def _run(self) -> None:
        why = _CLOSED
        try:
            anyio.run(self._main)
        except BaseException:
            why = f"the controller stopped on an error; start a new mesh.\n{traceback.format_exc()}"
        try:
            self.controller.stopped(why)
        finally:
            if not self.started.done():
                exits.forget(self.controller)
            settle(self.started, self._start_error or MeshClosed(why))
            settle(self._stopped, None)

    async def _main(self) -> None:
        self._stop = anyio.Event()
        self._loop = loop = asyncio.get_running_loop()
        faults: list[BaseException] = []

        def on_fault(_: object, context: dict[str, Any]) -> None:
            faults.append(context.get("exception") or RuntimeError(context["message"]))
            self._halt()

        loop.set_exception_handler(on_fault)
        self._launcher.exited = lambda rank, how: self._lose(self._launched[rank], how)
        self._launcher.together = self.controller.losing
        self._launcher.relayed = self._relayed
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._launcher.run)
                tasks.start_soon(self._watch)
                self._peers += map(self._new_peer, self.controller.layout.ranks)
                for peer in self._peers:
                    self._launch(peer)
                self._tick()
                if not self._stopping:
                    await self._stop.wait()
                self._stopping = True
                tasks.cancel_scope.cancel()
        finally:
            for peer in self._peers:
                self._disconnect(peer)
        if faults:
            raise faults[0]

    def _new_peer(self, rank: int) -> _Peer:
        peer = _Peer(rank, self._lost_after)
        peer.link = Link(
            functools.partial(self._soon, self._link_down, peer),
            functools.partial(self._soon, self._send_rest, peer),
            landing_zone,
            self._launcher.shared_memory(rank),
        )
        return peer

    def _launch(self, peer: _Peer) -> None:
        assert self._loop is not None
        if not (peer.lost or self._stopping):
            self._launched[peer.rank] = peer
            try:
                self._watch_descriptor(peer, peer.link.readable_fd, self._receive)
                self._launcher.start(peer.rank, peer.link)
            except Exception as error:
                self._lose(peer, not_launched(error), epitaph=False)

    def _watch_descriptor(self, peer: _Peer, descriptor: int, job: Callable[[_Peer], None]) -> None:
        assert self._loop is not None
        self._loop.add_reader(descriptor, job, peer)
        peer.descriptors[job] = descriptor

    def _disconnect(self, peer: _Peer) -> None:
        assert self._loop is not None
        if not peer.lost:
            peer.lost = True
            for descriptor in peer.descriptors.values():
                self._loop.remove_reader(descriptor)
            peer.link.close()
            peer.relay = None
            peer.parked.clear()
            self._by_serial.pop(peer.serial, None)

    def _send_rest(self, peer: _Peer) -> None:
        assert self._loop is not None
        if peer.lost:
            return
        if peer.link.flush():
            if (descriptor := peer.descriptors.pop(self._send_rest, None)) is not None:
                self._loop.remove_reader(descriptor)
            return
        try:
            self._watch_descriptor(peer, peer.link.writable_fd, self._send_rest)
        except (OSError, LinkError):  # there is no descriptor left to wait on
            if not peer.polling:
                peer.polling = True
                self._loop.call_later(_SHORTEST_TICK, self._poll_link, peer)

    def _poll_link(self, peer: _Peer) -> None:
        peer.polling = False
        self._send_rest(peer)

    def _receive(self, peer: _Peer) -> None:
        try:
            self._take_replies(peer)
        except (Garbled, LinkError) as error:
            self._lose(peer, f"sent a garbled message ({error})", hear_out=False)

    def _take_replies(self, peer: _Peer) -> None:
        for body, attachments in peer.link.receive():
            reply = decode(body, attachments)
            if attachments and isinstance(reply, Answer) and Unreceived in map(type, attachments):
                reply = Answer(reply.ident, _no_room(peer.rank, sum(map(len, attachments))))
            peer.heard += 1
            if peer.replies_through is not None and isinstance(reply, Answer):
                peer.parked[reply.ident] = reply
            else:
                self._take(peer, reply)
            while peer.early and peer.early[0][0] <= peer.heard and not peer.lost:
                self._take_relayed([peer], peer.early.popleft()[1])

    def _take(self, peer: _Peer, reply: Reply | Event) -> None:
        if isinstance(reply, Hello):
            peer.greeted, peer.relay = True, peer.replies_through
            self.controller.inbox.worker_started(peer.rank)
            if all(other.greeted for other in self._peers):
                settle(self.started, None)
        elif isinstance(reply, Drained):
            peer.drained = True
            self._halt_if_drained()
        elif isinstance(reply, Crashed):
            self._lose(peer, reply.how)
        else:
            if isinstance(reply, Printed):
                peer.printed = (peer.printed + reply.text[-LAST_WORDS:])[-LAST_WORDS:]
            self.controller.inbox.received(peer.rank, reply)
            if isinstance(reply, Progress):
                self._retire_streams()

    def _relayed(self, rank: int, relay: Relay | None, serial: int) -> None:
        peer = self._by_serial[serial] = self._launched[rank]
        peer.replies_through, peer.serial = relay, serial
        if relay is not None and relay not in self._relays:
            relay.heard = self._receive_merged
            self._relays = {relay, *(other for other in self._relays if not other.is_cut)}

    def _receive_merged(self, body: bytes, counts: dict[int, int]) -> None:
        self._relayed_bytes += len(body)
        in_turn = []
        for serial, count in counts.items():
            if (peer := self._by_serial.get(serial)) is None:
                continue  # it is lost
            if count > peer.heard or peer.early:
                peer.early.append((count, body))
            else:
                in_turn.append(peer)
        if in_turn:
            self._take_relayed(in_turn, body)

    def _take_relayed(self, peers: list[_Peer], body: bytes) -> None:
        """One reply, which all of `peers` gave."""
        try:
            reply = decode(body, ())
        except Garbled as error:
            for peer in peers:
                self._lose(peer, f"sent a garbled message ({error})", hear_out=False)
            return
        if isinstance(reply, Progress):
            for peer in peers:
                peer.pulse.relayed = True
            self.controller.inbox.received_alike([peer.rank for peer in peers], reply)
            self._retire_streams()
        elif isinstance(reply, Unpark):
            for peer in peers:
                self._take(peer, peer.parked.pop(reply.ident))
        elif isinstance(reply, Answer) and _can_be_shared(reply.value):
            self.controller.inbox.received_alike([peer.rank for peer in peers], reply)
        else:
            for peer in peers:  # each gets a value of its own, which the program may write
                self._take(peer, reply if peer is peers[0] else decode(body, ()))

    def _retire_streams(self) -> None:
        if (now := time.monotonic()) - self._last_retiring > _RETIRING_PERIOD:
            self._last_retiring = now
            self.controller.retire_streams()

    def _link_down(self, peer: _Peer) -> None:
        assert self._loop is not None
        self._loop.call_later(_EXIT_CODE_PATIENCE, self._lose, peer, "closed its connection")

    def _lose(self, peer: _Peer, how: str, epitaph: bool = True, hear_out: bool = True) -> None:
        if hear_out:
            self._receive(peer)  # its last words may explain it
            if peer.replies_through is not None:
                peer.replies_through.hear_out()
        if peer.lost or self._stopping:
            return
        self._disconnect(peer)
        rank = peer.rank
        why = f"{how} {self._launcher.epitaph(rank, peer.printed)}" if epitaph else how
        self._launcher.end(rank)
        if self.started.done():
            self.controller.inbox.worker_lost(rank, why)
            self._halt_if_drained()
        elif self._start_error is None:
            self._start_error = WorkerLost(f"rank {rank} could not start: it {why}", rank)
            self._halt()

    async def _watch(self) -> None:
        interval = check_interval(self._lost_after)
        while True:
            await anyio.sleep(interval)
            peers = [peer for peer in self._launched.values() if not peer.lost]
            self._check_starts([peer for peer in peers if not peer.greeted], interval)
            for peer in peers:
                self._check_pulse(peer)

    def _check_pulse(self, peer: _Peer) -> None:
        vitals, before = self._launcher.vitals(peer.rank), peer.pulse.silence
        if peer.lost or not (peer.greeted or vitals):
            return
        if how := peer.pulse.check(peer.link.frames_received, vitals):
            self._lose(peer, how)
        elif peer.greeted and before < self._stall_after <= peer.pulse.silence:
            self.controller.inbox.worker_silent(peer.rank, self._stall_after)

    def _check_starts(self, starting: list[_Peer], interval: float) -> None:
        for peer in starting:
            peer.waited += 0 if self._launcher.is_queued() else interval
            if self._draining and self._launcher.vitals(peer.rank) is None:
                self._lose(peer, "had not been replaced when the mesh closed.", epitaph=False)
        if late := [peer.rank for peer in starting if peer.waited >= self._start_timeout]:
            missing = self._launcher.awaited(late)
            how = (
                f"did not come within {self._start_timeout:g} s (start_timeout). Missing ranks: "
                f"{', '.join(map(str, missing))}. {self._launcher.absence(missing)}"
            )
            for rank in missing:
                self._lose(self._launched[rank], how, epitaph=False)

    def _wake(self) -> None:
        assert self._timer is not None and self._loop is not None
        self._timer.cancel()
        self._tick_length = _SHORTEST_TICK
        if self._relays:  # a fetch may be about to take the work along, which saves a message
            self._timer = self._loop.call_later(_SHORTEST_TICK, self._tick)
        else:
            self._tick()

    def _tick(self) -> None:
        assert self._loop is not None
        now = time.monotonic()
        # Set before the flush: work that this flush misses will then wake us.
        self._idle = now - self._last_work > _IDLE_TICK
        # Many workers take many ticks to answer, and one wake costs less than those.
        self._idle |= bool(self._relays) and self._tick_length == _SHORTEST_TICK
        if self.controller.flush_due():
            self._idle, self._last_work = False, now
            delay, self._tick_length = self._tick_length, min(2 * self._tick_length, _LONGEST_TICK)
        else:
            self._tick_length = _SHORTEST_TICK
            delay = _IDLE_TICK if self._idle else _SHORTEST_TICK
        self._timer = self._loop.call_later(delay, self._tick)

    def _drain(self) -> None:
        if not self._draining:
            self._draining = True
            self.send(self.controller.layout.ranks, Exit())
            self._halt_if_drained()

    def _halt_if_drained(self) -> None:
        if self._draining and all(peer.drained or peer.lost for peer in self._peers):
            self._halt()

    def _halt(self) -> None:
        assert self._stop is not None
        self._stop.set()


def _can_be_shared(value: object) -> bool:
    """Of fetched tensors, `fetch_all` copies those that several ranks share."""
    return value is None or (type(value) is list and {*map(type, value)} == {torch.Tensor})


def _no_room(rank: int, nbytes: int) -> MemoryError:
    return MemoryError(
        f"the controller has no memory for the {nbytes:,} bytes that rank {rank} sent. The workers "
        "keep their tensors; free some memory, or fetch less at a time"
    )


def _raise_if_error(outcome: AmonarchError | None) -> None:
    if outcome is not None:
        raise outcome
