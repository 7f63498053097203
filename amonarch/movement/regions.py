"""Where local tensors lie in their storages, so that those that share memory can go on doing so."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import storage_key


class Region(NamedTuple):
    """`start` and `end` count bytes."""

    start: int
    end: int
    meta: Meta

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        meta = Meta.of(tensor)
        start = int(tensor.storage_offset()) * meta.dtype.itemsize
        return cls(start, start + meta.extent * meta.dtype.itemsize, meta)

    def overlaps(self, other: Region) -> bool:
        return max(self.start, other.start) < min(self.end, other.end) and _collide([self, other])

    def holds(self, other: Region) -> bool:
        """Whether `other` can be a view of a copy of this one."""
        inside = self.start <= other.start and other.end <= self.end
        return inside and self.meta.is_dense and self.meta[2:] == other.meta[2:]

    def read(self, storage: torch.UntypedStorage) -> torch.Tensor:
        with local():
            return self.meta.view(storage, self.start // self.meta.dtype.itemsize)


class RegionIndex:
    """Regions of one storage. It finds those that a region could overlap, without trying all.

    A strided region, such as a column, repeats with a period, and is filed by its place in that.
    """

    def __init__(self) -> None:
        self._regions: list[Region] = []
        #: By period and by a bound on the width: each start with its region's number, in order.
        self._shelves: dict[tuple[int, int], list[tuple[int, int]]] = {}

    def add(self, region: Region) -> None:
        meta = region.meta
        steps = (step for size, step in zip(meta.shape, meta.stride, strict=True) if size > 1)
        period = 0 if meta.is_dense else max(steps) * meta.dtype.itemsize
        start, width = _folded(region, period)
        shelf = self._shelves.setdefault((period, 1 << width.bit_length()), [])
        bisect.insort(shelf, (start, len(self._regions)))
        self._regions.append(region)

    def near(self, region: Region) -> list[Region]:
        """In the order in which they were added."""
        found: set[int] = set()
        for (period, widest), shelf in self._shelves.items():
            start, width = _folded(region, period)
            for at in {start - period, start, start + period}:
                low, high = (bisect.bisect(shelf, (end,)) for end in (at - widest, at + width))
                found.update(number for _, number in shelf[low:high])
        return [self._regions[number] for number in sorted(found)]


def _folded(region: Region, period: int) -> tuple[int, int]:
    """The start and width of a range that covers its bytes, modulo `period` unless that is 0."""
    if not period or region.start == region.end:
        return region.start, region.end - region.start
    size, dims = region.meta.dtype.itemsize, zip(region.meta.shape, region.meta.stride, strict=True)
    return region.start % period, size + sum((n - 1) * (step * size % period) for n, step in dims)


def overlapping(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[Region, list[torch.Tensor]]]:
    """Each group of different views that have elements in common, with a region around them."""
    groups: list[list[tuple[Region, torch.Tensor]]] = []
    storage, end = 0, 0
    placed = [(storage_key(t), Region.of(t), t) for t in tensors if t.numel()]
    for key, region, tensor in sorted(placed, key=lambda entry: (entry[0], entry[1].start)):
        if key != storage or region.start >= end:
            groups.append([])
            storage, end = key, 0
        groups[-1].append((region, tensor))
        end = max(end, region.end)
    for group in groups:
        regions = list(dict.fromkeys(region for region, _ in group))
        if len(regions) > 1 and _collide(regions):
            start, end, meta = regions[0].start, max(r.end for r in regions), regions[0].meta
            flat = Meta.contiguous([(end - start) // meta.dtype.itemsize], meta.dtype, meta.device)
            yield Region(start, end, flat), [tensor for _, tensor in group]


def _collide(regions: Sequence[Region]) -> bool:
    """Of regions whose ranges meet. Strided ones, such as a matrix's columns, may interleave."""
    if all(region.meta.is_dense for region in regions):
        return True
    first = min(region.start for region in regions)
    with local():
        taken = torch.zeros(max(r.end for r in regions) - first, dtype=torch.bool, device="cpu")
        for start, _, meta in regions:
            size = meta.dtype.itemsize
            strides = (*(step * size for step in meta.stride), 1)
            flags = taken.as_strided((*meta.shape, size), strides, start - first)
            if flags.any():
                return True
            flags.fill_(True)
    return False
