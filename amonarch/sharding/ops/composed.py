"""Runs a strategy that is made of other ops, and gives its results the op's own layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from amonarch.dispatch.inference import Constant, Inferred, Same
from amonarch.dispatch.ops import dispatch, home_of
from amonarch.dispatch.plan import nest
from amonarch.handles.aliases import alias_as, seen_as
from amonarch.handles.handle import (
    Handle,
    meta_of,
    offset_of,
    place_of,
    ref_of,
    shown_offset_of,
    spread_of,
    whole_meta_of,
)
from amonarch.handles.place import laid_out_like
from amonarch.handles.refs import Storage
from amonarch.handles.spread import Partial, Spread, joined
from amonarch.movement.parts import mask_padding, part_of, part_offset
from amonarch.movement.redistribution import settled
from amonarch.protocol.commands import Output, flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.sharding.ops.mirrors import Mirror
from amonarch.sharding.ops.moving import copied, gathered, issue, moved, store, with_own
from amonarch.sharding.ops.plans import has_split, laid_out_for
from amonarch.sharding.rules.strategies import Composed
from amonarch.torch_compat.autograd import no_view_tracking
from amonarch.torch_compat.dispatcher import Args, BelowAutograd, Kwargs
from amonarch.torch_compat.operators import OpOverload

aten = torch.ops.aten


class _OfHandles:
    """The `Parts` of one call, whose operands have values of their `own` along some dimensions."""

    def __init__(self, own: Spread) -> None:
        self._own = own
        #: The storages of partial values whose terms the call has taken.
        self.opened: list[Storage] = []

    def of(self, tensor: Handle, spread: Spread, fill: float | None = None) -> Handle:
        (handle,) = moved([tensor], [spread])
        storage = ref_of(handle).shared_storage()
        if not storage.terms and any(isinstance(relation, Partial) for relation in spread):
            storage.terms = True
            self.opened.append(storage)
        return part_of(handle if fill is None else mask_padding(handle, fill))

    def join(self, part: Handle, spread: Spread, shape: Sequence[int]) -> Handle:
        part = part_of(part)
        return seen_as(part, with_own(spread, self._own), laid_out_like(meta_of(part), shape))

    def offset(self, tensor: Handle, dim: int) -> Handle:
        return part_offset(tensor, dim)


def run_composed(
    strategy: Composed,
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
    handles: Sequence[Handle],
    wholes: Inferred | None,
) -> object:
    returned = _call(strategy, handles, args, kwargs)
    if wholes is None:
        return returned
    values = flatten_returns(returned)
    if len(values) < len(wholes.results):  # it only writes
        values = [None] * len(wholes.results)
    taken = {id(ref_of(handle).storage or ref_of(handle)) for handle in handles}
    results: list[object] = []
    for at, (value, whole) in enumerate(zip(values, wholes.results, strict=False)):
        if isinstance(whole, Same | Constant):
            results.append(handles[whole.position] if isinstance(whole, Same) else whole.value)
        elif value is None:  # a gradient that nobody asked for
            results.append(None)
        elif whole.storage is None:
            results.append(_as_new(value, whole.meta, taken))
        else:
            view = _as_view(value, whole, handles[0], taken)
            call = (op, args[1:], kwargs, at)
            pull = functools.partial(_pull, strategy, *call[1:])
            Mirror(view, handles[0], pull, functools.partial(_push, *call))
            shown = shown_offset_of(handles[0]) + whole.offset
            results.append(alias_as(view, ref_of(view).signature, shown))
    return nest(wholes.structure, iter(results)) if results else None


def _call(strategy: Composed, handles: Sequence[Handle], args: Args, kwargs: Kwargs) -> object:
    place = place_of(handles[0])
    parts = _OfHandles(joined(map(spread_of, handles), place.equal))
    try:
        with BelowAutograd(), no_view_tracking():
            return home_of(place).call(strategy.function, (parts, *args), kwargs)
    finally:
        for storage in parts.opened:
            storage.terms = False


def _unshared(value: Handle, taken: set[int]) -> bool:
    """Whether it can be a result as it lies. It is then `taken`."""
    ref = ref_of(value)
    free = id(ref.storage or ref) not in taken and not (ref.storage and ref.storage.tether)
    taken.add(id(ref.shared_storage()))
    return free and not offset_of(value) and meta_of(value).is_dense


def _as_new(value: Handle, whole: Meta, taken: set[int]) -> Handle:
    if value.dtype != whole.dtype:
        value = issue(aten._to_copy.default, value, dtype=whole.dtype)
    assert whole_meta_of(value).shape == whole.shape, "a rule gave a result of another shape"
    spread, meta = spread_of(value), meta_of(value)
    wanted = laid_out_for(meta.dense(), whole, spread)
    signature = place_of(value).signature(wanted, spread, whole)
    if not _unshared(value, taken) or not (
        meta.same_layout(wanted.stride) and meta.same_flags(wanted)
    ):
        value = copied(value, wanted.stride)
    elif meta.stride != wanted.stride:
        value = issue(aten.as_strided.default, part_of(value), [*wanted.shape], [*wanted.stride])
    is_ready = ref_of(value).signature is signature and not shown_offset_of(value)
    value = value if is_ready else alias_as(value, signature)
    ref_of(value).shared_storage().terms = False  # its aliases were the strategy's own
    return value


def _as_view(value: Handle, whole: Output, source: Handle, taken: set[int]) -> Handle:
    """Gives the value a storage of its own, and resolves any partial sum in it."""
    (value,) = moved([value], [settled(spread_of(value))])
    spread = spread_of(value)
    assert has_split(spread) or meta_of(value).shape == whole.meta.shape
    if not _unshared(value, taken):
        value = copied(value)
    return alias_as(value, place_of(source).interned(meta_of(value), spread, whole.meta))


def _pull(
    strategy: Composed, rest: Args, kwargs: Kwargs, at: int, view: Handle, source: Handle
) -> None:
    store([view], [flatten_returns(_call(strategy, [source], (source, *rest), kwargs))[at]])


def _push(
    op: OpOverload, rest: Args, kwargs: Kwargs, at: int, view: Handle, source: Handle
) -> None:
    if op is aten.select.int:
        store([source], [issue(aten.select_scatter.default, source, view, *rest)])
        return
    (whole,) = gathered([source])
    store([flatten_returns(dispatch(op, (whole, *rest), kwargs, None))[at]], [view])
    if ref_of(whole).storage is not ref_of(source).shared_storage():
        store([source], [whole])
