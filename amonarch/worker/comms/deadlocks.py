"""Whether ranks in one remote function wait for each other for good. No I/O and no clock.

A rank that has waited a while says what it needs, and what it has offered so far. If some ranks
each need what another of them has not offered, none can be the first to go on. That holds however
old their words are.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_NAMED = 8


class Need(NamedTuple):
    """`amount` offers of these `kinds`: from each of `peers`, or if `pooled`, from all together."""

    kinds: Sequence[str]
    amount: int
    peers: Sequence[int]
    pooled: bool = False


class Standstill(NamedTuple):
    """`rank` waits in a `call`. Unless it is `alone`, another of its threads may yet offer more."""

    stream: str
    call: str
    rank: int
    doing: str
    need: Need
    offers: Mapping[str, int]
    alone: bool

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, payload: bytes) -> Standstill:
        raw = cls(*json.loads(payload))
        kinds, amount, peers, pooled = raw.need
        return raw._replace(need=Need(tuple(kinds), amount, tuple(peers), pooled))


def deadlocked(waiting: Sequence[Standstill]) -> list[Standstill]:
    stuck = list(waiting)
    while True:
        frozen = {each.rank: each.offers for each in stuck if each.alone}
        hopeless = {need for need in {each.need for each in stuck} if _is_hopeless(need, frozen)}
        still = [each for each in stuck if each.need in hopeless]
        if len(still) == len(stuck):
            return stuck
        stuck = still


def _is_hopeless(need: Need, frozen: Mapping[int, Mapping[str, int]]) -> bool:
    offered = [
        sum(frozen[peer].get(kind, 0) for kind in need.kinds)
        for peer in need.peers
        if peer in frozen
    ]
    if need.pooled:
        return len(offered) == len(need.peers) and sum(offered) < need.amount
    return any(count < need.amount for count in offered)


def who_does_what(doings: Iterable[tuple[int, str]]) -> str:
    """A line for each thing that ranks do."""
    ranks: dict[str, list[int]] = {}
    for rank, doing in sorted(doings):
        ranks.setdefault(doing, []).append(rank)
    lines = [
        f"\n  rank {', '.join(map(str, who[:_NAMED]))}{', ...' * (len(who) > _NAMED)}: {doing}"
        for doing, who in ranks.items()
    ]
    return "".join(lines[:_NAMED])
