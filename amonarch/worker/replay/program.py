"""One stream's share of a recording on one rank: its steps, and when each value can go."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from amonarch.protocol.commands import Call, Command, Line, Parameter, RecordingSpec, Replay
from amonarch.protocol.op_commands import OpCommand, op_definition, unpack_op
from amonarch.protocol.replies import Origin
from amonarch.protocol.slots import deaths
from amonarch.worker.ops import Op


class Instruction(NamedTuple):
    """`op` is set if the command is an op. It `varies` if it takes a replay's parameters."""

    number: int
    command: Command | OpCommand
    origin: Origin
    op: Op | None
    reads: Sequence[int]
    results: Sequence[int]
    varies: bool

    def bound(self, parameters: Sequence[object]) -> Command | OpCommand:
        """The command, with this replay's seeds and scalars."""
        command = self.command
        if not self.varies:
            return command
        fields = [bind(value, parameters) for value in command]
        return Call._make(fields) if isinstance(command, Call) else tuple(fields)


def bind(value: object, parameters: Sequence[object]) -> object:
    if isinstance(value, Parameter):
        return parameters[value.position]
    if type(value) is tuple and value and isinstance(value[0], Parameter):
        return parameters[value[0].position], value[1]
    return value


def is_parameter(value: object) -> bool:
    """A scalar, or a seed with its variations."""
    return isinstance(value[0] if type(value) is tuple else value, Parameter)


class Program:
    """`fixed` has the definitions, which it keeps. `captures` maps other slots to their refs."""

    def __init__(self, spec: RecordingSpec) -> None:
        self.spec = spec
        self.steps: list[Instruction] = []
        self.fixed: dict[int, object] = {}
        self.captures: dict[int, int] = {}
        self.arguments: dict[int, int] = {}
        self.replays = self.era = 0
        #: The generated function, the CUDA graph, and the steps that have an integer input.
        self.generated: Any = None
        self.graphs: Any = None
        self.integer_steps: set[int] = set()
        #: The steps that combine a `float32` tensor on the host with a number.
        self.float_steps: set[int] = set()
        self.is_pruned = False
        self._positions = {slot: at for at, slot in enumerate(spec.arguments)}

    def extend(self, lines: Sequence[Line], rank: int, env: dict[int, Any]) -> None:
        outside = self.spec.outside
        for number, ranks, command, origin in lines:
            if rank not in ranks:
                continue
            op: Op | None = None
            if isinstance(command, Call):
                self.fixed[command.reads[0]] = env[outside[command.reads[0]]]
            if type(command) is tuple:
                definition = op_definition(command)
                op = self.fixed[definition] = env[outside[definition]]
                assert op is not None
                _, results, reads, scalars, seed = unpack_op(command, op.spec)
            else:
                assert isinstance(command, Command) and not isinstance(command, Replay)
                results, reads = command.results, command.reads
                scalars, seed = (), command.seed if isinstance(command, Call) else None
            for slot in reads:
                if slot in self._positions:
                    self.arguments[slot] = self._positions[slot]
                elif slot in outside and slot not in self.fixed:
                    self.captures[slot] = outside[slot]
            varies = any(map(is_parameter, (*scalars, seed)))
            self.steps.append(Instruction(number, command, origin, op, reads, results, varies))

    @functools.cached_property
    def deaths(self) -> list[list[int]]:
        kept = {*self.spec.results, *self.fixed, *self.captures, *self.arguments}
        return deaths([(*step.reads, *step.results) for step in self.steps], kept)
