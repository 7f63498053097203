"""Named dimensions over a set of ranks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from amonarch.protocol.strides import select

Dims = str | Sequence[str]


class Layout(NamedTuple):
    """`ranks` in row-major order over dimensions `names` of lengths `sizes`."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    ranks: Sequence[int]

    @classmethod
    def of(cls, dims: Mapping[str, int]) -> Layout:
        sizes = tuple(_checked_size(name, size) for name, size in dims.items())
        return _layout(dims, sizes, range(math.prod(sizes)))

    def __str__(self) -> str:
        return coords_text(dict(zip(self.names, self.sizes, strict=True)))

    def axis(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"unknown dimension {name!r}; use one of {list(self.names)}")
        return self.names.index(name)

    def dims(self, dims: Dims | None) -> tuple[str, ...]:
        """Checks names, and expands `None` or `()` to all of them."""
        if dims and not isinstance(dims, Iterable):
            raise TypeError(f"{dims!r} is not a dimension's name; use one of {list(self.names)}")
        names = (dims,) if isinstance(dims, str) else tuple(dims or self.names)
        for name in names:
            self.axis(name)
        if len(set(names)) != len(names):
            raise ValueError(f"{list(names)} repeats a dimension; name each once")
        return names

    def size(self, dims: Iterable[str]) -> int:
        return math.prod(self.sizes[self.axis(name)] for name in dims)

    def coords(self, rank: int) -> dict[str, int]:
        index, coords = self.ranks.index(rank), []
        for size in reversed(self.sizes):
            index, coord = divmod(index, size)
            coords.append(coord)
        return dict(zip(self.names, reversed(coords), strict=True))

    def rank_at(self, coords: Mapping[str, int]) -> int:
        """The rank at `coords`; omitted ones are 0."""
        for name in coords:
            self.axis(name)
        index = 0
        for name, size in zip(self.names, self.sizes, strict=True):
            index = index * size + _checked_coord(name, coords.get(name, 0), size)
        return self.ranks[index]

    def position(self, rank: int, dims: Iterable[str]) -> int:
        """The rank's coordinate, row-major over `dims`."""
        coords, index = self.coords(rank), 0
        for name in dims:
            index = index * self.sizes[self.axis(name)] + coords[name]
        return index

    def group(self, rank: int, dims: tuple[str, ...]) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `dims` alone, row-major over `dims`."""
        return _group(self, rank, dims)

    def slice(self, selection: Mapping[str, int | slice]) -> Layout:
        for name in selection:
            self.axis(name)
        kept: dict[str, int] = {}
        chosen: list[range] = []
        for name, size in zip(self.names, self.sizes, strict=True):
            choice = selection.get(name, slice(None))
            if isinstance(choice, slice):
                coords = _checked_range(name, choice, size)
                kept[name] = len(coords)
            else:
                coord = _checked_coord(name, choice, size)
                coords = range(coord, coord + 1)
            chosen.append(coords)
        return _layout(kept, kept.values(), select(self.ranks, self.sizes, chosen))

    def split(self, parts: Mapping[str, Sequence[str]], known: Mapping[str, int]) -> Layout:
        for name in parts:
            self.axis(name)
        unused = set(known).difference(*parts.values())
        if unused:
            raise ValueError(
                f"sizes were given for {sorted(unused)}, which the split does not make; "
                "write split(host=('dp', 'pp'), pp=2)"
            )
        names: list[str] = []
        sizes: list[int] = []
        for name, size in zip(self.names, self.sizes, strict=True):
            new = parts.get(name)
            names += [name] if new is None else new
            sizes += [size] if new is None else _split_sizes(name, size, new, known)
        return _layout(names, sizes, self.ranks)

    def flatten(self, name: str) -> Layout:
        return _layout([name], [len(self.ranks)], self.ranks)

    def rename(self, new_names: Mapping[str, str]) -> Layout:
        for name in new_names:
            self.axis(name)
        return _layout([new_names.get(name, name) for name in self.names], self.sizes, self.ranks)


def coords_text(coords: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={at}" for name, at in coords.items())


@functools.lru_cache(maxsize=1024)
def check_route(source: Layout, target: Layout) -> None:
    """Refuses a copy in which some target rank has no single source."""
    for name, size in zip(source.names, source.sizes, strict=True):
        if name not in target.names:
            if size > 1:
                raise ValueError(
                    f"the target mesh ({target}) has no dimension {name!r}; choose one source "
                    f"with slice_mesh({name}=0), or rename a dimension so that they match"
                )
        elif size != target.size([name]):
            raise ValueError(
                f"dimension {name!r} has size {size} here and {target.size([name])} on the "
                "target; make them equal with slice_mesh(), or remove it to broadcast"
            )


@functools.lru_cache(maxsize=1024)
def sender_of(source: Layout, target: Layout, rank: int) -> int:
    coords = target.coords(rank)
    return source.rank_at({name: coords[name] for name in source.names if name in coords})


@functools.lru_cache(maxsize=1024)
def receivers_of(source: Layout, target: Layout, rank: int) -> Sequence[int]:
    coords = source.coords(rank)
    return target.slice({name: coords[name] for name in target.names if name in coords}).ranks


@functools.lru_cache(maxsize=1024)
def _group(layout: Layout, rank: int, dims: tuple[str, ...]) -> tuple[int, ...]:
    coords = layout.coords(rank)
    spans = [range(layout.size([name])) for name in dims]
    return tuple(
        layout.rank_at(coords | dict(zip(dims, point, strict=True)))
        for point in itertools.product(*spans)
    )


def _layout(names: Iterable[str], sizes: Iterable[int], ranks: Sequence[int]) -> Layout:
    names = tuple(names)
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a dimension's name must be a non-empty string, not {name!r}")
        if names.count(name) > 1:
            raise ValueError(f"the mesh would have two dimensions named {name!r}; rename one")
    return Layout(names, tuple(sizes), ranks)


def _integer(what: str, value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def _checked_size(name: str, size: int) -> int:
    size = _integer(f"the size of dimension {name!r}", size)
    if size < 1:
        raise ValueError(f"dimension {name!r} has size {size}; give it at least 1")
    return size


def _checked_coord(name: str, coord: int, size: int) -> int:
    coord = _integer(f"the coordinate of dimension {name!r}", coord)
    if not -size <= coord < size:
        raise IndexError(f"{name}={coord} is out of range; use 0 to {size - 1}")
    return coord % size


def _checked_range(name: str, choice: slice, size: int) -> range:
    if any(end is not None and not -size <= end <= size for end in (choice.start, choice.stop)):
        raise IndexError(f"{name}={choice} is out of range; the dimension has size {size}")
    coords = range(size)[choice]
    if not coords:
        raise ValueError(f"{name}={choice} selects no rank; the dimension has size {size}")
    return coords


def _split_sizes(name: str, size: int, new: Sequence[str], known: Mapping[str, int]) -> list[int]:
    given = {part: _checked_size(part, known[part]) for part in new if part in known}
    missing = [part for part in new if part not in given]
    if len(missing) > 1:
        raise ValueError(f"to split {name!r}, give sizes for all but one of {missing}")
    rest, remainder = divmod(size, math.prod(given.values()))
    if remainder or (rest != 1 and not missing):
        raise ValueError(f"{name!r} has size {size}, which does not split into {given}")
    return [given.get(part, rest) for part in new]
