"""Which rank holds which box of a tensor: on a mesh that saves it, and on one that loads it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from amonarch.checkpoint.tensor_files import Box, box_shape, cut, whole_box
from amonarch.handles.spread import Copies, Partial, Split, Spread, is_own, part_region, part_shape
from amonarch.protocol.geometry import Layout


def storable(spread: Spread) -> Spread:
    """With no reduction pending, and with none of the unusual splits that views have."""
    return tuple(
        Split(r.dim) if isinstance(r, Split) else Copies.EQUAL if isinstance(r, Partial) else r
        for r in spread
    )


class Partition(NamedTuple):
    """A tensor of `shape` on a mesh of `sizes`. A rank goes by its row-major position."""

    shape: tuple[int, ...]
    spread: Spread
    sizes: tuple[int, ...]

    @property
    def part_shape(self) -> tuple[int, ...]:
        return part_shape(self.shape, self.spread, self.sizes)

    def box(self, position: int) -> Box:
        return part_region(self.shape, self.spread, self.sizes, self._coordinates(position))

    def owner(self, position: int) -> int:
        """The first of the ranks that have the same part as this one."""
        pairs = zip(self.spread, self._coordinates(position), strict=True)
        return self._position([0 if relation is Copies.EQUAL else at for relation, at in pairs])

    def owners(self, fixed: Mapping[int, int]) -> Iterator[int]:
        """One rank for each part, at the `fixed` coordinates along some axes of the mesh."""
        choices = [
            [fixed[axis]] if axis in fixed else range(1 if relation is Copies.EQUAL else size)
            for axis, (relation, size) in enumerate(zip(self.spread, self.sizes, strict=True))
        ]
        return map(self._position, itertools.product(*choices))

    def unpadded(self, part: torch.Tensor, position: int) -> torch.Tensor:
        return cut(part, whole_box(box_shape(self.box(position))))

    def new_part(self, dtype: torch.dtype, position: int) -> torch.Tensor:
        """In host memory, with zeros as its padding."""
        make = torch.empty if box_shape(self.box(position)) == self.part_shape else torch.zeros
        return make(self.part_shape, dtype=dtype, device="cpu")

    def _coordinates(self, position: int) -> list[int]:
        coordinates = []
        for size in reversed(self.sizes):
            position, at = divmod(position, size)
            coordinates.append(at)
        return coordinates[::-1]

    def _position(self, coordinates: Sequence[int]) -> int:
        position = 0
        for size, at in zip(self.sizes, coordinates, strict=True):
            position = position * size + at
        return position


def own_coordinates(
    names: Sequence[str], spread: Spread, layout: Layout, position: int
) -> dict[int, int]:
    """Along the saved axes where each rank had its own value, those of a rank that loads it."""
    coords = layout.coords(layout.ranks[position])
    return {axis: coords.get(names[axis], 0) for axis, r in enumerate(spread) if is_own(r)}
