"""Ops that are not one command with predictable results."""

from __future__ import annotations

import pickle

import torch

from amonarch.dispatch.arguments import Template
from amonarch.dispatch.relations import relate
from amonarch.dispatch.traits import Traits, traits_of
from amonarch.errors import UsageError
from amonarch.functions.calls import Invocation
from amonarch.functions.packing import pickled
from amonarch.handles import scope
from amonarch.handles.aliases import respread
from amonarch.handles.capture import Step, open_capture, refuse_read
from amonarch.handles.handle import (
    Handle,
    meta_of,
    offset_of,
    place_of,
    rebind,
    ref_of,
    shown_offset_of,
    spread_of,
)
from amonarch.handles.issue import check_access, common_place, forget_constant, submit
from amonarch.handles.place import Place
from amonarch.handles.rng import spread_of_draws, varied
from amonarch.handles.spread import joined
from amonarch.handles.views import wrap_view
from amonarch.movement.fetch import agreed_value
from amonarch.protocol.commands import Restride, Variation, fill_arguments
from amonarch.protocol.metadata import Meta
from amonarch.shipping import trees
from amonarch.shipping.custom_ops import source_of
from amonarch.shipping.op_names import call_op
from amonarch.torch_compat.dispatcher import Function, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.task_modes import local

aten = torch.ops.aten


def alias(handle: Handle) -> Handle:
    """Free: both handles stand for one tensor on the workers."""
    return wrap_view(ref_of(handle), handle, offset_of(handle), shown_offset_of(handle))


def item(handle: Handle) -> int | float | bool:
    value = agreed_value(handle, "reading a tensor's value (item(), bool(), float())")
    with local():
        return value.item()


def check_factorization(info: Handle, *args: object, **kwargs: object) -> object:
    """Blocks as on a GPU, so that `try: cholesky(a)` works and no garbage gets out."""
    if open_capture() is not None:
        return NotImplemented  # an ordinary op, whose failure is reported at close
    if ref_of(info).signature.sharded:
        return NotImplemented  # which gathers it, and comes back
    traits = traits_of(aten._linalg_check_errors.default)
    template = Template(traits, (info, *args), kwargs, place_of(info).mesh.device.type)
    with NoFunctionHooks():
        return round_trip(place_of(info), traits, template, [info], [])


def set_(handle: Handle, source: object = None, *view: object) -> Handle:
    if source is None:
        source = aten.new_empty.default(handle, [0])
    if view or not isinstance(source, Handle):
        raise UsageError(
            "set_() on a remote tensor takes one remote tensor; for a view, use as_strided()"
        )
    common_place([handle, source], ["the tensor", "the source of set_()"])
    point_at(handle, source)
    return handle


def point_at(handle: Handle, other: Handle) -> None:
    if (capture := open_capture()) is not None:
        capture.rebinding(handle)
    rebind(handle, alias(other))


def restride(handle: Handle, meta: Meta, offset: int, name: str) -> None:
    """Changes a handle's metadata in place. The old ref stays, for aliases that share it."""
    old = ref_of(handle)
    place = common_place([handle], [name])
    check_access([handle], [name], [0] if meta.extent > meta_of(handle).extent else [])
    ref = place.new_ref(meta, spread_of(handle))
    old.shared_storage().admit(ref)
    forget_constant(ref)
    command = Restride((old.id,), (ref.id,), meta, offset)
    submit(place.controller, [Step(place.lane, command, [old], results=[ref])])
    point_at(handle, wrap_view(ref, handle, offset))


def round_trip(
    place: Place, traits: Traits, template: Template, handles: list[Handle], scalars: list[object]
) -> object:
    """Asks the workers for the results' shapes, and blocks for the answer."""
    refuse_read(f"{traits.label}, whose result depends on the data,")
    labels = template.labels()
    if handles:
        common_place(handles, labels)
    check_access(handles, labels, template.positions(traits.writes))
    args, kwargs = fill_arguments((template.args, template.kwargs), handles, scalars)
    outs = {name: kwargs.pop(name) for name in traits.names if name in traits.outs}
    kinds = {name: (meta_of(out).dtype, meta_of(out).device) for name, out in outs.items()}
    call = (traits.label, source_of(traits.op), args, kwargs, kinds)
    arguments, slots = pickled(traits.label, (call, {}))
    names = {id(handle): label for handle, label in zip(handles, labels, strict=True)}
    written = {id(handles[at]) for at in template.positions(traits.writes - traits.outs)}
    writes = [at for at, slot in enumerate(slots) if id(slot) in written]
    invocation = Invocation(
        place,
        traits.label,
        pickle.dumps(call_op),
        arguments,
        slots,
        [names[id(slot)] for slot in slots],
        writes,
        is_users=False,
        settings=traits.settings,
        random=traits.random,
    )
    relations = relate(place, traits, template, [*map(spread_of, handles)], 1)
    variations = scope.current().variations if traits.random else ()
    if relations.varying:
        _, variations = varied((0, variations), Variation(place.layout, relations.varying))
    with scope.changed(variations=variations):
        returned = invocation.learned().result()
    drawn = spread_of_draws(place.layout, variations)
    spread = joined([*relations.made, *relations.written.values()], drawn)
    for handle in (*trees.find(returned, Handle), *(slots[at] for at in writes)):
        respread(handle, spread)
    if not traits.writes or not traits.aliases:
        return returned
    results = []
    parts = returned if len(traits.aliases) > 1 else [returned]
    for part, name in zip(parts, traits.aliases, strict=True):
        if name in outs:
            if meta_of(outs[name]).shape != meta_of(part).shape:
                restride(outs[name], meta_of(part), offset_of(outs[name]), f"argument {name!r}")
            aten.copy_.default(outs[name], part)
        results.append(part if name is None else handles[template.names.index(name)])
    return results if len(results) > 1 else results[0]


_HANDLERS: dict[OpOverload, Function] = {
    aten.detach.default: alias,
    aten.alias.default: alias,
    aten.lift_fresh.default: alias,
    aten._local_scalar_dense.default: item,
    aten._linalg_check_errors.default: check_factorization,
    aten.set_.default: set_,
    aten.set_.source_Tensor: set_,
    aten.set_.source_Storage: set_,
    aten.set_.source_Storage_storage_offset: set_,
}
#: A handler that returns `NotImplemented` leaves the op to the usual path.
SPECIAL = {id(op): handler for op, handler in _HANDLERS.items()}
