"""How the tensors of a `Reduce` are shared out over NCCL launches, on workers and simulated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from amonarch.protocol.metadata import Meta

_LAUNCH_BYTES = 64 << 20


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
