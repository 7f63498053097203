"""Merges the equal lines of different ranks, and names the ranks. No I/O and no clock."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from amonarch.protocol.geometry import Layout, coords_text

L = TypeVar("L", bound=Hashable)

_LISTED_RANKS = 4


class Merger(Generic[L]):
    """Keeps each rank's order. A rank counts once in a group, so its repeats stay separate."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[tuple[L, float]]] = {}
        self._counts: dict[L, Counter[int]] = {}
        self._first: dict[L, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, rank: int, line: L, now: float) -> None:
        if rank not in self._queues:
            self._queues[rank] = deque()
            self._first.setdefault(line, []).append(rank)
        self._queues[rank].append((line, now))
        self._counts.setdefault(line, Counter())[rank] += 1

    def take(self, until: float) -> Iterator[tuple[L, list[int]]]:
        """The lines added by `until`, each with its ranks, which may have added it later."""
        for rank in sorted(self._queues):
            while rank in self._queues and self._queues[rank][0][1] <= until:
                line = self._next_for(rank)
                ranks = sorted(self._first.pop(line))
                for member in ranks:
                    self._advance(member)
                yield line, ranks

    def _next_for(self, rank: int) -> L:
        """This rank's first line, or else one that keeps another rank from joining it."""
        tried: dict[L, None] = {}
        while (line := self._queues[rank][0][0]) not in tried:
            tried[line] = None
            if len(self._first[line]) == len(self._counts[line]):
                return line
            rank = min(self._counts[line].keys() - self._first[line])
        return max(tried, key=lambda line: len(self._first[line]))  # their orders conflict

    def _advance(self, rank: int) -> None:
        queue = self._queues[rank]
        line, _ = queue.popleft()
        counts = self._counts[line]
        counts[rank] -= 1
        if not counts[rank]:
            del counts[rank]
        if not counts:
            del self._counts[line]
        if queue:
            self._first.setdefault(queue[0][0], []).append(rank)
        else:
            del self._queues[rank]


def label(layout: Layout, ranks: Sequence[int]) -> str:
    """`dp=0, tp=1` for one rank; for several, their number and then which they are."""
    points = [layout.coords(rank) for rank in ranks]
    if len(ranks) == 1:
        return coords_text(points[0]) or f"rank {ranks[0]}"
    if len(ranks) == len(layout.ranks):
        return f"all {len(ranks)} ranks"
    taken = {name: sorted({point[name] for point in points}) for name in layout.names}
    if math.prod(map(len, taken.values())) == len(ranks):
        narrowed = [name for name in taken if len(taken[name]) < layout.size([name])]
        which = ", ".join(f"{name}={runs_text(taken[name])}" for name in narrowed)
    elif len(ranks) <= _LISTED_RANKS:
        which = "; ".join(map(coords_text, points))
    else:
        which = runs_text(sorted(ranks))
    return f"{len(ranks)} ranks: {which}"


def runs_text(numbers: list[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
