"""The controller's own event loop, which starts the workers, watches them and stops them."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from amonarch.controller import exits
from amonarch.controller.controller import Controller
from amonarch.controller.future import Future, on_settled, settle
from amonarch.controller.interrupts import reach_tasks_that_do_not_await
from amonarch.controller.launcher import Launcher, not_launched
from amonarch.controller.liveness import check_interval
from amonarch.controller.relays import Router
from amonarch.controller.shell.peers import WorkerPeer
from amonarch.controller.shell.replies import ReplyReader
from amonarch.controller.shell.timer import BatchTimer
from amonarch.errors import AmonarchError, MeshClosed, WorkerLost
from amonarch.protocol.codec import encode
from amonarch.protocol.geometry import Layout
from amonarch.protocol.messages import Batch, Exit, Message
from amonarch.protocol.replies import Crashed, Drained, Hello
from amonarch.transport.link import Link

_EXIT_CODE_PATIENCE = 0.3
_CLOSED = "the mesh is closed; fetch what you need before closing, or start a new mesh"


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
        self._peers: list[WorkerPeer] = []
        #: Those that the launcher knows of. It hears of a replacement a moment later.
        self._launched: dict[int, WorkerPeer] = {}
        self._unclosed: list[Link] = []
        self._router = Router()
        self._replies = ReplyReader(self.controller, self._take_news, self._garbled)
        self._timer = BatchTimer(self.controller)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop: anyio.Event | None = None
        self._stopping = False
        self._draining = False
        self._start_error: AmonarchError | None = None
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
        relayed = sum(relay.messages_sent for relay in list(self._replies.relays))
        return relayed + sum(peer.link.frames_sent for peer in self._peers)

    @property
    def bytes_received(self) -> int:
        return self._replies.relayed_bytes + sum(peer.link.bytes_received for peer in self._peers)

    def send(self, ranks: Sequence[int], message: Message) -> None:
        try:
            body, attachments = encode(message)
            asked = self._asked_by(message, ranks) if self._replies.relays else []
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
        self._timer.restart()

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
            self._timer.close()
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
        self._launcher.relayed = lambda rank, *how: self._replies.expect(self._launched[rank], *how)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._launcher.run)
                tasks.start_soon(self._watch)
                self._peers += map(self._new_peer, self.controller.layout.ranks)
                for peer in self._peers:
                    self._launch(peer)
                self._timer.start()
                if not self._stopping:
                    await self._stop.wait()
                self._stopping = True
                tasks.cancel_scope.cancel()
        finally:
            for peer in self._peers:
                self._disconnect(peer)
            self._close_links()
        if faults:
            raise faults[0]

    def _new_peer(self, rank: int) -> WorkerPeer:
        memory = self._launcher.shared_memory(rank)
        return WorkerPeer(rank, self._lost_after, memory, self._soon, self._link_down)

    def _launch(self, peer: WorkerPeer) -> None:
        if not (peer.lost or self._stopping):
            self._close_links()  # for their ports
            self._launched[peer.rank] = peer
            try:
                peer.listen(self._replies.receive)
                self._launcher.start(peer.rank, peer.link)
            except Exception as error:
                self._lose(peer, not_launched(error), epitaph=False)

    def _disconnect(self, peer: WorkerPeer) -> None:
        peer.disconnect()
        self._replies.forget(peer)
        self._unclosed.append(peer.link)
        self._soon(self._close_links)

    def _close_links(self) -> None:
        """Together, since a host's many links then take as long as one."""
        links, self._unclosed = self._unclosed, []
        Link.stop_listening(links)
        for link in links:
            link.close()

    def _take_news(self, peer: WorkerPeer, reply: Hello | Drained | Crashed) -> None:
        if isinstance(reply, Hello):
            peer.greeted, peer.relay = True, peer.replies_through
            self.controller.inbox.worker_started(peer.rank)
            if all(other.greeted for other in self._peers):
                settle(self.started, None)
        elif isinstance(reply, Drained):
            peer.drained = True
            self._halt_if_drained()
        else:
            self._lose(peer, reply.how)

    def _garbled(self, peer: WorkerPeer, error: Exception) -> None:
        self._lose(peer, f"sent a garbled message ({error})", hear_out=False)

    def _link_down(self, peer: WorkerPeer) -> None:
        assert self._loop is not None
        self._loop.call_later(_EXIT_CODE_PATIENCE, self._lose, peer, "closed its connection")

    def _lose(
        self, peer: WorkerPeer, how: str, *, epitaph: bool = True, hear_out: bool = True
    ) -> None:
        if hear_out:
            self._replies.receive(peer)  # what it sent last may explain the loss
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

    def _check_pulse(self, peer: WorkerPeer) -> None:
        vitals, before = self._launcher.vitals(peer.rank), peer.pulse.silence
        if peer.lost or not (peer.greeted or vitals):
            return
        if how := peer.pulse.check(peer.link.frames_received, vitals):
            self._lose(peer, how)
        elif peer.greeted and before < self._stall_after <= peer.pulse.silence:
            self.controller.inbox.worker_silent(peer.rank, self._stall_after)

    def _check_starts(self, starting: list[WorkerPeer], interval: float) -> None:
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


def _raise_if_error(outcome: AmonarchError | None) -> None:
    if outcome is not None:
        raise outcome
