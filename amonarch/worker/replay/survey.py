"""What a CUDA graph needs to know of a program: what is constant, what aliases, what is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from amonarch.protocol.commands import Attach, Coordinate, FirstUse, Lend, Reduce, Restride, Upload
from amonarch.protocol.lending import LoanCommand
from amonarch.protocol.op_commands import OFFSET_OPS
from amonarch.protocol.slots import deaths
from amonarch.worker.replay.program import Instruction, Program


class NotCapturable(Exception):
    """Its text goes on from "because"."""


class GraphSurvey:
    """Of all the parts of a recording, one for each stream.

    Slots stand for their storages: `root` gives the slot that made or brought each one's.
    """

    def __init__(self, programs: Sequence[Program], inputs: Mapping[int, object]) -> None:
        self.steps = in_order(programs)
        self.results = {slot for program in programs for slot in program.spec.results}
        self.fixed = {slot: each for program in programs for slot, each in program.fixed.items()}
        named = [(*step.reads, *step.results) for _, step in self.steps]
        self.deaths = deaths(named, {*self.results, *self.fixed, *inputs})
        #: The part that makes each slot.
        self.maker = {slot: part for part, step in self.steps for slot in step.results}
        self.root = {slot: slot for slot in inputs}
        self.written: set[int] = set()
        #: Those that an op addresses by offset, so that a copy of a view would not do.
        self.addressed: set[int] = set()
        #: The numbers of the steps that read nothing but the recording's own values on the host.
        self.constant_steps: set[int] = set()
        self._dimensions_on_host: dict[int, int] = {}
        #: The inputs on the host, such as Adam's counts of steps, and what is made of them.
        self.counters = {
            s for s, each in inputs.items() if isinstance(each, torch.Tensor) and each.is_cpu
        }
        #: The numbers of the steps that work on those alone, which run beside the graph.
        self.counting_steps: set[int] = set()
        #: The slots that are lent, by either end of their loan.
        self._lent: dict[int, Sequence[int]] = {}
        for _, step in self.steps:
            self._add(step)
        if not self.results.isdisjoint(self._lent):
            raise NotCapturable("it makes a borrow that outlasts it")
        if not all(isinstance(each, torch.Tensor) for each in inputs.values()):
            raise NotCapturable("it is given or captures a value that is no tensor")
        is_constant = self._dimensions_on_host.keys().isdisjoint((*self.results, *self.written))
        if not (is_constant and self.counters.isdisjoint(self.results)):
            raise NotCapturable("it returns or writes a tensor on the host")

    def _add(self, step: Instruction) -> None:
        command, on_host = step.command, self._dimensions_on_host
        self.root.update((slot, slot) for slot in step.results)
        if step.op is not None:
            self._add_op(step)
        elif isinstance(command, Upload | Coordinate):
            self.constant_steps.add(step.number)
            if isinstance(command, Coordinate):
                on_host[step.results[0]] = 0
            elif command.meta.device == "cpu":
                on_host[step.results[0]] = len(command.meta.shape)
        elif isinstance(command, Reduce) and all(meta.device != "cpu" for meta in command.metas):
            self.written.update(self.root[slot] for slot in step.reads[len(command.metas) :])
        elif isinstance(command, Restride) and command.meta.device != "cpu":
            root = self.root[step.results[0]] = self.root[step.reads[0]]
            self.addressed.add(root)
        elif isinstance(command, Lend) and not any(map(self._is_on_host, step.reads)):
            self._lent[step.results[0]] = step.reads
        elif isinstance(command, Attach | LoanCommand) and not isinstance(command, Lend):
            self._add_use(step, command.loan if isinstance(command, Attach) else step.reads[0])
        else:
            raise NotCapturable(f"of the {type(command).__name__}{_at(step)}")

    def _is_on_host(self, slot: int) -> bool:
        return slot in self._dimensions_on_host or slot in self.counters

    def _add_use(self, step: Instruction, loan: int) -> None:
        if loan not in self._lent:
            raise NotCapturable(f"it uses a borrow that was made outside it{_at(step)}")
        if isinstance(step.command, Attach):
            self._lent[step.results[0]] = self._lent[loan]
        elif isinstance(step.command, FirstUse):
            roots = (self.root[slot] for slot in self._lent[loan])
            self.root.update(zip(step.results, roots, strict=False))

    def _add_op(self, step: Instruction) -> None:
        assert step.op is not None
        spec, on_host = step.op.spec, self._dimensions_on_host
        outputs = dict(zip(step.results, step.op.promised, strict=True))
        hosts = {s: len(out.meta.shape) for s, out in outputs.items() if out.meta.device == "cpu"}
        for slot, output in outputs.items():
            if output.storage is not None:
                self.root[slot] = self.root[step.reads[output.storage]]
        self.written.update(self.root[step.reads[position]] for position in spec.writes)
        if spec.name.startswith(OFFSET_OPS):
            self.addressed.update(self.root[slot] for slot in step.reads)
        is_steady = not (spec.random or step.varies or spec.writes or spec.source)
        if is_steady and (step.reads or hosts) and all(slot in on_host for slot in step.reads):
            self.constant_steps.add(step.number)
            on_host.update(hosts)
        elif spec.source is not None:
            raise NotCapturable(f"of the custom op {spec.name}{_at(step)}")
        elif not self.counters.isdisjoint(step.reads):
            if len(hosts) < len(outputs) or not all(map(self._is_on_host, step.reads)):
                raise NotCapturable(
                    f"{spec.name} mixes the host's tensors with the GPU's{_at(step)}"
                )
            self.counting_steps.add(step.number)
            self.counters.update(hosts)
        # A kernel takes a constant of no dimensions by value. Attention returns its seed on the
        # host beside its results, but not in a capture.
        elif any(on_host.get(slot) for slot in step.reads) or 0 < len(hosts) == len(outputs):
            raise NotCapturable(f"{spec.name} works on the host{_at(step)}")


def in_order(programs: Sequence[Program]) -> list[tuple[int, Instruction]]:
    """Each step with its part, in the order of issue, in which one thread can run them all."""
    steps = ((part, step) for part, program in enumerate(programs) for step in program.steps)
    return sorted(steps, key=lambda each: each[1].number)


def _at(step: Instruction) -> str:
    return f" at {step.origin[0]}:{step.origin[1]}" if step.origin else ""
