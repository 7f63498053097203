"""Which parts of a storage have been overwritten since it went bad."""

from __future__ import annotations

import torch

from amonarch.protocol.metadata import Meta


class GoodParts:
    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._views: set[tuple[int, Meta]] = set()

    def include(self, tensor: torch.Tensor) -> bool:
        if not (self._spans or self._views):
            return False
        start, end, meta = _extent(tensor)
        if (start, meta) in self._views or any(
            low <= start and end <= high for low, high in self._spans
        ):
            return True
        return bool(self._views) and self._cover(start, end, meta)

    def _cover(self, start: int, end: int, meta: Meta) -> bool:
        """Byte by byte, since strided views may add up to a tensor or contain it."""
        views = [(at, m) for at, m in list(self._views) if at < end and start < _end(at, m)]
        if not views:
            return False
        first = min(start, *(at for at, _ in views))
        last = max(end, *(_end(*view) for view in views))
        good = torch.zeros(last - first, dtype=torch.bool, device="cpu")
        for low, high in self._spans:
            good[max(low - first, 0) : max(high - first, 0)] = True
        for at, view in views:
            _bytes_in(good, at - first, view).fill_(True)
        return bool(_bytes_in(good, start - first, meta).all())

    def add(self, tensor: torch.Tensor) -> bool:
        """Returns whether the whole storage is good now."""
        start, end, meta = _extent(tensor)
        if not meta.is_dense:
            self._views.add((start, meta))
            return False
        touching = [(low, high) for low, high in self._spans if low <= end and start <= high]
        spans = [span for span in self._spans if span not in touching]
        touching.append((start, end))
        self._spans = [*spans, (min(touching)[0], max(high for _, high in touching))]
        return self._spans[-1] == (0, tensor.untyped_storage().nbytes())


def _extent(tensor: torch.Tensor) -> tuple[int, int, Meta]:
    meta = Meta.of(tensor)
    start = int(tensor.storage_offset()) * meta.dtype.itemsize
    return start, _end(start, meta), meta


def _end(start: int, meta: Meta) -> int:
    return start + meta.extent * meta.dtype.itemsize


def _bytes_in(flags: torch.Tensor, start: int, meta: Meta) -> torch.Tensor:
    """Of a flag for each byte of memory, those of a tensor."""
    size = meta.dtype.itemsize
    return flags.as_strided((*meta.shape, size), (*(step * size for step in meta.stride), 1), start)
