"""What is behind the mesh of `mock_cuda()`: it takes commands, and runs none."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeVar

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, settle
from amonarch.controller.ledger import Answers
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, caller, describe
from amonarch.errors import NoValues, UsageError
from amonarch.protocol.commands import AnyCommand, Fetch
from amonarch.protocol.geometry import Layout

T = TypeVar("T")


class Discarding(Backend):
    def __init__(self) -> None:
        super().__init__(Layout.of({"mock": 1}))
        self._lanes: dict[tuple[Sequence[int], str], Lane] = {}

    def lane(self, ranks: Sequence[int], stream: str) -> Lane:
        lane = Lane(ranks, stream)
        lane.pending = deque(maxlen=0)  # type: ignore[assignment]  # it takes the deletes
        return self._lanes.setdefault((ranks, stream), lane)

    def issue(self, lane: Lane, command: AnyCommand, site: Site) -> None:
        pass

    def submit_asking(
        self, entries: Sequence[Entry], askers: Mapping[int, Future[object]], *, now: bool = False
    ) -> None:
        answers: dict[Future[object], Answers] = {}
        for position, future in askers.items():
            if not isinstance(command := entries[position].command, Fetch) or command.senders:
                _refuse()
            answers.setdefault(future, []).append({})
        for future, empty in answers.items():
            settle(future, empty)

    def future(
        self, finish: Callable[[Answers], T], forecast: Callable[[], T] | None = None
    ) -> Future[T]:
        def conclude(outcome: Answers | UsageError) -> T:
            if isinstance(outcome, UsageError):  # its block was abandoned
                raise outcome
            return finish(outcome)

        return Future(conclude)

    def ask(self, *_: object, **__: object) -> NoReturn:
        _refuse()

    def stop(self, *, drain: bool) -> NoReturn:
        raise UsageError("the mesh of mock_cuda() has no workers to stop; leave its block instead")


def _refuse() -> NoReturn:
    raise NoValues(
        "a tensor of mock_cuda() has a shape and no values, and this line needs its values:\n"
        f"{describe(caller())}\n"
        "Compute it from shapes or CPU tensors, or run this code outside mock_cuda(), on a GPU"
    )
