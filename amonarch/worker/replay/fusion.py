"""Runs of pure ops, handed to `torch.compile`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amonarch.protocol.commands import fill_arguments, flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import op_definition, unpack_op
from amonarch.shipping.op_names import find_op
from amonarch.torch_compat.compiler import compile_graph
from amonarch.torch_compat.dispatcher import usual_dispatch_keys
from amonarch.torch_compat.settings import DEFAULT_DTYPE, NO_SETTINGS, Settings
from amonarch.worker.ops import copy_as, relayout
from amonarch.worker.replay.program import Instruction, Program
from amonarch.worker.settings import under

Kernel = Callable[..., Sequence[torch.Tensor]]

_SHORTEST_RUN = 2
_LONGEST_RUN = 1000
_UNFUSED = ("aten.as_strided", "aten.view.dtype", "aten.empty", "aten.new_empty")


def fused_runs(program: Program) -> dict[int, FusedRun]:
    """By the index of each one's first step."""
    runs: dict[int, FusedRun] = {}
    start, own, settings = 0, set[int](), NO_SETTINGS
    for index in range(len(program.steps) + 1 if program.spec.backend == "inductor" else 0):
        step = program.steps[index] if index < len(program.steps) else None
        pure = step is not None and index not in program.integer_steps and _is_pure(step, own)
        joined = settings.joined(step.op.spec.settings) if pure and step and step.op else None
        if joined is None or index - start >= _LONGEST_RUN:
            if sum(map(_computes, program.steps[start:index])) >= _SHORTEST_RUN:
                runs[start] = FusedRun(program, start, index, settings)
            start, own, settings = index + 1, set(), NO_SETTINGS
        elif step is not None and step.op is not None:
            settings = joined
            for slot, output in zip(step.results, step.op.promised, strict=True):
                if output.storage is None or step.reads[output.storage] in own:
                    own.add(slot)
    return runs


def _is_pure(step: Instruction, own: set[int]) -> bool:
    """`own` has the slots whose storage the run made.

    Steps with integer inputs stay out as well: a bad index in a fused kernel aborts the process.
    """
    if step.op is None or step.varies:
        return False
    spec = step.op.spec
    return (
        spec.name.startswith("aten.")
        and not spec.name.startswith(_UNFUSED)
        and not (spec.random or spec.unchecked or DEFAULT_DTYPE in spec.settings.values)
        and all(step.reads[position] in own for position in spec.writes)
        and bool(step.results or spec.writes)
        and not any(output.meta.dtype.is_complex for output in step.op.promised)
    )


def _computes(step: Instruction) -> bool:
    assert step.op is not None
    return bool(step.op.spec.writes) or any(out.storage is None for out in step.op.promised)


class FusedRun:
    """Steps `start` to `end` as one call, from the slots in `reads` to those in `results`.

    The backend makes only whole new tensors. Views of them are taken afterwards, by the recorded
    ops, so aliasing and strides are what the controller was promised.
    """

    def __init__(self, program: Program, start: int, end: int, settings: Settings) -> None:
        self.end = end
        self._call = under(settings, self._compute)
        self._steps = steps = program.steps[start:end]
        made = {slot: None for step in steps for slot in step.results}
        dead = {slot for index in range(start, end) for slot in program.deaths[index]}
        self.reads = list({s: None for step in steps for s in step.reads if s not in made})
        self.results = [slot for slot in made if slot not in dead]
        needed = set(self.results)
        self._views: list[Instruction] = []
        self._bases: dict[int, Meta] = {}
        for step in reversed(steps):
            assert step.op is not None
            wanted = [p for p in zip(step.results, step.op.promised, strict=True) if p[0] in needed]
            if any(output.storage is not None for _, output in wanted):
                self._views.insert(0, step)
                needed.update(step.reads)
            else:
                self._bases |= {slot: output.meta for slot, output in wanted}
        self._compiled: Kernel | None = None

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self._call(*inputs)

    def _compute(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if self._compiled is None:
            with usual_dispatch_keys():
                self._compiled = self._compile(inputs)
        values: dict[int, Any] = dict(zip(self.reads, inputs, strict=True))
        taken = {tensor.data_ptr() for tensor in inputs}
        for (slot, meta), tensor in zip(self._bases.items(), self._compiled(*inputs), strict=True):
            alone = tensor.data_ptr() not in taken and not tensor.storage_offset()
            values[slot] = relayout(tensor, meta) if alone else copy_as(tensor, meta)
            taken.add(tensor.data_ptr())
        for step in self._views:
            assert step.op is not None
            values[op_definition(step.command)] = step.op
            step.op.run(values, step.command)
        return [values[slot] for slot in self.results]

    def _compile(self, inputs: Sequence[torch.Tensor]) -> Kernel:
        try:
            return compile_graph(self._plain, inputs)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            print(
                f"amonarch: {len(self._steps)} ops run without the backend. {cause}",
                file=sys.stderr,
            )
            return self._plain

    def _plain(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values = dict(zip(self.reads, inputs, strict=True))
        for step in self._steps:
            assert step.op is not None
            spec, scalars = step.op.spec, unpack_op(step.command, step.op.spec).scalars
            reads = [values[slot] for slot in step.reads]
            args, kwargs = fill_arguments((spec.args, spec.kwargs), reads, scalars)
            returned = flatten_returns(find_op(spec.name)(*args, **kwargs))
            promised = [(t, out) for t, out in zip(returned, spec.outputs, strict=False) if out]
            for slot, (tensor, output) in zip(step.results, promised, strict=True):
                values[slot] = (
                    tensor if output.storage is not None else relayout(tensor, output.meta)
                )
        return [values[slot] for slot in self._bases]
