"""A collective's trips within one host: members write, meet at a barrier, and read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from amonarch.worker.shared_memory.segments import Segment, SegmentSeat

_KEPT_VIEWS = 2048


class Boxes(NamedTuple):
    """For one trip: what this member sends, and what arrives, with a row from each member."""

    outbox: torch.Tensor
    inbox: torch.Tensor
    rows: Sequence[torch.Tensor]


class SharedExchange(Segment):
    """Trips use the two halves of the memory in turn, so that one barrier serves for each.

    A half is written again only after the next trip's barrier, which every member reaches when it
    has read that half. `capacity` is the most bytes that an outbox can have.
    """

    def __init__(self, descriptor: int, seat: SegmentSeat) -> None:
        super().__init__(descriptor, seat)
        index, size = self.index, self.size
        self._halves = self.data.chunk(2)
        self.capacity = len(self._halves[0]) // size
        self._turn = 0
        self._boxes: dict[tuple[int, torch.dtype, int, bool], Boxes] = {}
        # In step k, each member tells the one 2**k further on. So all hear of all, at second hand.
        steps = (size - 1).bit_length()
        self._barrier = [
            (self.semaphore((index + 2**k) % size * steps + k), self.semaphore(index * steps + k))
            for k in range(steps)
        ]

    @staticmethod
    def count_semaphores(size: int) -> int:
        return size * (size - 1).bit_length()

    def boxes(self, dtype: torch.dtype, width: int, scatter: bool, flagged: bool = True) -> Boxes:
        """For the next trip. With `scatter`, the outbox has a row for each member.

        A trip that is not `flagged` need not carry flags, and its outbox is contiguous.
        """
        key = self._turn, dtype, width, scatter
        if (boxes := self._boxes.get(key)) is None:
            if len(self._boxes) * self.size > _KEPT_VIEWS:
                self._boxes.clear()
            size, index, half = self.size, self.index, self._halves[self._turn].view(dtype)
            if scatter:
                table = half[: size * size * width].view(size, size, width)
                inbox = table[:, index]
            else:
                inbox = table = half[: size * width].view(size, width)
            boxes = self._boxes[key] = Boxes(table[index], inbox, inbox.unbind())
        return boxes

    def swap(self, flag: bool) -> bool:
        """Makes the trip, and says whether any member has raised its `flag`."""
        flags = self.flags_start + self._turn * self.size
        self._turn ^= 1
        self.mapping[flags + self.index] = flag
        for theirs, ours in self._barrier:
            theirs.post()
            ours.take(self.check)
        return self.mapping.find(b"\1", flags, flags + self.size) >= 0
