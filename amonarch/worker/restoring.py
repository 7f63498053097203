"""A replacement worker's tables: what the lost one held, with every value marked as lost.

Views and borrows share memory as they did, so that overwriting a tensor mends its aliases too.
"""

from __future__ import annotations

import torch

from amonarch.protocol.messages import LostView, Restore
from amonarch.worker.context import Shared
from amonarch.worker.doubts import NO_DOUBTS
from amonarch.worker.loans import LentTensor


def restore(shared: Shared, message: Restore) -> None:
    env, poison = shared.env, shared.poison
    for ref in message.objects:
        env[ref] = poison.filler(None, message.failure)
    for views in message.storages:
        storage = _storage_for(views)
        for ref, meta, offset in views:
            env[ref] = meta.view(storage, offset)
        poison.mark(env[views[0].ref], message.failure)
    for offer, end, owned, uses in message.loans:
        loan = env[offer] = env[end] = LentTensor()
        loan.offered, loan.uses = (env[owned],), uses
        loan.offer_event = loan.use_event = shared.device.record(), NO_DOUBTS


def _storage_for(views: list[LostView]) -> torch.UntypedStorage:
    nbytes = max((offset + meta.extent) * meta.dtype.itemsize for _, meta, offset in views)
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=views[0].meta.device).untyped_storage()
    except RuntimeError:  # such as the result of an op that ran out of memory
        return torch.UntypedStorage(nbytes, device="meta")
