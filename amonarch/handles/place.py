"""A place is a mesh and a stream: where a value lives, and where commands on it go."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller
from amonarch.handles.refs import Ref
from amonarch.handles.streams import NamedStream
from amonarch.protocol.commands import Define, Spec
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.shipments import Shipment

if TYPE_CHECKING:
    from amonarch.handles.mesh import Mesh


class Signature:
    """A place and a tensor's metadata, interned so that cache keys hash by identity."""

    __slots__ = ("__weakref__", "arguments", "device", "flagged", "meta", "place", "size")

    def __init__(self, place: Place, meta: Meta | None) -> None:
        self.place = place
        self.meta = meta
        if meta is not None:
            self.size = torch.Size(meta.shape)
            self.device = meta.torch_device
            self.flagged = meta.conj or meta.neg
            kind = place.world.facades.tensor
            self.arguments = (
                *(kind, meta.shape, meta.stride, None),  # as 0, and parsed faster
                *(None, meta.dtype, torch.strided, *kind._device_arguments(meta)),
            )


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
        self.home: Any = None
        self.plans: dict[Hashable, Any] = {}
        self.shortcuts: dict[Hashable, Any] = {}
        self.groups: dict[Spec, Any] = {}
        self.functions: dict[tuple[Shipment, int], Ref] = {}
        self._signatures: weakref.WeakValueDictionary[Meta | None, Signature]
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

    def signature(self, meta: Meta | None) -> Signature:
        return self._signatures.get(meta) or self._signatures.setdefault(
            meta, Signature(self, meta)
        )

    def new_ref(self, meta: Meta | None = None) -> Ref:
        return Ref(self.controller.new_id(), self.release, self.signature(meta))

    def define(self, spec: Spec, nbytes: int = 0) -> Ref:
        """Issued at once, even inside a block: the caches that hold it outlive the block."""
        ref = Ref(self.controller.new_id(), self.release, spec)
        self.controller.define(ref, Entry(self.lane, Define((ref.id,), spec), caller(), nbytes))
        return ref
