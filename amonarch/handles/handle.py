"""A handle is a tensor with a place, metadata and no data; or it stands for an object."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Spread
from amonarch.protocol.metadata import Meta
from amonarch.shipping.opaque import OpaqueRef
from amonarch.torch_compat.settings import current_settings
from amonarch.torch_compat.task_modes import local
from amonarch.torch_compat.tensors import TensorBase, make_wrapper
from amonarch.torch_compat.views import tie_loose_views

#: For the per-op path. Torch's metaclass makes `isinstance` five times as slow as a look in here.
HANDLE_TYPES: set[type[Handle]] = set()


class Handle(torch.Tensor):
    """The data of `Tensor`, without its methods. A `detach()` shares its original's `_ref`."""

    __slots__ = ("_chain", "_offset", "_ref", "_skew")  # most handles then need no dict
    _ref: Ref
    _offset: int
    #: The offset that it shows, less its part's.
    _skew: int
    #: How many views lie between it and its base, at most.
    _chain: int
    #: The id of its ref when it was last seen not to be an inference tensor.
    _writable = -1
    #: Whether `distribute` made it a module's parameter, with a copy on each rank.
    _replica = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        HANDLE_TYPES.add(cls)

    @classmethod
    def _device_arguments(cls, meta: Meta) -> tuple[object, ...]:
        """The arguments of `make_wrapper`, from the device on."""
        return (meta.torch_device,)


OWN_ATTRIBUTES = ("_writable",)


class OpaqueHandle(OpaqueRef[Any]):
    """An `OpaqueRef` as the controller holds it. `groups` are those that its object may hold."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref
        self.groups: tuple[OpaqueHandle, ...] = ()
        #: The user's code that its object may run, by id.
        self.leads: dict[int, object] = {}

    def __repr__(self) -> str:
        return f"OpaqueRef(on {self.mesh}, stream={self.stream.name!r})"

    @property
    def mesh(self) -> Any:
        return place_of(self).mesh

    @property
    def stream(self) -> Any:
        return place_of(self).stream


AnyHandle = Handle | OpaqueHandle


def place_of(handle: AnyHandle) -> Place:
    return handle._ref.signature.place


# Not attributes, which users would see on their tensors; and in C, as every op calls them.
ref_of: Callable[[AnyHandle], Ref] = operator.attrgetter("_ref")
signature_of: Callable[[AnyHandle], Signature] = operator.attrgetter("_ref.signature")
offset_of: Callable[[Handle], int] = operator.attrgetter("_offset")
#: `signature_of`, for generated code.
SIGNATURE_OF = "{}._ref.signature"


def shortcut_for_pair(function: object, first: Handle, second: Handle) -> Any:
    """What their place has learned of a call on these two. It is cheapest to look up from here."""
    signature = second._ref.signature
    key = function, current_settings(), first._ref.signature, signature
    return signature.place.shortcuts.get(key)


def meta_of(handle: Handle) -> Meta:
    return handle._ref.signature.meta


def whole_meta_of(handle: Handle) -> Meta:
    """What the handle shows. `meta_of` is the padded part that each worker holds."""
    return handle._ref.signature.whole


def spread_of(handle: AnyHandle) -> Spread:
    return handle._ref.signature.spread


def mark_replica(handle: Handle, replica: bool = True) -> None:
    handle._replica = replica


def is_replica(handle: Handle) -> bool:
    return handle._replica


def shown_offset_of(handle: Handle) -> int:
    return handle._offset + handle._skew


def wrap(ref: Ref, offset: int = 0, shown_offset: int | None = None) -> Any:
    """The handle that users hold for `ref`. A global tensor has an offset apart from its part's."""
    signature = ref.signature
    if signature.meta is None:
        return signature.place.world.facades.opaque(ref)
    if offset or shown_offset:
        arguments = [*signature.arguments]
        arguments[2:4] = signature.whole.stride, offset if shown_offset is None else shown_offset
        handle = make_wrapper(*arguments)
        ref.offset = offset
    else:
        handle = make_wrapper(*signature.arguments)
    handle._ref, handle._offset, handle._chain = ref, offset, 0
    handle._skew = 0 if shown_offset is None else shown_offset - offset
    if signature.flagged:
        signature.whole.flag(handle)
    return handle


def stand_for(alias: Handle, ref: Ref) -> None:
    """Points a new alias at another ref to the same memory."""
    alias._ref, ref.offset = ref, alias._offset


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
    tie_loose_views()
    if noted and handle._ref is not other._ref:
        rebindings.note(handle._ref)
    with local():
        TensorBase.data.__set__(handle, other)
    handle._ref, handle._offset, handle._skew = other._ref, other._offset, other._skew
