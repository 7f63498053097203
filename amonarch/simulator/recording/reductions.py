"""A `Reduce` as tasks and buffers. On CUDA they are those of `worker/nccl/reductions.py`."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.protocol.commands import GroupSpec, Reduce, reduced_meta
from amonarch.protocol.launches import launches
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
    command, first = issued.command, machine.record.task_count
    metas, size = command.metas, command.layout.size(command.dims)
    pattern = _PATTERNS[command.reduction == "stack", command.scatter]
    name = f"reduce {command.reduction} over {', '.join(command.dims)}"
    groups = GroupSpec(command.layout, command.dims)
    by_nccl = size > 1 and metas and all(meta.device == "cuda" for meta in metas)

    def add(work: OpWork | Collective) -> int:
        return machine.task(issued, work, goes_on=machine.record.task_count > first)

    for positions in launches(metas) if by_nccl else [range(len(metas))]:
        start, scratch = machine.record.task_count, 0
        for at in positions if by_nccl else ():
            copies, buffers = _staging(machine, command, at, pattern)
            scratch += sum(buffers)
            for nbytes in copies:
                add(OpWork(f"copy for {name}", nbytes=2 * nbytes, dtype=metas[at].dtype))
        nbytes = sum(metas[at].nbytes for at in positions)
        nbytes *= size if pattern is Pattern.ALL_GATHER else 1
        add(Collective(name, groups, pattern, nbytes))
        machine.scratch(scratch, start, issued.lane)
    for ref, meta in zip(command.results, metas, strict=False):
        made = reduced_meta(meta, size, command.reduction, command.scatter)
        machine.env[ref] = machine.new_value(made, issued.lane, first)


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
