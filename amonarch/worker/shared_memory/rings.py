"""Bytes from one rank to another of the same host."""

from __future__ import annotations

import ctypes

import torch

from amonarch.worker.shared_memory.segments import Segment, SegmentSeat

_SLOTS = 8


class SlotRing(Segment):
    """The first member writes, and the second reads. Both know each message's length.

    A message is a contiguous tensor of bytes, and starts in a new slot.
    """

    def __init__(self, descriptor: int, seat: SegmentSeat) -> None:
        super().__init__(descriptor, seat)
        self._free, self._filled = self.semaphore(0), self.semaphore(1)
        self._slot_bytes = len(self.data) // _SLOTS
        self._start = self.data.data_ptr()
        self._next = 0

    @staticmethod
    def count_semaphores(size: int) -> int:
        return 2

    def prepare(self) -> None:
        super().prepare()
        for _ in range(_SLOTS):
            self._free.post()

    def write(self, message: torch.Tensor, patience: float | None = None) -> int:
        """The bytes written. With `patience`, it stops if no slot is free for so many seconds.

        The rest of the message must then be the next that is written.
        """
        address, nbytes = message.data_ptr(), message.nbytes
        for at in range(0, nbytes, self._slot_bytes):
            if patience is None:
                self._free.take(self.check)
            elif not self._free.take_within(patience):
                return at
            ctypes.memmove(self._advance(), address + at, min(self._slot_bytes, nbytes - at))
            self._filled.post()
        return nbytes

    def read(self, message: torch.Tensor) -> None:
        address, nbytes = message.data_ptr(), message.nbytes
        for at in range(0, nbytes, self._slot_bytes):
            self._filled.take(self.check)
            ctypes.memmove(address + at, self._advance(), min(self._slot_bytes, nbytes - at))
            self._free.post()

    def _advance(self) -> int:
        slot, self._next = self._next, (self._next + 1) % _SLOTS
        return self._start + slot * self._slot_bytes
