"""The outbox and the ledger behind one lock, for any thread to issue to."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from amonarch.controller.failures import Failures, error_for
from amonarch.controller.future import BLOCKED_POLL, Future, combine, is_awaited, settle
from amonarch.controller.interrupts import Uninterrupted
from amonarch.controller.ledger import Answers, Ledger, Question
from amonarch.controller.membership import Membership, RankState
from amonarch.controller.observer import Observer, Tracer
from amonarch.controller.outbox import Entry, Lane, Outbox, batches
from amonarch.controller.output import OutputWriter
from amonarch.controller.sites import Site, describe
from amonarch.errors import AmonarchError, MeshClosed, RemoteException
from amonarch.protocol.commands import (
    AbortGroup,
    AnyCommand,
    AskStatus,
    Fetch,
    Message,
    PeerLost,
    Replaced,
    Restore,
    Retire,
)
from amonarch.protocol.debugging import Event
from amonarch.protocol.geometry import Layout, coords_text
from amonarch.protocol.replies import (
    Answer,
    Failed,
    Failure,
    GroupBroken,
    Posted,
    Printed,
    Progress,
)

T = TypeVar("T")

#: Of the streams that the program has let go of, the latest stay ready: it may name them again.
KEPT_STREAMS = 8

_FORKED = "this process was forked from the mesh's owner; use the mesh in the parent"


class Network(Protocol):
    """Whatever takes the controller's messages and feeds it the replies."""

    def send(self, ranks: Sequence[int], message: Message) -> None: ...

    def work_pending(self) -> None:
        """Asks for `flush_due` to be called soon."""

    def replace(self, rank: int) -> None:
        """Starts a worker for a rank that it reported lost. What is sent from now on is for it.

        It does not raise: a worker that cannot be started is reported lost, later.
        """

    def stop(self, *, drain: bool) -> Future[None]: ...


class Numbered(Protocol):
    """A ref: it keeps one entry of the workers' tables alive."""

    id: int


class StreamUsers(Protocol):
    """The layer that issues to streams. It is called on any thread, with the lock held."""

    def holds(self, stream: str) -> bool: ...

    def retired(self, stream: str) -> None: ...


class Controller:
    #: Whether its commands are only timed, so that no value is ever computed.
    simulated = False

    def __init__(self, layout: Layout, network: Network) -> None:
        self.layout = layout
        self.network = network
        self.new_id = itertools.count().__next__
        self.closed: str | None = None
        self.observer = Observer()
        self.tracer: Tracer | None = None
        self.stream_users: StreamUsers | None = None
        #: Work that even an exception must not cut short. Given how many seconds it may stall, each
        #: gives a future that settles, without an error, when it is done or given up.
        self.obligations: set[Callable[[float], Future[None]]] = set()
        self.stall_after = 60.0
        self._ended = False
        self._held_back = 0
        self._lock = threading.RLock()
        self._window = threading.Condition(self._lock)
        self._outbox = Outbox()
        self.membership = Membership()
        self._ledger = Ledger(len(layout.ranks), self.membership.lost)
        self._failures = Failures()
        self._output = OutputWriter(layout)
        self._control_idents = itertools.count(-2, -1)
        self._definitions: weakref.WeakKeyDictionary[Numbered, list[tuple[Entry, object]]]
        self._definitions = weakref.WeakKeyDictionary()
        self._flushing = False
        #: Lanes whose window was full after a flush. The next command for one waits first.
        self._crowded: set[Lane] = set()

    def coords_of(self, rank: int) -> str:
        return coords_text(self.layout.coords(rank))

    def lane(self, ranks: Sequence[int], stream: str) -> Lane:
        with self._lock:
            return self._outbox.lane_for(ranks, stream)

    def lanes(self) -> list[Lane]:
        return self._outbox.lanes()

    def check_open(self) -> None:
        if self.closed is not None:
            raise MeshClosed(self.closed)

    def issue(self, lane: Lane, command: AnyCommand, site: Site) -> None:
        """The short path, for one command that carries no data."""
        outbox = self._outbox
        with self._lock:
            if lane is not outbox.lane:
                if lane in self._crowded:
                    self._wait_for_room(lane)
                self.check_open()
                outbox.turn_to(lane)
                self.network.work_pending()
            lane.pending.append((command, site))
            outbox.room -= 1
            if outbox.room <= 0:
                self._flush(steady=True)

    def submit(self, entries: Sequence[Entry], future: Future[Any] | None = None) -> None:
        """Issues all of `entries` in one batch. `future` gets the answers to their fetches."""
        self.submit_asking(
            entries, {} if future is None else dict.fromkeys(_fetches(entries), future)
        )

    def define(self, ref: Numbered, entry: Entry, needs: object = None) -> None:
        """Issues `entry` now, and again to any replacement worker while `ref` lives.

        For that time it keeps `needs` alive.
        """
        with self._lock:
            self.submit([entry])
            self._definitions.setdefault(ref, []).append((entry, needs))

    def submit_asking(
        self, entries: Sequence[Entry], askers: dict[int, Future[Any]], *, now: bool = False
    ) -> None:
        """`askers` maps the positions of fetches to the futures that wait for them."""
        outbox = self._outbox
        with self._lock:
            for lane in self._crowded and self._crowded.intersection(e.lane for e in entries):
                self._wait_for_room(lane)
            self.check_open()
            with Uninterrupted():
                parts: dict[Future[Any], dict[int, Sequence[int]]] = {}
                for position, entry in enumerate(entries):
                    outbox.add(entry)
                    if position in askers:
                        outbox.seal()
                        part = parts.setdefault(askers[position], {})
                        part[outbox.next_ident - 1] = entry.lane.ranks
                for future, part in parts.items():
                    self._deliver(self._ledger.asked(Question(future, part)))
                if not (now or askers or outbox.room <= 0):
                    self.network.work_pending()
                    return
                self._send_batches(steady=not askers)

    @contextlib.contextmanager
    def room_for(self, lanes: Iterable[Lane]) -> Iterator[None]:
        """Waits for the window first. Inside, issuing to `lanes` neither waits nor is interrupted.

        It is for those who note that a command was issued: Ctrl-C comes most often in that wait.
        """
        with self._lock:
            wanted = set(lanes) if self._crowded else set()
            while crowded := wanted & self._crowded:
                self._wait_for_room(crowded.pop())
            with Uninterrupted():
                yield

    def future(self, finish: Callable[[Answers], T]) -> Future[T]:
        """A future of `finish(answers)`, with one dict from rank to answer for each fetch."""

        def conclude(outcome: Question | AmonarchError) -> T:
            if isinstance(outcome, AmonarchError):
                raise outcome
            if outcome.failure is not None:
                raise self._error_for(outcome.failure)
            if outcome.shortage is not None:
                raise outcome.shortage
            return finish(list(outcome.answers.values()))

        return Future(conclude, self._while_blocked)

    def ask(
        self,
        ranks: Sequence[int],
        message: Callable[[int], Message],
        finish: Callable[[Answers], T],
        *,
        while_closing: bool = False,
    ) -> Future[T]:
        """Sends a message that overtakes queued work, and that each rank answers."""
        future = self.future(finish)
        with self._lock, Uninterrupted():
            if self._ended or not while_closing:
                self.check_open()
            self._send_batches(steady=False)
            ident = next(self._control_idents)
            self._deliver(self._ledger.asked(Question(future, {ident: ranks})))
            self.network.send(ranks, message(ident))
        return future

    def tell(self, rank: int, message: Message) -> None:
        """Sends at once, ahead of the commands that are still here, and expects no answer."""
        self.network.send([rank], message)

    def site_of(self, rank: int, ident: int) -> Site | None:
        with self._lock:
            return self._ledger.site_of(rank, ident)

    def warn_of_silence(self, rank: int, seconds: float) -> None:
        with self._lock:
            sites = self._ledger.unfinished_sites(rank)
        lines = "\n".join(dict.fromkeys(map(describe, sites)))
        logging.getLogger("amonarch").warning(
            "amonarch: rank %d (%s) has been silent for over %g s (stall_after). It is stopped, or "
            "in a call to C that holds Python's lock, which nothing can interrupt. %s",
            *(rank, self.coords_of(rank), seconds),
            lines and f"Its first unfinished work was issued at:\n{lines}",
        )

    def is_awaited(self) -> bool:
        """Whether some thread or task is waiting for the workers."""
        with self._lock:
            waiting = self._held_back > 0 or self.closed is not None
            return waiting or any(map(is_awaited, self._ledger.askers()))

    def _while_blocked(self, future: Future[Any]) -> None:
        with self._lock:
            self.observer.blocked(lambda: self._ledger.holding_up(future))

    def flush_due(self) -> bool:
        """Sends what is pending, for the network's timer. False if there was no work."""
        self._output.write_due()
        if not self._lock.acquire(blocking=False):
            return True
        try:
            busy = self._outbox.lane is not None
            self._send_batches(steady=busy)
            return busy
        finally:
            self._lock.release()

    def _flush(self, *, steady: bool) -> None:
        with Uninterrupted():
            self._send_batches(steady=steady)

    def _send_batches(self, *, steady: bool) -> None:
        if self._flushing:  # a user's finalizer issued work in the middle of a flush
            self.network.work_pending()
            return
        self._flushing = True
        try:
            runs = self._outbox.take(steady=steady)
            if runs and self.closed is None:
                tracer = self.tracer
                began = time.time_ns() if tracer else 0
                self._ledger.sent(runs)
                self._crowded.update(filter(self._ledger.window_is_full, {r.lane for r in runs}))
                for ranks, batch in batches(runs, self.membership.epoch):
                    self.network.send(ranks, batch)
                if tracer:
                    tracer.sent(runs, began)
        finally:
            self._flushing = False

    def _wait_for_room(self, lane: Lane) -> None:
        while self._ledger.window_is_full(lane):
            self._held_back += 1
            try:
                self._window.wait(BLOCKED_POLL)
                self.observer.blocked(lambda: self._ledger.filling(lane))
            finally:
                self._held_back -= 1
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

    def received(
        self,
        rank: int,
        reply: Answer | Failed | Progress | GroupBroken | Posted | Printed | Event,
    ) -> None:
        if isinstance(reply, Posted):
            self.network.send(reply.members, reply)
            return
        if isinstance(reply, Printed):
            self._output.add(rank, reply)
            return
        if isinstance(reply, Event):
            self._output.write_all()
            self.observer.received(rank, reply)
            return
        with self._lock:
            if isinstance(reply, Answer):
                self._deliver(self._ledger.answered(rank, reply.ident, reply.value))
            elif isinstance(reply, Progress):
                self._ledger.progressed(rank, reply.first_uncompleted_ident)
                self._window.notify_all()
            elif isinstance(reply, Failed):
                self._note(reply.failure)
            else:
                self.network.send(reply.members, AbortGroup(reply, self.membership.next_epoch()))

    def worker_started(self, rank: int) -> None:
        with self._lock:
            self.membership.greet(rank)

    def worker_lost(self, rank: int, why: str) -> None:
        with self._lock:
            had_started = self.membership.state(rank) is RankState.LIVE
            failure = self.membership.lose(rank, why)
            self._note(failure)
            if not had_started:  # which `restart` raises, and which is no news at close
                self._failures.reveal(failure)
            self._deliver(self._ledger.worker_lost(failure))
            self._window.notify_all()
            self.network.send(self.layout.ranks, PeerLost(failure))
        self.observer.lost(rank, lambda: self._error_for(failure))

    def restart(
        self, ranks: Sequence[int], inventories: Callable[[list[Failure]], Iterable[Restore]]
    ) -> Future[None]:
        """Replaces the lost workers among `ranks`. Work issued from now on goes to the new ones."""
        with self._lock, Uninterrupted():
            self.check_open()
            self._send_batches(steady=False)
            if lost := [loss for rank, loss in self.membership.lost.items() if rank in ranks]:
                self._replace(list(inventories(lost)))
            # Those of an earlier call too, which may still be starting.
            return self.ask(self.membership.replacing(ranks), AskStatus, lambda _: None)

    def _replace(self, restores: list[Restore]) -> None:
        ranks = tuple(restore.failure.rank for restore in restores)
        for restore in restores:
            rank = restore.failure.rank
            self._failures.reveal(restore.failure)
            self.membership.replace(rank, self.new_id())
            self.network.replace(rank)
            self.network.send([rank], restore)
        for failure in self.membership.lost.values():
            self.network.send(ranks, PeerLost(failure))
        self.network.send(self.layout.ranks, Replaced(ranks, self.membership.next_epoch()))
        for _, entries in sorted((ref.id, held) for ref, held in self._definitions.items()):
            for entry, _ in entries:
                if new := tuple(rank for rank in ranks if rank in entry.lane.ranks):
                    self._outbox.add(entry._replace(lane=self.lane(new, entry.lane.stream)))

    def check_not_lost(self, ref: Numbered, ranks: Sequence[int]) -> None:
        """Raises if one of `ranks` has lost the worker that `ref` was made on."""
        if failure := self.membership.loss_of(ref.id, ranks):
            raise self._error_for(failure)

    def meet_obligations(self) -> Future[None]:
        """To be waited for before the workers are stopped without finishing their queues."""
        owed = [] if self._ended else list(self.obligations)
        return combine([meet(self.stall_after) for meet in owed], lambda _: None)

    def refuse_more(self, why: str) -> None:
        """Sends what is pending, and makes later use raise `MeshClosed`."""
        with self._lock:
            if self.closed is not None:
                return
            self._flush(steady=False)
            self.closed = why
        self.observer.closing()

    def stopped(self, why: str) -> None:
        """No reply will come any more."""
        self._output.write_all()
        with self._lock:
            self.closed, self._ended = self.closed or why, True
            self._outbox.take(steady=False)
            self._definitions.clear()  # a handle that lives on must not keep recordings' data
            for question in self._ledger.closed():
                settle(question.asker, MeshClosed(why))
            self._window.notify_all()
        self.observer.stopped(why)

    def disown(self) -> None:
        """In a forked child, where the lock's holder may not exist."""
        self._lock = threading.RLock()
        self._outbox.lane = None
        self._crowded.clear()
        self._failures = Failures()
        self.observer, self._ended, self.closed = _InForkedChild(), True, _FORKED

    def raise_unseen(self) -> None:
        with self._lock:
            unseen = self._failures.take_unseen()
        if unseen:
            failure, site = unseen[0]
            error = error_for(failure, site, self.coords_of(failure.rank))
            others = f", nor {len(unseen) - 1} later" if len(unseen) > 1 else ""
            error.add_note(f"Nothing awaited this failure{others}, so it is raised at close.")
            raise error

    def _note(self, failure: Failure) -> None:
        self._failures.note(failure, self._ledger.site_of(failure.rank, failure.ident))

    def _error_for(self, failure: Failure) -> AmonarchError:
        with self._lock:
            self._note(failure)  # a peer may have passed it on before its own rank reported it
            site = self._failures.reveal(failure)
            replaced = failure != self.membership.lost.get(failure.rank)
        error = error_for(failure, site, self.coords_of(failure.rank), replaced)
        if isinstance(error, RemoteException):
            error._post_mortem = functools.partial(self.observer.post_mortem, failure)
        return error

    def _deliver(self, questions: list[Question]) -> None:
        if questions:
            self._output.write_all()  # what a call printed comes before its result
        for question in questions:
            if tracer := self.tracer:
                tracer.answered(max(question.parts, default=-1))
            future, question.asker = question.asker, None
            settle(future, question)


class _InForkedChild(Observer):
    def blocked(self, behind: object) -> None:
        raise MeshClosed(_FORKED)  # the answer goes to the parent


def _fetches(entries: Sequence[Entry]) -> list[int]:
    return [position for position, entry in enumerate(entries) if type(entry.command) is Fetch]
