"""Tells replacement workers which values the program still holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from amonarch.controller.backend import Backend
from amonarch.controller.outbox import Lane
from amonarch.controller.sites import describe
from amonarch.errors import UsageError
from amonarch.handles.issue import forget_constant
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref, Storage, live_refs
from amonarch.protocol.commands import Reclaim, Used
from amonarch.protocol.messages import LostView, Restore
from amonarch.protocol.replies import Failure


def inventories(controller: Backend, losses: Sequence[Failure]) -> Iterator[Restore]:
    """One for each lost worker."""
    held = _by_lane(controller.lanes())
    _refuse_held_back_borrows(held, {failure.rank for failure in losses})
    for failure in losses:
        refs = (ref for lane, some in held.items() if failure.rank in lane.ranks for ref in some)
        yield _inventory(failure, refs)


def _by_lane(lanes: Sequence[Lane]) -> dict[Lane, list[Ref]]:
    """A ref belongs to the lane that its delete will go to. One of an open block has none yet."""
    by_queue = {id(lane.pending): lane for lane in lanes}
    held: dict[Lane, list[Ref]] = {}
    for ref in live_refs():
        lane = by_queue.get(id(getattr(ref.release, "__self__", None)))
        if lane is not None and not _is_deleted(ref.storage):
            held.setdefault(lane, []).append(ref)
    return held


def _refuse_held_back_borrows(held: dict[Lane, list[Ref]], ranks: set[int]) -> None:
    """A loan would be restored as the block leaves it, and then get the block's commands too."""
    storages = filter(None, (ref.storage for refs in held.values() for ref in refs))
    for block in {block for storage in storages for block in storage.readers}:
        for lane, command, *_ in list(block.entries):
            outside = isinstance(command, Used | Reclaim) and command.reads[0] in block.kept
            if outside and not ranks.isdisjoint(lane.ranks):
                raise UsageError(
                    f"another task has {block.name} open that uses or ends a borrow made outside "
                    f"it; call restart() once that has ended. It begins at:\n{describe(block.site)}"
                )


def _is_deleted(storage: Storage | None) -> bool:
    if storage is None or not storage.dropped:
        return False
    return not (storage.readers or storage.capture or (storage.loan and storage.loan.saved))


def _inventory(failure: Failure, refs: Iterator[Ref]) -> Restore:
    storages: dict[object, list[LostView]] = {}
    objects, loans = [], {}
    for ref in refs:
        for loan in ref.storage.loans if ref.storage else ():
            if loan.owned is ref:
                loans[loan] = (loan.offer.id, loan.end.id, ref.id, loan.uses)
        meta = ref.signature.meta if isinstance(ref.signature, Signature) else None
        if meta is None:
            objects.append(ref.id)
            continue
        forget_constant(ref)
        view = LostView(ref.id, meta, getattr(ref, "offset", 0))
        storages.setdefault(_owners_storage(ref.storage) or ref.id, []).append(view)
    return Restore(failure, list(storages.values()), objects, list(loans.values()))


def _owners_storage(storage: Storage | None) -> Storage | None:
    while storage and storage.loan and storage.loan.owned:
        storage = storage.loan.owned.storage
    return storage
