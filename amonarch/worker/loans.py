"""Borrows: the two points at which one stream waits for another."""

from __future__ import annotations

import threading
from typing import Any

from amonarch.protocol.commands import Attach, FirstUse, Lend, Reclaim, Used
from amonarch.worker.context import Context


class LentTensor:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.offered: tuple[Any, ...] | None = None
        self.offer_event: Any = None
        self.uses = 0
        self.use_event: Any = None


def _meet(context: Context, loan: int) -> LentTensor:
    """Whichever stream comes first makes the loan, and the second takes it off the table."""
    key, ours = (loan, context.replay), LentTensor()
    found: LentTensor = context.shared.meetings.setdefault(key, ours)
    if found is not ours:
        del context.shared.meetings[key]
    return found


def lend(context: Context, command: Lend, *tensors: Any) -> tuple[LentTensor]:
    loan = _meet(context, command.results[0])
    with loan.changed:
        loan.offered, loan.offer_event = tensors, context.device.record()
        loan.changed.notify_all()
    return (loan,)


def attach(context: Context, command: Attach) -> tuple[LentTensor]:
    return (_meet(context, command.loan),)


def first_use(context: Context, command: FirstUse, loan: LentTensor) -> tuple[Any, ...]:
    with loan.changed:
        loan.changed.wait_for(lambda: loan.offered is not None)
        tensors, loan.offered = loan.offered or (), ()
    context.device.wait(loan.offer_event)
    for tensor in tensors:
        context.device.share(tensor)
    return tensors


def used(context: Context, command: Used, loan: LentTensor) -> tuple[()]:
    with loan.changed:
        loan.uses += 1
        loan.use_event = context.device.record()
        loan.changed.notify_all()
    return ()


def reclaim(context: Context, command: Reclaim, loan: LentTensor) -> tuple[()]:
    if command.uses:
        with loan.changed:
            loan.changed.wait_for(lambda: loan.uses >= command.uses)
        context.device.wait(loan.use_event)
    return ()
