"""Commands that wait to be sent, and the batches that they make."""

from __future__ import annotations

import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from amonarch.controller.sites import Site, caller
from amonarch.protocol.commands import AnyCommand
from amonarch.protocol.messages import Batch

# The first batch after a pause is small, so that workers start at once; a steady flow grows it.
SMALLEST_BATCH = 16
LARGEST_BATCH = 2048
BATCH_BYTES = 1 << 20
# Seconds. A batch is sized to be full before the timer sends it, which costs more.
_FILLING_TIME = 0.010
_LONGEST_PATIENCE = 0.016
_PATIENCE_PER_COMMAND = 0.000125
# A fetch after fewer commands than this says nothing of when the next is due.
_SHORTEST_STRETCH = 128


class Lane:
    """One stream on some ranks. `pending` holds commands, and refs to delete."""

    __slots__ = ("pending", "ranks", "stream")

    def __init__(self, ranks: Sequence[int], stream: str) -> None:
        self.ranks = ranks
        self.stream = stream
        self.pending: list[Any] = []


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

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.lane: Lane | None = None
        #: Those of its pending commands. Each is added just before its command.
        self.sites: list[Site] = []
        self.room = SMALLEST_BATCH
        self.next_ident = 0
        #: The ident after the latest fetch, and how many commands there were between two fetches.
        self._asked_at = self._stretch = 0
        self._clock = clock
        #: The time and the ident at which this batch began.
        self._began = clock(), 0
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
        if type(entry.command) is not int:
            self.sites.append(entry.site)
        entry.lane.pending.append(entry.command)
        self._nbytes += entry.nbytes
        self.room -= 1 + entry.nbytes * LARGEST_BATCH // BATCH_BYTES

    def seal(self) -> None:
        """Gives idents to what `lane` has pending."""
        if self.lane is None or not self.lane.pending:
            return
        # Finalizers may append meanwhile, so take a fixed number.
        pending = self.lane.pending
        commands = pending[: len(pending)]
        del pending[: len(commands)]
        count = len(commands) - operator.countOf(map(type, commands), int)
        sites = self.sites[:count]
        # Ctrl-C, or a finalizer that issues, may come between a site and its command. That can
        # shift this run's sites, but neither its idents nor later runs.
        del self.sites[: count if pending else None]
        if len(sites) < count:
            sites += [caller()] * (count - len(sites))
        self._runs.append(Run(self.lane, self.next_ident, self._nbytes, commands, sites))
        self.next_ident += count
        self._nbytes = 0

    def take(self, *, steady: bool) -> list[Run]:
        """All that is pending. It is `steady` unless somebody may wait for an answer to it."""
        self.seal()
        for lane in list(self._lanes.values()):
            if lane.pending:
                self.lane = lane
                self.seal()
        self.lane = None
        self.room = self._next_size(steady)
        runs, self._runs = self._runs, []
        return runs

    def _next_size(self, steady: bool) -> int:
        """A fetch waits while the workers run the last batch, so batches shrink when one is due.

        That is after as many commands as the last time, since programs loop.
        """
        (then, first), now = self._began, self._clock()
        self._began, since = (now, self.next_ident), self.next_ident - self._asked_at
        if not steady:
            self._asked_at, self._batch_size = self.next_ident, SMALLEST_BATCH
            if since >= _SHORTEST_STRETCH:
                self._stretch = since
            return SMALLEST_BATCH
        grown = self._batch_size * 3 // 2 + 4 * SMALLEST_BATCH
        in_time = int((self.next_ident - first) * _FILLING_TIME / max(now - then, 1e-6))
        self._batch_size = max(min(grown, in_time, LARGEST_BATCH), SMALLEST_BATCH)
        if since < self._stretch:
            return min(self._batch_size, max((self._stretch - since) // 2, 2 * SMALLEST_BATCH))
        return min(self._batch_size, (since - self._stretch) // 4 + 3 * SMALLEST_BATCH)

    @property
    def patience(self) -> float:
        return min(self._batch_size * _PATIENCE_PER_COMMAND, _LONGEST_PATIENCE)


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
