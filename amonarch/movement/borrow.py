"""Lending a tensor to another stream, and freeing one early."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from amonarch.controller.sites import caller
from amonarch.errors import LocalTensor, UsageError
from amonarch.handles.backward import mark_crossing
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, place_of, ref_of, stand_for
from amonarch.handles.issue import check_access, check_claim, forget_constant, submit, tracks_grad
from amonarch.handles.loans import Phase
from amonarch.handles.mesh import place_on
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Loan, Ref, Storage
from amonarch.movement.linear import handle_in, is_transformed
from amonarch.movement.transfers import move
from amonarch.protocol.commands import Attach, Lend, Reclaim


class Borrow:
    """A loan of a tensor to a stream. It lasts until `drop()`, or the end of `with borrow:`."""

    def __init__(self, loan: Loan, place: Place, lent: Ref[Signature]) -> None:
        self._loan = loan
        self._place = place
        self._lent, self._lent_ref = lent.shared_storage(), weakref.ref(lent)

    def __repr__(self) -> str:
        state = "returned" if self._loan.phase is Phase.RETURNED else "out"
        return f"<Borrow to stream {self._loan.borrower.stream!r}, {state}>"

    def __enter__(self) -> Borrow:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()

    def drop(self) -> None:
        """Gives the tensor back. Its owner's stream waits for the borrower's last use of it."""
        loan, lent, controller = self._loan, self._lent, self._place.controller
        owned = loan.owned
        if owned is None or controller.closed:
            return
        for onward in lent.loans:
            raise onward.still_out("the borrowed tensor")
        capture = open_capture()
        if capture is not None and capture.recording and loan.capture is not capture:
            raise UsageError(
                "a borrow made outside a compiled function cannot end inside it, since each "
                "replay would end it again; drop it after the call"
            )
        check_claim(lent, "the borrowed tensor")
        if loan.saved and loan.phase is Phase.LENT and (ref := self._lent_ref()) is not None:
            # Backward may read what forward only saved, and nothing can be had after the return.
            # Every command that reads the tensor gets it first, and this one does no more.
            submit(controller, [Step(loan.borrower, Reclaim((loan.end.id,), 0), [ref, loan.end])])
        reclaim = Reclaim((loan.offer.id,), loan.uses)
        steps = [Step(loan.owner, reclaim, [loan.offer, owned], [owned] * loan.mutable)]
        if not loan.saved:
            steps += [Step(loan.borrower, member) for member in list(lent.members)]
        submit(controller, steps)
        storage, undo = owned.shared_storage(), loan.give_back()
        if capture is not None:
            capture.undo += [
                undo,
                functools.partial(storage.lend, loan),
                functools.partial(lent.update, dropped=lent.dropped),
            ]
        storage.take_back(loan)
        why = "its borrow has ended. Drop the borrow later, or clone() the tensor. It ended at:"
        lent.update(dropped=(why, caller()))


def lend(tensor: Any, stream: str, mutable: bool) -> tuple[Any, Borrow]:
    is_remote = isinstance(tensor, torch.Tensor) and isinstance(handle_in(tensor), Handle)
    if is_remote and is_transformed([tensor]):
        raise UsageError(
            "torch.func and forward-mode AD cannot follow a borrow; copy the tensor to the other "
            "stream with amonarch.to_mesh(tensor, mesh, stream)"
        )
    if not is_remote:
        error = LocalTensor if isinstance(tensor, torch.Tensor) else UsageError
        raise error(f"borrow() takes one remote tensor, not a local {type(tensor).__name__}")
    owner = place_of(tensor)
    borrower, controller = place_on(owner.mesh, stream), owner.controller
    with torch.no_grad():
        check_access([tensor], ["the tensor to borrow"], [0] if mutable else [])
    offer = Ref(controller.new_id(), owner.release, None)
    end = Ref(controller.new_id(), borrower.release, None)
    ref, owned = borrower.ref_for(ref_of(tensor).signature.on(borrower)), ref_of(tensor)
    lent = Storage()
    lent.admit(ref)
    steps = [
        Step(owner.lane, Lend((owned.id,), (offer.id,)), [owned], [owned] * mutable, [offer]),
        Step(borrower.lane, Attach((end.id,), offer.id), results=[end, ref]),
    ]
    submit(controller, steps)

    loan = Loan(owned, owner.lane, borrower.lane, offer, end, ref.id, caller())
    loan.mutable = mutable
    loan.save(tracks_grad([tensor]))
    storage = owned.shared_storage()
    forget_constant(owned)
    if (capture := open_capture()) is not None:
        loan.capture = capture
        capture.loans.append(loan)
        capture.undo += [functools.partial(storage.take_back, loan), loan.cancel]
    storage.lend(loan)
    lent.update(loan=loan)
    handle = _Lent.apply(ref, tensor) if loan.saved else _alias_with(ref, tensor)
    return handle, Borrow(loan, owner, ref)


def _alias_with(ref: Ref[Signature], tensor: Handle) -> Handle:
    # Through `detach()`, so that autograd sees one version counter for both.
    lent = tensor.detach()
    assert isinstance(lent, Handle)
    stand_for(lent, ref)
    return lent


class _Lent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ref: Ref[Signature], tensor: Handle) -> Handle:
        ctx.owner = place_of(tensor)
        mark_crossing(ctx, ref.signature.place)
        return _alias_with(ref, tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Handle) -> tuple[object, ...]:
        return None, *move(grads, ctx.owner.layout, ctx.owner, ctx.owner.layout)


def drop(handle: Handle) -> None:
    place, storage = place_of(handle), ref_of(handle).shared_storage()
    if storage.dropped or place.controller.closed:
        return
    for loan in storage.loans:
        raise loan.still_out("the tensor to drop")
    check_claim(storage, "the tensor to drop")
    if (capture := open_capture()) is not None:
        capture.admit(place.controller)
        capture.dropping(storage)
    submit(place.controller, [Step(place.lane, member) for member in list(storage.members)])
    why = "it, or a view of it, was dropped. Drop it later, or keep a clone(). It was dropped at:"
    storage.update(dropped=(why, caller()), constant=None)
    if storage.loan is not None:
        undo = storage.loan.save(False)
        if capture is not None:
            capture.undo.append(undo)
