"""The backend of a live mesh. It batches commands, and holds back a thread that runs ahead."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from amonarch.controller.backend import Backend, Inventories, Numbered
from amonarch.controller.future import BLOCKED_POLL, Future, settle
from amonarch.controller.inbox import Inbox
from amonarch.controller.interrupts import Uninterrupted
from amonarch.controller.ledger import Answers, Ledger, Question
from amonarch.controller.membership import Membership
from amonarch.controller.network import Network
from amonarch.controller.observer import Observer
from amonarch.controller.outbox import Entry, Lane, Outbox, batches
from amonarch.controller.sites import Site
from amonarch.errors import MeshClosed
from amonarch.protocol.commands import AnyCommand
from amonarch.protocol.geometry import Layout
from amonarch.protocol.messages import AskStatus, Message, PeerLost, Replaced, Restore, Retire
from amonarch.protocol.op_commands import OpCommand
from amonarch.protocol.replies import Failure

T = TypeVar("T")

#: Of the streams that the program has let go of, the latest stay ready: it may name them again.
KEPT_STREAMS = 8

_FORKED = "this process was forked from the mesh's owner; use the mesh in the parent"


class Controller(Backend):
    """One lock guards the outbox, the ledger and the membership, here and in the inbox."""

    def __init__(self, layout: Layout, network: Network) -> None:
        super().__init__(layout)
        self.network = network
        self._outbox = Outbox()
        self._membership = Membership()
        self._ledger = Ledger(len(layout.ranks), self._membership.lost)
        self.inbox = Inbox(self, network, self._ledger, self._membership)
        self._lock = self.inbox.lock
        #: Held while a supervisor's workers are lost one by one, so that a restart finds them all.
        self.losing = threading.RLock()
        self._control_idents = itertools.count(-2, -1)
        self._definitions: weakref.WeakKeyDictionary[Numbered, list[tuple[Entry, object]]]
        self._definitions = weakref.WeakKeyDictionary()
        self._ended = self._flushing = self._is_timed = False
        #: Lanes whose window was full after a flush. The next command for one waits first.
        self._crowded: set[Lane] = set()
        #: The questions in what is being sent, each with the ranks that will answer it.
        self.asking: dict[int, Sequence[int]] = {}

    def lane(self, ranks: Sequence[int], stream: str) -> Lane:
        with self._lock:
            return self._outbox.lane_for(ranks, stream)

    def lanes(self) -> list[Lane]:
        return self._outbox.lanes()

    def issue(self, lane: Lane, command: AnyCommand, site: Site) -> None:
        outbox, lock = self._outbox, self._lock
        try:  # `with` takes twice as long. Ctrl-C may come as `acquire` returns, so that is inside
            lock.acquire()
            if lane is not outbox.lane:
                self._turn_to(lane)
            outbox.sites.append(site)
            lane.pending.append(command)
            outbox.room -= 1
            if outbox.room <= 0:
                with Uninterrupted():
                    self._send_batches(steady=True)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # Ctrl-C came while it waited for the lock
                pass

    def issue_wide(self, lane: Lane, command: OpCommand, site: Site) -> None:
        with self._lock:
            self._outbox.room -= len(command) // 2
            self.issue(lane, command, site)

    def issue_all(self, lane: Lane, commands: Sequence[AnyCommand], site: Site, ops: int) -> None:
        outbox = self._outbox
        with self._lock:
            if lane is not outbox.lane:
                self._turn_to(lane)
            outbox.sites += [site] * ops
            lane.pending.extend(commands)
            outbox.room -= ops
            if outbox.room <= 0:
                with Uninterrupted():
                    self._send_batches(steady=True)

    def _turn_to(self, lane: Lane) -> None:
        if lane in self._crowded:
            self._wait_for_room(lane)
        self.check_open()
        self._outbox.turn_to(lane)
        self._start_timer()

    def _start_timer(self) -> None:
        if not self._is_timed:
            self.network.work_pending()
            self._is_timed = True

    @property
    def batch_patience(self) -> float:
        """How many seconds the first command of the present batch may wait for the rest."""
        return self._outbox.patience

    def define(self, ref: Numbered, entry: Entry, needs: object = None) -> None:
        with self._lock:
            if entry.nbytes:
                self.submit([entry])
            else:
                self.issue(entry.lane, entry.command, entry.site)
            self._definitions.setdefault(ref, []).append((entry, needs))

    def submit_asking(
        self, entries: Sequence[Entry], askers: Mapping[int, Future[object]], *, now: bool = False
    ) -> None:
        outbox = self._outbox
        with self._lock:
            for lane in self._crowded and self._crowded.intersection(e.lane for e in entries):
                self._wait_for_room(lane)
            self.check_open()
            with Uninterrupted():
                parts: dict[Future[object], dict[int, Sequence[int]]] = {}
                for position, entry in enumerate(entries):
                    outbox.add(entry)
                    if position in askers:
                        outbox.seal()
                        part = parts.setdefault(askers[position], {})
                        part[outbox.next_ident - 1] = entry.lane.ranks
                for future, part in parts.items():
                    self.inbox.expect(Question(future, part))
                self.asking = {i: ranks for part in parts.values() for i, ranks in part.items()}
                if not (now or askers or outbox.room <= 0):
                    self._start_timer()
                    return
                self._send_batches(steady=not askers)

    @contextlib.contextmanager
    def room_for(self, lanes: Iterable[Lane]) -> Iterator[None]:
        with self._lock:
            wanted = set(lanes) if self._crowded else set()
            while crowded := wanted & self._crowded:
                self._wait_for_room(crowded.pop())
            with Uninterrupted():
                yield

    def future(
        self, finish: Callable[[Answers], T], forecast: Callable[[], T] | None = None
    ) -> Future[T]:
        return self.inbox.future(finish)

    def ask(
        self,
        ranks: Sequence[int],
        message: Callable[[int], Message],
        finish: Callable[[Answers], T],
        *,
        while_closing: bool = False,
    ) -> Future[T]:
        future = self.future(finish)
        with self._lock, Uninterrupted():
            if self._ended or not while_closing:
                self.check_open()
            self._send_batches(steady=False)
            ident = next(self._control_idents)
            self.inbox.expect(Question(future, {ident: ranks}))
            self.asking = {ident: ranks}
            try:
                self.network.send(ranks, message(ident))
            finally:
                self.asking = {}
        return future

    def tell(self, rank: int, message: Message) -> None:
        with Uninterrupted():
            self.network.send([rank], message)

    def site_of(self, rank: int, ident: int) -> Site | None:
        with self._lock:
            return self._ledger.site_of(rank, ident)

    def last_finished(self, rank: int) -> Site | None:
        with self._lock:
            return self._ledger.last_finished(rank)

    def check_runs(self, what: str, remedy: str) -> None:
        pass

    def flush_due(self) -> bool:
        """Sends what is pending, for the network's timer. False if it cannot just now."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            self._send_batches(steady=True)
            return True
        finally:
            self._lock.release()

    def _send_batches(self, *, steady: bool) -> None:
        if self._flushing:  # a user's finalizer issued work in the middle of a flush
            self._start_timer()
            return
        self._flushing, self._is_timed = True, False
        try:
            runs = self._outbox.take(steady=steady)
            if runs and self.closed is None:
                tracer = self.tracer
                began = time.time_ns() if tracer else 0
                self._ledger.sent(runs)
                self._crowded.update(filter(self._ledger.window_is_full, {r.lane for r in runs}))
                for ranks, batch in batches(runs, self._membership.epoch):
                    self.network.send(ranks, batch)
                if tracer:
                    tracer.sent(runs, began)
        finally:
            self._flushing = False
            self.asking = {}

    def _wait_for_room(self, lane: Lane) -> None:
        while self._ledger.window_is_full(lane):
            self.inbox.changed.wait(BLOCKED_POLL)
            self.observer.blocked(lambda: self._ledger.filling(lane))
        self._crowded.discard(lane)

    def retire_streams(self) -> None:
        """Frees what finished streams hold. Nothing but speed changes if one is used again."""
        users = self.stream_users
        if users is None or len(self._outbox.lanes()) <= KEPT_STREAMS:
            return
        with self._lock:
            dropped = [stream for stream in self._ledger.streams if not users.holds(stream)]
            for stream in self._ledger.retire(dropped[:-KEPT_STREAMS]):
                self.network.send(self.layout.ranks, Retire(stream))
                users.retired(stream)
            self._crowded = set(filter(self._ledger.window_is_full, self._crowded))
            self._outbox.prune()

    def restart(self, ranks: Sequence[int], inventories: Inventories) -> Future[None]:
        with self.losing, self._lock, Uninterrupted():
            self.check_open()
            self._send_batches(steady=False)
            if lost := [loss for rank, loss in self._membership.lost.items() if rank in ranks]:
                self._replace(list(inventories(lost)))
            # Those of an earlier call too, which may still be starting.
            return self.ask(self._membership.replacing(ranks), AskStatus, lambda _: None)

    def _replace(self, restores: list[Restore]) -> None:
        ranks = tuple(restore.failure.rank for restore in restores)
        for restore in restores:
            rank = restore.failure.rank
            self.inbox.failures.reveal(restore.failure)
            self._membership.replace(rank, self.new_id())
            self.network.replace(rank)
            self.network.send([rank], restore)
        for failure in self._membership.lost.values():
            self.network.send(ranks, PeerLost(failure))
        self.network.send(self.layout.ranks, Replaced(ranks, self._membership.next_epoch()))
        for _, entries in sorted((ref.id, held) for ref, held in self._definitions.items()):
            for entry, _ in entries:
                if new := tuple(rank for rank in ranks if rank in entry.lane.ranks):
                    self._outbox.add(entry._replace(lane=self.lane(new, entry.lane.stream)))

    def lost_ranks(self) -> Mapping[int, Failure]:
        return self._membership.lost

    def check_not_lost(self, ref: Numbered, ranks: Sequence[int]) -> None:
        if failure := self._membership.loss_of(ref.id, ranks):
            raise self.inbox.error_for(failure)

    def raise_unseen(self) -> None:
        self.inbox.raise_unseen()

    def refuse_more(self, why: str) -> None:
        with self._lock:
            if self.closed is not None:
                return
            with Uninterrupted():
                self._send_batches(steady=False)
            self.closed = why
        self.observer.closing()

    def stop(self, *, drain: bool) -> Future[None]:
        return self.network.stop(drain=drain)

    def stopped(self, why: str) -> None:
        """No reply will come any more."""
        self.inbox.output.write_all()
        with self._lock:
            self.closed, self._ended = self.closed or why, True
            self.obligations.clear()
            self._outbox.take(steady=False)
            self._definitions.clear()  # a handle that lives on must not keep recordings' data
            for question in self._ledger.closed():
                settle(question.take_asker(), MeshClosed(why))
            self.inbox.changed.notify_all()
        self.observer.stopped(why)

    def disown(self) -> None:
        """In a forked child."""
        self.inbox.start_afresh()
        self._lock, self.losing = self.inbox.lock, threading.RLock()
        self._outbox.lane = None
        self._crowded.clear()
        self.obligations.clear()
        self.observer, self._ended, self.closed = _InForkedChild(), True, _FORKED


class _InForkedChild(Observer):
    def blocked(self, behind: object) -> None:
        raise MeshClosed(_FORKED)  # the answer goes to the parent
