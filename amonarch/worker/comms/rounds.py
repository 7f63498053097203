"""How a collective's tensors are cut and packed, so that no round of it exceeds a fixed size.

A tensor counts as its elements in row-major order, or as a row of those for each member.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from amonarch.protocol.metadata import Meta

#: From this size, a tensor shares no round, so that it can be folded straight into its result.
_ALONE_BYTES = 64 << 10
#: Up to this many rows, a `memmove` for each costs less than torch's views and `copy_`.
_MOVED_ROWS = 8


class Stretch(NamedTuple):
    """Elements `start` to `stop` of the tensor at `position`, which lie at `at` in their round."""

    position: int
    start: int
    stop: int
    at: int


class Round(NamedTuple):
    dtype: torch.dtype
    width: int
    stretches: list[Stretch]


#: Its trip carries only the members' flags.
NO_ROUND = Round(torch.uint8, 0, [])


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
    return [*rounds, *filling.values()] or [NO_ROUND]


def pack(tensor: torch.Tensor, stretch: Stretch, box: torch.Tensor) -> None:
    if not _moved(tensor, stretch, box, True):
        for block, place in _places(tensor, stretch, box):
            place.copy_(block)


def unpack(box: torch.Tensor, stretch: Stretch, tensor: torch.Tensor) -> None:
    if not _moved(tensor, stretch, box, False):
        for block, place in _places(tensor, stretch, box):
            block.copy_(place)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory is simply its elements, in order."""
    return holds_its_values(tensor) and tensor.is_contiguous()


def holds_its_values(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.data_ptr() != 0 and not (tensor.is_conj() or tensor.is_neg())


def _moved(tensor: torch.Tensor, stretch: Stretch, box: torch.Tensor, to_box: bool) -> bool:
    """Copies a stretch as bytes, if that can be done."""
    strides = box.stride()
    rows, step = (1, 0) if len(strides) == 1 else (box.shape[0], strides[0])
    alike = strides[-1] == 1 and tensor.dtype is box.dtype
    if rows > _MOVED_ROWS or not (alike and is_plain(tensor)):
        return False
    (_, start, stop, at), itemsize, row_bytes = stretch, box.itemsize, tensor.nbytes // rows
    ours, theirs = tensor.data_ptr() + start * itemsize, box.data_ptr() + at * itemsize
    if stop * itemsize > row_bytes:
        return False
    for _ in range(rows):
        ctypes.memmove(*((theirs, ours) if to_box else (ours, theirs)), (stop - start) * itemsize)
        ours, theirs = ours + row_bytes, theirs + step * itemsize
    return True


def flat(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Of a contiguous tensor."""
    if tensor.dim() != 1:
        tensor = tensor.view(-1)
    return tensor if stop - start == tensor.numel() else tensor[start:stop]


def _places(
    tensor: torch.Tensor, stretch: Stretch, box: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of a stretch in `tensor`, each with a view of its place in `box`."""
    _, start, stop, at = stretch
    rows = box.shape[0] if box.dim() > 1 else 1
    for block in _blocks(tensor, box.dim() - 1, rows, start, stop):
        count = block.numel() // rows
        yield block, box[..., at : at + count].view_as(block)
        at += count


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
