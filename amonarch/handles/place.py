"""A place is a mesh and a stream. A handle is a tensor with a place, metadata and no data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from amonarch.controller.controller import Controller
from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import caller
from amonarch.handles.refs import Ref
from amonarch.protocol.commands import Define, Spec
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.shipments import Shipment
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.private import (
    NoDispatchHooks,
    NoFunctionHooks,
    TensorBase,
    make_wrapper,
)

if TYPE_CHECKING:
    from amonarch.api.mesh import DeviceMesh
    from amonarch.api.stream import Stream


class Handle(torch.Tensor):
    """The data of `Tensor`, without its methods. A `detach()` shares its original's `_ref`."""

    _ref: Ref
    _offset = 0
    #: How many views lie between it and its base, at most.
    _chain = 0
    #: The id of its ref when it was last seen not to be an inference tensor.
    _writable = -1
    #: If set, the mode that calls on such handles run under.
    _home_type: ClassVar[Any] = None

    @classmethod
    def _device_arguments(cls, meta: Meta) -> tuple[Any, ...]:
        """The arguments of `make_wrapper`, from the device on."""
        return (meta.torch_device,)


class OpaqueHandle(OpaqueRef[Any]):
    """An `OpaqueRef` as the controller holds it. `_groups` are those that its object may hold."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref
        self._groups: tuple[OpaqueHandle, ...] = ()
        #: The user's code that its object may run, by id.
        self.leads: dict[int, object] = {}

    def __repr__(self) -> str:
        return f"OpaqueRef(on {self.mesh}, stream={self.stream.name!r})"

    @property
    def mesh(self) -> DeviceMesh:  # type: ignore[override]
        return place_of(self).mesh

    @property
    def stream(self) -> Stream:  # type: ignore[override]
        return place_of(self).stream

    def __await__(self) -> Generator[Any, None, OpaqueRef[Any]]:
        from amonarch.movement.fetch import ready  # which works on handles

        return ready(self).__await__()


AnyHandle = Handle | OpaqueHandle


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
            self.arguments = (
                *(place.handle_type, meta.shape, meta.stride, None),  # as 0, and parsed faster
                *(None, meta.dtype, torch.strided, *place.handle_type._device_arguments(meta)),
            )


class Place:
    """It holds its stream by name, so that a `Stream` lives only as long as the user holds it."""

    def __init__(
        self, controller: Controller, mesh: DeviceMesh, stream: Stream, handle_type: type[Handle]
    ) -> None:
        self.controller = controller
        self.mesh = mesh
        self.layout = mesh._layout
        self._stream_type = type(stream)
        self.stream_name = stream.name
        self.handle_type = handle_type
        self.lane = controller.lane(self.layout.ranks, stream.name)
        self.release = self.lane.pending.append
        self.home: Any = None
        self.plans: dict[Any, Any] = {}
        self.shortcuts: dict[Any, Any] = {}
        self.groups: dict[Spec, Any] = {}
        self.functions: dict[Shipment, Ref] = {}
        self._signatures: weakref.WeakValueDictionary[Meta | None, Signature]
        self._signatures = weakref.WeakValueDictionary()

    @property
    def stream(self) -> Stream:
        return self._stream_type(self.stream_name)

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


def place_of(handle: AnyHandle) -> Place:
    place: Place = handle._ref.signature.place
    return place


def place_on(mesh: DeviceMesh, stream: str) -> Place:
    return mesh._place(stream)


def ref_of(handle: AnyHandle) -> Ref:
    return handle._ref


def meta_of(handle: Handle) -> Meta:
    meta: Meta = handle._ref.signature.meta
    return meta


def wrap(ref: Ref, offset: int = 0) -> Any:
    """The handle that users hold for `ref`."""
    signature = ref.signature
    if signature.meta is None:
        return OpaqueHandle(ref)
    if offset:
        arguments = [*signature.arguments]
        arguments[3] = offset
        handle = make_wrapper(*arguments)
        handle._offset = ref.offset = offset
    else:
        handle = make_wrapper(*signature.arguments)
    handle._ref = ref
    if signature.flagged:
        signature.meta.flag(handle)
    return handle


class _Rebindings:
    """When a handle last stopped standing for each ref. Recordings of that ref are then stale."""

    def __init__(self) -> None:
        self.clock = 0
        self._when: weakref.WeakKeyDictionary[Ref, int] = weakref.WeakKeyDictionary()

    def note(self, ref: Ref) -> None:
        self.clock += 1
        self._when[ref] = self.clock

    def any_since(self, refs: Iterable[Ref], clock: int) -> bool:
        return any(self._when.get(ref, 0) > clock for ref in refs)


rebindings = _Rebindings()


def rebind(handle: Handle, other: Handle, noted: bool = True) -> None:
    """Makes `handle` stand for what `other` does, and leaves its autograd state alone."""
    if noted and handle._ref is not other._ref:
        rebindings.note(handle._ref)
    with local():
        TensorBase.data.__set__(handle, other)
    handle._ref, handle._offset = other._ref, other._offset


@contextlib.contextmanager
def local() -> Iterator[None]:
    """For our own work on local tensors, which no mode may see or send away."""
    with NoFunctionHooks(), NoDispatchHooks():
        yield


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    """Adds to a cache, whose older half goes when it is full."""
    if len(cache) >= limit:
        for old in list(cache)[: limit // 2]:
            cache.pop(old, None)
    cache[key] = value
