"""All workers at once, without values: a table from refs to metadata, and the record of tasks."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from amonarch.protocol.commands import OpSpec, Route, fill_arguments
from amonarch.protocol.metadata import Meta
from amonarch.simulator.counting import count
from amonarch.simulator.record import Record, Tables
from amonarch.simulator.work import Free, OpWork, Work


class Issued(NamedTuple):
    """A command, with the numbers of its lane and of the user's line."""

    lane: int
    command: Any
    origin: int


class Storage:
    """`allocation` is `None` in host memory. `released` is set once a second stream holds it."""

    __slots__ = ("allocation", "holders", "nbytes", "released")

    def __init__(self, nbytes: int, allocation: int | None) -> None:
        self.nbytes = nbytes
        self.allocation = allocation
        self.holders = 0
        self.released: dict[int, int] | None = None


class Value:
    """A tensor. It holds its storage until `Machine.release`."""

    __slots__ = ("lane", "meta", "storage")

    def __init__(self, meta: Meta, storage: Storage, lane: int) -> None:
        self.meta = meta
        self.storage = storage
        self.lane = lane
        storage.holders += 1


class Loan:
    """`offer` and `last_use` are tasks."""

    def __init__(self) -> None:
        self.offered: list[Value] = []
        self.offer: int | None = None
        self.last_use: int | None = None
        self.uses = 0


class Op:
    """Its `work` is counted at its first call, since a spec does not describe the inputs."""

    __slots__ = ("free", "outputs", "spec", "work")

    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self.outputs = [(o.meta, o.storage, storage_bytes(o.meta)) for o in spec.outputs if o]
        self.work: int | None = None
        self.free = False


def storage_bytes(meta: Meta, offset: int = 0) -> int:
    return (offset + meta.extent) * meta.dtype.itemsize if meta.extent else 0


class Machine:
    def __init__(self, tables: Tables, record: Record, device: str) -> None:
        self.tables = tables
        self.record = record
        self.device = device
        self.env: dict[int, Any] = {}
        #: Loans of which one end exists so far, and the tasks of sends that await their receives.
        self.loans: dict[int, Loan] = {}
        self.sends: dict[Route, deque[int]] = {}
        #: For each replay under way, its parts that have come.
        self.replays: dict[int, Any] = {}

    def task(self, issued: Issued, work: Work, after: int | None = None) -> int:
        return self.record.add(self.tables.works.number(work), issued.lane, issued.origin, after)

    def allocate(self, device: str, nbytes: int, task: int) -> Storage:
        on_device = nbytes and device == self.device
        return Storage(nbytes, self.record.allocate(nbytes, task) if on_device else None)

    def new_value(self, meta: Meta, lane: int, task: int) -> Value:
        return Value(meta, self.allocate(meta.device, storage_bytes(meta), task), lane)

    def run_op(self, lane: int, command: tuple[Any, ...], origin: int) -> None:
        env, record = self.env, self.record
        op: Op = env[command[0]]
        work = self._first_call(op, command) if op.work is None else op.work
        task = -1
        if not (op.free and record.replayed) or (op.outputs and op.outputs[0][1] is None):
            task = record.add(work, lane, origin)
        first_input = 1 + len(op.outputs)
        for at, (meta, base, nbytes) in enumerate(op.outputs, 1):
            if base is None:
                storage = self.allocate(meta.device, nbytes, task)
            else:
                storage = env[command[first_input + base]].storage
            env[command[at]] = Value(meta, storage, lane)

    def _first_call(self, op: Op, command: tuple[Any, ...]) -> int:
        spec, given = op.spec, command[1 + len(op.outputs) :]
        inputs = [self.env[ref].meta for ref in given[: spec.inputs]]
        args, kwargs = fill_arguments((spec.args, spec.kwargs), inputs, given[spec.inputs :])
        results = [output.meta if output else None for output in spec.outputs]
        work = self.count(spec.name, args, kwargs, results)
        op.work, op.free = self.tables.works.number(work), isinstance(work, Free)
        return op.work

    def count(self, name: str, args: Any, kwargs: dict[str, Any], results: Any) -> OpWork | Free:
        work = count(name, args, kwargs, results, self.device)
        if isinstance(work, OpWork):
            self.tables.calls.setdefault(work, (args, kwargs))
        return work

    def delete(self, ref: int) -> None:
        value = self.env.pop(ref, None)
        if type(value) is Value:
            self.release(value)
        elif type(value) is Loan:
            self.withdraw(value)

    def withdraw(self, loan: Loan) -> None:
        while loan.offered:
            self.release(loan.offered.pop())

    def release(self, value: Value) -> None:
        storage, record = value.storage, self.record
        storage.holders -= 1
        if storage.allocation is None:
            return
        if storage.released is None:
            if not storage.holders:
                record.release(storage.allocation, value.lane, record.task_count)
            return
        storage.released[value.lane] = record.task_count
        if not storage.holders:
            for lane, before in storage.released.items():
                record.release(storage.allocation, lane, before)
