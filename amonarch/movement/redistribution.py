"""From any spread to any other, as ordinary commands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from amonarch.handles.capture import Step
from amonarch.handles.handle import Handle, meta_of, place_of, ref_of, spread_of, wrap
from amonarch.handles.issue import check_access, common_place, submit
from amonarch.handles.place import Place, laid_out_like
from amonarch.handles.selections import leaf_names
from amonarch.handles.spread import Copies, Partial, Split, Spread, part_shape, unfolded
from amonarch.movement.hops import Hop, HopKind, next_hop
from amonarch.movement.parts import (
    advanced,
    counting,
    own_spread,
    part_of,
    run,
    shape_of,
    viewed,
    whole_of,
)
from amonarch.movement.traffic import note_traffic
from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.dispatcher import NoFunctionHooks

aten = torch.ops.aten

#: What all ranks but the first hold of a partial value. For other reductions, each holds the value.
_NEUTRAL = {"sum": 0, "bxor": 0, "prod": 1}


def redistribute(
    handles: Sequence[Handle], spreads: Sequence[Spread], into: Sequence[Handle] | None = None
) -> list[Handle]:
    """The same values with other spreads, outside autograd. One that has its spread is returned.

    With `into`, whose handles have those spreads already, the values are written there. Along a
    mesh dimension where ranks have values of their own, nothing can change.
    """
    outs: Sequence[Handle | None] = into or [None for _ in handles]
    journeys = [*map(_Journey, handles, spreads, outs)]
    with NoFunctionHooks():
        while groups := _by_hop(journeys):
            for (place, hop, _), members in groups.items():
                _make(place, hop, members)
        return [journey.result() for journey in journeys]


def settled(spread: Spread) -> Spread:
    """With no reduction pending."""
    return tuple([Copies.EQUAL if isinstance(r, Partial) else r for r in spread])


def plain_splits(spread: Spread) -> Spread:
    """With each split as `shard` would make it, and not as a view has left it."""
    return tuple([Split(r.dim) if isinstance(r, Split) else r for r in spread])


class _Journey:
    """`handle` has the parts of a tensor that has come as far as `spread`, whatever it says."""

    def __init__(self, handle: Handle, target: Spread, out: Handle | None) -> None:
        self.handle, self.spread, self.shape = handle, spread_of(handle), shape_of(handle)
        self.target, self.out = place_of(handle).plain(target), out

    def ends_with(self, hop: Hop) -> bool:
        """Whether the command of this hop can make the result itself."""
        after = hop.applied(self.spread, self.target)
        folded = any(isinstance(r, Split) and r.factors for r in after)
        return hop.reduction != "stack" and after == self.target and not folded

    def result(self) -> Handle:
        handle = self.handle
        if spread_of(handle) != self.target or shape_of(handle) != self.shape:
            handle = whole_of(handle, self.target, self.shape)
        if self.out is None or handle is self.out:
            return handle
        return run(aten.copy_.default, self.out, handle)


def _by_hop(journeys: list[_Journey]) -> dict[tuple[Place, Hop, bool], list[_Journey]]:
    """A command makes all its results or writes them all, so those two kinds go apart."""
    groups: dict[tuple[Place, Hop, bool], list[_Journey]] = {}
    for journey in journeys:
        if journey.spread != journey.target and (hop := next_hop(journey.spread, journey.target)):
            writes = journey.out is not None and journey.ends_with(hop)
            groups.setdefault((place_of(journey.handle), hop, writes), []).append(journey)
    return groups


class _Chunking(NamedTuple):
    """One split, with no dimension folded: a part of shape `outer` has chunks along `dim`."""

    outer: tuple[int, ...]
    dim: int
    chunk: int

    @classmethod
    def of(cls, shape: Sequence[int], spread: Spread, axis: int, sizes: Sequence[int]) -> _Chunking:
        shape, spread = unfolded(shape, spread)
        split = spread[axis]
        assert isinstance(split, Split)
        outer = part_shape(shape, (*spread[:axis], Copies.EQUAL, *spread[axis + 1 :]), sizes)
        return cls(outer, split.dim, part_shape(shape, spread, sizes)[split.dim])

    def with_length(self, length: int) -> list[int]:
        return [*self.outer[: self.dim], length, *self.outer[self.dim + 1 :]]


def _make(place: Place, hop: Hop, journeys: list[_Journey]) -> None:
    way, axis, sizes = hop.way, hop.axes[0], place.layout.sizes
    size = math.prod(sizes[at] for at in hop.axes)
    after = [hop.applied(journey.spread, journey.target) for journey in journeys]
    shapes = [part_shape(j.shape, now, sizes) for j, now in zip(journeys, after, strict=True)]
    if (
        size == 1
        and way is not HopKind.DILUTE
        and shapes == [meta_of(j.handle).shape for j in journeys]
    ):
        for journey, spread in zip(journeys, after, strict=True):
            journey.spread = spread
        return
    indices: dict[tuple[int, int, str], Handle] = {}
    handles = []
    for journey, spread in zip(journeys, after, strict=True):
        handle = journey.handle
        if way is HopKind.DILUTE:
            handle = _diluted(part_of(handle), axis, hop.reduction)
        elif way not in (HopKind.COMBINE, HopKind.GATHER):
            cut = _Chunking.of(journey.shape, spread, axis, sizes)
            if way is HopKind.EXCHANGE:  # the other split is still there
                cut = cut._replace(outer=meta_of(handle).shape)
            handle = viewed(part_of(handle), cut.outer)
            if way is HopKind.SLICE:
                handle = _own_chunk(handle, cut, axis, size, indices)
            else:
                handle = _chunks(handle, cut, size)
        handles.append(handle)
    if way not in (HopKind.SLICE, HopKind.DILUTE):
        handles = _collective(place, hop, journeys, handles, after)
    for journey, handle, spread, shape in zip(journeys, handles, after, shapes, strict=True):
        if way in (HopKind.GATHER, HopKind.EXCHANGE):
            cut = _Chunking.of(journey.shape, journey.spread, axis, sizes)
            handle = _joined(handle, cut._replace(outer=shape) if way is HopKind.EXCHANGE else cut)
        if meta_of(handle).shape != shape:  # folded again
            handle = viewed(handle if meta_of(handle).is_dense else _contiguous(handle), shape)
        journey.handle, journey.spread = handle, spread


def _collective(
    place: Place, hop: Hop, journeys: list[_Journey], handles: list[Handle], after: list[Spread]
) -> list[Handle]:
    outs = [j.out for j in journeys if j.out is not None and j.ends_with(hop)]
    names = leaf_names(range(len(handles)), len(handles))
    common_place(handles, names)
    with torch.no_grad():
        check_access(handles, names)
        check_access(outs, names, range(len(outs)))
    dims = tuple(place.layout.names[axis] for axis in hop.axes)
    size, scatter = place.layout.size(dims), hop.way in (HopKind.SCATTER, HopKind.EXCHANGE)
    metas, writes, results = tuple(map(meta_of, handles)), [*map(ref_of, outs)], []
    for journey, meta, spread in () if outs else zip(journeys, metas, after, strict=True):
        meta = reduced_meta(meta, size, hop.reduction, scatter)
        if journey.ends_with(hop):
            results.append(place.new_ref(meta, spread, laid_out_like(meta, journey.shape)))
        else:
            results.append(place.new_ref(meta, own_spread(spread)))
    reads = [*map(ref_of, handles), *writes]
    ids = tuple([ref.id for ref in reads]), tuple([ref.id for ref in results])
    command = Reduce(*ids, metas, place.layout, dims, hop.reduction, scatter)
    submit(place.controller, [Step(place.lane, command, reads, writes, results)])
    note_traffic(place.controller, command)
    return outs or [wrap(ref) for ref in results]


def _own_chunk(
    part: Handle, cut: _Chunking, axis: int, size: int, indices: dict[tuple[int, int, str], Handle]
) -> Handle:
    """Its padding repeats the last row, so indices and divisors in it stay harmless."""
    meta, length = meta_of(part), cut.outer[cut.dim]
    if not meta.numel or meta.stride[cut.dim] == 0:
        return run(aten.as_strided.default, part, cut.with_length(cut.chunk), [*meta.stride])
    if (index := indices.get((length, cut.chunk, meta.device))) is None:
        index = advanced(counting(part, cut.chunk), axis, cut.chunk)
        if length != size * cut.chunk:
            index = run(aten.clamp_max.default, index, length - 1)
        indices[length, cut.chunk, meta.device] = index
    return run(aten.index_select.default, part, cut.dim, index)


def _diluted(part: Handle, axis: int, reduction: str) -> Handle:
    if reduction not in _NEUTRAL:
        return _contiguous(part)  # a partial tensor is reduced in place, so it is never an alias
    at = advanced(run(aten.new_zeros.default, part, [], dtype=torch.int64), axis, 1)
    return run(aten.masked_fill.Scalar, part, run(aten.ne.Scalar, at, 0), _NEUTRAL[reduction])


def _chunks(part: Handle, cut: _Chunking, size: int) -> Handle:
    """With a new first dimension, which has each rank's chunk."""
    if short := size * cut.chunk - cut.outer[cut.dim]:
        later = [0, 0] * len(cut.outer[cut.dim + 1 :])
        part = run(aten.constant_pad_nd.default, part, [*later, 0, short], 0)
    stride = meta_of(part).stride
    shape = [size, *cut.with_length(cut.chunk)]
    return run(aten.as_strided.default, part, shape, [cut.chunk * stride[cut.dim], *stride])


def _joined(stack: Handle, cut: _Chunking) -> Handle:
    """The chunks of a contiguous stack, end to end and with no padding."""
    size, chunk = meta_of(stack).shape[0], cut.with_length(cut.chunk)
    if math.prod(chunk[: cut.dim]) > 1:
        order = [*range(1, cut.dim + 1), 0, *range(cut.dim + 1, len(chunk) + 1)]
        stack = _contiguous(run(aten.permute.default, viewed(stack, [size, *chunk]), order))
    padded = Meta.contiguous(cut.with_length(size * cut.chunk), stack.dtype, "")
    wanted = Meta.contiguous(cut.outer, stack.dtype, "")
    if wanted.same_layout(padded.stride):
        return run(aten.as_strided.default, stack, [*cut.outer], [*wanted.stride])
    return _contiguous(run(aten.as_strided.default, stack, [*cut.outer], [*padded.stride]))


def _contiguous(part: Handle) -> Handle:
    return run(aten.clone.default, part, memory_format=torch.contiguous_format)
