"""Ops that address a tensor's memory by its strides, such as `as_strided` and `resize_`.

They run on a mirror that is laid out as one device's memory would be.
"""

from __future__ import annotations

import torch

from amonarch.dispatch.special_ops import point_at, restride
from amonarch.errors import UsageError
from amonarch.handles.aliases import alias_as, aliases_of
from amonarch.handles.handle import (
    Handle,
    meta_of,
    offset_of,
    place_of,
    ref_of,
    shown_offset_of,
    spread_of,
    whole_meta_of,
    wrap,
)
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Copies
from amonarch.movement.parts import part_of
from amonarch.protocol.metadata import Meta
from amonarch.sharding.ops.mirrors import mirror, refuse_in_recording, root_of, view_of
from amonarch.sharding.ops.moving import issue, store

aten = torch.ops.aten


def in_whole_memory(handle: Handle, reach: range | None = None) -> Handle:
    """A plain view with the strides and offset that `handle` shows. `reach` is in bytes."""
    refuse_in_recording(handle)
    place, anchor = place_of(handle), _anchor_of(root_of(handle))
    whole, offset = whole_meta_of(anchor), shown_offset_of(anchor)
    held = bytes_of(whole, offset)
    if reach and not (whole.is_dense and held.start <= reach.start and reach.stop <= held.stop):
        raise UsageError(
            "as_strided() reaches outside the global tensor that it is called on, or between its "
            "elements; call it on the tensor that this one is a view of, or on a contiguous() copy"
        )
    memory = issue(aten.new_zeros.default, part_of(anchor), [offset + whole.extent])
    copy = view_of(ref_of(memory), place.signature(whole, place.equal), offset)
    store([copy], [anchor])
    mirror(copy, anchor)
    signature = place.signature(whole_meta_of(handle), spread_of(copy))
    return view_of(ref_of(copy), signature, shown_offset_of(handle))


def bytes_of(meta: Meta, offset: int) -> range:
    return range(offset * meta.dtype.itemsize, (offset + meta.extent) * meta.dtype.itemsize)


def _anchor_of(handle: Handle) -> Handle:
    """The largest dense global tensor on the same memory, which as a rule has all of it."""

    def kinds(ref: Ref[Signature]) -> list[bool]:
        return [isinstance(relation, Copies) for relation in ref.signature.spread]

    ours = ref_of(handle)
    bases = [
        ref
        for ref in aliases_of(ours)
        if ref.storage is ours.storage
        and not getattr(ref, "offset", 0)
        and ref.signature.whole.is_dense
        and kinds(ref) == kinds(ours)
    ]
    base = max(bases, key=lambda r: (r.signature.whole.nbytes, r is ours, r.id), default=ours)
    return handle if base is ours else wrap(base)


def kept_apart(view: Handle) -> Handle:
    """A plain view of a mirror, marked so that no rank's own values are ever written into it."""
    meta = meta_of(view)
    return alias_as(view, place_of(view).interned(meta, spread_of(view), meta), offset_of(view))


def resize(handle: Handle, meta: Meta, offset: int, name: str) -> None:
    """Changes what a handle shows, in place. `offset` is the one that it is to show."""
    if not ref_of(handle).signature.sharded:
        restride(handle, meta, offset, name)
        return
    view = in_whole_memory(handle)
    restride(view, meta, offset, name)
    point_at(handle, kept_apart(view))
