"""Borrows: the two points at which one stream waits for another."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Attach, FirstUse, Lend, Reclaim, Used
from amonarch.protocol.lending import Lending, LoanCommand, meet
from amonarch.worker.context import Context

Tensors = Sequence[torch.Tensor]


class LentTensor(Lending[torch.Tensor, torch.cuda.Event | None]):
    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()

    def advance(self, context: Context, command: LoanCommand, offered: Tensors = ()) -> Tensors:
        with self._changed:
            self._changed.wait_for(lambda: self.allows(command))
            released = self.run(command, context.device.record, context.device.wait, offered)
            self._changed.notify_all()
        return released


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
    tensors = loan.advance(context, command)
    for tensor in tensors:
        context.device.share(tensor)
    return tensors


def used(context: Context, command: Used | Reclaim, loan: LentTensor) -> tuple[()]:
    loan.advance(context, command)
    return ()


reclaim = used
