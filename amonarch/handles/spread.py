"""How the ranks' values of a handle relate, along each dimension of its mesh.

A handle has one shape on all ranks, so an uneven part is padded at its tail. Where several mesh
dimensions split one tensor dimension, each splits the padded part that the one before it leaves.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Copies(enum.Enum):
    """Each rank has a whole value."""

    EQUAL = "equal"
    DIFFER = "differ"
    UNKNOWN = "unknown"

    __hash__ = object.__hash__  # an enum's own is written in Python


@dataclass(frozen=True, slots=True)
class Split:
    """The ranks' values, joined along `dim`, are the value. Only views make the other fields.

    `length` is that of a part, where it is more than the least that would do: 11 rows of 4 tokens
    on two ranks, viewed as 44 tokens, lie in parts of 24.

    `factors` says that `dim` is the flattening of dimensions of these sizes, of which number
    `factor` is the split one, as when `matmul` folds split heads into the batch. All splits of one
    dimension have the same factors. See `unfolded`.
    """

    dim: int
    length: int | None = None
    factors: tuple[int, ...] = ()
    factor: int = 0


@dataclass(frozen=True, slots=True)
class Partial:
    """The ranks' values, combined by `reduction`, are the value."""

    reduction: str = "sum"


Relation = Copies | Split | Partial
#: One relation for each dimension of the mesh, in its order.
Spread = tuple[Relation, ...]


def is_global(spread: Spread) -> bool:
    """Whether some rank holds less than the value."""
    return any(not isinstance(relation, Copies) for relation in spread)


def is_own(relation: Relation) -> bool:
    return relation is Copies.DIFFER or relation is Copies.UNKNOWN


def described(spread: Spread, names: Sequence[str]) -> dict[str, int | str]:
    """As users see it. `names` are those of the mesh's dimensions."""
    return {
        name: r.dim if isinstance(r, Split) else "own" if is_own(r) else "partial"
        for name, r in zip(names, spread, strict=True)
        if r is not Copies.EQUAL
    }


def joined(spreads: Iterable[Spread], equal: Spread) -> Spread:
    """That of a value which each rank computes from its own values of these."""
    result = list(equal)
    for spread in spreads:
        for at, relation in enumerate(spread):
            if is_own(relation) and result[at] is not Copies.DIFFER:
                result[at] = relation
    return tuple(result)


def is_folded(spread: Spread) -> bool:
    return any(isinstance(relation, Split) and relation.factors for relation in spread)


def factors_of(shape: Sequence[int], spread: Spread) -> list[tuple[int, ...]]:
    """For each dimension, the sizes of those that it is the flattening of."""
    folds = {r.dim: r.factors for r in spread if isinstance(r, Split) and r.factors}
    return [folds.get(dim, (size,)) for dim, size in enumerate(shape)]


def unfolded(shape: Sequence[int], spread: Spread) -> tuple[tuple[int, ...], Spread]:
    """The shape and spread of a view of the same parts in which no split has factors."""
    factors = factors_of(shape, spread)
    return sum(factors, ()), tuple(
        Split(sum(map(len, factors[: r.dim])) + r.factor, r.length) if isinstance(r, Split) else r
        for r in spread
    )


def part_shape(shape: Sequence[int], spread: Spread, sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape that every rank holds, padding included. `sizes` are the mesh's."""
    if is_folded(spread):
        lengths = iter(part_shape(*unfolded(shape, spread), sizes))
        return tuple(math.prod(next(lengths) for _ in dim) for dim in factors_of(shape, spread))
    part = list(shape)
    for relation, size in zip(spread, sizes, strict=True):
        if isinstance(relation, Split):
            part[relation.dim] = relation.length or -(-part[relation.dim] // size)
    return tuple(part)


def part_region(
    shape: Sequence[int], spread: Spread, sizes: Sequence[int], coordinates: Sequence[int]
) -> tuple[range, ...]:
    """The indices of the whole that one rank holds. The rest of its part is padding."""
    assert not is_folded(spread), "only the unfolded view's parts are boxes"
    region, part = [range(length) for length in shape], list(shape)
    for relation, size, at in zip(spread, sizes, coordinates, strict=True):
        if isinstance(relation, Split):
            part[relation.dim] = length = relation.length or -(-part[relation.dim] // size)
            region[relation.dim] = region[relation.dim][at * length : (at + 1) * length]
    return tuple(region)
