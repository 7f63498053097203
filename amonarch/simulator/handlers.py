"""What each command means for time and memory. For values, see `worker/handlers.py`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from amonarch.protocol import commands
from amonarch.protocol.commands import (
    GroupSpec,
    OpSpec,
    Output,
    Promise,
    RecordingSpec,
    Rehearsal,
    reduced_meta,
)
from amonarch.protocol.metadata import Meta
from amonarch.simulator import replays
from amonarch.simulator.machine import Issued, Loan, Machine, Op, Storage, Value, storage_bytes
from amonarch.simulator.work import (
    Collective,
    Free,
    Function,
    Groups,
    OpWork,
    Path,
    Pattern,
    Receiving,
    Sending,
    Together,
    Waiting,
)

_PATTERNS = {
    (False, False): Pattern.ALL_REDUCE,
    (False, True): Pattern.REDUCE_SCATTER,
    (True, False): Pattern.ALL_GATHER,
    (True, True): Pattern.ALL_TO_ALL,
}


class Returned(NamedTuple):
    """What the function `name` returned, which only running it would tell."""

    name: str


def _make(machine: Machine, issued: Issued, metas: Sequence[Meta | None], task: int) -> None:
    for ref, meta in zip(issued.command.results, metas, strict=True):
        machine.env[ref] = None if meta is None else machine.new_value(meta, issued.lane, task)


def _note(machine: Machine, issued: Issued) -> int:
    return machine.task(issued, Free(type(issued.command).__name__))


def _bookkeeping(machine: Machine, issued: Issued) -> None:
    _make(machine, issued, [None] * len(issued.command.results), _note(machine, issued))


def _define(machine: Machine, issued: Issued) -> None:
    (ref,), spec = issued.command.results, issued.command.spec
    if isinstance(spec, OpSpec):
        machine.env[ref] = Op(spec)
    elif isinstance(spec, RecordingSpec):
        machine.env[ref] = replays.Part(spec, machine.tables.lanes.items[issued.lane].stream)
    else:
        machine.env[ref] = spec


def _upload(machine: Machine, issued: Issued) -> None:
    meta = issued.command.meta
    task = machine.task(issued, OpWork("Upload", host_bytes=meta.nbytes, dtype=meta.dtype))
    _make(machine, issued, [meta], task)


def _coordinate(machine: Machine, issued: Issued) -> None:
    _make(machine, issued, [Meta((), (), torch.int64, "cpu")], _note(machine, issued))


def _restride(machine: Machine, issued: Issued) -> None:
    command, task = issued.command, _note(machine, issued)
    storage: Storage = machine.env[command.reads[0]].storage
    needed = storage_bytes(command.meta, command.offset)
    if needed > storage.nbytes:  # it moves to a larger block, and its aliases with it
        old = storage.allocation
        storage.allocation = machine.allocate(command.meta.device, needed, task).allocation
        storage.nbytes = needed
        if old is not None:
            machine.record.release(old, issued.lane, task + 1)
    machine.env[command.results[0]] = Value(command.meta, storage, issued.lane)


def _call(machine: Machine, issued: Issued) -> None:
    command = issued.command
    spec, *given = (machine.env[ref] for ref in command.reads)
    function, scratch = Function(spec.name), 0
    collectives: Sequence[tuple[int, str, int]] = ()
    if isinstance(command.cost, Rehearsal):
        ops = (machine.count(*op) for op in command.cost.ops)
        costly = tuple(op for op in ops if isinstance(op, OpWork))
        function = Function(spec.name, None if costly else 0.0, costly)
        _, scratch, collectives = command.cost
    elif command.cost is not None:
        function = Function(spec.name, command.cost)
    groups = [Groups(*value) for value in given if isinstance(value, GroupSpec)]
    for other in groups[1:]:
        machine.task(issued, Together(spec.name, other, Function("", 0.0)))
    task = machine.task(issued, Together(spec.name, groups[0], function) if groups else function)
    if isinstance(command.returns, Promise) and command.returns.slots:
        _keep_promise(machine, issued, command.returns.slots, given, task)
    else:
        machine.env[command.results[0]] = Returned(spec.name)
    for position, pattern, nbytes in collectives:
        name, among = f"{pattern} in {spec.name}", Groups(*given[position])
        machine.task(issued, Collective(name, among, Pattern(pattern), nbytes))
    if scratch:
        record = machine.record
        record.release(record.allocate(scratch, task), issued.lane, record.task_count)


def _keep_promise(
    machine: Machine, issued: Issued, slots: Sequence[Output | None], given: list[Any], task: int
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


def _unbundle(machine: Machine, issued: Issued) -> None:
    _make(machine, issued, issued.command.metas, _note(machine, issued))


def _collect(machine: Machine, issued: Issued) -> None:
    _keep_promise(machine, issued, issued.command.promise.slots, [], _note(machine, issued))


def _reduce(machine: Machine, issued: Issued) -> None:
    command = issued.command
    size = command.layout.size(command.dims)
    pattern = _PATTERNS[command.reduction == "stack", command.scatter]
    nbytes = sum(meta.nbytes for meta in command.metas)
    nbytes *= size if pattern is Pattern.ALL_GATHER else 1
    name = f"reduce {command.reduction} over {', '.join(command.dims)}"
    work = Collective(name, Groups(command.layout, command.dims), pattern, nbytes)
    inputs = command.metas if command.results else ()
    made = [reduced_meta(meta, size, command.reduction, command.scatter) for meta in inputs]
    _make(machine, issued, made, machine.task(issued, work))


def _transfer(command: Any) -> tuple[Path, int]:
    return Path(command.route.source, command.route.target), sum(m.nbytes for m in command.metas)


def _send(machine: Machine, issued: Issued) -> None:
    task = machine.task(issued, Sending("Send", *_transfer(issued.command)))
    machine.sends.setdefault(issued.command.route, deque()).append(task)


def _receive(machine: Machine, issued: Issued) -> None:
    command = issued.command
    send = machine.sends[command.route].popleft()
    task = machine.task(issued, Receiving("Receive", *_transfer(command)), after=send)
    _make(machine, issued, command.metas, task)


def _meet(machine: Machine, offer: int) -> Loan:
    if offer in machine.loans:
        return machine.loans.pop(offer)
    return machine.loans.setdefault(offer, Loan())


def _lend(machine: Machine, issued: Issued) -> None:
    (ref,) = issued.command.results
    loan = machine.env[ref] = _meet(machine, ref)
    loan.offer = _note(machine, issued)
    for value in (machine.env[ref] for ref in issued.command.reads):
        value.storage.released = value.storage.released or {}
        loan.offered.append(Value(value.meta, value.storage, issued.lane))


def _attach(machine: Machine, issued: Issued) -> None:
    machine.env[issued.command.results[0]] = _meet(machine, issued.command.loan)


def _first_use(machine: Machine, issued: Issued) -> None:
    loan: Loan = machine.env[issued.command.reads[0]]
    machine.task(issued, Waiting("FirstUse"), after=loan.offer)
    for ref, value in zip(issued.command.results, loan.offered, strict=False):
        value.lane = issued.lane
        machine.env[ref] = value
    del loan.offered[: len(issued.command.results)]


def _used(machine: Machine, issued: Issued) -> None:
    loan: Loan = machine.env[issued.command.reads[0]]
    loan.uses += 1
    loan.last_use = _note(machine, issued)


def _reclaim(machine: Machine, issued: Issued) -> None:
    loan: Loan = machine.env[issued.command.reads[0]]
    if issued.command.uses:
        machine.task(issued, Waiting("Reclaim"), after=loan.last_use)
    machine.withdraw(loan)


def _replay(machine: Machine, issued: Issued) -> None:
    replays.replay(machine, issued, execute)


HANDLERS: dict[type, Callable[[Machine, Issued], None]] = {
    commands.Define: _define,
    commands.Upload: _upload,
    commands.Coordinate: _coordinate,
    commands.Restride: _restride,
    commands.Fetch: _bookkeeping,
    commands.Call: _call,
    commands.Unbundle: _unbundle,
    commands.Reduce: _reduce,
    commands.Send: _send,
    commands.Receive: _receive,
    commands.Lend: _lend,
    commands.Attach: _attach,
    commands.FirstUse: _first_use,
    commands.Used: _used,
    commands.Reclaim: _reclaim,
    commands.OpenPipe: _bookkeeping,
    commands.PipeSend: _bookkeeping,
    commands.PipeClaim: _bookkeeping,
    commands.Collect: _collect,
    commands.ClosePipe: _bookkeeping,
    commands.Extend: replays.extend,
    commands.Replay: _replay,
}


def execute(machine: Machine, issued: Issued) -> None:
    """Runs one command that is not a delete, once all that it waits for has run."""
    if type(issued.command) is tuple:
        machine.run_op(*issued)
    else:
        HANDLERS[type(issued.command)](machine, issued)
