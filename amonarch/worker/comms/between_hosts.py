"""Collectives over gloo. Large tensors travel from where they lie, and the rest in packed trips."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Reduce
from amonarch.protocol.metadata import Meta
from amonarch.worker.comms import folds
from amonarch.worker.comms.groups import Group
from amonarch.worker.comms.rounds import is_plain
from amonarch.worker.shared_memory.exchange import Boxes

#: For each member. A smaller tensor would spend more on its own messages than packing costs.
DIRECT_BYTES = 256 << 10
_INBOX_BYTES = 32 << 20
_SCRATCH_BYTES = 8 << 20
_SUMMABLE = {torch.float32, torch.float64, torch.int32, torch.int64}


class GlooExchange:
    """What `SharedExchange` is on one host. Each row ends with its member's flag."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.size, self.index = group.size, group.index
        self.capacity = _INBOX_BYTES // group.size

    def boxes(self, dtype: torch.dtype, width: int, scatter: bool, flagged: bool = True) -> Boxes:
        self._flagged = flagged
        inbox = torch.empty(self.size, width + flagged, dtype=dtype, device="cpu")
        outbox = torch.empty_like(inbox if scatter else inbox[0])
        self._sent, self._received = outbox.view(torch.uint8), inbox.view(torch.uint8)
        inbox = inbox[:, :width]
        return Boxes(outbox[..., :width], inbox, inbox.unbind())

    def swap(self, flag: bool) -> bool:
        group, sent, received = self._group, self._sent, self._received
        if self._flagged:
            sent[..., -1] = flag
        if sent.dim() > 1:
            group.exchange(sent, received)
        else:
            group.gather(sent, received)
        return self._flagged and any(received[:, -1].tolist())


def reduce_large(
    group: Group,
    command: Reduce,
    sources: Sequence[torch.Tensor | None],
    results: Sequence[torch.Tensor | None],
) -> tuple[Meta | None, ...]:
    """Reduces the tensors that need no packing on any member, and gives the metas of the rest."""
    left: list[Meta | None] = list(command.metas)
    large = [at for at, meta in enumerate(command.metas) if _suits(command, meta, group.size)]
    if large:
        # Asking costs little beside such a tensor. A failed one goes with the packed trips.
        ready = [
            all(t is not None and is_plain(t) for t in (sources[i], results[i])) for i in large
        ]
        agreed = group.gather(torch.tensor(ready, dtype=torch.uint8, device="cpu")).all(0).tolist()
        for position, by_all in zip(large, agreed, strict=True):
            source, result = sources[position], results[position]
            if by_all and source is not None and result is not None:
                _reduce_in_place(group, command, source, result)
                left[position] = None
    return tuple(left)


def _suits(command: Reduce, meta: Meta, size: int) -> bool:
    if meta.nbytes < DIRECT_BYTES * size:
        return False
    if command.reduction == "stack":
        return True
    if folds.working_dtype(meta.dtype, command.reduction) is not meta.dtype:
        return False
    # Gloo's own min and max can lose a NaN.
    adds = command.reduction in ("sum", "avg") and meta.dtype.to_real() in _SUMMABLE
    return adds or command.scatter


def _reduce_in_place(
    group: Group, command: Reduce, source: torch.Tensor, result: torch.Tensor
) -> None:
    size, index, reduction = group.size, group.index, command.reduction
    if reduction == "stack":
        ours, rows = source.view(-1).view(torch.uint8), result.view(size, -1).view(torch.uint8)
        if command.scatter:
            group.exchange((ours.clone() if source is result else ours).view(size, -1), rows)
            return
        rows[index].copy_(ours)
        for step in range(1, size):  # gloo's all-gather would fill a buffer of its own first
            group.shift(ours, rows[index - step], step)
        return
    if command.scatter:
        _scatter(group, reduction, source.view(size, -1), result.view(-1))
    else:
        if result is not source:
            result.copy_(source)
        group.sum(result.view(-1).view(result.dtype.to_real()))
    if reduction == "avg":
        folds.divide(result, size)


def _scatter(group: Group, reduction: str, rows: torch.Tensor, result: torch.Tensor) -> None:
    """Gloo's reduce-scatter would copy all the rows, and reduce them on every member."""
    operation, width = folds.OPERATIONS[reduction], _SCRATCH_BYTES // result.itemsize
    scratch = result.new_empty(min(width, len(result)) if group.size > 2 else 0)
    for parts, total in zip(rows.split(width, 1), result.split(width), strict=True):
        for step in range(1, group.size):
            arrived = total if step == 1 else scratch[: len(total)]
            theirs = parts[(group.index + step) % group.size]
            group.shift(theirs.view(torch.uint8), arrived.view(torch.uint8), step)
            operation(total, parts[group.index] if step == 1 else arrived, out=total)
