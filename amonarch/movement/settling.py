"""Resolves partial values where they lie, so that each is resolved once for all readers."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.handles.aliases import aliases_of, covers, respread_ref
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, ref_of
from amonarch.handles.issue import submit
from amonarch.handles.place import Place, Signature
from amonarch.handles.refs import Ref
from amonarch.handles.spread import Copies, Partial, Spread
from amonarch.movement.traffic import note_traffic
from amonarch.protocol.commands import Reduce


def settle_in_place(handles: Sequence[Handle], spreads: Sequence[Spread]) -> bool:
    """Combines each handle's memory along the dimensions where its spread in `spreads` is equal.

    Its value does not change, so autograd need not know. A handle whose memory may not be written
    just now is left as it is. The result says whether any has changed.
    """
    groups: dict[tuple[Place, tuple[int, ...], str], list[Ref[Signature]]] = {}
    taken: set[int] = set()
    for ref, wanted in zip(map(ref_of, handles), spreads, strict=True):
        spread = ref.signature.spread
        pending = {at: r.reduction for at, r in enumerate(spread) if isinstance(r, Partial)}
        axes = tuple(at for at in pending if wanted[at] is Copies.EQUAL)
        if not axes or len(set(pending.values())) > 1 or id(ref.storage or ref) in taken:
            continue
        if (base := _base_of(ref, axes)) is not None:
            taken.add(id(ref.storage or ref))
            groups.setdefault((ref.signature.place, axes, pending[axes[0]]), []).append(base)
    for (place, axes, reduction), refs in groups.items():
        if place.layout.size(dims := tuple(place.layout.names[at] for at in axes)) > 1:
            ids, metas = tuple(ref.id for ref in refs), tuple(ref.signature.meta for ref in refs)
            command = Reduce(ids + ids, (), metas, place.layout, dims, reduction, False)
            submit(place.controller, [Step(place.lane, command, refs, refs)])
            note_traffic(place.controller, command)
        for ref in refs:
            spread = ref.signature.spread
            respread_ref(ref, tuple(Copies.EQUAL if a in axes else r for a, r in enumerate(spread)))
    return bool(groups)


def _base_of(ref: Ref[Signature], axes: tuple[int, ...]) -> Ref[Signature] | None:
    """The alias that has all of the memory, if nobody else counts on its staying as it is."""
    if (storage := ref.storage) is not None and (storage.guarded or storage.terms):
        blocks = filter(None, (storage.capture, *storage.readers))
        if storage.terms or storage.dropped or storage.loan or storage.loans or storage.tether:
            return None
        if any(block.is_anothers() for block in blocks):
            return None
    spread = ref.signature.spread
    aliases = [a for a in aliases_of(ref) if all(a.signature.spread[x] == spread[x] for x in axes)]
    capture = open_capture()
    if capture and capture.recording and any(alias.id not in capture.made for alias in aliases):
        return None  # a replay may be given a tensor that lies otherwise in its memory
    dense = [alias for alias in aliases if alias.signature.meta.is_dense]
    base = max(dense, key=lambda a: (a.signature.meta.nbytes, a is ref, -a.id), default=None)
    return base if base is not None and covers(base, aliases) else None
