"""Recordings. Their commands become tasks once, and each replay appends a copy of those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from amonarch.protocol.commands import Call, Extend, Line, RecordingSpec, Replay, Upload
from amonarch.protocol.op_commands import op_definition, unpack_op
from amonarch.protocol.slots import deaths
from amonarch.simulator.model.record import Record, Tables
from amonarch.simulator.model.work import Free
from amonarch.simulator.recording.machine import Buffer, CountedOp, Issued, Machine, Value

T = TypeVar("T")
Execute = Callable[[Machine, Issued[object]], None]


@dataclass
class RecordedPart:
    """One stream's lines, and the definitions that they name. The first part has the `stencil`."""

    spec: RecordingSpec
    stream: str
    lines: list[Line] = field(default_factory=list)
    definitions: dict[int, object] = field(default_factory=dict)
    stencil: _Stencil | None = None


def extend(machine: Machine, issued: Issued[Extend]) -> None:
    part = machine.get(issued.command.reads[0], RecordedPart)
    part.lines += issued.command.lines
    for line in issued.command.lines:
        command = line.command
        if isinstance(command, Call) or type(command) is tuple:
            slot = command.reads[0] if isinstance(command, Call) else op_definition(command)
            part.definitions[slot] = machine.env[part.spec.outside[slot]]


def arrive(machine: Machine, issued: Issued[Replay]) -> bool:
    """Notes that a part has reached the front of its stream. True if all have."""
    spec = machine.get(issued.command.recording, RecordedPart).spec
    come = machine.replays.setdefault(issued.command.serial, {})
    come[spec.part] = issued
    return len(come) == spec.parts


def replay(machine: Machine, issued: Issued[Replay], execute: Execute) -> None:
    """The parts run as one, with the first of them."""
    serial = issued.command.serial
    come = machine.replays[serial]
    machine.parts_run[serial] = run = machine.parts_run[serial] + 1
    if run == len(come):
        del machine.replays[serial], machine.parts_run[serial]
    if run > 1:
        return
    calls = [come[number] for number in sorted(come)]
    parts = [machine.get(call.command.recording, RecordedPart) for call in calls]
    arguments: dict[int, int] = {}
    results: dict[int, int] = {}
    for call, part in zip(calls, parts, strict=True):
        machine.task(call, Free(f"replay {part.spec.name}"))
        arguments.update(zip(part.spec.arguments, call.command.arguments, strict=True))
        results.update(zip(call.command.results, part.spec.results, strict=True))

    def given(slot: int) -> int:
        return arguments[slot] if slot in arguments else parts[0].spec.outside[slot]

    if parts[0].stencil is None:
        parts[0].stencil = _Stencil(machine, parts, given, execute)
    parts[0].stencil.stamp(machine, results, given)


class _Stencil:
    """One replay's tasks and memory. Tensors from outside have storages that stand for any."""

    def __init__(
        self,
        outer: Machine,
        parts: Sequence[RecordedPart],
        given: Callable[[int], int],
        execute: Execute,
    ) -> None:
        self._record = Record(replayed=True)
        machine = Machine(outer.tables, self._record, outer.device)
        self._env = env = machine.env
        self._stand_ins: dict[Buffer, int] = {}
        for part in parts:
            env.update(part.definitions)
        steps = list(_steps(outer.tables, parts))
        named = [_slots_of(machine, step.command) for step in steps]
        outside = {*parts[0].spec.outside, *(s for part in parts for s in part.spec.arguments)}
        for slot in outside.intersection(itertools.chain(*named)) - env.keys():
            env[slot] = value = outer.env[given(slot)]
            if isinstance(value, Value):
                self._stand_ins[block := Buffer(value.storage.nbytes, None)] = slot
                env[slot] = Value(value.meta, block, value.lane)
        kept = outside.union(*(part.spec.results for part in parts))
        for step, dying in zip(steps, deaths(named, kept), strict=True):
            execute(machine, step)
            for slot in dying:
                machine.delete(slot)

    def stamp(self, machine: Machine, results: dict[int, int], given: Callable[[int], int]) -> None:
        first = machine.record.allocation_count
        machine.record.append(self._record)
        made: dict[Buffer, Buffer] = {}
        for ref, slot in results.items():
            value = self._env.get(slot)
            if not isinstance(value, Value):
                machine.env[ref] = None
                continue
            inner = value.storage
            if inner in self._stand_ins:
                storage = machine.get(given(self._stand_ins[inner]), Value).storage
            else:
                allocation = None if inner.allocation is None else first + inner.allocation
                storage = made.setdefault(inner, Buffer(inner.nbytes, allocation))
            machine.env[ref] = Value(value.meta, storage, value.lane)


def _steps(tables: Tables, parts: Sequence[RecordedPart]) -> Iterator[Issued[object]]:
    lines = [(line, part.spec.part) for part in parts for line in part.lines]
    lanes: dict[tuple[int, int], int] = {}
    lines.sort(key=lambda pair: pair[0].step)
    for same in one_by_one(lines, lambda pair: pair[0].command):
        line, number = same[0]
        key = (id(line.ranks), number)
        if len(same) > 1:
            lane = tables.lane((r for each, _ in same for r in each.ranks), parts[number].stream)
        elif (lane := lanes.get(key, -1)) < 0:
            lane = lanes[key] = tables.lane(line.ranks, parts[number].stream)
        yield Issued(lane, line.command, tables.origins.number(line.origin))


def one_by_one(items: Iterable[T], command_of: Callable[[T], object]) -> Iterator[list[T]]:
    """Each item alone, but the chunks of a split upload together: their ranks do the same work."""

    def key(item: T) -> object:
        command = command_of(item)
        return command.results if type(command) is Upload else object()

    return (list(same) for _, same in itertools.groupby(items, key))


def _slots_of(machine: Machine, command: object) -> Sequence[int]:
    if type(command) is tuple:
        parts = unpack_op(command, machine.get(op_definition(command), CountedOp).spec)
        return (*parts.results, *parts.inputs)
    return (*getattr(command, "reads", ()), *getattr(command, "results", ()))
