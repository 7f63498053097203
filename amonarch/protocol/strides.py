"""Sequences of ranks as strides, so that a slice of a huge mesh is small to send and to hash.

Each sequence has one form, so that equal ones compare equal: a `range` if it has one stride, a
`StridedRanks` if it has several, and a tuple if it has no such pattern.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

#: A size and a stride, which is negative where ranks count down.
Axis = tuple[int, int]


@dataclass(frozen=True)
class StridedRanks(Sequence[int]):
    """Row-major over `axes`, each of whose strides steps over all the axes after it."""

    start: int
    axes: tuple[Axis, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return StridedRanks, (self.start, self.axes)

    def __repr__(self) -> str:
        return repr(self._listed)

    def __len__(self) -> int:
        return math.prod(size for size, _ in self.axes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._listed)

    @functools.cached_property
    def _listed(self) -> tuple[int, ...]:
        """The controller goes through a lane's ranks at each batch."""
        steps = (range(0, size * stride, stride) for size, stride in self.axes)
        return tuple(map(sum, itertools.product([self.start], *steps)))

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[int]: ...
    def __getitem__(self, at: int | slice) -> int | Sequence[int]:
        if isinstance(at, slice):
            return self._listed[at]
        rest, rank = range(len(self))[at], self.start
        for size, stride in reversed(self.axes):
            rest, coord = divmod(rest, size)
            rank += coord * stride
        return rank

    def __contains__(self, rank: object) -> bool:
        return isinstance(rank, int | numbers.Integral) and self._find(int(rank)) is not None

    def index(self, value: int, start: int = 0, stop: int | None = None) -> int:
        at = self._find(value)
        if at is None or at not in range(len(self))[start:stop]:
            raise ValueError(f"rank {value} is not in the mesh")
        return at

    def _find(self, rank: int) -> int | None:
        lowest = self.start + sum((size - 1) * min(stride, 0) for size, stride in self.axes)
        rest, at = rank - lowest, 0
        for size, stride in self.axes:
            coord, rest = divmod(rest, abs(stride))
            if not 0 <= coord < size:
                return None
            at = at * size + (coord if stride > 0 else size - 1 - coord)
        return None if rest else at


def select(ranks: Sequence[int], sizes: Sequence[int], chosen: Sequence[range]) -> Sequence[int]:
    """Of `ranks`, which are row-major over `sizes`: those at the `chosen` coordinates."""
    inner = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    strides = [ranks[step % len(ranks)] - ranks[0] for step in inner]
    if _strided(ranks[0], zip(sizes, strides, strict=True)) == ranks:
        dims = list(zip(chosen, strides, strict=True))
        start = ranks[0] + sum(coords.start * stride for coords, stride in dims)
        found = _strided(start, ((len(coords), coords.step * stride) for coords, stride in dims))
        assert found is not None
        return found
    # A dimension has no one stride, as after flattening a slice.
    places = ([at * step for at in coords] for coords, step in zip(chosen, inner, strict=True))
    return _compact(tuple(ranks[at] for at in map(sum, itertools.product(*places))))


def _compact(ranks: tuple[int, ...]) -> Sequence[int]:
    axes, firsts = list[Axis](), ranks
    while len(firsts) > 1:
        stride = firsts[1] - firsts[0]
        breaks = (at for at, rank in enumerate(firsts) if rank != firsts[0] + at * stride)
        size = next(breaks, len(firsts))
        axes.insert(0, (size, stride))
        firsts = firsts[::size]
    guess = _strided(ranks[0], axes)
    return guess if guess is not None and tuple(guess) == ranks else ranks


def _strided(start: int, axes: Iterable[Axis]) -> range | StridedRanks | None:
    """With as few axes as there can be. It is `None` if they interleave."""
    merged: list[Axis] = []
    span = 0
    for size, stride in reversed([axis for axis in axes if axis[0] > 1]):
        if abs(stride) <= span:
            return None
        span += (size - 1) * abs(stride)
        if merged and stride == math.prod(merged[0]):
            merged[0] = (size * merged[0][0], merged[0][1])
        else:
            merged.insert(0, (size, stride))
    if len(merged) > 1:
        return StridedRanks(start, tuple(merged))
    size, stride = merged[0] if merged else (1, 1)
    return range(start, start + size * stride, stride)
