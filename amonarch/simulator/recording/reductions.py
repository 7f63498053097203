"""A `Reduce` as tasks and buffers. On CUDA they are those of `worker/nccl/reductions.py`."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.protocol.commands import GroupSpec, Reduce, reduced_meta
from amonarch.protocol.launches import PIECE_BYTES, is_widened, launches
from amonarch.protocol.metadata import Meta
from amonarch.simulator.model.work import Collective, OpWork, Pattern
from amonarch.simulator.recording.machine import Issued, Machine, Value

_PATTERNS = {
    (False, False): Pattern.ALL_REDUCE,
    (False, True): Pattern.REDUCE_SCATTER,
    (True, False): Pattern.ALL_GATHER,
    (True, True): Pattern.ALL_TO_ALL,
}


def reduce(machine: Machine, issued: Issued[Reduce]) -> None:
    command, trip = issued.command, _SimulatedTrip(machine, issued)
    metas, size = command.metas, trip.size
    by_nccl = size > 1 and metas and all(meta.device == "cuda" for meta in metas)
    for positions in launches(metas) if by_nccl else [range(len(metas))]:
        start, scratch = machine.record.task_count, 0
        for at in positions:
            copies, buffers = _staging(machine, command, at, trip.pattern) if by_nccl else ((), ())
            scratch += sum(buffers)
            for nbytes in copies:
                trip.copy(2 * nbytes, metas[at])
            if by_nccl and is_widened(metas[at].dtype, command.reduction, size):
                trip.add_widened(metas[at])
            else:
                trip.nbytes += metas[at].nbytes
        trip.launch()
        machine.scratch(scratch, start, issued.lane)
    for ref, meta in zip(command.results, metas, strict=False):
        made = reduced_meta(meta, size, command.reduction, command.scatter)
        machine.env[ref] = machine.new_value(made, issued.lane, trip.first)


class _SimulatedTrip:
    """`nbytes` is what this member gives to the next launch."""

    def __init__(self, machine: Machine, issued: Issued[Reduce]) -> None:
        self._machine, self._issued, command = machine, issued, issued.command
        self._name = f"reduce {command.reduction} over {', '.join(command.dims)}"
        self._groups = GroupSpec(command.layout, command.dims)
        self.pattern = _PATTERNS[command.reduction == "stack", command.scatter]
        self.size, self.first = command.layout.size(command.dims), machine.record.task_count
        self._rows = self.size if command.scatter else 1
        self.nbytes = 0
        #: The task that widened each piece of the next launch, its bytes, and what it is part of.
        self._pieces: list[tuple[int, int, Meta]] = []
        self._widened_bytes = 0

    def copy(self, traffic: int, meta: Meta) -> int:
        return self._add(OpWork(f"copy for {self._name}", nbytes=traffic, dtype=meta.dtype))

    def add_widened(self, meta: Meta) -> None:
        whole, most = 2 * meta.nbytes, PIECE_BYTES - PIECE_BYTES % (4 * self._rows)
        for done in range(0, whole, most):
            if self._widened_bytes >= PIECE_BYTES:
                self.launch()
            wide = min(most, whole - done)
            self._pieces.append((self.copy(wide + wide // 2, meta), wide, meta))
            self._widened_bytes += wide

    def launch(self) -> None:
        nbytes = self.nbytes + self._widened_bytes
        nbytes *= self.size if self.pattern is Pattern.ALL_GATHER else 1
        self._add(Collective(self._name, self._groups, self.pattern, nbytes))
        for _, wide, meta in self._pieces:
            self.copy((wide + wide // 2) // self._rows, meta)
        for task, wide, _ in self._pieces:
            total = wide // self._rows if self._rows > 1 else 0
            self._machine.scratch(wide + total, task, self._issued.lane)
        self.nbytes, self._pieces, self._widened_bytes = 0, [], 0

    def _add(self, work: OpWork | Collective) -> int:
        machine = self._machine
        return machine.task(self._issued, work, goes_on=machine.record.task_count > self.first)


def _staging(
    machine: Machine, command: Reduce, at: int, pattern: Pattern
) -> tuple[Sequence[int], Sequence[int]]:
    """The bytes of each copy and of each buffer that one tensor needs, beside NCCL's own work."""
    source, target = machine.get(command.reads[at], Value), None
    if not command.results:
        target = machine.get(command.reads[len(command.metas) + at], Value)
    if pattern is Pattern.ALL_REDUCE:  # in the result's memory, if that has no gaps
        nbytes = source.meta.nbytes
        if target is not None and not target.meta.is_dense:
            return (nbytes, nbytes), (nbytes,)
        is_same = target and (target.storage, target.meta) == (source.storage, source.meta)
        return () if is_same else (nbytes,), ()
    buffers = [each.meta.nbytes for each in (source, target) if each and not _is_flat(each.meta)]
    return buffers, buffers


def _is_flat(meta: Meta) -> bool:
    return meta.same_layout(Meta.contiguous(meta.shape, meta.dtype, meta.device).stride)
