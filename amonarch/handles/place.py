"""A place is a mesh and a stream: where a value lives, and where commands on it go."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Copies, Partial, Split, Spread, is_global
from amonarch.handles.streams import NamedStream
from amonarch.protocol.commands import Define, Spec
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.shipments import Shipment

if TYPE_CHECKING:
    from amonarch.handles.mesh import Mesh


class Signature:
    """A place and a tensor's metadata, interned so that cache keys hash by identity.

    `meta` is what each worker holds, and `whole` is what the handle shows. An op on a `sharded`
    signature cannot simply run on each rank: it is a global tensor's, or that of a view which had
    to be gathered from one.
    """

    __slots__ = (
        *("__weakref__", "arguments", "device", "flagged", "meta", "place", "sharded", "size"),
        *("spread", "steps", "whole"),
    )

    def __init__(self, place: Place, meta: Meta | None, spread: Spread, whole: Meta | None) -> None:
        self.place = place
        self.meta = cast(Meta, meta)  # only an opaque handle's is `None`
        self.spread = spread
        self.whole = meta = whole or self.meta
        self.sharded = whole is not None or is_global(spread)
        if meta is not None:
            self.size = torch.Size(meta.shape)
            #: For each dimension, its size, and its stride in the part and in the whole.
            self.steps = (*zip(meta.shape, self.meta.stride, meta.stride),)  # noqa: B905
            self.device = meta.torch_device
            self.flagged = meta.conj or meta.neg
            kind = place.world.facades.tensor
            # Torch parses `None` faster than the default that it stands for.
            is_default = meta.stride == Meta.contiguous(meta.shape, meta.dtype, meta.device).stride
            self.arguments = (
                *(kind, meta.shape, None if is_default else meta.stride, None),
                *(None, meta.dtype, torch.strided, *kind._device_arguments(meta)),
            )

    def on(self, place: Place) -> Signature:
        """The same on another stream."""
        return place.interned(self.meta, self.spread, self._own_whole())

    def respread(self, spread: Spread) -> Signature:
        """The same with other relations, but the same splits."""
        return self.place.interned(self.meta, self.place.plain(spread), self._own_whole())

    def _own_whole(self) -> Meta | None:
        return None if self.whole is self.meta else self.whole


def laid_out_like(meta: Meta, shape: Sequence[int]) -> Meta:
    """A dense tensor of another shape, whose dimensions lie in the same order."""
    innermost_first = [*reversed(range(len(shape)))]
    if 0 not in meta.stride and meta.stride != Meta.contiguous(meta.shape, meta.dtype, "").stride:
        innermost_first.sort(key=lambda dim: (meta.stride[dim], meta.shape[dim] != 1))
    strides, step = [1] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return meta._replace(shape=tuple(shape), stride=tuple(strides))


class Place:
    """It holds its stream by name, so that a `Stream` lives only as long as the user holds it."""

    def __init__(self, mesh: Mesh, stream: str) -> None:
        self.mesh = mesh
        self.world = mesh._world
        self.layout = mesh._layout
        self.controller = self.world.controller
        self.stream_name = stream
        self.lane = self.controller.lane(self.layout.ranks, stream)
        self.release = self.lane.pending.append
        self.equal: Spread = (Copies.EQUAL,) * len(self.layout.sizes)
        self.unknown = self.plain((Copies.UNKNOWN,) * len(self.layout.sizes))
        self.home: Any = None
        self.plans: dict[Hashable, Any] = {}
        self.shortcuts: dict[Hashable, Any] = {}
        self.groups: dict[Spec, Any] = {}
        self.functions: dict[tuple[Shipment, int], Ref] = {}
        self._signatures: weakref.WeakValueDictionary[Hashable, Signature]
        self._signatures = weakref.WeakValueDictionary()

    @property
    def stream(self) -> NamedStream:
        return self.world.facades.stream(self.stream_name)

    def forget_plans(self) -> None:
        """From any thread. They are made again if need be."""
        self.shortcuts.clear()
        self.plans.clear()

    def __str__(self) -> str:
        return f"{self.mesh} and stream {self.stream_name!r}"

    def lane_on(self, layout: Layout) -> Lane:
        """This stream, on a part of the mesh."""
        if layout is self.layout:
            return self.lane
        return self.controller.lane(layout.ranks, self.stream_name)

    def plain(self, spread: Spread) -> Spread:
        """One rank is equal to itself."""
        return tuple(
            Copies.EQUAL if size == 1 and isinstance(relation, Copies) else relation
            for relation, size in zip(spread, self.layout.sizes, strict=True)
        )

    def summed_alone(self, spread: Spread) -> Spread:
        """The only term of a sum is the sum, so no reduction need be left pending."""
        return tuple(
            Copies.EQUAL if size == 1 and isinstance(relation, Partial) else relation
            for relation, size in zip(spread, self.layout.sizes, strict=True)
        )

    def signature(
        self, meta: Meta | None, spread: Spread | None = None, whole: Meta | None = None
    ) -> Signature:
        """By default nothing is known of the ranks' values, and a split is even."""
        if spread is None or meta is None:
            return self.interned(meta, self.unknown, None)
        if not any(isinstance(relation, Split) for relation in spread):
            return self.interned(meta, self.plain(spread), None)
        if whole is None:
            shape = list(meta.shape)
            for relation, size in zip(spread, self.layout.sizes, strict=True):
                if isinstance(relation, Split):
                    shape[relation.dim] *= size
            whole = laid_out_like(meta, shape)
        return self.interned(meta, self.plain(spread), whole)

    def interned(self, meta: Meta | None, spread: Spread, whole: Meta | None) -> Signature:
        key = meta, spread, whole
        return self._signatures.get(key) or self._signatures.setdefault(
            key, Signature(self, meta, spread, whole and Meta(*whole))
        )

    def new_ref(
        self, meta: Meta | None = None, spread: Spread | None = None, whole: Meta | None = None
    ) -> Ref:
        return self.ref_for(self.signature(meta, spread, whole))

    def ref_for(self, signature: Signature) -> Ref:
        return Ref(self.controller.new_id(), self.release, signature)

    def define(self, spec: Spec, nbytes: int = 0) -> Ref:
        """Issued at once, even inside a block: the caches that hold it outlive the block."""
        ref = Ref(self.controller.new_id(), self.release, spec)
        self.controller.define(ref, Entry(self.lane, Define((ref.id,), spec), caller(), nbytes))
        return ref
