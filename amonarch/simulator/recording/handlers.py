"""What each command means for time and memory. For values, see `worker/handlers.py`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from amonarch.protocol import commands
from amonarch.protocol.commands import GroupSpec, Output
from amonarch.protocol.lending import Lending, LoanCommand, meet
from amonarch.protocol.metadata import Meta
from amonarch.simulator.model import work
from amonarch.simulator.model.work import FunctionWork, OpWork, Pattern
from amonarch.simulator.recording import reductions, replays
from amonarch.simulator.recording.counting import storage_bytes
from amonarch.simulator.recording.machine import CountedOp, Issued, Machine, Value


class Returned(NamedTuple):
    """What the function `name` returned, which only running it would tell."""

    name: str


class _Making(Protocol):
    @property
    def results(self) -> commands.Refs: ...


def _make(
    machine: Machine, issued: Issued[_Making], metas: Sequence[Meta | None], task: int
) -> None:
    for ref, meta in zip(issued.command.results, metas, strict=True):
        machine.env[ref] = None if meta is None else machine.new_value(meta, issued.lane, task)


def _note(machine: Machine, issued: Issued[object]) -> int:
    return machine.task(issued, work.Free(type(issued.command).__name__))


def _bookkeeping(machine: Machine, issued: Issued[_Making]) -> None:
    _make(machine, issued, [None] * len(issued.command.results), _note(machine, issued))


def _define(machine: Machine, issued: Issued[commands.Define]) -> None:
    (ref,), spec = issued.command.results, issued.command.spec
    if isinstance(spec, commands.OpSpec):
        machine.env[ref] = CountedOp(spec)
    elif isinstance(spec, commands.RecordingSpec):
        stream = machine.tables.lanes.items[issued.lane].stream
        machine.env[ref] = replays.RecordedPart(spec, stream)
    else:
        machine.env[ref] = spec


def _upload(machine: Machine, issued: Issued[commands.Upload]) -> None:
    meta = issued.command.meta
    task = machine.task(issued, OpWork("Upload", host_bytes=meta.nbytes, dtype=meta.dtype))
    _make(machine, issued, [meta], task)


def _coordinate(machine: Machine, issued: Issued[commands.Coordinate]) -> None:
    _make(machine, issued, [Meta((), (), torch.int64, "cpu")], _note(machine, issued))


def _restride(machine: Machine, issued: Issued[commands.Restride]) -> None:
    command, task = issued.command, _note(machine, issued)
    storage = machine.get(command.reads[0], Value).storage
    needed = storage_bytes(command.meta, command.offset)
    if needed > storage.nbytes:  # it moves to a larger block, and its aliases with it
        old = storage.allocation
        storage.allocation = machine.allocate(command.meta.device, needed, task).allocation
        storage.nbytes = needed
        if old is not None:
            machine.record.release(old, issued.lane, task + 1)
    machine.env[command.results[0]] = Value(command.meta, storage, issued.lane)


def _call(machine: Machine, issued: Issued[commands.Call]) -> None:
    command = issued.command
    spec = machine.get(command.reads[0], commands.FunctionSpec)
    given = [machine.env[ref] for ref in command.reads[1:]]
    function, scratch = FunctionWork(spec.name), 0
    collectives: Sequence[tuple[int, str, int]] = ()
    if isinstance(command.cost, commands.Rehearsal):
        ops = (machine.count(op[0], op[1:3], op[3]) for op in command.cost.ops)
        costly = tuple(op for op in ops if isinstance(op, OpWork))
        function = FunctionWork(spec.name, None if costly else 0.0, costly)
        _, scratch, collectives = command.cost
    elif command.cost is not None:
        function = FunctionWork(spec.name, command.cost)
    groups = [value for value in given if isinstance(value, GroupSpec)]
    for other in groups[1:]:
        machine.task(issued, work.Together(spec.name, other, FunctionWork("", 0.0)))
    called = work.Together(spec.name, groups[0], function) if groups else function
    task = machine.task(issued, called)
    if isinstance(command.returns, commands.Promise) and command.returns.slots:
        _keep_promise(machine, issued, command.returns.slots, given, task)
    else:
        machine.env[command.results[0]] = Returned(spec.name)
    for position, pattern, nbytes in collectives:
        among = machine.get(command.reads[1 + position], GroupSpec)
        name = f"{pattern} in {spec.name}"
        machine.task(issued, work.Collective(name, among, Pattern(pattern), nbytes))
    machine.scratch(scratch, task, issued.lane)


def _keep_promise(
    machine: Machine,
    issued: Issued[_Making],
    slots: Sequence[Output | None],
    given: list[object],
    task: int,
) -> None:
    storages = {at: value.storage for at, value in enumerate(given) if isinstance(value, Value)}
    for ref, slot in zip(issued.command.results, slots, strict=True):
        if slot is None or slot.storage is None:
            machine.env[ref] = slot and machine.new_value(slot.meta, issued.lane, task)
            continue
        if slot.storage not in storages:
            sharing = (other for other in slots if other and other.storage == slot.storage)
            nbytes = max(storage_bytes(other.meta, other.offset) for other in sharing)
            storages[slot.storage] = machine.allocate(slot.meta.device, nbytes, task)
        machine.env[ref] = Value(slot.meta, storages[slot.storage], issued.lane)


def _unbundle(machine: Machine, issued: Issued[commands.Unbundle]) -> None:
    _make(machine, issued, issued.command.metas, _note(machine, issued))


def _collect(machine: Machine, issued: Issued[commands.Collect]) -> None:
    _keep_promise(machine, issued, issued.command.promise.slots, [], _note(machine, issued))


def _send(machine: Machine, issued: Issued[commands.Send]) -> None:
    route, nbytes = issued.command.route, sum(meta.nbytes for meta in issued.command.metas)
    task = machine.task(issued, work.Sending("Send", route, nbytes))
    if machine.device == "cuda":  # NCCL sends from a copy
        copied = (meta.nbytes for meta in issued.command.metas if meta.device == "cuda")
        machine.scratch(sum(copied), task, issued.lane)
    machine.sends.setdefault(route, deque()).append(task)


def _receive(machine: Machine, issued: Issued[commands.Receive]) -> None:
    route, metas = issued.command.route, issued.command.metas
    receiving = work.Receiving("Receive", route, sum(meta.nbytes for meta in metas))
    _make(machine, issued, metas, machine.task(issued, receiving, machine.sends[route].popleft()))


def _advance(
    machine: Machine, issued: Issued[LoanCommand], end: int, offered: Sequence[object] = ()
) -> Sequence[object]:
    def wait(task: int) -> None:
        machine.task(issued, work.Waiting(type(issued.command).__name__), after=task)

    loan: Lending[object, int] = machine.get(end, Lending)
    return loan.run(issued.command, lambda: _note(machine, issued), wait, offered)


def _lend(machine: Machine, issued: Issued[commands.Lend]) -> None:
    (end,), owned = issued.command.results, [machine.env[ref] for ref in issued.command.reads]
    machine.env[end] = meet(machine.loans, end, Lending())
    tensors = [value for value in owned if isinstance(value, Value)]  # an OpaqueRef has no memory
    for value in tensors:
        value.storage.released = value.storage.released or {}
    if machine.device == "cuda":
        machine.kept[end] = [Value(v.meta, v.storage, issued.lane) for v in tensors]
    _advance(
        machine, issued, end, [Value(v.meta, v.storage, issued.lane) for v in tensors] or owned
    )


def _attach(machine: Machine, issued: Issued[commands.Attach]) -> None:
    machine.env[issued.command.results[0]] = meet(machine.loans, issued.command.loan, Lending())


def _first_use(machine: Machine, issued: Issued[commands.FirstUse]) -> None:
    offered = _advance(machine, issued, issued.command.reads[0])
    for ref, value in zip(issued.command.results, offered, strict=True):
        if isinstance(value, Value):
            value.lane = issued.lane
        machine.env[ref] = value


def _go_on(machine: Machine, issued: Issued[commands.Used | commands.Reclaim]) -> None:
    end = issued.command.reads[0]
    for unused in (*_advance(machine, issued, end), *machine.kept.pop(end, ())):
        if isinstance(unused, Value):
            machine.release(unused)


HANDLERS: dict[type, Callable[..., None]] = {
    commands.Define: _define,
    commands.Upload: _upload,
    commands.Coordinate: _coordinate,
    commands.Restride: _restride,
    commands.Fetch: _bookkeeping,
    commands.Call: _call,
    commands.Unbundle: _unbundle,
    commands.Reduce: reductions.reduce,
    commands.Send: _send,
    commands.Receive: _receive,
    commands.Lend: _lend,
    commands.Attach: _attach,
    commands.FirstUse: _first_use,
    commands.Used: _go_on,
    commands.Reclaim: _go_on,
    commands.OpenPipe: _bookkeeping,
    commands.PipeSend: _bookkeeping,
    commands.PipeClaim: _bookkeeping,
    commands.Collect: _collect,
    commands.ClosePipe: _bookkeeping,
    commands.NanProbe: _bookkeeping,
    commands.Extend: replays.extend,
    commands.Replay: lambda machine, issued: replays.replay(machine, issued, execute),
}


def execute(machine: Machine, issued: Issued[object]) -> None:
    """Runs one command that is not a delete, once all that it waits for has run."""
    if type(issued.command) is tuple:
        machine.run_op(issued.lane, issued.command, issued.origin)
    else:
        HANDLERS[type(issued.command)](machine, issued)
