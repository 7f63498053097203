"""Handles on one memory, and what a write does to the relations of them all.

Along a mesh dimension, the aliases that hold whole values all have one relation. So a write that
leaves the relation of its target alone leaves theirs alone too, and most writes need no search.
"""

from __future__ import annotations

import functools

from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, meta_of, offset_of, place_of, ref_of, spread_of
from amonarch.handles.issue import check_access, common_place, forget_constant, submit
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Copies, Partial, Relation, Spread
from amonarch.handles.views import wrap_view
from amonarch.protocol.commands import Input, OpSpec, Output
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import pack_op
from amonarch.torch_compat.settings import current_settings


def seen_as(
    handle: Handle, spread: Spread, whole: Meta | None = None, shown_offset: int | None = None
) -> Handle:
    """Another handle on the same memory, outside autograd, whose ranks relate by `spread`."""
    return alias_as(
        handle, place_of(handle).signature(meta_of(handle), spread, whole), shown_offset
    )


def alias_as(handle: Handle, signature: Signature, shown_offset: int | None = None) -> Handle:
    """The signature has the handle's place and part."""
    place, old = signature.place, ref_of(handle)
    common_place([handle], ["the tensor"])
    check_access([handle], ["the tensor"])
    ref, definition = place.ref_for(signature), _alias_op(place, signature.meta)
    old.shared_storage().admit(ref)
    pairs = zip(signature.spread, old.signature.spread, strict=True)
    if any(isinstance(now, Partial) and now != before for now, before in pairs):
        old.shared_storage().terms = True
    forget_constant(ref)
    command = pack_op(definition.id, (ref.id,), (old.id,), ())
    submit(place.controller, [Step(place.lane, command, [definition, old], results=[ref])])
    return wrap_view(ref, handle, offset_of(handle), shown_offset)


def _alias_op(place: Place, meta: Meta) -> Ref[OpSpec]:
    if (definition := place.plans.get((seen_as, meta))) is None:
        outputs, settings = (Output(meta, 0),), current_settings().only(())
        spec = OpSpec(
            "aten.alias.default", (Input(0),), {}, 1, 0, outputs, (), (), (), False, settings, None
        )
        definition = place.plans[seen_as, meta] = place.define(spec)
    return definition


def aliases_of(ref: Ref[Signature]) -> list[Ref[Signature]]:
    """With `ref` itself, and with those of the streams that have lent it."""
    storage, found = ref.storage, {ref.id: ref}
    while storage is not None:
        for watcher in list(storage.members.values()):
            if (alias := watcher()) is not None and alias.signature.meta is not None:
                found[alias.id] = alias
        owned = storage.loan and storage.loan.owned
        storage = owned.storage if owned else None
    return list(found.values())


def covers(ref: Ref[Signature], aliases: list[Ref[Signature]]) -> bool:
    """Whether every element of the aliases is one of `ref`'s."""
    if len(aliases) == 1:
        return True
    ours = bytes_of(ref)
    spans = filter(None, map(bytes_of, aliases))
    inside = all(ours.start <= span.start and span.stop <= ours.stop for span in spans)
    return inside and ref.signature.meta.is_dense


def _is_piece(ref: Ref[Signature]) -> bool:
    first = ref.storage.first if ref.storage else None
    return first is not None and ref.signature.meta.nbytes < first.meta.nbytes


def fills_its_memory(ref: Ref[Signature]) -> bool:
    """If not, a write to it says less about how the ranks' values relate."""
    return not _is_piece(ref) and covers(ref, aliases_of(ref))


def bytes_of(ref: Ref[Signature]) -> range:
    """Those of its storage, from the first that it touches to the last."""
    meta, offset = ref.signature.meta, getattr(ref, "offset", 0)
    return range(offset * meta.dtype.itemsize, (offset + meta.extent) * meta.dtype.itemsize)


def respread(handle: Handle, spread: Spread) -> None:
    """Notes that all of a handle's elements now relate by `spread`, for it and for its aliases.

    It cannot add or remove a split, which changes the shape. For that, rebind it to `seen_as`.
    """
    if spread != spread_of(handle):
        respread_ref(ref_of(handle), spread)


def respread_ref(ref: Ref[Signature], spread: Spread) -> None:
    if (capture := open_capture()) is not None:
        capture.relating(ref)
    before, is_piece = ref.signature.spread, _is_piece(ref)
    changes = {(old, new) for old, new in zip(before, spread, strict=True) if old != new}
    if is_piece and changes <= {(Copies.UNKNOWN, Copies.EQUAL), (Copies.UNKNOWN, Copies.DIFFER)}:
        return  # as below, but a buffer with many views is not searched at each write
    aliases = aliases_of(ref)
    covered = not is_piece and covers(ref, aliases)
    differs = not covered and _leaves_one_value(ref, aliases)
    after = [
        Copies.DIFFER
        if differs and _still_differs(ref, old, new)
        else _after_write(old, new, covered, {alias.signature.spread[at] for alias in aliases})
        for at, (old, new) in enumerate(zip(before, spread, strict=True))
    ]
    for alias in aliases:
        signature = alias.signature
        trios = zip(signature.spread, before, after, strict=True)
        changed = signature.respread(tuple(new if its == old else its for its, old, new in trios))
        if changed is not signature:
            if capture is not None:
                capture.respreading(alias)
                capture.undo.append(functools.partial(setattr, alias, "signature", signature))
            alias.signature = changed


def _leaves_one_value(ref: Ref[Signature], aliases: list[Ref[Signature]]) -> bool:
    """Whether the memory is one tensor, such as a batch, and not a buffer that many lie in."""
    first, ours = ref.storage.first if ref.storage else None, bytes_of(ref)
    meet = (span.start < ours.stop and ours.start < span.stop for span in map(bytes_of, aliases))
    return first is not None and len(first.meta.shape) > 1 and all(meet)


def _still_differs(ref: Ref[Signature], old: Relation, new: Relation) -> bool:
    """Runs of memory may be made equal one by one, as a collective's chunks are; columns not."""
    if old is Copies.EQUAL:
        return new is Copies.DIFFER
    return old is Copies.DIFFER and new is Copies.EQUAL and not ref.signature.meta.is_dense


def _after_write(old: Relation, new: Relation, covered: bool, others: set[Relation]) -> Relation:
    if new is Copies.DIFFER and old in (Copies.EQUAL, Copies.UNKNOWN) and not covered:
        # The rest may still be equal, as copies in a flat buffer are, and must then draw alike.
        return Copies.UNKNOWN
    if old == new or new is not Copies.EQUAL or not isinstance(old, Copies):
        return new
    # The rest of the memory keeps what it had, and a global alias may write it again unseen.
    return new if covered and others == {old} else Copies.UNKNOWN
