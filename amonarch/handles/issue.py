"""The checked path that every command takes, bar ops on unrestricted tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import torch

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, caller, describe
from amonarch.errors import RequiresGrad, UsageError, WrongMesh, WrongStream
from amonarch.handles import scope
from amonarch.handles.capture import Capture, Step, open_capture
from amonarch.handles.handle import AnyHandle, place_of
from amonarch.handles.loans import Phase
from amonarch.handles.place import Place
from amonarch.handles.refs import Loan, OpenBlock, Ref, Storage
from amonarch.protocol.commands import Attach, FirstUse, Lend, Reclaim, Used
from amonarch.torch_compat.autograd import (
    any_requires_grad,
    autograd_may_save_unseen,
    running_backward_id,
)
from amonarch.torch_compat.views import tie_loose_views

T = TypeVar("T")


def in_backward() -> bool:
    return bool(running_backward_id() != -1)


def tracks_grad(handles: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and bool(any_requires_grad(*handles))


def common_place(handles: Sequence[AnyHandle], names: Sequence[str]) -> Place:
    """The place that all of `handles` share, which must be on the active stream."""
    place = place_of(handles[0])
    for handle, name in zip(handles, names, strict=True):
        if place_of(handle).mesh is not place.mesh:
            raise WrongMesh(
                f"{name} is on {place_of(handle).mesh}, but {names[0]} is on {place.mesh}; "
                "move one with to_mesh()"
            )
    # Backward follows the forward's streams, whichever is active.
    active = scope.current()
    stream = place.stream_name if active.backward or in_backward() else active.stream
    for handle, name in zip(handles, names, strict=True):
        owner = place_of(handle).stream_name
        if owner != stream:
            check_access([handle], [name])  # to be dropped is the better explanation
            raise WrongStream(
                f"{name} belongs to stream {owner!r}, but this runs on stream {stream!r}; "
                "activate its stream, or lend it with `lent, borrow = stream.borrow(tensor)`"
            )
    return place


def check_access(
    handles: Sequence[AnyHandle],
    names: Sequence[str],
    writes: Collection[int] = (),
    statistics: Collection[int] = (),
) -> None:
    """Autograd has no need to follow a write to running `statistics`, such as batch norm's."""
    tie_loose_views()
    if (capture := open_capture()) is not None:
        capture.saw(handles)
    for position, handle in enumerate(handles):
        storage = handle._ref.storage
        if storage is None or not storage.guarded:
            continue
        name, written = names[position], position in writes
        check_storage(storage, name, written)
        for reader in storage.readers:
            if handle._ref.id in reader.made and reader.is_anothers():
                raise _in_open_block(name, reader, "made")
        if storage.loan is not None and autograd_may_save_unseen():
            storage.loan.save()
        if storage.loan is not None and tracks_grad(handles):
            if written and position not in statistics:
                raise RequiresGrad(
                    f"{name} is borrowed, and autograd cannot follow a write back to its owner; "
                    "write under torch.no_grad(), or make a new tensor"
                )
            storage.loan.save()


def check_storage(storage: Storage, name: str, written: bool) -> None:
    if written:
        storage.check_write(name)
    elif not _needed_by_backward(storage):
        storage.check_read(name)
    check_claim(storage, name, written)


def check_claim(storage: Storage, name: str, written: bool = True) -> None:
    for capture in (storage.capture, *(storage.readers if written else ())):
        if capture is not None and capture.is_anothers():
            raise _in_open_block(name, capture, "written" if capture is storage.capture else "read")


def _in_open_block(name: str, capture: OpenBlock, verb: str) -> UsageError:
    return UsageError(
        f"{name} is {verb} by {capture.name} that another task still has open, and none of that "
        f"has been sent; wait until it has ended. It begins at:\n{describe(capture.site)}"
    )


def _needed_by_backward(storage: Storage) -> bool:
    loan = storage.loan
    return loan is not None and loan.phase is Phase.RETURNED and loan.saved and in_backward()


def submit(
    controller: Backend,
    steps: Sequence[Step],
    future: Future[T] | None = None,
    site: Site | None = None,
) -> None:
    """Issues `steps` together, or adds them to the open block. `future` gets their answers."""
    controller.check_open()
    site, capture = site or caller(), open_capture()
    if capture is not None:
        capture.admit(controller)
    borrowed: list[Loan] = []
    tether = None
    for step in steps:
        for ref in step.reads:
            if ref.storage is not None and ref.storage.guarded:
                if ref.storage.pending is not None:
                    ref.storage.pending()
                if ref.storage.loan is not None:
                    borrowed.append(ref.storage.loan)
                tether = ref.storage.tether or tether
        for ref in step.writes:
            forget_constant(ref)
            tether = (ref.storage and ref.storage.tether) or tether
    finish = tether and tether.prepare(steps)
    if (watch := scope.current().watch) is not None:
        steps = watch.around(controller, steps, site)
    if capture is not None:
        capture.add(_bracketed(controller, steps, capture) if borrowed else steps, site, future)
    elif borrowed:
        # The owner's stream would wait forever for a use that was counted and never sent.
        with controller.room_for(_lanes_of(steps, borrowed)):
            _send(controller, _bracketed(controller, steps, None), site, future)
    elif future is None and len(steps) == 1 and _is_light(steps[0]):
        controller.issue(steps[0].lane, steps[0].command, site)
    else:
        _send(controller, steps, site, future)
    if finish is not None:
        finish()


def _send(controller: Backend, steps: Sequence[Step], site: Site, future: Future[T] | None) -> None:
    controller.submit([Entry(s.lane, s.command, site, s.nbytes) for s in steps], future)


def _is_light(step: Step) -> bool:
    return not step.nbytes and type(step.command) is not int


def forget_constant(ref: Ref) -> None:
    if ref.storage is not None and ref.storage.constant is not None:
        ref.storage.update(constant=None)


def _bracketed(controller: Backend, steps: Sequence[Step], capture: Capture | None) -> list[Step]:
    """With the commands that each use of a borrowed tensor needs before and after it."""
    expanded: list[Step] = []
    for step in steps:
        after: list[Step] = []
        storages = filter(None, (ref.storage for ref in step.reads))
        for loan, storage in {s.loan: s for s in storages if s.loan is not None}.items():
            if capture is not None and loan.phase is Phase.LENT:
                capture.claim(storage)  # the command that first gets it is held back
            _use(controller, loan, capture, expanded, after)
        expanded += [step, *after]
    return expanded


def _lanes_of(steps: Sequence[Step], loans: list[Loan]) -> Iterator[Lane]:
    """Those of `_bracketed(steps)`."""
    yield from (step.lane for step in steps)
    for loan in loans:
        yield loan.borrower
        if loan.phase is Phase.RETURNED:
            yield loan.owner
            yield from _lanes_of((), [loan.upstream] if loan.upstream else [])


def _use(
    controller: Backend,
    loan: Loan,
    capture: Capture | None,
    before: list[Step],
    after: list[Step],
) -> None:
    """Brackets a use of a borrowed tensor."""
    if loan.phase is Phase.RETURNED:
        outer: list[Step] = []
        if loan.upstream is not None:
            _use(controller, loan.upstream, capture, before, outer)
        _lend_again(controller, loan, before, after)
        after += outer
        return
    if capture is not None and capture.recording and loan.capture is not capture:
        return  # each replay is bracketed as a whole
    end = (loan.end,)
    if loan.phase is Phase.LENT:
        before.append(Step(loan.borrower, FirstUse((loan.end.id,), (loan.lent,)), end))
    undo = loan.use()
    if capture is not None:
        capture.undo.append(undo)
    after.append(Step(loan.borrower, Used((loan.end.id,)), end))


def _lend_again(controller: Backend, loan: Loan, before: list[Step], after: list[Step]) -> None:
    """Backward reads a tensor that was given back. Its owner must not write it meanwhile."""
    offer = Ref(controller.new_id(), loan.owner.pending.append, None)
    end = Ref(controller.new_id(), loan.borrower.pending.append, None)
    before += [
        Step(loan.owner, Lend((), (offer.id,)), results=[offer]),
        Step(loan.borrower, Attach((end.id,), offer.id), results=[end]),
        Step(loan.borrower, FirstUse((end.id,), ()), [end]),
    ]
    after += [
        Step(loan.borrower, Used((end.id,)), [end]),
        Step(loan.owner, Reclaim((offer.id,), 1), [offer]),
    ]
