"""The way from one spread to another, one hop at a time. No handles and no I/O."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from amonarch.handles.spread import Copies, Partial, Relation, Split, Spread, is_folded


class HopKind(enum.Enum):
    SLICE = enum.auto()  # equal to split, with no traffic
    DILUTE = enum.auto()  # equal to partial, with no traffic
    SCATTER = enum.auto()  # partial to split
    COMBINE = enum.auto()  # partial to equal
    EXCHANGE = enum.auto()  # one split to another
    GATHER = enum.auto()  # split to equal


class Hop(NamedTuple):
    """One change, along the mesh's `axes`. Tensors that make the same hop share a command."""

    way: HopKind
    axes: tuple[int, ...]
    reduction: str = "stack"

    def applied(self, spread: Spread, target: Spread) -> Spread:
        joins = self.way in (HopKind.COMBINE, HopKind.GATHER)
        return tuple(
            now if at not in self.axes else Copies.EQUAL if joins else target[at]
            for at, now in enumerate(spread)
        )


@functools.lru_cache(maxsize=4096)
def next_hop(spread: Spread, target: Spread) -> Hop | None:
    """What shrinks the parts comes first, so that the least travels."""

    def may_split(axis: int) -> bool:
        """Each axis splits what the earlier ones leave, so they must have split it already."""
        wanted = target[axis]
        return isinstance(wanted, Split) and _like(wanted, spread) == _like(wanted, target[:axis])

    def must_join(axis: int, split: Split) -> bool:
        now = _like(split, spread)
        return now[-1][0] == axis and now != _like(split, target)[: len(now)]

    changing = [(at, now) for at, now in enumerate(spread) if now != target[at]]
    for axis, now in changing:
        if now is Copies.EQUAL and may_split(axis):
            return Hop(HopKind.SLICE, (axis,))
    pending = [(axis, now.reduction) for axis, now in changing if isinstance(now, Partial)]
    for axis, reduction in pending:
        if may_split(axis):
            return Hop(HopKind.SCATTER, (axis,), reduction)
    if pending := [entry for entry in pending if not isinstance(target[entry[0]], Split)]:
        reduction = pending[-1][1]
        return Hop(HopKind.COMBINE, tuple(at for at, how in pending if how == reduction), reduction)
    joining = [at for at, now in enumerate(spread) if isinstance(now, Split) and must_join(at, now)]
    for axis in () if is_folded(spread + target) else joining:
        if may_split(axis):
            return Hop(HopKind.EXCHANGE, (axis,))
    if joining:
        return Hop(HopKind.GATHER, (joining[-1],))
    for axis, now in changing:
        if now is Copies.EQUAL and isinstance(wanted := target[axis], Partial):
            return Hop(HopKind.DILUTE, (axis,), wanted.reduction)
    if not all(isinstance(target[at], Copies) for at, _ in changing):
        raise AssertionError(f"ranks' own values cannot go from {spread} to {target}")
    return None


def _like(split: Split, spread: Spread) -> list[tuple[int, Relation]]:
    """The splits of the same tensor dimension, with their axes."""
    return [(at, r) for at, r in enumerate(spread) if isinstance(r, Split) and r.dim == split.dim]
