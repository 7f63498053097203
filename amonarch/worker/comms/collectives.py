"""`Reduce` of host tensors, in rounds of a fixed size, so that it needs no memory of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from amonarch.protocol.commands import Reduce, reduced_meta
from amonarch.protocol.data import host_empty
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure, GroupBroken
from amonarch.torch_compat.tensors import storage_key
from amonarch.worker.comms import folds
from amonarch.worker.comms.between_hosts import GlooExchange, reduce_large
from amonarch.worker.comms.groups import Broken, Group
from amonarch.worker.comms.rounds import NO_ROUND, Round, flat, is_plain, pack, rounds_of, unpack
from amonarch.worker.context import Context
from amonarch.worker.shared_memory.exchange import SharedExchange

#: The most that a member sends in one trip.
BUCKET_BYTES = 8 << 20
#: Up to this size of all members' rows together, each folds them all, which saves a trip.
_ONE_TRIP_BYTES = 128 << 10
#: From this size members first ask what has failed, since a failed tensor may be of any size.
_ASKING_BYTES = 64 << 20

Failures = list[Failure | None]
Exchange = SharedExchange | GlooExchange


def reduce(context: Context, command: Reduce, *reads: torch.Tensor) -> Sequence[torch.Tensor]:
    count, poison = len(command.metas), context.poison
    sources, targets = reads[:count], reads[count:]
    members = command.layout.group(context.rank, command.dims)
    group = context.shared.groups.get(context.stream, members, context.epoch, [context.stream])
    work = _Reduction(context, command, group, sources, targets)
    try:
        work.run()
    except Exception as error:
        cause = give_up(context, group, error)
        group.wait_until_quiet()
        work.failures = [failure or cause for failure in work.failures]
    if not targets:
        return [work.result(position) for position in range(count)]
    for target, failure in zip(targets, work.failures, strict=True):
        if failure is not None:
            poison.mark(target, failure)
        elif poison.marks:
            poison.heal(target)
    return ()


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
    group.hang_up()


class _Reduction:
    """One command. A member makes every trip that its peers do, and has `None` for what has failed.

    Each trip also says whether anything has failed anywhere. If so, the causes follow at the end.
    """

    def __init__(
        self,
        context: Context,
        command: Reduce,
        group: Group,
        sources: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
    ) -> None:
        self._context, self._command, self._group = context, command, group
        self._sources: list[torch.Tensor | None] = list(sources)
        self._results: list[torch.Tensor | None] = list(targets) or [None] * len(sources)
        self.failures: Failures = [None] * len(sources)
        self._has_failed = self._any_has_failed = False
        overwritten = _overwritten(sources, targets) if targets else ()
        if targets and not (overwritten or context.poison.marks):
            return
        for position, source in enumerate(sources):
            if failure := context.poison.failure_of(source):
                self._fail(position, failure)
                continue
            try:
                if not targets:
                    self._results[position] = host_empty(self._promised(position))
                elif position in overwritten:
                    self._sources[position] = source.clone()
            except (RuntimeError, MemoryError) as error:
                self._fail(position, context.fail(error))

    def result(self, position: int) -> torch.Tensor:
        result, failure = self._results[position], self.failures[position]
        if failure is None:
            assert result is not None
            return result
        if result is None:
            return self._context.poison.filler(self._promised(position), failure)
        return self._context.poison.mark(result, failure)

    def run(self) -> None:
        command, group = self._command, self._group
        if group.size == 1:
            for source, result in zip(self._sources, self._results, strict=True):
                if source is not None and result is not None and source is not result:
                    result.copy_(source.view(result.shape))
            return
        metas: tuple[Meta | None, ...] = command.metas
        exchange: Exchange | None = group.segment(SharedExchange, self._context.shared.size)
        if exchange is None:
            exchange = GlooExchange(group)
            metas = reduce_large(group, command, self._sources, self._results)
            if not any(metas):
                return
        if sum([meta.nbytes for meta in metas if meta]) >= _ASKING_BYTES:
            self._run_round(exchange, NO_ROUND)
            self._share_failures(exchange)
            metas = tuple(None if f else meta for meta, f in zip(metas, self.failures, strict=True))
        capacity = min(exchange.capacity, BUCKET_BYTES)
        itemsize = 4 if command.reduction == "avg" else 1  # integers come back as floats
        for each in rounds_of(metas, group.size, command.scatter, capacity, itemsize):
            self._run_round(exchange, each)
        self._share_failures(exchange)

    def _share_failures(self, exchange: Exchange) -> None:
        if self._any_has_failed:
            gather = functools.partial(_gather, exchange)
            theirs = self._group.gather_failures(self.failures, gather)
            self.failures = [min(filter(None, c), default=None) for c in zip(*theirs, strict=True)]

    def _run_round(self, exchange: Exchange, each: Round) -> None:
        reduction, scatter, size = self._command.reduction, self._command.scatter, exchange.size
        dtype, width, stretches = each
        if not (scatter or reduction == "stack" or _takes_one_trip(each, reduction, size)):
            self._reduce_in_two_trips(exchange, each)
            return
        outbox, inbox, rows = exchange.boxes(dtype, width, scatter)
        self._send(exchange, each, outbox)
        if reduction == "stack":
            self._deliver(each, inbox)
            return
        result = self._results[stretches[0].position] if len(stretches) == 1 else None
        try:
            if result is not None and is_plain(result):
                folds.fold(rows, reduction, flat(result, stretches[0].start, stretches[0].stop))
            elif stretches:
                total = inbox.new_empty(width, dtype=self._promised(stretches[0].position).dtype)
                folds.fold(rows, reduction, total)
                self._deliver(each, total)
        except (RuntimeError, MemoryError) as error:
            self._fail_round(each, error)

    def _reduce_in_two_trips(self, exchange: Exchange, each: Round) -> None:
        """Each member folds its own part of the round, and then they all gather the parts."""
        size, position = exchange.size, each.stretches[0].position
        part = -(-each.width // size)
        outbox, _, rows = exchange.boxes(each.dtype, part, True, flagged=False)
        self._send(exchange, each, outbox.view(-1))
        outbox, inbox, _ = exchange.boxes(self._promised(position).dtype, part, False)
        try:
            folds.fold(rows, self._command.reduction, outbox)
        except (RuntimeError, MemoryError) as error:
            self._fail_round(each, error)
        self._any_has_failed |= exchange.swap(self._has_failed)
        self._deliver(each, inbox.reshape(-1))

    def _send(self, exchange: Exchange, each: Round, outbox: torch.Tensor) -> None:
        for stretch in each.stretches:
            if (source := self._sources[stretch.position]) is not None:
                pack(source, stretch, outbox)
        self._any_has_failed |= exchange.swap(self._has_failed)

    def _deliver(self, each: Round, box: torch.Tensor) -> None:
        for stretch in each.stretches:
            if (result := self._results[stretch.position]) is not None:
                unpack(box, stretch, result)

    def _promised(self, position: int) -> Meta:
        command = self._command
        return _promised(
            command.metas[position], self._group.size, command.reduction, command.scatter
        )

    def _fail(self, position: int, failure: Failure) -> None:
        self.failures[position] = self.failures[position] or failure
        self._sources[position] = self._results[position] = None
        self._has_failed = True

    def _fail_round(self, each: Round, error: Exception) -> None:
        failure = self._context.fail(error)
        for stretch in each.stretches:
            self._fail(stretch.position, failure)


_promised = functools.lru_cache(maxsize=4096)(reduced_meta)


def _takes_one_trip(each: Round, reduction: str, size: int) -> bool:
    dtype, width, _ = each
    small = width * dtype.itemsize * size <= _ONE_TRIP_BYTES
    cheap = small or (size == 2 and folds.working_dtype(dtype, reduction) is dtype)
    return not width or (cheap and folds.is_repeatable(dtype, reduction))


def _gather(exchange: Exchange, ours: torch.Tensor) -> torch.Tensor:
    """Every member's vector, a row each."""
    rows, width = ours.new_empty(exchange.size, len(ours)), exchange.capacity // ours.itemsize
    for part, columns in zip(ours.split(width), rows.split(width, 1), strict=True):
        outbox, inbox, _ = exchange.boxes(part.dtype, len(part), False)
        outbox.copy_(part)
        exchange.swap(False)
        columns.copy_(inbox)
    return rows


def _overwritten(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> set[int]:
    """The sources that a target might overwrite before they are read. Their own never does."""
    if len(sources) == 1 and sources[0] is targets[0]:
        return set()
    # A tensor, whether it is written, and its position if it is read.
    uses: list[tuple[torch.Tensor, bool, int | None]] = []
    for position, (source, target) in enumerate(zip(sources, targets, strict=True)):
        uses.append((source, source is target, position))
        if source is not target:
            uses.append((target, True, None))
    if len({storage_key(tensor) for tensor, _, _ in uses}) == len(uses):
        return set()
    overlapping: list[list[tuple[bool, int | None]]] = []
    end = -1
    for tensor, written, read in sorted(uses, key=lambda use: use[0].data_ptr()):
        if tensor.data_ptr() >= end:
            overlapping.append([])
        overlapping[-1].append((written, read))
        end = max(end, tensor.data_ptr() + Meta.of(tensor).extent * tensor.itemsize)
    hazards = (run for run in overlapping if len(run) > 1 and any(written for written, _ in run))
    return {read for run in hazards for _, read in run if read is not None}
