"""All workers at once, without values: a table from refs to metadata, and the record of tasks."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from amonarch.protocol.commands import OpSpec, Replay, Route, fill_arguments
from amonarch.protocol.lending import Lending
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import op_definition, unpack_op
from amonarch.simulator.model.record import OpArguments, Record, Tables
from amonarch.simulator.model.work import Free, OpWork, Work
from amonarch.simulator.recording.counting import count, storage_bytes

T = TypeVar("T")
C = TypeVar("C", covariant=True)


@dataclass(frozen=True, slots=True)
class Issued(Generic[C]):
    """A command, with the numbers of its lane and of the user's line."""

    lane: int
    command: C
    origin: int


@dataclass(eq=False, slots=True)
class Buffer:
    """`allocation` is `None` in host memory. `released` is set once a second stream holds it."""

    nbytes: int
    allocation: int | None
    holders: int = 0
    released: dict[int, int] | None = None


class Value:
    """A tensor. It holds its storage until `Machine.release`."""

    __slots__ = ("lane", "meta", "storage")

    def __init__(self, meta: Meta, storage: Buffer, lane: int) -> None:
        self.meta = meta
        self.storage = storage
        self.lane = lane
        storage.holders += 1


class CountedOp:
    """Its `work` is counted at its first call, since a spec does not describe the inputs."""

    __slots__ = ("free", "outputs", "spec", "work")

    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self.outputs = [(o.meta, o.storage, storage_bytes(o.meta)) for o in spec.outputs if o]
        self.work: int | None = None
        self.free = False


class Machine:
    def __init__(self, tables: Tables, record: Record, device: str) -> None:
        self.tables = tables
        self.record = record
        self.device = device
        self.env: dict[int, object] = {}
        #: Loans of which one end exists so far, and the tasks of sends that await their receives.
        self.loans: dict[int, Lending[Value, int]] = {}
        self.sends: dict[Route, deque[int]] = {}
        #: By the owner's end of a loan, what a CUDA worker keeps until that end is reclaimed.
        self.kept: dict[int, list[Value]] = {}
        #: For each replay under way, its parts that have come, and how many of them have run.
        self.replays: dict[int, dict[int, Issued[Replay]]] = {}
        self.parts_run: Counter[int] = Counter()

    def get(self, ref: int, kind: type[T]) -> T:
        held = self.env[ref]
        assert isinstance(held, kind), (held, kind)
        return held

    def task(
        self, issued: Issued[object], work: Work, after: int | None = None, goes_on: bool = False
    ) -> int:
        number = self.tables.works.number(work)
        return self.record.add(number, issued.lane, issued.origin, after, goes_on)

    def scratch(self, nbytes: int, task: int, lane: int) -> None:
        """Memory that is held from the start of `task` to the end of the latest one."""
        if nbytes:
            record = self.record
            record.release(record.allocate(nbytes, task), lane, record.task_count)

    def allocate(self, device: str, nbytes: int, task: int) -> Buffer:
        on_device = nbytes and device == self.device
        return Buffer(nbytes, self.record.allocate(nbytes, task) if on_device else None)

    def new_value(self, meta: Meta, lane: int, task: int) -> Value:
        return Value(meta, self.allocate(meta.device, storage_bytes(meta), task), lane)

    def run_op(self, lane: int, command: tuple[int, ...], origin: int) -> None:
        env, record = self.env, self.record
        op = self.get(op_definition(command), CountedOp)
        _, results, inputs, scalars, _ = unpack_op(command, op.spec)
        work = self._first_call(op, inputs, scalars) if op.work is None else op.work
        task = -1
        if not (op.free and record.replayed) or (op.outputs and op.outputs[0][1] is None):
            task = record.add(work, lane, origin)
        for ref, (meta, base, nbytes) in zip(results, op.outputs, strict=True):
            if base is None:
                storage = self.allocate(meta.device, nbytes, task)
            else:
                storage = self.get(inputs[base], Value).storage
            env[ref] = Value(meta, storage, lane)

    def _first_call(self, op: CountedOp, inputs: Sequence[int], scalars: Sequence[object]) -> int:
        spec, metas = op.spec, [self.get(ref, Value).meta for ref in inputs]
        args, kwargs = fill_arguments((spec.args, spec.kwargs), metas, scalars)
        results = [output.meta if output else None for output in spec.outputs]
        work = self.count(spec.name, (args, kwargs), results)
        op.work, op.free = self.tables.works.number(work), isinstance(work, Free)
        return op.work

    def count(self, name: str, given: OpArguments, results: Sequence[Meta | None]) -> OpWork | Free:
        work = count(name, given, results, self.device)
        if isinstance(work, OpWork):
            self.tables.calls.setdefault(work, given)
        return work

    def delete(self, ref: int) -> None:
        value = self.env.pop(ref, None)
        if type(value) is Value:
            self.release(value)
        elif type(value) is Lending:
            for offered in (*value.withdraw(), *self.kept.pop(ref, ())):
                self.release(offered)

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
