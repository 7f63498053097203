"""Runs probes: finds the op that made a NaN or an infinity from inputs that had none."""

from __future__ import annotations

import cmath
import itertools
import linecache
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from amonarch.protocol import nans
from amonarch.protocol.commands import NanProbe, flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure
from amonarch.torch_compat.autograd import running_autograd_node
from amonarch.torch_compat.dispatcher import Args, DispatchMode, Kwargs
from amonarch.torch_compat.lineage import Lineage
from amonarch.torch_compat.operators import OpOverload, schema_of
from amonarch.worker.context import Context
from amonarch.worker.debug.frames import is_ours, outwards
from amonarch.worker.poison import Missing

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DESCRIBED_INPUTS = 6
#: The report on the op that a storage's NaN goes back to, while that has failed nothing yet.
_reports: weakref.WeakKeyDictionary[torch.UntypedStorage, str | None] = weakref.WeakKeyDictionary()


class _Extremes(NamedTuple):
    """Of a tensor. Both are NaN if it has one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: float
    high: float
    report: str | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Extremes:
        values = tensor.detach()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values.element_size() == 1 or not values.is_floating_point():
            values = values.float()
        low, high = torch.stack(values.aminmax()).tolist() if values.numel() else (0.0, 0.0)
        report = _reports.get(tensor.untyped_storage())
        return cls(tuple(tensor.shape), tensor.dtype, low, high, report)

    def is_bad(self, inf: bool) -> bool:
        return _fault((self.low, self.high), inf) is not None

    def __str__(self) -> str:
        is_range = self.shape or self.low < self.high
        values = f"from {self.low:.4g} to {self.high:.4g}" if is_range else f"= {self.low:.4g}"
        return f"{self.shape} {self.dtype} {values}"


def _fault(values: Sequence[complex], inf: bool) -> str | None:
    if any(map(cmath.isnan, values)):
        return "a NaN"
    return "an infinity" if inf and any(map(cmath.isinf, values)) else None


def _ends(tensors: Iterable[_Extremes]) -> list[complex]:
    return [end for tensor in tensors for end in (tensor.low, tensor.high)]


def _blame(
    op: str, fault: str, inputs: Sequence[_Extremes], numbers: Sequence[complex]
) -> str | None:
    """The report on an op whose result has this `fault`, unless it only passed that on."""
    if _fault([*_ends(inputs), *numbers], fault != "a NaN"):
        return None
    listed = "".join(f"\n  {tensor}" for tensor in inputs[:_DESCRIBED_INPUTS])
    return f"{op} made {fault} from inputs that have none{':' if listed else '.'}{listed}"


def _earlier_report(inputs: Sequence[_Extremes], inf: bool) -> str | None:
    return next((each.report for each in inputs if each.report and each.is_bad(inf)), None)


class _Notes:
    """What a stream's probes leave for later ones."""

    def __init__(self) -> None:
        self.inputs: list[_Extremes] = []
        self.anomaly: Failure | None = None


_notes: weakref.WeakKeyDictionary[Context, _Notes] = weakref.WeakKeyDictionary()


def probe(context: Context, command: NanProbe, *tensors: torch.Tensor) -> Sequence[object]:
    notes, moment = _notes.setdefault(context, _Notes()), command.moment
    if isinstance(moment, nans.AfterBackward):
        failure, notes.anomaly = notes.anomaly, None
        return [Missing() if failure is None else context.poison.filler(None, failure)]
    if isinstance(moment, nans.BeforeReduce):
        pairs = zip(tensors, moment.unpadded, strict=True)
        sound = (_sound_parts(context, [tensor], [unpadded]) for tensor, unpadded in pairs)
        ends = [_ends(map(_Extremes.of, part)) or [0, 0] for part in sound]
        return [torch.tensor(ends, dtype=torch.float64, device="cpu")]
    if context.rank not in command.sought.ranks:
        return ()
    inf = command.sought.inf
    if isinstance(moment, nans.InFunctions):
        context.runner.watch = _FunctionWatch(inf) if moment.on else None
        return ()
    earlier, notes.inputs = notes.inputs, []
    parts = _sound_parts(context, tensors, moment.unpadded)
    try:
        if isinstance(moment, nans.AfterNode):
            _judge(context, notes, parts, moment.otherwise, inf)
        elif isinstance(moment, nans.BeforeWrite):
            notes.inputs = [*map(_Extremes.of, parts)]
        elif len(parts) == len(tensors):
            _check_op(moment, parts, earlier, inf)
    except Exception as error:
        failure = context.fail(error)
        for tensor in tensors[: moment.outputs] if isinstance(moment, nans.AfterOp) else ():
            context.poison.mark(tensor, failure)
    return ()


def _sound_parts(
    context: Context, tensors: Sequence[torch.Tensor], paddings: Sequence[nans.Unpadded]
) -> list[torch.Tensor]:
    """What has failed holds garbage, and so does what an op made of it."""
    context.poison.doubts.settle(context.doubts_about(tensors))
    return [
        _without_padding(tensor, unpadded.get(context.rank))
        for tensor, unpadded in zip(tensors, paddings, strict=True)
        if not context.poison.failure_of(tensor)
    ]


def _without_padding(
    part: torch.Tensor, unpadded: tuple[Sequence[int], Sequence[int]] | None
) -> torch.Tensor:
    return part if unpadded is None else part.reshape(unpadded[0])[tuple(map(slice, unpadded[1]))]


def _check_op(
    op: nans.AfterOp, parts: list[torch.Tensor], earlier: list[_Extremes], inf: bool
) -> None:
    outputs = parts[: op.outputs]
    if not (faults := _faults(outputs, op.rows, inf)):
        return
    inputs = [*earlier, *map(_Extremes.of, parts[op.outputs :])]
    if op.is_collective:
        pairs = zip(parts[-1].unbind(1), outputs, strict=True)
        inputs = [_Extremes.of(e)._replace(shape=tuple(o.shape), dtype=o.dtype) for e, o in pairs]
    for row, fault, made in faults:
        used = _in_row(row, inputs, op.rows[op.outputs :])
        report = _blame(op.op, fault, used, [*map(complex, op.numbers)])
        report = report and report + op.where
        if op.deferred:
            for output in made:
                _reports[output.untyped_storage()] = _earlier_report(used, inf) or report
        elif report:
            raise FloatingPointError(report)


def _faults(
    outputs: list[torch.Tensor], rows: Sequence[int | None], inf: bool
) -> list[tuple[int | None, str, list[torch.Tensor]]]:
    """Each row that has a fault, with that and with its outputs. With no `rows`, there is one."""
    by_row: dict[int | None, list[torch.Tensor]] = {}
    for output, row in zip(outputs, rows or itertools.repeat(None), strict=False):
        by_row.setdefault(row, []).append(output)
    found = ((row, _fault(_ends(map(_Extremes.of, made)), inf)) for row, made in by_row.items())
    return [(row, fault, by_row[row]) for row, fault in found if fault]


def _in_row(
    row: int | None, inputs: list[_Extremes], rows: Sequence[int | None]
) -> list[_Extremes]:
    if row is None or len(rows) != len(inputs):  # an input that has failed is left out
        return inputs
    return [each for each, its in zip(inputs, rows, strict=True) if its in (row, None)]


def _judge(
    context: Context, notes: _Notes, parts: list[torch.Tensor], otherwise: str | None, inf: bool
) -> None:
    failure = notes.anomaly if otherwise else None
    for part in parts:
        report = _reports.get(part.untyped_storage())
        if (report or otherwise) and _Extremes.of(part).is_bad(inf and report is not None):
            failure = failure or context.fail(FloatingPointError(report or otherwise))
            context.poison.mark(part, failure)
    if otherwise:
        notes.anomaly = failure


class _FunctionWatch(DispatchMode):
    """The same within a remote function, where the error is raised in the user's own frame."""

    def __init__(self, inf: bool) -> None:
        super().__init__()
        self._inf = inf
        self._lineage: Lineage[tuple[str, int, str]] = Lineage()
        self._node: Node | None = None
        self._suspects: list[tuple[weakref.ref[torch.UntypedStorage], Meta, int]] = []

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, node = kwargs or {}, running_autograd_node()
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass goes first, and its own ops come back here
        if node is not self._node:
            self._end_node()
            self._node = node
        frame = _users_frame()
        if node is None and frame is not None:
            self._lineage.note((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        is_ignored = op.is_view or "c10d" in op.namespace or nans.leaves_garbage(str(op))
        if is_ignored or (frame is None and node is None):
            return op(*args, **kwargs)
        schema = schema_of(op).arguments
        named = dict(zip((each.name for each in schema), args, strict=False)) | dict(kwargs)
        writes = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        values = [named.get(each.name) for each in schema if not each.is_out]
        given = flatten_returns(values)
        inputs = [*map(_Extremes.of, _inexact(given))] if writes else []
        result = op(*args, **kwargs)
        made = writes or (result if isinstance(result, tuple) else [result])
        outputs, itemwise = _inexact(flatten_returns(made)), nans.is_itemwise(str(op))
        for row, fault, bad in _faults(outputs, _rows_in(made) if itemwise else (), self._inf):
            inputs = inputs or [*map(_Extremes.of, _inexact(given))]
            used = _in_row(row, inputs, _rows_in(values))
            numbers = [value for value in given if isinstance(value, float | complex)]
            self._found(_blame(str(op), fault, used, numbers), used, bad)
        return result

    def __exit__(self, raised: type[BaseException] | None, *rest: object) -> None:
        super().__exit__(raised, *rest)
        if raised is None:
            self._end_node()

    def _found(
        self, report: str | None, inputs: list[_Extremes], outputs: list[torch.Tensor]
    ) -> None:
        if self._node is None:
            if report:
                raise FloatingPointError(report)
            return
        report = report and f"{report}\nIt ran in {self._node.name()}."
        if report and (origin := self._lineage.origin(self._node)):
            source = linecache.getline(*origin[:2]).strip()
            report += ' Its forward was at:\n  File "{}", line {}, in {}'.format(*origin)
            report += source and f"\n    {source}"
        for output in outputs:
            storage, offset = output.untyped_storage(), int(output.storage_offset())
            _reports[storage] = _earlier_report(inputs, self._inf) or report
            self._suspects.append((weakref.ref(storage), Meta.of(output), offset))

    def _end_node(self) -> None:
        suspects, self._suspects = self._suspects, []
        for watcher, meta, offset in suspects:
            if (storage := watcher()) is not None:
                found = _Extremes.of(meta.view(storage, offset))
                if found.report and found.is_bad(self._inf):
                    raise FloatingPointError(found.report)


def _users_frame() -> FrameType | None:
    """The one that called the op, unless that is amonarch's own function, as in `show`."""
    outside = (f for f in outwards(sys._getframe(2)) if not f.f_code.co_filename.startswith(_TORCH))
    frame = next(outside, None)
    return None if frame is None or (is_ours(frame) and frame.f_code.co_name != "run") else frame


def _rows_in(values: Iterable[object]) -> list[int | None]:
    """For each inexact tensor among an op's arguments or results, its position in its list."""
    rows: list[int | None] = []
    for value in values:
        items = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        rows += [row for row, item in items if _inexact([item])]
    return rows


def _inexact(values: Iterable[object]) -> list[torch.Tensor]:
    return [
        value
        for value in values
        if isinstance(value, torch.Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested)
    ]
