"""What the controller tells the debugger."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from amonarch.controller.outbox import Run
from amonarch.controller.sites import Site
from amonarch.errors import AmonarchError, UsageError
from amonarch.protocol.debugging import Event
from amonarch.protocol.replies import Failure


class Tracer(Protocol):
    def sent(self, runs: list[Run], began: int) -> None:
        """A flush that `began` at this `time.time_ns()` has sent `runs`."""

    def answered(self, ident: int) -> None:
        """The last answer to this fetch has come."""


class Observer:
    """As it is, it ignores everything. No method may wait for a worker, unless it says so."""

    def received(self, rank: int, event: Event) -> None:
        pass

    def blocked(self, behind: Callable[[], list[tuple[int, str | None]]]) -> None:
        """This thread is waiting, with no timeout, for these ranks and streams. It may raise."""

    def post_mortem(self, failure: Failure) -> object:
        raise UsageError("this process has no debugger; use the one that started the mesh")

    def examine(self, failure: Failure) -> None:
        """Prompts in its frame, and blocks until the person has left that."""
        self.post_mortem(failure)

    def failed(self, failure: Failure, site: Site | None) -> None:
        pass

    def uncaught(self, failure: Failure) -> None:
        """The program has let its error through. This may block."""

    def ending(self, unseen: Callable[[], Failure | None] | None) -> None:
        """The program is about to close the mesh. This may block.

        If the queued work is to finish, `unseen` gives the first failure that nothing has awaited.
        """

    def lost(self, rank: int, error: Callable[[], AmonarchError]) -> None:
        pass

    def closing(self) -> None:
        pass

    def stopped(self, why: str) -> None:
        pass
