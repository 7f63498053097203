"""What comes back from live workers: answers settle futures, and failures become errors."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from amonarch.controller.backend import Backend
from amonarch.controller.failures import Failures, error_for
from amonarch.controller.future import Future, settle
from amonarch.controller.ledger import Answers, Ledger, Question
from amonarch.controller.membership import Membership, RankState
from amonarch.controller.network import Network
from amonarch.controller.output import OutputWriter
from amonarch.controller.sites import describe
from amonarch.errors import AmonarchError, RemoteException, offer_post_mortem
from amonarch.protocol.data import Unreceived
from amonarch.protocol.debugging import Event
from amonarch.protocol.messages import AbortGroup, PeerLost
from amonarch.protocol.replies import (
    Answer,
    Failed,
    Failure,
    GroupBroken,
    Posted,
    Printed,
    Progress,
    Warned,
)

T = TypeVar("T")


class Inbox:
    """`changed` has the controller's lock, and is notified when a window may have opened."""

    def __init__(
        self, backend: Backend, network: Network, ledger: Ledger, membership: Membership
    ) -> None:
        self._backend = backend
        self._network = network
        self._ledger = ledger
        self._membership = membership
        self.output = OutputWriter(backend.layout)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also in a forked child, where the lock's holder may not exist."""
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.failures = Failures()

    def future(self, finish: Callable[[Answers], T]) -> Future[T]:
        def conclude(outcome: Question | AmonarchError) -> T:
            if isinstance(outcome, AmonarchError):
                raise outcome
            if outcome.failure is not None:
                raise self.error_for(outcome.failure)
            if outcome.shortage is not None:
                raise outcome.shortage
            return finish(list(outcome.answers.values()))

        return Future(conclude, self._while_blocked)

    def _while_blocked(self, future: Future[object]) -> None:
        with self.lock:
            self._backend.observer.blocked(lambda: self._ledger.holding_up(future))

    def expect(self, question: Question) -> None:
        self._deliver(self._ledger.asked(question))

    def received(
        self,
        rank: int,
        reply: Answer | Failed | Progress | GroupBroken | Posted | Printed | Warned | Event,
    ) -> None:
        if isinstance(reply, Posted):
            self._network.send(reply.members, reply)
        elif isinstance(reply, Printed):
            self.output.add(rank, reply)
        elif isinstance(reply, Warned):
            with self.lock:
                site = self._ledger.site_of(rank, reply.ident)
            self.output.add(rank, Printed("stderr", f"{reply.text}\n{describe(site or ())}\n"))
        elif isinstance(reply, Event):
            self.output.write_all()
            self._backend.observer.received(rank, reply)
        elif isinstance(reply, Answer | Progress):
            self.received_alike([rank], reply)
        else:
            with self.lock:
                if isinstance(reply, Failed):
                    self._backend.shortages += Unreceived.WORDS in reply.failure.text
                    self._note(reply.failure)
                    site = self._ledger.site_of(reply.failure.rank, reply.failure.ident)
                    self._backend.observer.failed(reply.failure, site)
                else:
                    abort = AbortGroup(reply, self._membership.next_epoch())
                    self._network.send(reply.members, abort)

    def received_alike(self, ranks: Sequence[int], reply: Answer | Progress) -> None:
        """From all these ranks, which then share an answer's value."""
        with self.lock:
            if isinstance(reply, Answer):
                self._deliver(self._ledger.answered_alike(ranks, reply.ident, reply.value))
            else:
                for rank in ranks:
                    self._ledger.progressed(rank, reply.first_uncompleted_ident)
                self.changed.notify_all()

    def worker_started(self, rank: int) -> None:
        with self.lock:
            self._membership.greet(rank)

    def worker_silent(self, rank: int, seconds: float) -> None:
        with self.lock:
            sites = self._ledger.unfinished_sites(rank)
        lines = "\n".join(dict.fromkeys(map(describe, sites)))
        logging.getLogger("amonarch").warning(
            "amonarch: rank %d (%s) has been silent for over %g s (stall_after). It is stopped, or "
            "in a call to C that holds Python's lock, which nothing can interrupt. %s",
            *(rank, self._backend.coords_of(rank), seconds),
            lines and f"Its first unfinished work was issued at:\n{lines}",
        )

    def worker_lost(self, rank: int, why: str) -> None:
        with self.lock:
            had_started = self._membership.state(rank) is RankState.LIVE
            failure = self._membership.lose(rank, why)
            self._note(failure)
            if not had_started:  # which `restart` raises, and which is no news at close
                self.failures.reveal(failure)
            self._deliver(self._ledger.worker_lost(failure))
            self.changed.notify_all()
            self._network.send(self._backend.layout.ranks, PeerLost(failure))
        self._backend.observer.lost(rank, lambda: self.error_for(failure))

    def raise_unseen(self) -> None:
        with self.lock:
            unseen = self.failures.take_unseen()
        if unseen:
            failure, site = unseen[0]
            error = error_for(failure, site, self._backend.coords_of(failure.rank))
            others = f", nor {len(unseen) - 1} later" if len(unseen) > 1 else ""
            error.add_note(f"Nothing awaited this failure{others}, so it is raised at close.")
            raise error

    def error_for(self, failure: Failure) -> AmonarchError:
        """The failure counts as seen from now on."""
        with self.lock:
            self._note(failure)  # a peer may have passed it on before its own rank reported it
            site = self.failures.reveal(failure)
            replaced = failure != self._membership.lost.get(failure.rank)
        error = error_for(failure, site, self._backend.coords_of(failure.rank), replaced)
        if isinstance(error, RemoteException):
            offer_post_mortem(error, self._backend.observer, failure)
        return error

    def _note(self, failure: Failure) -> None:
        self.failures.note(failure, self._ledger.site_of(failure.rank, failure.ident))

    def _deliver(self, questions: list[Question]) -> None:
        if questions:
            self.output.write_all()  # what a call printed comes before its result
        for question in questions:
            if tracer := self._backend.tracer:
                tracer.answered(max(question.parts, default=-1))
            settle(question.take_asker(), question)
