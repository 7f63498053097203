"""How a collective's tensors are cut and packed, so that no round of it exceeds a fixed size.

A tensor counts as its elements in row-major order, or as a row of those for each member.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from amonarch.protocol.metadata import Meta

#: From this size, a tensor shares no round, so that it can be folded straight into its result.
_ALONE_BYTES = 64 << 10


class Stretch(NamedTuple):
    """Elements `start` to `stop` of the tensor at `position`, which lie at `at` in their round."""

    position: int
    start: int
    stop: int
    at: int


class Round(NamedTuple):
    dtype: torch.dtype
    width: int
    stretches: Sequence[Stretch]


@functools.lru_cache(maxsize=256)
def rounds_of(
    metas: tuple[Meta | None, ...], size: int, scatter: bool, capacity: int, least_itemsize: int
) -> list[Round]:
    """At least one, with room in each to pad it to a multiple of `size`. `None` is left out."""
    rounds: list[Round] = []
    filling: dict[torch.dtype, Round] = {}
    for position, meta in enumerate(metas):
        if meta is None or not meta.numel:
            continue
        dtype, count = meta.dtype, meta.numel // size if scatter else meta.numel
        columns = max(capacity // (max(dtype.itemsize, least_itemsize) * size), 1)
        limit = columns if scatter else columns * size
        if count >= limit or meta.nbytes >= _ALONE_BYTES:
            for start in range(0, count, limit):
                stop = min(start + limit, count)
                rounds.append(Round(dtype, stop - start, [Stretch(position, start, stop, 0)]))
            continue
        if dtype in filling and filling[dtype].width + count > limit:
            rounds.append(filling.pop(dtype))
        _, width, stretches = filling.get(dtype) or (dtype, 0, [])
        stretches.append(Stretch(position, 0, count, width))
        filling[dtype] = Round(dtype, width + count, stretches)
    return [*rounds, *filling.values()] or [Round(torch.uint8, 0, [])]


def pack(tensor: torch.Tensor, stretch: Stretch, box: torch.Tensor) -> None:
    for block, place in _places(tensor, stretch, box):
        place.copy_(block)


def unpack(box: torch.Tensor, stretch: Stretch, tensor: torch.Tensor) -> None:
    for block, place in _places(tensor, stretch, box):
        block.copy_(place)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is simply its elements, in order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def flat(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Of a contiguous tensor."""
    if tensor.dim() != 1:
        tensor = tensor.view(-1)
    return tensor if stop - start == tensor.numel() else tensor[start:stop]


def _places(
    tensor: torch.Tensor, stretch: Stretch, box: torch.Tensor
) -> Sequence[tuple[torch.Tensor, torch.Tensor]]:
    """Views of a stretch in `tensor`, each with a view of its place in `box`."""
    _, start, stop, at = stretch
    shape = box.shape
    if shape == tensor.shape and not start and stop == shape[-1]:
        return [(tensor, box)]
    rows, places = shape[0] if len(shape) > 1 else 1, []
    for block in _blocks(tensor, len(shape) - 1, rows, start, stop):
        count = block.numel() // rows
        place = box if count == shape[-1] else box.narrow(-1, at, count)
        places.append((block, place if place.shape == block.shape else place.view(block.shape)))
        at += count
    return places


def _blocks(
    tensor: torch.Tensor, dim: int, rows: int, start: int, stop: int
) -> Iterator[torch.Tensor]:
    """A few views that hold those elements of each row in order, whatever the strides are."""
    count = tensor.numel() // rows
    if stop - start == count:
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(*tensor.shape[:dim], count).narrow(dim, start, stop - start)
    else:
        inner = count // tensor.shape[dim]
        while start < stop:
            index, skipped = divmod(start, inner)
            if not skipped and (whole := (stop - start) // inner):
                yield tensor.narrow(dim, index, whole)
                start += whole * inner
            else:
                end = min(inner, skipped + stop - start)
                yield from _blocks(tensor.select(dim, index), dim, rows, skipped, end)
                start += end - skipped
