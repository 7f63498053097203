"""Commands that wait to be sent, and the batches that they make."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from amonarch.controller.sites import Site
from amonarch.protocol.commands import AnyCommand
from amonarch.protocol.messages import Batch

# The first batch after a pause is small, so that workers start at once; a steady flow grows it.
# Slowly, since a fetch waits while the workers run the last batch.
SMALLEST_BATCH = 16
LARGEST_BATCH = 2048
BATCH_BYTES = 1 << 20


class Lane:
    """One stream on some ranks. `pending` holds `(command, site)` pairs, and refs to delete."""

    __slots__ = ("pending", "ranks", "stream")

    def __init__(self, ranks: Sequence[int], stream: str) -> None:
        self.ranks = ranks
        self.stream = stream
        self.pending: deque[Any] = deque()


_LaneKey = tuple[Sequence[int], str]


def _references(lanes: dict[_LaneKey, Lane], key: _LaneKey) -> int:
    # Not a weak reference, which would lose the deletes that its last holder leaves as it dies.
    return sys.getrefcount(lanes[key]) + sys.getrefcount(lanes[key].pending)


_UNUSED = _references({((), ""): Lane((), "")}, ((), ""))


class Entry(NamedTuple):
    """A command on its way to a lane. `nbytes` is the data that it carries."""

    lane: Lane
    command: AnyCommand
    site: Site
    nbytes: int = 0


class Run(NamedTuple):
    """Consecutive commands of one lane. `sites` has one item for each ident from `first` on."""

    lane: Lane
    first: int
    nbytes: int
    commands: list[AnyCommand]
    sites: list[Site]


class Outbox:
    """Only `lane` has commands pending, so idents follow the order of issue across lanes.

    Any lane may have deletes pending. A ref is released after its last use was issued, so a delete
    that is sealed after `lane` cannot overtake a use.
    """

    def __init__(self) -> None:
        self.lane: Lane | None = None
        self.room = SMALLEST_BATCH
        self.next_ident = 0
        self._batch_size = SMALLEST_BATCH
        self._nbytes = 0
        self._runs: list[Run] = []
        self._lanes: dict[_LaneKey, Lane] = {}

    def lane_for(self, ranks: Sequence[int], stream: str) -> Lane:
        return self._lanes.setdefault((ranks, stream), Lane(ranks, stream))

    def lanes(self) -> list[Lane]:
        return list(self._lanes.values())

    def prune(self) -> None:
        """Forgets the lanes that nobody else holds, not even to send a delete to."""
        for key in list(self._lanes):
            if _references(self._lanes, key) == _UNUSED and not self._lanes[key].pending:
                del self._lanes[key]

    def turn_to(self, lane: Lane) -> None:
        self.seal()
        self.lane = lane

    def add(self, entry: Entry) -> None:
        if entry.lane is not self.lane:
            self.turn_to(entry.lane)
        command = entry.command
        entry.lane.pending.append(command if type(command) is int else (command, entry.site))
        self._nbytes += entry.nbytes
        self.room -= 1 + entry.nbytes * LARGEST_BATCH // BATCH_BYTES

    def seal(self) -> None:
        """Gives idents to what `lane` has pending."""
        if self.lane is None or not self.lane.pending:
            return
        # Finalizers may append meanwhile, so take a fixed number.
        pending = self.lane.pending
        items = [*map(deque.popleft, itertools.repeat(pending, len(pending)))]
        commands = [item if type(item) is int else item[0] for item in items]
        sites = [item[1] for item in items if type(item) is not int]
        self._runs.append(Run(self.lane, self.next_ident, self._nbytes, commands, sites))
        self.next_ident += len(sites)
        self._nbytes = 0

    def take(self, *, steady: bool) -> list[Run]:
        """All that is pending. `steady` says that more is likely to follow at once."""
        self.seal()
        for lane in list(self._lanes.values()):
            if lane.pending:
                self.lane = lane
                self.seal()
        self.lane = None
        grown = self._batch_size * 9 // 8 + 2 * SMALLEST_BATCH
        self._batch_size = min(grown, LARGEST_BATCH) if steady else SMALLEST_BATCH
        self.room = self._batch_size
        runs, self._runs = self._runs, []
        return runs


def batches(runs: list[Run], epoch: int) -> Iterator[tuple[Sequence[int], Batch]]:
    """One batch for each set of ranks that get the same runs, so that it is encoded once."""

    def batch(chosen: list[Run]) -> Batch:
        return Batch(epoch, [(r.lane.stream, r.first, r.nbytes, r.commands) for r in chosen])

    rank_sets = {run.lane.ranks for run in runs}
    if len(rank_sets) == 1:
        yield runs[0].lane.ranks, batch(runs)
        return
    memberships: dict[int, list[Sequence[int]]] = {}
    for ranks in rank_sets:
        for rank in ranks:
            memberships.setdefault(rank, []).append(ranks)
    audiences: dict[frozenset[Sequence[int]], list[int]] = {}
    for rank, sets in memberships.items():
        audiences.setdefault(frozenset(sets), []).append(rank)
    for member_of, audience in audiences.items():
        yield audience, batch([run for run in runs if run.lane.ranks in member_of])
