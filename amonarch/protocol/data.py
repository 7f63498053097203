"""Tensor values on the wire."""

from __future__ import annotations

import ctypes
import mmap
import pickle
import sys

import torch

from amonarch.protocol.metadata import Meta

INLINE_BYTES = 64 * 1024
_HUGE_PAGE = 2 * 1024 * 1024

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Unreceived:
    """Stands for data that arrived where there was no memory for it."""

    WORDS = "there was no memory to receive"

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def __len__(self) -> int:
        return self._nbytes

    def error(self) -> MemoryError:
        return MemoryError(f"{self.WORDS} {self._nbytes:,} bytes; free some, or send less")


class Data:
    """A dense host tensor that nobody else writes. It unpickles as that tensor, or `Unreceived`.

    A large one travels beside its message rather than in it, and is received in place.
    """

    __slots__ = ("meta", "tensor")

    def __init__(self, tensor: torch.Tensor, meta: Meta) -> None:
        self.tensor = tensor
        self.meta = meta

    @classmethod
    def snapshot(cls, tensor: torch.Tensor) -> Data:
        meta = Meta.of(tensor)
        small = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes <= INLINE_BYTES
        if small and tensor.is_contiguous() and not (meta.conj or meta.neg or tensor.requires_grad):
            return cls(tensor.clone(), meta)  # the same as below, in a third of the time
        meta = meta.dense()
        return cls(host_empty(meta).copy_(tensor.detach()), meta)

    @classmethod
    def borrow(cls, tensor: torch.Tensor) -> Data:
        """With no copy if it can be sent as it lies. Nobody may write it until it has been."""
        meta = Meta.of(tensor)
        end = tensor.storage_offset() * meta.dtype.itemsize + meta.nbytes
        plain = type(tensor) is torch.Tensor and tensor.is_cpu and meta == meta.dense()
        if plain and tensor.data_ptr() and end <= tensor.untyped_storage().nbytes():
            return cls(tensor, meta)
        return cls.snapshot(tensor)

    def __reduce__(self, longest_inline: int = INLINE_BYTES) -> tuple[object, ...]:
        meta, nbytes = self.meta, self.meta.nbytes
        payload: bytes | pickle.PickleBuffer
        if nbytes > longest_inline:
            payload = pickle.PickleBuffer(memory_of(self.tensor, nbytes))
        else:
            payload = ctypes.string_at(self.tensor.data_ptr(), nbytes)
        return _rebuild, (payload, meta.shape, meta.stride, meta.dtype)


def _rebuild(
    payload: bytes | memoryview | torch.Tensor | Unreceived,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor | Unreceived:
    if isinstance(payload, Unreceived):
        return payload
    if isinstance(payload, torch.Tensor):
        return Meta(shape, stride, dtype, "cpu").view(payload.untyped_storage(), 0)
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), bytes(payload), len(payload))
    return tensor


def host_empty(meta: Meta) -> torch.Tensor:
    tensor = meta.empty("cpu")
    if meta.nbytes >= 2 * _HUGE_PAGE and sys.platform == "linux":
        # Filling fresh memory is mostly page faults, and huge pages take five times less.
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, meta.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def landing_zone(nbytes: int) -> tuple[torch.Tensor | Unreceived, memoryview | None]:
    """Memory for an arriving attachment, and the view to write it through."""
    try:
        tensor = host_empty(Meta((nbytes,), (1,), torch.uint8, "cpu"))
    except (MemoryError, RuntimeError):
        return Unreceived(nbytes), None
    return tensor, memory_of(tensor, nbytes)


def memory_of(tensor: torch.Tensor, nbytes: int) -> memoryview:
    # Not through numpy, which would mark the storage as never to be resized.
    array = (ctypes.c_char * sys.maxsize).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[:nbytes]
