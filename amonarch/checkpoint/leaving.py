"""Seeing a save through when an exception ends its mesh, without waiting on stuck workers."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass

from amonarch.checkpoint.steps import STREAM
from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine, on_settled, settle
from amonarch.debugger.stacks import ask_each, collect
from amonarch.errors import MeshClosed
from amonarch.protocol.debugging import AskActivity

_log = logging.getLogger("amonarch")
_POLL = 1.0
# Writing a shard is one long command. It has stalled only if even this disk would have finished.
_SLOWEST_BYTES_PER_SECOND = 10e6
_WRITING = ("checkpoint write", "checkpoint convert")
_LEFT = "the mesh is closed, since an exception left its block; start a new mesh"


@dataclass(frozen=True, eq=False)
class _Obligation:
    """`finished` settles when the save is done with the directory, and `outcome` says how."""

    controller: Backend
    directory: str
    nbytes: int
    finished: Future[None]
    outcome: Future[None]

    def __call__(self, patience: float) -> Future[None]:
        self.controller.refuse_more(_LEFT)  # so that the work before the save has an end
        met: Future[None] = Future(lambda _: None)
        threading.Thread(
            target=self._see_through, args=(patience, met), name="amonarch-save", daemon=True
        ).start()
        return met

    def _see_through(self, patience: float, met: Future[None]) -> None:
        try:
            if not self._wait(patience):
                _log.warning(
                    "amonarch: gave up the save to %s, as no worker has made progress for over "
                    "%g s (stall_after). The directory keeps what it had.",
                    *(self.directory, patience),
                )
            elif (error := self.outcome.exception()) and not isinstance(error, MeshClosed):
                _log.warning("amonarch: the save to %s failed: %s", self.directory, error)
        except MeshClosed:
            pass  # by Ctrl-C
        finally:
            self.controller.obligations.discard(self)
            settle(met, None)

    def _wait(self, patience: float) -> bool:
        """False if the workers stall first."""
        done = threading.Event()
        on_settled(combine([self.finished, self.outcome], list), done.set)
        if done.wait(_POLL):
            return True
        _log.warning("amonarch: finishing the save to %s. Ctrl-C abandons it.", self.directory)
        seen: set[tuple[int, str, int, int]] = set()
        deadline = time.monotonic() + patience
        while not done.wait(_POLL):
            survey = collect(ask_each(self.controller, AskActivity), _POLL)
            busy = [(rank, activity) for rank, some in survey.items() for activity in some]
            if new := {(rank, a.stream, a.ident, a.step) for rank, a in busy} - seen:
                seen |= new
                writing = any(a.stream == STREAM and a.name in _WRITING for _, a in busy)
                allowance = writing * self.nbytes / _SLOWEST_BYTES_PER_SECOND
                deadline = time.monotonic() + patience + allowance
            elif time.monotonic() > deadline:
                return done.is_set()
        return True


def owe(
    controller: Backend,
    directory: str,
    nbytes: int,
    finished: Future[None],
    outcome: Future[None],
) -> Future[None]:
    """The future for the user, whose `cancel()` does not reach `outcome`.

    Until the user has seen how it went, or a later save finds it done, the controller owes it.
    """
    for other in list(controller.obligations):
        if isinstance(other, _Obligation) and other.finished.done():
            controller.obligations.discard(other)
    obligation = _Obligation(controller, directory, nbytes, finished, outcome)
    controller.obligations.add(obligation)

    seen = combine([], lambda _: controller.obligations.discard(obligation))
    return combine([seen, outcome], lambda _: None)
