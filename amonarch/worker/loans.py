"""Borrows: the two points at which one stream waits for another."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Attach, FirstUse, Lend, Reclaim, Used
from amonarch.protocol.lending import Lending, LoanCommand, meet
from amonarch.worker.context import Context
from amonarch.worker.debug.load import meter
from amonarch.worker.devices import DeviceEvent
from amonarch.worker.doubts import DoubtSet
from amonarch.worker.functions.holdings import tensors_held_by

Tensors = Sequence[torch.Tensor]


class LentTensor(Lending[torch.Tensor, tuple[DeviceEvent, DoubtSet]]):
    """On a device it keeps the tensor until the owner's stream waits for the borrower's.

    The allocator may then give the memory to that stream at once. Telling it of the borrower's
    stream would hold the memory back until the device had caught up.
    """

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._owner: str | None = None
        self._kept: Tensors = ()
        self._borrower: torch.cuda.Stream | None = None

    def advance(self, context: Context, command: LoanCommand, offered: Tensors = ()) -> Tensors:
        device = context.device

        def mark() -> tuple[DeviceEvent, DoubtSet]:
            return device.record(), context.doubts

        def wait(point: tuple[DeviceEvent, DoubtSet]) -> None:
            device.wait(point[0])
            if point[1] or context.lumps:  # generated code has cast none on the tensor
                context.lumps = context.replay is not None
                context.inherit(point[1] | context.poison.doubts.about(self._kept))

        with self._changed:
            if not self.allows(command):
                meter.waiting(self._changed.wait_for, lambda: self.allows(command))
            released = self.run(command, mark, wait, offered)
            if device.asynchronous:
                self._keep(context.stream, command, offered)
            self._changed.notify_all()
        return released

    def _keep(self, stream: str, command: LoanCommand, offered: Tensors) -> None:
        if isinstance(command, Lend):
            self._owner, self._kept = stream, offered
        elif isinstance(command, FirstUse):
            self._borrower = torch.cuda.current_stream()
            self._share_objects()
        elif isinstance(command, Reclaim) and stream == self._owner:
            if command.uses:
                self._share_objects()
            self._kept = ()

    def _share_objects(self) -> None:
        """A function on this stream may free an object's tensor that the other one allocated."""
        for value in self._kept:
            if isinstance(value, torch.Tensor):
                continue
            for tensor in tensors_held_by(value):
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream())

    def __del__(self) -> None:
        for tensor in self._kept:  # it was never given back
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and self._borrower is not None:
                tensor.record_stream(self._borrower)


def _meet(context: Context, loan: int) -> LentTensor:
    found: LentTensor = meet(context.shared.meetings, (loan, context.replay), LentTensor())
    return found


def lend(context: Context, command: Lend, *tensors: torch.Tensor) -> tuple[LentTensor]:
    loan = _meet(context, command.results[0])
    loan.advance(context, command, tensors)
    return (loan,)


def attach(context: Context, command: Attach) -> tuple[LentTensor]:
    return (_meet(context, command.loan),)


def first_use(context: Context, command: FirstUse, loan: LentTensor) -> Tensors:
    return loan.advance(context, command)


def used(context: Context, command: Used | Reclaim, loan: LentTensor) -> tuple[()]:
    loan.advance(context, command)
    return ()


reclaim = used
