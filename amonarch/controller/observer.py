"""What the controller tells the debugger."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from amonarch.controller.outbox import Run
from amonarch.errors import AmonarchError, UsageError
from amonarch.protocol.debugging import Event
from amonarch.protocol.replies import Failure


class Tracer(Protocol):
    def sent(self, runs: list[Run], began: int) -> None:
        """A flush that `began` at this `time.time_ns()` has sent `runs`."""

    def answered(self, ident: int) -> None:
        """The last answer to this fetch has come."""


class Observer:
    """As it is, it ignores everything. No method may wait for a worker."""

    def received(self, rank: int, event: Event) -> None:
        pass

    def blocked(self, behind: Callable[[], list[tuple[int, str | None]]]) -> None:
        """This thread is waiting, with no timeout, for these ranks and streams. It may raise."""

    def post_mortem(self, failure: Failure) -> object:
        raise UsageError("this process has no debugger; use the one that started the mesh")

    def lost(self, rank: int, error: Callable[[], AmonarchError]) -> None:
        pass

    def closing(self) -> None:
        pass

    def stopped(self, why: str) -> None:
        pass
