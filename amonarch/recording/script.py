"""A recording's commands in a form that any call can run, and that two recordings compare in.

Refs become slots, numbered as they first appear. Seeds and traced floats become parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, cast

import torch

from amonarch.controller.outbox import Entry, Lane
from amonarch.controller.sites import Site, describe, origin_of
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.protocol.commands import (
    AnyCommand,
    Attach,
    Call,
    Fetch,
    Line,
    OpSpec,
    Parameter,
    Restride,
    Seed,
    Upload,
    Variation,
)
from amonarch.protocol.op_commands import (
    OFFSET_OPS,
    OpCommand,
    OpParts,
    op_definition,
    pack_op,
    unpack_op,
)
from amonarch.protocol.replies import Origin
from amonarch.recording.hyperparameters import Formula
from amonarch.recording.recorder import Recorder
from amonarch.shipping.comparing import same
from amonarch.torch_compat.task_modes import local


class Script:
    """`outside` gives the ref behind each slot that is neither an argument nor made inside."""

    def __init__(self, recorder: Recorder) -> None:
        self._kept = recorder.kept
        self._slots: dict[int, int] = {}
        self.formal_slots = [self.slot(ref.id) for ref in recorder.formal_refs]
        formals = {ref.id for ref in recorder.formal_refs}
        held = [e for e in recorder.entries if type(e.command) not in (int, Fetch)]
        seeds = {seed[0] for entry in held if (seed := self._seed_of(entry.command))}
        self.draws, self.seed_positions = recorder.seeds.finish(recorder.name, seeds)
        self._traced = recorder.optimizers.trace.formulas
        self._first_formula = sum(draws.number for draws in self.draws)
        self._formula_positions: dict[float, int] = {}
        self.formulas: list[Formula] = []
        self.entries = [entry._replace(command=self._general(entry.command)) for entry in held]
        self.outside: dict[int, Ref] = {
            self._slots[ref.id]: ref
            for ref in recorder.kept.values()
            if ref.id in self._slots and ref.id not in formals
        }

    def slot(self, ref: int) -> int:
        return self._slots.setdefault(ref, len(self._slots))

    def _parts_of(self, command: OpCommand) -> OpParts:
        return unpack_op(command, self._kept[op_definition(command)].signature)

    def _seed_of(self, command: AnyCommand) -> Seed | None:
        if type(command) is tuple:
            return self._parts_of(command).seed
        return command.seed if isinstance(command, Call) else None

    def _general_seed(self, seed: Seed) -> tuple[Any, tuple[Variation, ...]]:
        if seed[0] in self._traced:
            return self._parameter_for(seed[0]), seed[1]
        position = self.seed_positions.get(seed[0])
        return seed if position is None else (Parameter(position), seed[1])

    def _general_scalar(self, value: object) -> object:
        is_traced = type(value) is float and value in self._traced
        return self._parameter_for(cast(float, value)) if is_traced else value

    def _parameter_for(self, value: float) -> Parameter:
        if value not in self._formula_positions:
            self._formula_positions[value] = self._first_formula + len(self.formulas)
            self.formulas.append(self._traced[value])
        return Parameter(self._formula_positions[value])

    def _general(self, command: Any) -> AnyCommand:
        if type(command) is tuple:
            definition, made, inputs, scalars, seed = self._parts_of(command)
            return pack_op(
                self.slot(definition),
                [*map(self.slot, made)],
                [*map(self.slot, inputs)],
                [*map(self._general_scalar, scalars)],
                seed and self._general_seed(seed),
            )
        reads, results = (tuple(map(self.slot, refs)) for refs in (command.reads, command.results))
        command = command._replace(reads=reads, results=results)
        if isinstance(command, Attach):
            return command._replace(loan=self.slot(command.loan))
        if isinstance(command, Call):
            return command._replace(seed=self._general_seed(command.seed))
        return command

    def uses_absolute_offsets(self) -> bool:
        return any(isinstance(entry.command, Restride) for entry in self.entries) or any(
            isinstance(ref.signature, OpSpec) and ref.signature.name.startswith(OFFSET_OPS)
            for ref in self.outside.values()
        )

    def lines(self, stream: str) -> list[Line]:
        origins: dict[tuple[int, int], Origin] = {}

        def origin(site: Site) -> Origin:
            key = (id(site[0]), site[1])
            return origins.get(key) or origins.setdefault(key, origin_of(site))

        return [
            Line(step, entry.lane.ranks, entry.command, origin(entry.site))
            for step, entry in enumerate(self.entries)
            if entry.lane.stream == stream
        ]

    def lanes(self) -> list[Lane]:
        return list(dict.fromkeys(entry.lane for entry in self.entries))

    def divergence(self, other: Script) -> str | None:
        """Where `other` first differs from this script, with both source lines."""
        for step, pair in enumerate(itertools.zip_longest(self.entries, other.entries)):
            if None in pair or not _equal(*pair, self.outside, other.outside):
                first, second = (
                    f"{_name_of(entry, script.outside)} at:\n{describe(entry.site)}"
                    if entry
                    else "nothing more"
                    for entry, script in zip(pair, (self, other), strict=True)
                )
                return f"at command {step}.\nThe first has {first}\nThe second has {second}"
        return None


def _name_of(entry: Entry, outside: Mapping[int, Ref]) -> str:
    command = entry.command
    if isinstance(command, Call):
        return str(outside[command.reads[0]].signature.name)
    if type(command) is tuple:
        return str(outside[op_definition(command)].signature.name)
    return type(command).__name__


def _equal(a: Entry, b: Entry, ours: Mapping[int, Ref], theirs: Mapping[int, Ref]) -> bool:
    first: Any = a.command
    second: Any = b.command
    if a.lane is not b.lane or type(first) is not type(second):
        return False
    if isinstance(first, Upload):
        with local():
            data = [c.data.tensor.contiguous().view(-1).view(torch.uint8) for c in (first, second)]
            return first._replace(data=None) == second._replace(data=None) and torch.equal(*data)
    if type(first) is tuple:  # counters share a parameter only once they are known to be equal
        first, second = (
            tuple(Parameter(0) if isinstance(field, Parameter) else field for field in command)
            for command in (first, second)
        )
    if first != second and not same(first, second):
        return False
    if type(first) is tuple:
        definition = op_definition(first)
        reads = (definition, *unpack_op(first, ours[definition].signature).inputs)
    else:
        reads = first.reads
    return all(_same_ref(ours.get(slot), theirs.get(slot)) for slot in reads)


def _same_ref(a: Ref | None, b: Ref | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    # A definition may have left its cache and been made again.
    return not isinstance(a.signature, Signature) and bool(a.signature == b.signature)
