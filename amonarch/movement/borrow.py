"""Lending handles to another stream, and freeing a tensor early."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import OrderedDict
from typing import Any

import torch

from amonarch.controller.sites import caller
from amonarch.errors import LocalTensor, UsageError
from amonarch.handles.backward import mark_crossing
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import (
    AnyHandle,
    Handle,
    OpaqueHandle,
    place_of,
    ref_of,
    stand_for,
    wrap,
)
from amonarch.handles.issue import check_access, check_claim, forget_constant, submit, tracks_grad
from amonarch.handles.loans import Phase
from amonarch.handles.mesh import place_on
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Loan, Ref, Storage
from amonarch.movement.linear import handle_in, is_transformed
from amonarch.movement.transfers import move
from amonarch.protocol.commands import Attach, Lend, Reclaim
from amonarch.shipping import trees
from amonarch.torch_compat.modules import module_tables


class Borrow:
    """A loan to a stream. It lasts until `drop()`, or the end of `with borrow:`."""

    def __init__(self, stream: str, parts: list[_HandleLoan]) -> None:
        self._stream = stream
        self._parts = parts

    def __repr__(self) -> str:
        is_out = any(part.loan.phase is not Phase.RETURNED for part in self._parts)
        return f"<Borrow to stream {self._stream!r}, {'out' if is_out else 'returned'}>"

    def __enter__(self) -> Borrow:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()

    def drop(self) -> None:
        """Gives everything back, after the borrower's last use of it."""
        parts = [part for part in self._parts if part.is_out()]
        for part in parts:
            part.check_return()
        for part in parts:
            part.give_back()


class _HandleLoan:
    """The loan of one handle."""

    def __init__(self, loan: Loan, place: Place, lent: Ref[Signature]) -> None:
        self.loan = loan
        #: The owner's and the borrower's handles, for an object.
        self.opaques: tuple[OpaqueHandle, OpaqueHandle] | None = None
        self._place = place
        self._lent, self._lent_ref = lent.shared_storage(), weakref.ref(lent)

    def is_out(self) -> bool:
        return self.loan.owned is not None and not self._place.controller.closed

    def check_return(self) -> None:
        for onward in self._lent.loans:
            raise onward.still_out("the borrowed tensor")
        capture = open_capture()
        if capture is not None and capture.recording and self.loan.capture is not capture:
            raise UsageError(
                "a borrow made outside a compiled function cannot end inside it, since each "
                "replay would end it again; drop it after the call"
            )
        check_claim(self._lent, "the borrowed tensor")

    def give_back(self) -> None:
        loan, lent, controller = self.loan, self._lent, self._place.controller
        owned, capture = loan.owned, open_capture()
        assert owned is not None
        if self.opaques is not None:  # the borrower's functions may have given it more code to run
            (original, borrowed), self.opaques = self.opaques, None
            original.leads = {**original.leads, **borrowed.leads}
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


def lend(tree: Any, stream: str, mutable: bool) -> tuple[Any, Borrow]:
    """All of the tree's handles, or none. Local tensors beside them stay as they are."""
    leaves, skeleton = trees.extract(tree, (torch.Tensor, OpaqueHandle))
    trees.refuse_iterators(tree, skeleton)
    handles = _lendable(tree, leaves, mutable)
    parts: list[_HandleLoan] = []
    lent: dict[int, Any] = {}
    by_ref: dict[int, Any] = {}
    try:
        for handle in handles:
            if mutable and (twin := by_ref.get(ref_of(handle).id)) is not None:
                lent[id(handle)] = twin.detach()  # as tied weights are in a state dict
                continue
            lent[id(handle)], part = _lend_one(handle, stream, mutable)
            by_ref[ref_of(handle).id] = lent[id(handle)]
            parts.append(part)
        result = _with_leaves(tree, skeleton, {id(x): lent.get(id(x), x) for x in leaves})
    except BaseException:
        Borrow(stream, parts).drop()
        raise
    return result, Borrow(stream, parts)


def _with_leaves(tree: object, skeleton: trees.Skeleton, new: dict[int, object]) -> object:
    """Under `fsdp` a module's tables gather and cast its weights, and only they can copy that."""
    modules = (m for root in trees.find(tree, torch.nn.Module) for m in root.modules())
    if any(type(module_tables(m)[0]) not in (dict, OrderedDict) for m in modules):
        return copy.deepcopy(tree, new)
    return skeleton.fill(list(new.values()))


def _lendable(tree: object, leaves: list[Any], mutable: bool) -> list[AnyHandle]:
    handles = [h for h in leaves if isinstance(h, OpaqueHandle) or isinstance(handle_in(h), Handle)]
    if not handles and (leaves or not isinstance(tree, torch.nn.Module | list | tuple | dict)):
        raise (LocalTensor if leaves else UsageError)(
            "borrow() takes a remote tensor, an OpaqueRef, or a module or a tree that holds some, "
            f"not a local {type(tree).__name__}"
        )
    if is_transformed([handle for handle in handles if isinstance(handle, torch.Tensor)]):
        raise UsageError(
            "torch.func and forward-mode AD cannot follow a borrow; copy the tensor to the other "
            "stream with amonarch.to_mesh(tensor, mesh, stream)"
        )
    if any(isinstance(handle, OpaqueHandle) and handle.groups for handle in handles):
        raise UsageError(
            "this OpaqueRef was made or mutated with a process group, and a group belongs to one "
            "stream; make the object on the stream that uses it"
        )
    refs = {ref_of(handle) for handle in handles}
    if mutable and len({ref.storage or ref for ref in refs}) < len(refs):
        raise UsageError(
            "two of the tensors to borrow are views of one memory, which can be lent mutably only "
            "once; borrow their base, and take the views of the lent tensor"
        )
    return handles


def _lend_one(tensor: Any, stream: str, mutable: bool) -> tuple[Any, _HandleLoan]:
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
    part = _HandleLoan(loan, owner, ref)
    if isinstance(tensor, OpaqueHandle):
        part.opaques = tensor, wrap(ref)
        part.opaques[1].leads = tensor.leads
        return part.opaques[1], part
    return _Lent.apply(ref, tensor) if loan.saved else _alias_with(ref, tensor), part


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
