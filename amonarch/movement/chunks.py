"""Cuts a local tensor into the chunks that the ranks of a mesh are sent."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch

from amonarch.handles.spread import Split, part_region, part_shape
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta


@functools.lru_cache(maxsize=32)
def takers_of(layout: Layout, names: tuple[str, ...]) -> list[Layout]:
    """The ranks at each coordinate along `names`, in row-major order."""
    coordinates = itertools.product(*(range(layout.size([name])) for name in names))
    return [layout.slice(dict(zip(names, at, strict=True))) for at in coordinates]


def chunks_of(
    layout: Layout, tensor: torch.Tensor, cuts: Mapping[str, int]
) -> Iterable[torch.Tensor]:
    """One for each of `takers_of`. If a size does not divide, `cuts` is in the mesh's order."""
    chunks = [tensor.detach()]
    for name, dim in cuts.items():
        size = layout.size([name])
        if chunks[0].size(dim) % size:
            return _padded_parts(layout, tensor, cuts)
        chunks = [piece for chunk in chunks for piece in chunk.tensor_split(size, dim)]
    return chunks


def _padded_parts(
    layout: Layout, tensor: torch.Tensor, cuts: Mapping[str, int]
) -> Iterator[torch.Tensor]:
    """Padding repeats the last row, so indices and divisors in it stay harmless."""
    spread, sizes = tuple(map(Split, cuts.values())), [layout.size([name]) for name in cuts]
    held = part_shape(tensor.shape, spread, sizes)
    first = tensor.detach()[tuple(map(slice, held))]
    for coords in itertools.product(*map(range, sizes)):
        part, region = tensor.detach(), part_region(tensor.shape, spread, sizes, coords)
        for dim, (rows, length) in enumerate(zip(region, held, strict=True)):
            if len(rows) == length:
                part = part.narrow(dim, rows.start, length)
            else:
                index = torch.arange(rows.start, rows.start + length, device=part.device)
                part = part.index_select(dim, index.clamp(max=tensor.size(dim) - 1))
        if part.stride() != first.stride():
            part = Meta.of(first).dense().empty("cpu").copy_(part)
        yield part
