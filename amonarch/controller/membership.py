"""Which ranks have a worker, and what each loss took with it. No I/O and no locks."""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Iterable

from amonarch.protocol.replies import LOST, Failure


class RankState(enum.Enum):
    LIVE = enum.auto()
    LOST = enum.auto()
    REPLACING = enum.auto()


class RankEvent(enum.Enum):
    GREET = enum.auto()
    LOSE = enum.auto()
    REPLACE = enum.auto()


# A replacement that fails to start is one more loss, so a restart can always be tried again.
NEXT = {
    (RankState.LIVE, RankEvent.GREET): RankState.LIVE,  # a mesh's first workers
    (RankState.LIVE, RankEvent.LOSE): RankState.LOST,
    (RankState.LOST, RankEvent.REPLACE): RankState.REPLACING,
    (RankState.REPLACING, RankEvent.GREET): RankState.LIVE,
    (RankState.REPLACING, RankEvent.LOSE): RankState.LOST,
}


class Membership:
    """`lost` has the cause for each rank that has no worker now.

    `epoch` counts the times that some group's members were told to connect anew.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.lost: dict[int, Failure] = {}
        self._states: dict[int, RankState] = {}
        #: Every loss, and the first ref that the worker's successor knew.
        self._first_refs: dict[Failure, float] = {}

    def state(self, rank: int) -> RankState:
        return self._states.get(rank, RankState.LIVE)

    def replacing(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self.state(rank) is RankState.REPLACING]

    def greet(self, rank: int) -> None:
        self._move(rank, RankEvent.GREET)

    def lose(self, rank: int, why: str) -> Failure:
        self._move(rank, RankEvent.LOSE)
        failure = self.lost[rank] = Failure(LOST, len(self._first_refs), rank, why)
        self._first_refs[failure] = math.inf
        return failure

    def replace(self, rank: int, first_ref: int) -> None:
        """Refs from `first_ref` on are made on the new worker."""
        self._move(rank, RankEvent.REPLACE)
        self._first_refs[self.lost.pop(rank)] = first_ref

    def next_epoch(self) -> int:
        self.epoch += 1
        return self.epoch

    def loss_of(self, ref: int, ranks: Container[int]) -> Failure | None:
        """The loss that took `ref` from one of `ranks`."""
        losses = list(self._first_refs.items())
        return next((loss for loss, first in losses if ref < first and loss.rank in ranks), None)

    def _move(self, rank: int, event: RankEvent) -> None:
        state = self.state(rank)
        if (state, event) not in NEXT:
            raise AssertionError(f"rank {rank} is {state.name}, where {event.name} cannot happen")
        self._states[rank] = NEXT[state, event]
