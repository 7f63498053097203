"""Lets a recorded optimizer read its counters, as Adam reads `state["step"].item()`.

The controller knows such a tensor's value, and repeats for itself the few ops that a replay does
to it. What the optimizer reads is then a traced float, like its learning rate.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import torch

from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, ref_of
from amonarch.handles.refs import Ref, Storage
from amonarch.movement.fetch import agreed_value
from amonarch.protocol.commands import OpSpec, Upload, fill_arguments, flatten_returns
from amonarch.protocol.op_commands import OpCommand, unpack_op
from amonarch.recording.hyperparameters import Formula, HyperparameterTrace, Traced
from amonarch.shipping.op_names import find_op
from amonarch.torch_compat.task_modes import local, undisturbed

_Compute = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

_WHAT = "reading an optimizer's count of steps"


class _CounterOp(NamedTuple):
    """One op. A cell is one value that a tensor has had, so a write makes a new cell."""

    compute: _Compute
    inputs: Sequence[int]
    outputs: Sequence[int]


class Counters:
    """Follows the ops on tensors of no dimensions, and keeps those that lead to a read."""

    def __init__(self, trace: HyperparameterTrace) -> None:
        self._trace = trace
        self._ops: list[_CounterOp] = []
        #: By cell, the position of the op that makes it, or the counters whose first value it is.
        self._sources: list[int | list[Handle]] = []
        #: Each storage's latest cell, or `None` once only the workers know its value.
        self._cells: dict[Storage, int | None] = {}
        self._values: dict[int, torch.Tensor] = {}
        #: The cells that were read, with their values.
        self._numbers: dict[int, float] = {}
        self._traced: dict[int, Traced] = {}
        #: The cells of each counter's value and of each op's results, which equal ones share.
        self._known: dict[Hashable, Sequence[int]] = {}
        self._counters: dict[int, list[Handle]] = {}
        self._finals: list[tuple[Storage, int]] = []

    def watch(self, name: str, counter: Handle) -> None:
        """Counters of one name and value share their cells, as those of most parameters do."""
        storage = ref_of(counter).shared_storage()
        if storage in self._cells or not _is_scalar(ref_of(counter)):
            return
        cell, value = len(self._sources), storage.constant
        if value is not None:
            with local():
                (cell,) = self._known.setdefault((name, value.dtype, value.item()), [cell])
            self._values[cell] = value
            if (capture := open_capture()) is not None:  # which sends none of its writes
                capture.undo.append(functools.partial(storage.update, constant=value))
        if cell == len(self._sources):
            self._sources.append([])
        cast(list[Handle], self._sources[cell]).append(counter)
        self._cells[storage] = cell

    def note(self, step: Step, stepping: bool) -> None:
        command, changed = step.command, [*step.writes, *step.results]
        cells = None
        if stepping and changed and all(map(_is_scalar, changed)):
            if isinstance(command, Upload):
                cells = self._add(lambda _: [command.data.tensor], (), 1)
            elif type(command) is tuple:
                cells = self._follow(step, command, len(changed))
        if cells is None:
            self._cells.update((ref.shared_storage(), None) for ref in step.writes)
        else:
            self._cells.update(zip(map(Ref.shared_storage, changed), cells, strict=True))

    def _add(self, compute: _Compute, inputs: Sequence[int], count: int) -> Sequence[int]:
        cells = range(len(self._sources), len(self._sources) + count)
        self._sources += [len(self._ops)] * count
        self._ops.append(_CounterOp(compute, inputs, cells))
        return cells

    def _follow(self, step: Step, command: OpCommand, count: int) -> Sequence[int] | None:
        definition, *reads = step.reads
        spec: OpSpec = definition.signature
        inputs = [cell for cell in map(self._cell_of, reads) if cell is not None]
        is_view = any(output and output.storage is not None for output in spec.outputs)
        is_odd = is_view or spec.random or spec.source or "empty" in spec.name
        if len(inputs) < len(reads) or is_odd:
            return None
        scalars = unpack_op(command, spec).scalars
        if (key := (definition.id, *inputs, repr(scalars))) not in self._known:
            formulas = [self._trace.formulas.get(s) if type(s) is float else None for s in scalars]
            self._known[key] = self._add(_computing(spec, scalars, formulas), inputs, count)
        return self._known[key]

    def _cell_of(self, ref: Ref) -> int | None:
        return self._cells.get(ref.shared_storage()) if _is_scalar(ref) else None

    def read(self, handle: Handle) -> Traced | None:
        cell = self._cell_of(ref_of(handle))
        if cell is None or not handle.dtype.is_floating_point:
            return None
        if cell not in self._traced:
            with undisturbed():
                self._numbers[cell] = self._value_of(cell).item()
            read = functools.partial(self._numbers.__getitem__, cell)
            self._traced[cell] = self._trace.stand_in(read, counts=True)
        return self._traced[cell]

    def _value_of(self, cell: int) -> torch.Tensor:
        if cell not in self._values:
            source = self._sources[cell]
            if isinstance(source, list):
                with scope.changed(capture=None):  # the workers still have its first value
                    self._values[cell] = agreed_value(source[0], _WHAT)
            else:
                compute, inputs, outputs = self._ops[source]
                made = compute([*map(self._value_of, inputs)])
                self._values.update(zip(outputs, made, strict=True))
        return self._values[cell]

    def finish(self) -> bool:
        """Whether the controller can keep up with every counter that was read."""
        needed, pending = set[int](), [*self._numbers]
        while pending:
            source = self._sources[cell := pending.pop()]
            if isinstance(source, int):
                pending += () if source in needed else self._ops[source].inputs
                needed.add(source)
            elif cell not in self._counters:
                self._counters[cell] = source
                for storage in (ref_of(counter).shared_storage() for counter in source):
                    if (final := self._cells[storage]) is None:
                        return False
                    self._finals.append((storage, final))
                    pending.append(final)
        with undisturbed():
            for _, final in self._finals:
                self._value_of(final)
        self._ops = [self._ops[at] for at in sorted(needed)]
        self._sources, self._cells, self._known = [], {}, {}
        return True

    def look_ahead(self) -> bool:
        """Works out what the next replay reads, unless counters that were equal no longer are."""
        if not self._counters:
            return True
        values, numbers = self._values, self._numbers
        firsts = {cell: [*map(_constant_of, some)] for cell, some in self._counters.items()}
        with undisturbed():
            for cell, (value, *others) in firsts.items():
                values[cell], first = value, value.item()
                if any(other.item() != first for other in others):
                    return False
                if cell in numbers:
                    numbers[cell] = first
            for compute, inputs, outputs in self._ops:
                for cell, value in zip(outputs, compute([values[i] for i in inputs]), strict=True):
                    values[cell] = value
                    if cell in numbers:
                        numbers[cell] = value.item()
        return True

    def advance(self) -> None:
        """Called once a replay has been issued."""
        if not self._finals:
            return
        capture = open_capture()
        with local():
            for storage, cell in self._finals:
                storage.update(constant=self._values[cell].clone())  # an eager op writes to it
                if capture is not None:
                    capture.undo.append(functools.partial(storage.update, constant=None))


def _constant_of(counter: Handle) -> torch.Tensor:
    storage = ref_of(counter).shared_storage()
    if (value := storage.constant) is None:  # as after a load
        storage.update(constant=(value := agreed_value(counter, _WHAT)))
    return value


def _is_scalar(ref: Ref) -> bool:
    """Whether it has no dimensions, and is all of its storage."""
    meta, first = getattr(ref.signature, "meta", None), ref.shared_storage().first
    is_whole = first is not None and first.meta == meta
    return is_whole and not ref.signature.whole.shape and not ref.signature.sharded


def _computing(
    spec: OpSpec, scalars: Sequence[object], formulas: Sequence[Formula | None]
) -> _Compute:
    """A function that gives what the op writes and then what it makes, and changes no input."""
    op = find_op(spec.name)
    template = spec.args, {name: v for name, v in spec.kwargs.items() if name != "device"}
    made = [at for at, output in enumerate(spec.outputs) if output is not None]

    def compute(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        for position in spec.writes:
            inputs[position] = inputs[position].clone()
        now = [s if f is None else f() for s, f in zip(scalars, formulas, strict=True)]
        args, kwargs = fill_arguments(template, inputs, now)
        returned = flatten_returns(op(*args, **kwargs))
        return [inputs[at] for at in spec.writes] + [returned[at] for at in made]

    return compute
