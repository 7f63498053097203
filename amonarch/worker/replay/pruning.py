"""Leaves out what a program does not need: a sixth of a transformer's ops are idle views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch

from amonarch.protocol.commands import Reduce
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import pack_op, unpack_op
from amonarch.worker.replay.program import Instruction, Program

# Each gives one view that starts where its input does, and cannot fail.
_PLAIN_VIEWS = frozenset(
    f"aten.{name}"
    for name in (
        *("alias.default", "view.default", "_unsafe_view.default", "t.default", "transpose.int"),
        *("permute.default", "expand.default", "unsqueeze.default", "squeeze.dim"),
    )
)


def pruned(program: Program, inputs: Mapping[int, object]) -> list[Instruction]:
    return _reduced_in_place(_without_idle_views(program, inputs), program.spec.results)


def _without_idle_views(program: Program, inputs: Mapping[int, object]) -> list[Instruction]:
    """Ops read an equal view that is there already, such as `w` for `w.t().t()`.

    No memory lives longer for it, since both views are of one storage.
    """
    # Other commands and the caller may tell two equal views apart, so they keep their own.
    needed = {*program.spec.results}
    firsts = {(s, Meta.of(v)): s for s, v in inputs.items() if isinstance(v, torch.Tensor)}
    starts: dict[int, int] = {}
    same: dict[int, int] = {}
    steps = []
    for step in program.steps:
        if (op := step.op) is not None:
            step = _with_slots(step, [same.get(slot, slot) for slot in step.reads], step.results)
            if _is_plain_view(step):
                (slot,), (source,) = step.results, step.reads
                starts[slot] = start = starts.get(source, source)
                same[slot] = firsts.setdefault((start, op.promised[0].meta), slot)
            elif not op.spec.unchecked:
                firsts |= {(s, o.meta): s for s, o in zip(step.results, op.promised, strict=True)}
        elif isinstance(step.command, Reduce):  # it only asks whether a source is its own target
            targets = {*step.reads[len(step.command.metas) :]}
            reads = [slot if slot in targets else same.get(slot, slot) for slot in step.reads]
            step = _with_slots(step, reads, step.results)
        steps.append(step)
    kept = []
    for step in reversed(steps):
        if not _is_plain_view(step) or step.results[0] in needed:
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _reduced_in_place(steps: list[Instruction], results: Sequence[int]) -> list[Instruction]:
    """A collective's source takes the place of its empty target, if nothing else has a use for it.

    So a bucket of gradients is summed where backward left it, and needs no second copy.
    """
    uses = Counter([*results, *(slot for step in steps for slot in step.reads)])
    makers = {slot: step for step in steps if step.op for slot in step.results}
    untouched: dict[int, Meta] = {}
    renamed: dict[int, int] = {}
    for step in steps:
        for source, meta, target in _all_reduced(step):
            if untouched.pop(target, None) == meta and _is_spare(source, meta, makers, uses):
                renamed[source] = target
        for slot in step.reads:
            untouched.pop(slot, None)
        if step.op and step.op.spec.name == "aten.empty_like.default":
            untouched[step.results[0]] = step.op.promised[0].meta
    taken = {*renamed.values()}
    return [
        _renamed(step, renamed)
        for step in steps
        if not (step.results and step.results[0] in taken)  # which made the empty target
    ]


def _all_reduced(step: Instruction) -> Iterator[tuple[int, Meta, int]]:
    """Each source of an all-reduce that writes to targets, with its layout and its target."""
    command = step.command
    if isinstance(command, Reduce) and not command.scatter and command.reduction != "stack":
        yield from zip(step.reads, command.metas, step.reads[len(command.metas) :], strict=False)


def _is_spare(slot: int, meta: Meta, makers: Mapping[int, Instruction], uses: Counter[int]) -> bool:
    """Whether it is all of the memory that one of torch's ops made, and has a single use."""
    while uses[slot] == 1 and (maker := makers.get(slot)) and (op := maker.op):
        if not _is_plain_view(maker):
            made = op.promised[maker.results.index(slot)]
            is_new = made.storage is None and op.spec.source is None and not op.spec.unchecked
            return is_new and made.meta.extent == meta.extent
        (slot,) = maker.reads
    return False


def _is_plain_view(step: Instruction) -> bool:
    return step.op is not None and step.op.spec.name in _PLAIN_VIEWS and len(step.results) == 1


def _renamed(step: Instruction, names: Mapping[int, int]) -> Instruction:
    if names.keys().isdisjoint((*step.reads, *step.results)):
        return step
    reads, results = ([names.get(s, s) for s in slots] for slots in (step.reads, step.results))
    return _with_slots(step, reads, results)


def _with_slots(step: Instruction, reads: Sequence[int], results: Sequence[int]) -> Instruction:
    step = step._replace(reads=reads, results=results)
    if isinstance(step.command, Reduce):
        return step._replace(command=step.command._replace(reads=tuple(reads)))
    assert step.op is not None
    parts = unpack_op(step.command, step.op.spec)
    return step._replace(command=pack_op(*parts._replace(inputs=reads, results=results)))
