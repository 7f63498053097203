"""Gives an op's operands the spreads that it wants, and carries written values back."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from amonarch.dispatch.ops import dispatch
from amonarch.handles.aliases import seen_as
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of, whole_meta_of
from amonarch.handles.spread import Copies, Spread, is_own
from amonarch.movement.parts import part_of
from amonarch.movement.redistribution import redistribute
from amonarch.movement.settling import settle_in_place
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.operators import OpOverload

aten = torch.ops.aten


def issue(op: OpOverload, *args: object, **kwargs: object) -> Handle:
    """An op with one result, unseen by autograd and by modes."""
    result = dispatch(op, args, kwargs, None)
    assert isinstance(result, Handle)
    return result


def with_own(spread: Spread, other: Spread) -> Spread:
    """`spread`, with `other`'s relation along each dimension where that has values of its own."""
    pairs = zip(spread, other, strict=True)
    return tuple([its if is_own(its) and isinstance(r, Copies) else r for r, its in pairs])


def without_own(spread: Spread) -> Spread:
    """The rules know nothing of own values. Along such a dimension they choose what copies need."""
    return tuple([Copies.EQUAL if is_own(relation) else relation for relation in spread])


def moved(handles: Sequence[Handle], spreads: Sequence[Spread]) -> list[Handle]:
    """A handle that has its spread is returned itself. One that is given twice is moved once."""
    wanted = [with_own(s, spread_of(h)) for h, s in zip(handles, spreads, strict=True)]
    settle_in_place(handles, wanted)
    keys = [(id(ref_of(handle)), spread) for handle, spread in zip(handles, wanted, strict=True)]
    moving = {key: h for key, h in zip(keys, handles, strict=True) if spread_of(h) != key[1]}
    results = redistribute([*moving.values()], [spread for _, spread in moving])
    found = dict(zip(moving, results, strict=True))
    return [found.get(key, handle) for key, handle in zip(keys, handles, strict=True)]


def gathered(handles: Sequence[Handle]) -> list[Handle]:
    return [*map(part_of, moved(handles, [place_of(handle).equal for handle in handles]))]


def store(targets: Sequence[Handle], values: Sequence[Handle]) -> None:
    """Overwrites each target, which keeps its splits."""
    spreads = [without_own(spread_of(target)) for target in targets]
    for target, value in zip(targets, moved(values, spreads), strict=True):
        issue(aten.copy_.default, part_of(target), part_of(value))


def copied(handle: Handle, stride: Sequence[int] | None = None) -> Handle:
    """A plain copy of the part, with these strides or else contiguous."""
    part, meta = part_of(handle), meta_of(handle)
    if stride is None:
        stride = Meta.contiguous(meta.shape, meta.dtype, meta.device).stride
    copy = issue(aten.new_empty_strided.default, part, [*meta.shape], [*stride])
    return issue(aten.copy_.default, copy, part)


def compacted(handle: Handle) -> Handle:
    """A copy whose part is contiguous, and so allows any view."""
    return seen_as(copied(handle), spread_of(handle), whole_meta_of(handle))
