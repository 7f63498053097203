"""`Reduce`: tensors are packed into buckets, so any layout works and small ones share a trip."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.protocol.torch_private import storage_key
from amonarch.worker.context import Context
from amonarch.worker.groups import Broken, Group

BUCKET_BYTES = 32 << 20

Failures = list[Failure | None]

_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_FOLDS: dict[str, Any] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def reduce(context: Context, command: Reduce, *reads: torch.Tensor) -> Sequence[torch.Tensor]:
    count, poison = len(command.metas), context.poison
    sources, targets = reads[:count], reads[count:]
    members = command.layout.group(context.rank, command.dims)
    group = context.shared.groups.get(context.stream, members, context.epoch)
    promised = _promised(command.metas, len(members), command.reduction, command.scatter)
    failures: Failures = [poison.failure_of(source) for source in sources]
    results: list[Any] = list(targets) or [None] * count
    with context.shared.turnstile.turn(context.ticket):
        try:
            buckets = list(_buckets(command.metas, promised, command.reduction))
            reduced: Iterable[Sequence[torch.Tensor]] = (
                _reduce_bucket(context, group, command, bucket, sources, failures)
                for bucket in buckets
            )
            if len(buckets) > 1 and len({*map(storage_key, reads)}) < len({*map(id, reads)}):
                reduced = list(reduced)  # a target may overlap a source in a later bucket
            for bucket, values in zip(buckets, reduced, strict=True):
                for position, value in zip(bucket.positions, values, strict=True):
                    if failures[position] is None:
                        if not targets:
                            results[position] = promised[position].empty()
                        results[position].copy_(value.view(promised[position].shape))
        except Exception as error:
            cause = give_up(context, group, error)
            failures = [failure or cause for failure in failures]
    for position, failure in enumerate(failures):
        if not targets and failure is not None:
            results[position] = poison.filler(promised[position], failure)
        elif failure is not None:
            poison.mark(results[position], failure)
        elif poison.marks:
            poison.heal(results[position])
    return () if targets else results


def give_up(context: Context, group: Group, error: Exception) -> Failure:
    """The reason for leaving a collective. Peers are told, unless they know."""
    if isinstance(error, Broken):
        return error.failure
    failure = context.fail(error)
    context.shared.reply(group.broken_by(failure))
    return failure


class _Bucket:
    """Tensors that travel as one: `sizes` elements of each, in `dtype`."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype = dtype
        self.device = device
        self.positions: list[int] = []
        self.sizes: list[int] = []
        self.nbytes = 0


@functools.lru_cache(maxsize=256)
def _promised(metas: tuple[Meta, ...], size: int, reduction: str, scatter: bool) -> list[Meta]:
    return [reduced_meta(meta, size, reduction, scatter) for meta in metas]


def _buckets(metas: Sequence[Meta], promised: list[Meta], reduction: str) -> Iterator[_Bucket]:
    filling: dict[tuple[torch.dtype, str], _Bucket] = {}
    for position, meta in enumerate(metas):
        # Integers are averaged as a sum of int64, so that nothing overflows or is rounded early.
        widened = reduction == "avg" and promised[position].dtype != meta.dtype
        kind = (torch.int64 if widened else meta.dtype, meta.device)
        if kind in filling and filling[kind].nbytes + meta.nbytes > BUCKET_BYTES:
            yield filling.pop(kind)
        bucket = filling.get(kind) or filling.setdefault(kind, _Bucket(*kind))
        bucket.positions.append(position)
        bucket.sizes.append(meta.numel)
        bucket.nbytes += meta.nbytes
    yield from filling.values()


def _reduce_bucket(
    context: Context,
    group: Group,
    command: Reduce,
    bucket: _Bucket,
    sources: Sequence[torch.Tensor],
    failures: Failures,
) -> Sequence[torch.Tensor]:
    """The bucket's results. Adds to `failures` those of the other members."""
    on_device = context.device.asynchronous and bucket.device == context.device.type
    rows = group.size if command.scatter else 1
    sizes = [size // rows for size in bucket.sizes]
    # One more element says whether this rank has a failure, which saves a trip to ask. On a
    # device, reading it would stall the stream, so there the hosts ask each other.
    packed = torch.empty(rows, sum(sizes) + 1, dtype=bucket.dtype, device=bucket.device)
    *parts, flag = packed.split([*sizes, 1], dim=1)
    failed = False
    for position, part in zip(bucket.positions, parts, strict=True):
        if failures[position] is None:
            part.view(command.metas[position].shape).copy_(sources[position])
        else:
            failed = True
    flag.fill_(failed)

    if group.size == 1:
        gathered = packed
    elif command.scatter:
        gathered = group.exchange(packed.view(torch.uint8), on_device).view(bucket.dtype)
    elif command.reduction in ("sum", "avg") and bucket.dtype.to_real() in _SUMMABLE:
        group.sum(packed[0].view(bucket.dtype.to_real()), on_device)
        gathered = packed
    else:
        gathered = group.gather(packed[0].view(torch.uint8), on_device).view(bucket.dtype)

    if group.size > 1:
        flags = group.gather(torch.tensor([int(failed)])) if on_device else gathered[:, -1:]
        if flags.view(torch.uint8).any():
            theirs = group.gather_objects([failures[position] for position in bucket.positions])
            for position, causes in zip(bucket.positions, zip(*theirs, strict=True), strict=True):
                failures[position] = min(filter(None, causes), default=None)
        if on_device:
            group.vouch()

    if command.reduction != "stack":
        gathered = _fold(gathered, command.reduction, group.size)
    ends = list(itertools.accumulate(sizes))
    return [gathered[..., end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _fold(rows: torch.Tensor, reduction: str, size: int) -> torch.Tensor:
    if len(rows) > 1:
        rows = _computable(rows, reduction)
    total: torch.Tensor = functools.reduce(_FOLDS[reduction], rows.unbind())
    if reduction != "avg":
        return total
    return (
        total.div_(size) if total.dtype in (torch.float32, torch.float64) else _wide(total) / size
    )


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.float() if tensor.is_floating_point() else tensor.double()


def _computable(rows: torch.Tensor, reduction: str) -> torch.Tensor:
    """Torch stores some dtypes without computing in them."""
    if rows.is_floating_point() and rows.dtype.itemsize < 4:
        return rows.float()
    if rows.dtype in (torch.uint16, torch.uint32, torch.uint64):
        if reduction in ("min", "max"):
            # As signed numbers with the top bit flipped, they keep their order.
            flipped = rows.long() ^ torch.iinfo(torch.int64).min
            extreme = flipped.amin(0, True) if reduction == "min" else flipped.amax(0, True)
            return extreme ^ torch.iinfo(torch.int64).min
        return rows.long()
    return rows
