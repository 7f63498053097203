"""Sorts ranks into cohorts, whose members have one timeline and are simulated once.

Two ranks are in one cohort if they get the same commands, and each of their collectives and sends
joins them to the same cohorts over the same kinds of link.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy

from amonarch.protocol.commands import GroupSpec, Route
from amonarch.protocol.geometry import Layout
from amonarch.simulator.model.costs import Fanout, Spread
from amonarch.simulator.model.record import Crew
from amonarch.simulator.model.work import Collective, Together, Transfer, Work


class Cohorts:
    """`members` has each cohort's ranks, `of_rank` is its inverse, and `of_lane` lists cohorts."""

    def __init__(
        self, size: int, lanes: Sequence[Crew], works: Sequence[Work], per_host: int | None
    ) -> None:
        self._per_host = per_host or size
        self._fresh = itertools.count(1).__next__
        self.of_rank = [0] * size
        every_groups = dict.fromkeys(
            w.groups for w in works if isinstance(w, Collective | Together)
        )
        routes = dict.fromkeys(work.route for work in works if isinstance(work, Transfer))
        groups = {each: self._spread_out(each) for each in every_groups}
        pairs = {route: _pairs(route) for route in routes}
        fanouts = {route: self._fanouts(pairs[route]) for route in routes}

        for ranks in {lane.ranks for lane in lanes}:
            self._split((rank, True) for rank in ranks)
        for route in routes:
            self._split(fanouts[route].items())
        known = 0
        while (count := len(set(self.of_rank))) > known:
            known = count
            for each in groups.values():
                marks = [(ranks, (self._among(ranks), spread)) for ranks, spread in each]
                self._split((rank, mark) for ranks, mark in marks for rank in ranks)
            for links in pairs.values():
                self._split([(to, (self.of_rank[by], by == to)) for by, to in links])
        self._number()

        of_rank = self.of_rank
        self.of_lane = [sorted(self._among(lane.ranks)) for lane in lanes]
        #: The cohorts that meet in each distinct group.
        self.meetings: dict[GroupSpec, list[tuple[frozenset[int], Spread]]] = {
            key: list(dict.fromkeys((self._among(ranks), spread) for ranks, spread in each))
            for key, each in groups.items()
        }
        self.senders: dict[Route, dict[int, Fanout]] = {
            route: {of_rank[rank]: fanout for rank, fanout in fanouts[route].items()}
            for route in routes
        }
        #: For each cohort that receives: the one that sends to it, and whether a rank is its own.
        self.receivers: dict[Route, dict[int, tuple[int, bool]]] = {
            route: {of_rank[to]: (of_rank[by], by == to) for by, to in pairs[route]}
            for route in routes
        }

    def _among(self, ranks: Iterable[int]) -> frozenset[int]:
        return frozenset(map(self.of_rank.__getitem__, ranks))

    def _split(self, marks: Iterable[tuple[int, Hashable]]) -> None:
        """Parts ranks with different marks from each other, and from those with none."""
        labels: dict[Hashable, int] = {}
        of_rank = self.of_rank
        for rank, mark in marks:
            key = (of_rank[rank], mark)
            of_rank[rank] = labels.get(key) or labels.setdefault(key, self._fresh())

    def _number(self) -> None:
        numbers = {label: at for at, label in enumerate(dict.fromkeys(self.of_rank))}
        self.of_rank = [numbers[label] for label in self.of_rank]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, cohort in enumerate(self.of_rank):
            self.members[cohort].append(rank)

    def _spread_out(self, groups: GroupSpec) -> list[tuple[list[int], Spread]]:
        found = []
        for ranks in _rows(groups.layout, groups.dims):
            hosts = Counter(rank // self._per_host for rank in ranks)
            found.append((ranks, Spread(len(ranks), len(hosts), min(hosts.values()))))
        return found

    def _fanouts(self, pairs: list[tuple[int, int]]) -> dict[int, Fanout]:
        counts: dict[int, list[int]] = {}
        for by, to in pairs:
            distance = (by != to) + (by // self._per_host != to // self._per_host)
            counts.setdefault(by, [0, 0, 0])[distance] += 1
        return {sender: Fanout(*each) for sender, each in counts.items()}


def _rows(layout: Layout, dims: Sequence[str], outer: Sequence[str] = ()) -> list[list[int]]:
    """The groups along `dims`, row-major over `outer` if that names the other dimensions."""
    order = [*(outer or (name for name in layout.names if name not in dims)), *dims]
    grid = numpy.array(layout.ranks).reshape(layout.sizes).transpose(list(map(layout.axis, order)))
    return grid.reshape(-1, layout.size(dims)).tolist()  # type: ignore[no-any-return]


def _pairs(route: Route) -> list[tuple[int, int]]:
    """Each sender with each of its receivers."""
    matched = [name for name in route.source.names if name in route.target.names]
    broadcast = [name for name in route.target.names if name not in matched]
    rows = _rows(route.target, broadcast, matched)
    return [(by, to) for by, row in zip(route.source.ranks, rows, strict=True) for to in row]
