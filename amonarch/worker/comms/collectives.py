"""`Reduce`: tensors are packed into buckets, so any layout works and small ones share a trip."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure, GroupBroken
from amonarch.torch_compat.private import storage_key
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.context import Context
from amonarch.worker.devices import Device

BUCKET_BYTES = 32 << 20

Failures = list[Failure | None]

_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_FOLDS: dict[str, Callable[..., torch.Tensor]] = {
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
    group = context.shared.groups.get(context.stream, members, context.epoch, [context.stream])
    promised = _promised(command.metas, len(members), command.reduction, command.scatter)
    failures: Failures = [poison.failure_of(source) for source in sources]
    results: list[Any] = list(targets) or [None] * count
    with context.shared.turnstile.turn(context.ticket):
        try:
            buckets = list(_buckets(command, promised, context.device))
            reduced: Iterable[Sequence[torch.Tensor | None]] = (
                _reduce_bucket(context, group, command, bucket, sources, results, failures)
                for bucket in buckets
            )
            if len(buckets) > 1 and len({*map(storage_key, reads)}) < len({*map(id, reads)}):
                reduced = list(reduced)  # a target may overlap a source in a later bucket
            for bucket, values in zip(buckets, reduced, strict=True):
                for position, value in zip(bucket.positions, values, strict=True):
                    if value is not None and failures[position] is None:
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
    leave(context, group, failure)
    return failure


def leave(context: Context, group: Group, failure: Failure) -> None:
    group.abort(failure)
    # First, so that peers know why we hang up.
    context.shared.reply(GroupBroken(group.label, group.members, group.generation, failure))
    if not context.device.asynchronous:
        group.hang_up()


@dataclass
class _Bucket:
    """Tensors that travel as one: `sizes` elements of each, in `dtype`."""

    dtype: torch.dtype
    device: str
    on_device: bool
    promised: list[Meta]
    positions: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    nbytes: int = 0


@functools.lru_cache(maxsize=256)
def _promised(metas: tuple[Meta, ...], size: int, reduction: str, scatter: bool) -> list[Meta]:
    return [reduced_meta(meta, size, reduction, scatter) for meta in metas]


def _buckets(command: Reduce, promised: list[Meta], device: Device) -> Iterator[_Bucket]:
    filling: dict[tuple[torch.dtype, str, bool], _Bucket] = {}
    for position, meta in enumerate(command.metas):
        on_device = device.asynchronous and meta.device == device.type
        dtype = meta.dtype
        if command.reduction == "avg" and promised[position].dtype != dtype:
            dtype = torch.int64  # so that nothing overflows or is rounded early
        # The backend adds in the dtype that travels. bfloat16 has float32's range, and GPUs keep it
        # to halve their traffic.
        elif _is_summed(command, dtype) and not (on_device and dtype is torch.bfloat16):
            dtype = _WIDER.get(dtype, dtype)
        kind, nbytes = (dtype, meta.device, on_device), meta.numel * dtype.itemsize
        if kind in filling and filling[kind].nbytes + nbytes > BUCKET_BYTES:
            yield filling.pop(kind)
        bucket = filling.get(kind) or filling.setdefault(kind, _Bucket(*kind, promised))
        bucket.positions.append(position)
        bucket.sizes.append(meta.numel)
        bucket.nbytes += nbytes
    yield from filling.values()


def _is_summed(command: Reduce, dtype: torch.dtype) -> bool:
    """By the backend's all-reduce. Otherwise the ranks' rows arrive whole, and are folded here."""
    adds = command.reduction in ("sum", "avg")
    return adds and not command.scatter and dtype.to_real() in _SUMMABLE


def _reduce_bucket(
    context: Context,
    group: Group,
    command: Reduce,
    bucket: _Bucket,
    sources: Sequence[torch.Tensor],
    results: list[torch.Tensor | None],
    failures: Failures,
) -> Sequence[torch.Tensor | None]:
    """The bucket's values. Makes room for them in `results`, and adds peers' `failures`."""
    on_device, summed = bucket.on_device, _is_summed(command, bucket.dtype)
    rows = group.size if command.scatter else 1
    sizes = [size // rows for size in bucket.sizes]
    # For an outsize tensor, members first ask each other whether they have the memory, which costs
    # little beside it. Otherwise one that has none must abort the group, and the work behind too.
    asks_first = bucket.nbytes > BUCKET_BYTES and not on_device
    short = False
    try:
        # One more element says whether this rank has a failure, which saves a trip to ask. On a
        # device, reading it would stall the stream, so there the hosts ask each other.
        packed = torch.empty(rows, sum(sizes) + 1, dtype=bucket.dtype, device=bucket.device)
        alone = summed or group.size == 1
        gathered = packed if alone else packed.new_empty(group.size, packed.shape[1])
        for position in bucket.positions:
            if results[position] is None and failures[position] is None:
                results[position] = bucket.promised[position].empty()
    except (RuntimeError, MemoryError) as error:
        if not asks_first:
            raise
        short = True
        _fail_all(bucket, failures, context.fail(error))
    if asks_first and group.gather(torch.tensor([int(short)])).any():
        _share_failures(group, bucket, failures)
        return [None] * len(sizes)

    *parts, flag = packed.split([*sizes, 1], dim=1)
    failed = False
    for position, part in zip(bucket.positions, parts, strict=True):
        if failures[position] is None:
            part.view(command.metas[position].shape).copy_(sources[position])
        else:
            failed = True
    flag.fill_(failed)

    if group.size > 1:
        if summed:
            group.sum(packed[0].view(bucket.dtype.to_real()), on_device)
        elif command.scatter:
            group.exchange(packed.view(torch.uint8), gathered.view(torch.uint8), on_device)
        else:
            group.gather(packed[0].view(torch.uint8), on_device, gathered.view(torch.uint8))
        flags = group.gather(torch.tensor([int(failed)])) if on_device else gathered[:, -1:]
        if flags.view(torch.uint8).any():
            _share_failures(group, bucket, failures)
        if on_device:
            group.vouch()

    try:
        if command.reduction != "stack":
            gathered = _fold(gathered, command.reduction, group.size)
    except (RuntimeError, MemoryError) as error:  # the trip is over, so the group is as it was
        _fail_all(bucket, failures, context.fail(error))
        return [None] * len(sizes)
    ends = list(itertools.accumulate(sizes))
    return [gathered[..., end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _fail_all(bucket: _Bucket, failures: Failures, failure: Failure) -> None:
    for position in bucket.positions:
        failures[position] = failures[position] or failure


def _share_failures(group: Group, bucket: _Bucket, failures: Failures) -> None:
    theirs = group.gather_failures([failures[position] for position in bucket.positions])
    for position, causes in zip(bucket.positions, zip(*theirs, strict=True), strict=True):
        failures[position] = min(filter(None, causes), default=None)


def _fold(rows: torch.Tensor, reduction: str, size: int) -> torch.Tensor:
    if len(rows) > 1:
        rows = _computable(rows, reduction)
    total, *others = rows.unbind()
    for row in others:
        _FOLDS[reduction](total, row, out=total)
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
    if rows.dtype in _WIDER:
        return rows.to(_WIDER[rows.dtype])
    if rows.dtype in (torch.uint16, torch.uint32, torch.uint64):
        if reduction in ("min", "max"):
            # As signed numbers with the top bit flipped, they keep their order.
            flipped = rows.long() ^ torch.iinfo(torch.int64).min
            extreme = flipped.amin(0, True) if reduction == "min" else flipped.amax(0, True)
            return extreme ^ torch.iinfo(torch.int64).min
        return rows.long()
    return rows
