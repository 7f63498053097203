"""Leaves out the views that a program does not need, which are a sixth of a transformer's ops."""

from __future__ import annotations

from collections.abc import Mapping

import torch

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


def without_idle_views(program: Program, inputs: Mapping[int, object]) -> list[Instruction]:
    """Ops read an equal view that is there already, such as `w` for `w.t().t()`.

    No memory lives longer for it, since both views are of one storage.
    """
    # Other commands and the caller may tell two equal views apart.
    needed = {*program.spec.results, *(s for x in program.steps if x.op is None for s in x.reads)}
    firsts = {(s, Meta.of(v)): s for s, v in inputs.items() if isinstance(v, torch.Tensor)}
    starts: dict[int, int] = {}
    same: dict[int, int] = {}
    steps = []
    for step in program.steps:
        if (op := step.op) is not None:
            step = _reading(step, [same.get(slot, slot) for slot in step.reads])
            if _is_plain_view(step):
                (slot,), (source,) = step.results, step.reads
                starts[slot] = start = starts.get(source, source)
                same[slot] = firsts.setdefault((start, op.promised[0].meta), slot)
            elif not op.spec.unchecked:
                firsts |= {(s, o.meta): s for s, o in zip(step.results, op.promised, strict=True)}
        steps.append(step)
    kept = []
    for step in reversed(steps):
        if not _is_plain_view(step) or step.results[0] in needed:
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def _is_plain_view(step: Instruction) -> bool:
    return step.op is not None and step.op.spec.name in _PLAIN_VIEWS and len(step.results) == 1


def _reading(step: Instruction, reads: list[int]) -> Instruction:
    assert step.op is not None
    parts = unpack_op(step.command, step.op.spec)
    return step._replace(command=pack_op(*parts._replace(inputs=reads)), reads=reads)
