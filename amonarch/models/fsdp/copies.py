"""A parameter as forward sees it: gathered, in the dtype to compute in, and only while needed.

Autograd saves the copy and views of it. To free them, their refs are made *vacant*: the workers
delete the values, and the refs get new ids. The next command that reads one has the parameter
gathered again, and each id is given a view of the new memory. So every id still stands for one
value, and recordings, the simulator and restarts see nothing unusual.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import (
    OWN_ATTRIBUTES,
    Handle,
    offset_of,
    rebind,
    ref_of,
    spread_of,
    stand_for,
    whole_meta_of,
    wrap,
)
from amonarch.handles.issue import check_access, submit
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.handles.views import wrap_view
from amonarch.models.fsdp.forms import GatheredForm, converted, start_gathering
from amonarch.movement.parts import run
from amonarch.protocol.commands import Restride
from amonarch.sharding.ops.mirrors import Mirror
from amonarch.sharding.ops.moving import moved, store
from amonarch.torch_compat.dispatcher import NoFunctionHooks

aten = torch.ops.aten


class Keeper(Protocol):
    """Who decides what else is gathered with a copy, and for how long it stays."""

    def reading(self, copy: GatheredCopy) -> None: ...
    def outdated(self, copy: GatheredCopy) -> None: ...
    def in_backward(self) -> None: ...


def assign(holder: object, **values: object) -> None:
    """Sets attributes, which a block that is rolled back sets back."""
    if scope.current().capture is not None and (capture := open_capture()) is not None:
        before = {name: getattr(holder, name) for name in values}
        capture.undo.append(functools.partial(vars(holder).update, before))
    vars(holder).update(values)


def vacant_copy(parameter: Handle, form: GatheredForm, keeper: Keeper) -> Ref[Signature]:
    """Its `GatheredCopy` lives for as long as it, or a view of it, does."""
    place = form.signature.place
    ref: Ref[Signature] = place.ref_for(form.signature)
    if open_capture() is not None:  # which must know that the ref is made inside it
        submit(place.controller, [Step(place.lane, ref.id, results=[ref])])
    GatheredCopy(wrap(ref), parameter, form, keeper)
    return ref


def copy_behind(ref: Ref[Signature]) -> GatheredCopy | None:
    tether = ref.shared_storage().tether
    return tether if isinstance(tether, GatheredCopy) else None


class GatheredCopy(Mirror):
    """As with any mirror, a write to it reaches the parameter, and a write to that reaches it."""

    def __init__(self, copy: Handle, parameter: Handle, form: GatheredForm, keeper: Keeper) -> None:
        super().__init__(copy, parameter, _pull, _push)
        self.keeper = keeper
        self.form, self.place = form, form.signature.place
        #: The refs that have no values. A view that is being taken is not among them.
        self.vacancies = [weakref.ref(ref_of(copy))]
        #: The memory that is being gathered into, if it is vacant.
        self.arrival: tuple[Ref[Signature], BlockDelivery] | None = None
        self._storage = weakref.ref(ref_of(copy).shared_storage())

    def refresh(self, member: Ref[Signature]) -> None:
        if self.vacancies:
            # The stream is the parameter's own, even where a fetch on another one set this off.
            with NoFunctionHooks(), scope.changed(stream=self.place.stream_name):
                self.keeper.reading(self)
        super().refresh(member)
        self.watch_reads()

    def watch_reads(self) -> None:
        """Only while there is something to do for them, since a watched op costs far more."""
        if (storage := self._storage()) is not None:
            storage.update(dormant=not (self.vacancies or self.stale))
            if storage.dormant and (capture := open_capture()) is not None:
                capture.undo.append(functools.partial(storage.update, dormant=False))

    def outdate(self) -> None:
        super().outdate()
        self.watch_reads()
        if self.stale and not self.busy:
            self.keeper.outdated(self)

    def vacate(self) -> None:
        """Not while an op is being issued, whose command has the old ids already."""
        if self.arrival is not None:
            self.arrival[1].wait()
            assign(self, arrival=None)
        storage = self._storage()
        if self.vacancies or storage is None or storage.loans or storage.dropped:
            return
        # By id, since undoing this reverses the members, and two recordings must agree.
        if not (refs := _alive([watcher for _, watcher in sorted(storage.members.items())])):
            return
        place, capture, steps = self.place, open_capture(), []
        for ref in refs:
            steps.append(Step(place.lane, ref.id, results=[ref]))
            if capture is not None:
                capture.undo.append(functools.partial(_renumber, ref, ref.id))
            _renumber(ref, place.controller.new_id())
        submit(place.controller, steps)
        assign(self, vacancies=[*map(weakref.ref, refs)])
        self.watch_reads()


def fill(copies: Iterable[GatheredCopy]) -> None:
    """Waits for what was gathered for them, if anything, and gives each ref its view of that."""
    steps, arrived = [], [copy for copy in dict.fromkeys(copies) if copy.arrival is not None]
    for copy in arrived:
        assert copy.arrival is not None
        base, delivery = copy.arrival
        delivery.wait()
        for ref in _alive(copy.vacancies):
            view = Restride((base.id,), (ref.id,), ref.signature.meta, getattr(ref, "offset", 0))
            steps.append(Step(copy.place.lane, view, [base], results=[ref]))
    if steps:
        submit(arrived[0].place.controller, steps)
    for copy in arrived:
        assign(copy, vacancies=[], arrival=None)
        copy.watch_reads()


def _alive(watchers: list[weakref.ref[Ref[Signature]]]) -> list[Ref[Signature]]:
    return [ref for watcher in watchers if (ref := watcher()) is not None]


def _renumber(ref: Ref[Signature], id: int) -> None:
    storage = ref.shared_storage()
    storage.members.pop(ref.id, None)
    ref.id = id
    storage.admit(ref)


class BlockDelivery:
    """Starts to gather vacant copies, which share a place."""

    def __init__(self, copies: Sequence[GatheredCopy]) -> None:
        parameters = [copy.source for copy in copies]
        check_access(parameters, ["a parameter"] * len(copies))
        memory, self.errands = start_gathering(parameters, [copy.form for copy in copies])
        for copy, ref in zip(copies, memory, strict=True):
            assign(copy, arrival=(ref, self), stale=False)

    def wait(self) -> None:
        if errands := self.errands:
            assign(self, errands=[])
            for errand in errands:
                errand.join()


def _pull(copy: Handle, parameter: Handle) -> None:
    store([copy], [parameter])


def _push(copy: Handle, parameter: Handle) -> None:
    """Elements that were not changed keep the digits that the copy lacks."""
    (value,) = moved([copy], [spread_of(parameter)])
    if value.dtype is not parameter.dtype:
        same = run(aten.eq.Tensor, value, converted(parameter, value.dtype))
        value = run(aten.where.self, same, parameter, converted(value, parameter.dtype))
    store([parameter], [value])


def in_place_of(parameter: Handle, copy: Ref[Signature], keeper: Keeper) -> Handle:
    """The copy, with the parameter's attributes, and a gradient that goes to the parameter."""
    with NoFunctionHooks():
        result: Handle = _show(parameter, copy, keeper)
    result.__class__ = type(parameter)
    vars(result).update(item for item in vars(parameter).items() if item[0] not in OWN_ATTRIBUTES)
    return result


class _Shown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Handle, copy: Ref[Signature], keeper: Keeper) -> Handle:
        ctx.keeper = keeper
        ctx.set_materialize_grads(False)
        # With one version counter, backward refuses a parameter that was written since forward.
        alias = parameter.detach()
        assert isinstance(alias, Handle)
        if copy.signature.whole == whole_meta_of(parameter) and not offset_of(parameter):
            stand_for(alias, copy)
        else:
            rebind(alias, wrap_view(copy, parameter, 0), noted=False)
        return alias

    @staticmethod
    def backward(ctx: Any, *grads: Handle | None) -> tuple[Handle | None, ...]:
        """Autograd gives the gradient the parameter's dtype, and the buckets its spread."""
        ctx.keeper.in_backward()
        return *grads, None, None


# Torch's wrapper around this only serves `torch.func`, and costs as much as an op.
_show = super(torch.autograd.Function, _Shown).apply


def carry_data_back(shown: Handle, copy: Ref[Signature], parameter: Handle) -> None:
    """For a forward that has done `self.weight.data = value`."""
    if ref_of(shown) is copy:
        return
    if shown.shape != parameter.shape:
        raise UsageError(
            f"forward changed the shape of a parameter from {tuple(parameter.shape)} to "
            f"{tuple(shown.shape)}, which it cannot under `fsdp` or `dtype`; do that outside it"
        )
    with NoFunctionHooks(), torch.no_grad():
        _push(shown, parameter)
