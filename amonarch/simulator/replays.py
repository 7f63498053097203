"""Recordings. Their commands become tasks once, and each replay appends a copy of those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from amonarch.protocol.commands import Call, Line, RecordingSpec, Replay, Upload
from amonarch.simulator.machine import Issued, Machine, Op, Storage, Value
from amonarch.simulator.record import Record, Tables
from amonarch.simulator.work import Free

Execute = Callable[[Machine, Issued], None]


class Part:
    """One stream's lines, and the definitions that they name. The first part has the `template`."""

    def __init__(self, spec: RecordingSpec, stream: str) -> None:
        self.spec = spec
        self.stream = stream
        self.lines: list[Line] = []
        self.definitions: dict[int, Any] = {}
        self.template: _Template | None = None


class _Meeting:
    """The parts of one replay, by their number. They run as one, when all have come."""

    def __init__(self) -> None:
        self.parts: dict[int, Issued] = {}
        self.passed = 0


def extend(machine: Machine, issued: Issued) -> None:
    part: Part = machine.env[issued.command.reads[0]]
    part.lines += issued.command.lines
    for line in issued.command.lines:
        command = line.command
        if type(command) in (tuple, Call):
            slot = command[0] if type(command) is tuple else command.reads[0]
            part.definitions[slot] = machine.env[part.spec.outside[slot]]


def arrive(machine: Machine, issued: Issued) -> bool:
    """Notes that a part has reached the front of its stream. True if all have."""
    command: Replay = issued.command
    spec = machine.env[command.recording].spec
    meeting = machine.replays.setdefault(command.serial, _Meeting())
    meeting.parts[spec.part] = issued
    return bool(len(meeting.parts) == spec.parts)


def replay(machine: Machine, issued: Issued, execute: Execute) -> None:
    meeting: _Meeting = machine.replays[issued.command.serial]
    meeting.passed += 1
    if meeting.passed == len(meeting.parts):
        del machine.replays[issued.command.serial]
    if meeting.passed > 1:
        return
    calls = [meeting.parts[number] for number in sorted(meeting.parts)]
    parts: list[Part] = [machine.env[call.command.recording] for call in calls]
    arguments: dict[int, int] = {}
    results: dict[int, int] = {}
    for call, part in zip(calls, parts, strict=True):
        machine.task(call, Free(f"replay {part.spec.name}"))
        arguments.update(zip(part.spec.arguments, call.command.arguments, strict=True))
        results.update(zip(call.command.results, part.spec.results, strict=True))

    def given(slot: int) -> Any:
        return machine.env[arguments[slot] if slot in arguments else parts[0].spec.outside[slot]]

    if parts[0].template is None:
        parts[0].template = _Template(machine, parts, given, execute)
    parts[0].template.stamp(machine, results, given)


class _Template:
    """One replay's tasks and memory. Tensors from outside have storages that stand for any."""

    def __init__(
        self, outer: Machine, parts: Sequence[Part], given: Callable[[int], Any], execute: Execute
    ) -> None:
        self._record = Record(replayed=True)
        machine = Machine(outer.tables, self._record, outer.device)
        self._env = env = machine.env
        self._stand_ins: dict[Storage, int] = {}
        for part in parts:
            env.update(part.definitions)
        steps = list(_steps(outer.tables, parts))
        named = [_slots_of(env, step.command) for step in steps]
        last = {slot: at for at, slots in enumerate(named) for slot in slots}
        outside = {*parts[0].spec.outside, *(s for part in parts for s in part.spec.arguments)}
        for slot in (outside & last.keys()) - env.keys():
            env[slot] = value = given(slot)
            if isinstance(value, Value):
                env[slot] = Value(value.meta, Storage(value.storage.nbytes, None), value.lane)
                self._stand_ins[env[slot].storage] = slot
        kept = outside.union(*(part.spec.results for part in parts))
        for at, step in enumerate(steps):
            execute(machine, step)
            for slot in named[at]:
                if last[slot] == at and slot not in kept:
                    machine.delete(slot)

    def stamp(self, machine: Machine, results: dict[int, int], given: Callable[[int], Any]) -> None:
        first = machine.record.allocation_count
        machine.record.append(self._record)
        made: dict[Storage, Storage] = {}
        for ref, slot in results.items():
            value = self._env.get(slot)
            if not isinstance(value, Value):
                machine.env[ref] = None
                continue
            inner = value.storage
            if inner in self._stand_ins:
                storage = given(self._stand_ins[inner]).storage
            else:
                allocation = None if inner.allocation is None else first + inner.allocation
                storage = made.setdefault(inner, Storage(inner.nbytes, allocation))
            machine.env[ref] = Value(value.meta, storage, value.lane)


def _steps(tables: Tables, parts: Sequence[Part]) -> Iterator[Issued]:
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


def one_by_one(items: Iterable[Any], command_of: Callable[[Any], Any]) -> Iterator[list[Any]]:
    """Each item alone, but the chunks of a split upload together: their ranks do the same work."""

    def key(item: Any) -> Any:
        command = command_of(item)
        return command.results if type(command) is Upload else object()

    return (list(same) for _, same in itertools.groupby(items, key))


def _slots_of(env: dict[int, Any], command: Any) -> Sequence[int]:
    if type(command) is tuple:
        op: Op = env[command[0]]
        return command[1 : 1 + len(op.outputs) + op.spec.inputs]
    return (*command.reads, *command.results)
