"""Lets a recorded optimizer read its counters, as Adam reads `state["step"].item()`.

The controller knows such a tensor's value, and repeats for itself the few ops that a replay does
to it. What the optimizer reads is then a traced float, like its learning rate.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import torch

from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.handle import Handle, ref_of
from amonarch.handles.refs import Ref, Storage
from amonarch.movement.fetch import agreed_value
from amonarch.protocol.commands import OpSpec, Upload, fill_arguments, flatten_returns
from amonarch.protocol.op_commands import unpack_op
from amonarch.recording.hyperparameters import Formula, HyperparameterTrace, Traced
from amonarch.shipping.op_names import find_op
from amonarch.torch_compat.task_modes import undisturbed


class _CounterOp(NamedTuple):
    """One op. A cell is one value that a tensor has had, so a write makes a new cell."""

    compute: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    inputs: Sequence[int]
    outputs: Sequence[int]


class Counters:
    """Follows the ops on tensors of no dimensions, and keeps those that lead to a read."""

    def __init__(self, trace: HyperparameterTrace) -> None:
        self._trace = trace
        self._links: list[_CounterOp] = []
        #: By cell, the position of the link that makes it, or the counter whose first value it is.
        self._sources: list[int | Handle] = []
        #: Each storage's latest cell, or `None` once only the workers know its value.
        self._cells: dict[Storage, int | None] = {}
        self._values: dict[int, torch.Tensor] = {}
        #: The cells that were read, with their values.
        self._numbers: dict[int, float] = {}
        self._counters: dict[int, Handle] = {}
        self._finals: list[tuple[Storage, int]] = []

    def watch(self, counter: Handle) -> None:
        storage = ref_of(counter).shared_storage()
        if storage not in self._cells and _is_scalar(ref_of(counter)):
            self._cells[storage] = cell = len(self._sources)
            self._sources.append(counter)
            if storage.constant is not None:
                self._values[cell] = storage.constant
                if (capture := open_capture()) is not None:  # which sends none of its writes
                    capture.undo.append(
                        functools.partial(storage.update, constant=storage.constant)
                    )

    def note(self, step: Step, stepping: bool) -> None:
        command, changed = step.command, [*step.writes, *step.results]
        link = None
        if stepping and changed and all(map(_is_scalar, changed)):
            if isinstance(command, Upload):
                link = _CounterOp(lambda _: [command.data.tensor], (), ())
            elif type(command) is tuple:
                link = self._link_for(step)
        if link is None:
            self._cells.update((ref.shared_storage(), None) for ref in step.writes)
            return
        cells = range(len(self._sources), len(self._sources) + len(changed))
        self._sources += [len(self._links)] * len(changed)
        self._links.append(link._replace(outputs=cells))
        self._cells.update(zip(map(Ref.shared_storage, changed), cells, strict=True))

    def _link_for(self, step: Step) -> _CounterOp | None:
        definition, *reads = step.reads
        spec: OpSpec = definition.signature
        inputs = [self._cell_of(ref) for ref in reads]
        is_view = any(output and output.storage is not None for output in spec.outputs)
        if None in inputs or is_view or spec.random or spec.source or "empty" in spec.name:
            return None
        scalars = unpack_op(cast(tuple[object, ...], step.command), spec).scalars
        formulas = [self._trace.formulas.get(s) if type(s) is float else None for s in scalars]
        return _CounterOp(_computing(spec, scalars, formulas), cast(list[int], inputs), ())

    def _cell_of(self, ref: Ref) -> int | None:
        return self._cells.get(ref.shared_storage()) if _is_scalar(ref) else None

    def read(self, handle: Handle) -> Traced | None:
        cell = self._cell_of(ref_of(handle))
        if cell is None or not handle.dtype.is_floating_point:
            return None
        with undisturbed():
            self._numbers[cell] = self._value_of(cell).item()
        return self._trace.stand_in(functools.partial(self._numbers.__getitem__, cell), counts=True)

    def _value_of(self, cell: int) -> torch.Tensor:
        if cell not in self._values:
            source = self._sources[cell]
            if isinstance(source, Handle):
                with scope.changed(capture=None):  # the workers still have its first value
                    self._values[cell] = agreed_value(source, "an optimizer's count of steps")
            else:
                compute, inputs, outputs = self._links[source]
                made = compute([*map(self._value_of, inputs)])
                self._values.update(zip(outputs, made, strict=True))
        return self._values[cell]

    def finish(self) -> bool:
        """Whether the controller can keep up with every counter that was read."""
        needed, pending = set[int](), [*self._numbers]
        while pending:
            source = self._sources[cell := pending.pop()]
            if not isinstance(source, Handle):
                pending += () if source in needed else self._links[source].inputs
                needed.add(source)
            elif cell not in self._counters:
                self._counters[cell], storage = source, ref_of(source).shared_storage()
                if (final := self._cells[storage]) is None:
                    return False
                self._finals.append((storage, final))
                pending.append(final)
        with undisturbed():
            for _, final in self._finals:
                self._value_of(final)
        self._links = [self._links[at] for at in sorted(needed)]
        self._sources, self._cells = [], {}
        return True

    def look_ahead(self) -> None:
        """Works out what the next replay reads, and changes no counter."""
        if not self._counters:
            return
        values, numbers = self._values, self._numbers
        for cell, counter in self._counters.items():
            storage = ref_of(counter).shared_storage()
            if storage.constant is None:  # as after a load
                storage.update(constant=agreed_value(counter, "an optimizer's count of steps"))
            values[cell] = storage.constant
        with undisturbed():
            self._read_among(self._counters)
            for compute, inputs, outputs in self._links:
                for cell, value in zip(outputs, compute([values[i] for i in inputs]), strict=True):
                    values[cell] = value
                    if cell in numbers:
                        numbers[cell] = value.item()

    def _read_among(self, cells: Iterable[int]) -> None:
        for cell in self._numbers.keys() & cells:
            self._numbers[cell] = self._values[cell].item()

    def advance(self) -> None:
        """Called once a replay has been issued."""
        capture = open_capture() if self._finals else None
        for storage, cell in self._finals:
            storage.update(constant=self._values[cell])
            if capture is not None:
                capture.undo.append(functools.partial(storage.update, constant=None))


def _is_scalar(ref: Ref) -> bool:
    """Whether it has no dimensions, and is all of its storage."""
    meta, first = getattr(ref.signature, "meta", None), ref.shared_storage().first
    is_whole = first is not None and first.meta == meta
    return is_whole and not ref.signature.whole.shape and not ref.signature.sharded


def _computing(
    spec: OpSpec, scalars: Sequence[object], formulas: Sequence[Formula | None]
) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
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
