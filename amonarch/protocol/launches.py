"""How the tensors of a `Reduce` are shared out over NCCL launches, on workers and simulated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from amonarch.protocol.metadata import Meta

_LAUNCH_BYTES = 64 << 20
#: Whatever needs scratch memory goes in pieces of this size.
PIECE_BYTES = 16 << 20


def launches(metas: Sequence[Meta]) -> Iterator[list[int]]:
    """The positions in each. Small tensors share one, and its copies are freed before the next."""
    positions: list[int] = []
    nbytes = 0
    for position, meta in enumerate(metas):
        if positions and nbytes + meta.nbytes > _LAUNCH_BYTES:
            yield positions
            positions, nbytes = [], 0
        if meta.nbytes:
            positions.append(position)
            nbytes += meta.nbytes
    yield positions


def is_widened(dtype: torch.dtype, reduction: str, size: int) -> bool:
    """NCCL keeps partial results in the tensor's dtype, and divides before it averages.

    In `float16` those overflow or vanish where the result does not. Two members have none.
    """
    return dtype.to_real() is torch.float16 and reduction in ("sum", "avg", "prod") and size > 2
