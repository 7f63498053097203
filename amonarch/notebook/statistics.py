"""What a worker tells of its shard: a few numbers and a coarse picture, however large it is."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

_CHUNK = 1 << 20  # elements widened to float64 at a time
_SIDE = 32
_LISTED = 32  # the most elements that are written out


@dataclass(frozen=True)
class Shard:
    """One rank's values. `min`, `max`, `mean` and `std` are of the finite ones, or else `None`.

    `cells` holds the means of up to 32 by 32 blocks, with the last dimension across and the others
    down. A block with a NaN in it is NaN; failing that, one with an infinity is infinite.
    `region` has the indices of the whole that the rank holds, if the tensor is split. `values` is
    the shard as text, if it is small.
    """

    rank: int
    coords: dict[str, int]
    nans: int
    infs: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    cells: list[list[float]] = field(repr=False)
    region: tuple[range, ...] | None = None
    values: str | None = field(default=None, repr=False)


def measure_part(
    part: torch.Tensor, shapes: dict[int, list[int]], rank: torch.Tensor
) -> dict[str, Any]:
    """`shapes` has the size without padding, for the ranks that have some."""
    return measure(part[tuple(map(slice, shapes.get(int(rank), ())))])


def measure(tensor: torch.Tensor) -> dict[str, Any]:
    """The fields of a `Shard`, but for its place. Complex numbers count by their magnitude."""
    width = max(1, tensor.shape[-1] if tensor.dim() else 1)
    height = tensor.numel() // width
    rows, columns = min(height, _SIDE), min(width, _SIDE)
    # For each block: the sum of its finite values, and its finite, NaN and infinite counts.
    totals = torch.zeros(4, rows * columns, dtype=torch.float64, device=tensor.device)
    moments = _Moments()
    flat = tensor.reshape(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        values = (chunk.abs() if chunk.is_complex() else chunk).double()
        at = torch.arange(start, start + len(values), device=tensor.device)
        block = at // width * rows // height * columns + at % width * columns // width
        finite = values.isfinite()
        parts = (values.where(finite, 0), finite, values.isnan(), values.isinf())
        for total, part in zip(totals, parts, strict=True):
            total.index_add_(0, block, part.double())
        moments.add(values[finite])
    sums, counts, nans, infs = totals
    cells = (sums / counts).where(infs == 0, math.inf).where(nans == 0, math.nan)
    return moments.results() | {
        "nans": int(nans.sum()),
        "infs": int(infs.sum()),
        "cells": cells.view(rows, columns).tolist(),
        "values": str(tensor.cpu()) if tensor.numel() <= _LISTED else None,
    }


class _Moments:
    """Combines chunks by their deviations: a sum of squares would lose a small spread."""

    def __init__(self) -> None:
        self._count = 0
        self._mean = self._squares = 0.0
        self._min, self._max = math.inf, -math.inf

    def add(self, values: torch.Tensor) -> None:
        if count := len(values):
            shift, share = values.mean().item() - self._mean, count / (self._count + count)
            self._squares += values.var(correction=0).item() * count
            self._squares += self._count * share * shift * shift
            self._mean += shift * share
            self._count += count
            self._min = min(self._min, values.min().item())
            self._max = max(self._max, values.max().item())

    def results(self) -> dict[str, Any]:
        if not self._count:
            return dict.fromkeys(("min", "max", "mean", "std"))
        std = math.sqrt(self._squares / (self._count - 1)) if self._count > 1 else None
        return {"min": self._min, "max": self._max, "mean": self._mean, "std": std}
