"""`detect_nan`, and torch's anomaly mode: puts probes around the commands that a task issues.

A probe is an ordinary command, so it is recorded and replayed, and its failure follows the data.
A watch in the scope sends every op down the checked path, and with none, nothing here runs.

A NaN or an infinity that is passed in, such as the `-inf` of a mask, is never blamed on an op. A
compiled function is recorded once more under a watch, and replays there without fusion or a CUDA
graph. Under anomaly mode `backward()` itself raises, which costs one wait for each pass.
"""

from __future__ import annotations

import cmath
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.autograd.graph import Node

from amonarch.controller.backend import Backend
from amonarch.controller.outbox import Lane
from amonarch.controller.sites import Site, describe
from amonarch.handles import scope
from amonarch.handles.capture import Step, open_capture
from amonarch.handles.issue import submit
from amonarch.handles.mesh import Mesh, controller_of, layout_of
from amonarch.handles.place import Signature
from amonarch.handles.refs import Ref
from amonarch.handles.spread import part_region, part_shape, unfolded
from amonarch.protocol import nans
from amonarch.protocol.commands import Call, Fetch, Input, NanProbe, OpSpec, Reduce, reduced_meta
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import OpCommand, unpack_op
from amonarch.torch_compat.autograd import running_autograd_node, running_backward_id
from amonarch.torch_compat.lineage import Lineage, after_backward, set_anomaly_mode
from amonarch.torch_compat.patches import Patch


@dataclass(frozen=True)
class NanWatch:
    """`blocks` has the open `detect_nan` blocks. Equal watches can share a recording."""

    blocks: tuple[tuple[Backend, nans.Sought], ...] = ()
    anomalies: bool = False

    def around(self, controller: Backend, steps: Sequence[Step], site: Site) -> list[Step]:
        node, watched = running_autograd_node(), []
        if node is None:
            _thread.lineage.note(site)
        for step in steps:
            is_op = type(step.command) is tuple
            if _thread.survivors and not (is_op and node is _thread.node):
                watched += _thread.end_node(controller)
            sought, is_block = self._sought(controller, step.lane)
            if is_op and sought is not None:
                if node is not None:
                    _thread.follow(controller, node, step, sought, self.anomalies)
                where = _where(node, None if is_block else site)
                watched += _around_op(step, sought, where, node is not None or not is_block)
            elif type(step.command) is Reduce and sought is not None and is_block:
                watched += _around_reduce(step, step.command, sought)
            elif type(step.command) is Call and sought is not None and is_block:
                on, off = (_probe(step.lane, sought, nans.InFunctions(at)) for at in (True, False))
                watched += [on, step, off]
            else:
                watched.append(step)
        return watched

    def _sought(self, controller: Backend, lane: Lane) -> tuple[nans.Sought | None, bool]:
        """Also whether a block asks for it, rather than anomaly mode."""
        blocks = [sought for owner, sought in self.blocks if owner is controller]
        if len(blocks) > 1:
            ranks = tuple({rank for sought in blocks for rank in sought.ranks})
            blocks = [nans.Sought(ranks, any(sought.inf for sought in blocks))]
        if blocks:
            return blocks[0], True
        is_on = self.anomalies and torch.is_anomaly_enabled()  # another task may have ended it
        return nans.Sought(lane.ranks, False) if is_on else None, False


def _watch() -> NanWatch:
    watch = scope.current().watch
    return watch if isinstance(watch, NanWatch) else NanWatch()


def detecting(mesh: Mesh, inf: bool) -> contextlib.AbstractContextManager[None]:
    controller, watch = controller_of(mesh), _watch()
    controller.check_open()
    _thread.lineage.note(None)  # the latest node was not made by the first op of the block
    block = controller, nans.Sought(layout_of(mesh).ranks, bool(inf))
    return scope.changed(watch=replace(watch, blocks=(*watch.blocks, block)))


@Patch.ANOMALIES.once
def follow_anomaly_mode() -> None:
    def switched(switch: Callable[..., None], *args: object, **kwargs: object) -> None:
        switch(*args, **kwargs)
        _thread.lineage.note(None)
        watch = replace(_watch(), anomalies=_checks_anomalies())
        scope.update(watch=None if watch == NanWatch() else watch)

    Patch.ANOMALIES.wrap(torch, "set_anomaly_enabled", switched)


def _checks_anomalies() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def anomalies_on_workers() -> contextlib.AbstractContextManager[None]:
    """For a backward pass. Torch's own check would read each gradient, and needs ranks to agree."""
    return _probing_anomalies() if _checks_anomalies() else contextlib.nullcontext()


@contextlib.contextmanager
def _probing_anomalies() -> Iterator[None]:
    _thread.lanes.clear()
    set_anomaly_mode(True, False)
    try:
        with scope.changed(watch=replace(_watch(), anomalies=True)):
            yield
    finally:
        set_anomaly_mode(True, True)
    while _thread.lanes:  # as in torch, it is `backward()` that raises
        lane, controller = _thread.lanes.popitem()
        outcome = Ref(controller.new_id(), lane.pending.append, None)
        last = NanProbe((), (outcome.id,), nans.Sought(lane.ranks, False), nans.AfterBackward())
        submit(controller, [Step(lane, last, results=[outcome])])
        future = controller.future(lambda _: None, forecast=lambda: None)
        if open_capture() is None and not future.done():
            submit(controller, [Step(lane, Fetch((outcome.id,), ()), [outcome])], future)
            future.result()


class _ThreadsBackward(threading.local):
    """What the running node of backward has made, to be judged when the node has ended."""

    def __init__(self) -> None:
        self.lineage: Lineage[Site] = Lineage()
        self.node: Node | None = None
        self.survivors: dict[tuple[Lane, nans.Sought], list[weakref.ref[Ref]]] = {}
        self.lanes: dict[Lane, Backend] = {}
        self._otherwise: str | None = None
        self._pass = -1

    def follow(
        self, controller: Backend, node: Node, step: Step, sought: nans.Sought, strict: bool
    ) -> None:
        if node is not self.node:
            self.node, self._otherwise = node, None
            if strict:
                self._otherwise = (
                    f"{node.name()} returned a NaN that no op made in anomaly mode, so an input "
                    f"had it already.{_forward_of(node)}"
                )
        if strict:
            self.lanes[step.lane] = controller
        if self._pass != running_backward_id():
            self._pass = running_backward_id()
            after_backward(functools.partial(self._end_pass, controller))
        made = self.survivors.setdefault((step.lane, sought), [])
        made += map(weakref.ref, (*step.results, *step.writes))

    def end_node(self, controller: Backend) -> list[Step]:
        survivors, self.survivors, self.node, probes = self.survivors, {}, None, []
        for (lane, sought), watchers in survivors.items():
            refs = [ref for ref in dict.fromkeys(w() for w in watchers) if ref and _is_usable(ref)]
            # Those of a pass that raised may be another mesh's.
            if refs and refs[0].signature.place.controller is controller:
                moment = nans.AfterNode(_unpadded(refs), self._otherwise)
                probes.append(_probe(lane, sought, moment, refs))
        return probes

    def _end_pass(self, controller: Backend) -> None:
        if probes := self.end_node(controller):
            submit(controller, probes)


_thread = _ThreadsBackward()


def _is_usable(ref: Ref) -> bool:
    return ref.storage is None or not (ref.storage.dropped or ref.storage.loan)


def _where(node: Node | None, site: Site | None) -> str:
    if node is not None:
        return f"\nIt ran in {node.name()}.{_forward_of(node)}"
    return "" if site is None else f"\nIt was issued at:\n{_described(site)}"


def _forward_of(node: Node) -> str:
    if (site := _thread.lineage.origin(node)) is not None:
        return f" Its forward was at:\n{_described(site)}"
    if noted := Lineage.noted_by_torch(node):
        return f" Its forward was at:\n{describe(noted)}"
    return " To see the line of its forward, run that inside the block too."


def _described(site: Site) -> str:
    return _describe_once(site[0].co_filename, site)  # code objects are equal across files


@functools.lru_cache(4096)
def _describe_once(filename: str, site: Site) -> str:
    return describe(site)


def _around_op(step: Step, sought: nans.Sought, where: str, deferred: bool) -> list[Step]:
    definition, *operands = step.reads
    spec: OpSpec = definition.signature
    command: OpCommand = step.command  # type: ignore[assignment]
    promised = [(at, output) for at, output in enumerate(spec.outputs) if output is not None]
    outputs = [
        ref
        for ref, (at, output) in zip(step.results, promised, strict=True)
        if output.storage is None and at not in spec.unchecked
    ]
    outputs = _inexact([*outputs, *step.writes])
    if not outputs or nans.leaves_garbage(spec.name):
        return [step]
    read = [at for at, ref in enumerate(operands) if at not in spec.overwrites and _inexact([ref])]
    inputs, rows = [operands[at] for at in read], _rows(step, outputs, read)
    steps = [step]
    if step.writes:
        steps.insert(0, _probe(step.lane, sought, nans.BeforeWrite(_unpadded(inputs)), inputs))
        inputs = []
    scalars = (*unpack_op(command, spec).scalars, *spec.args, *spec.kwargs.values())
    numbers = tuple(map(repr, _not_finite(scalars)))  # as text, since a NaN equals nothing
    reads = [*outputs, *inputs]
    unpadded = _unpadded(reads)
    after = nans.AfterOp(spec.name, len(outputs), unpadded, numbers, where, deferred, rows=rows)
    return [*steps, _probe(step.lane, sought, after, reads)]


def _rows(step: Step, outputs: list[Ref], inputs: list[int]) -> tuple[int | None, ...]:
    """See `AfterOp`. The `inputs` are positions among the operands."""
    spec: OpSpec = step.reads[0].signature
    if not nans.is_itemwise(spec.name):
        return ()
    lists = [value for value in (*spec.args, *spec.kwargs.values()) if isinstance(value, list)]
    items = (pair for items in lists for pair in enumerate(items))
    row_at = {item.position: row for row, item in items if isinstance(item, Input)}
    row_of = {ref: row_at.get(at) for at, ref in zip(spec.writes, step.writes, strict=True)}
    row_of |= {ref: at % len(lists[0]) for at, ref in enumerate(step.results)}
    return *map(row_of.__getitem__, outputs), *map(row_at.get, inputs)


def _around_reduce(step: Step, command: Reduce, sought: nans.Sought) -> list[Step]:
    """Only the whole group can tell a NaN that the sum made from one that a peer brought."""
    inputs = _inexact(step.reads[: len(command.metas)])
    if not inputs or command.reduction not in ("sum", "avg", "prod"):
        return [step]
    place, size = inputs[0].signature.place, command.layout.size(command.dims)
    meta = Meta.contiguous((len(inputs), 2), torch.float64, "cpu")
    ours, theirs = place.new_ref(meta), place.new_ref(reduced_meta(meta, size, "stack", False))
    ids = tuple(ref.id for ref in inputs)
    before = NanProbe(ids, (ours.id,), sought, nans.BeforeReduce(_unpadded(inputs)))
    stack = Reduce((ours.id,), (theirs.id,), (meta,), command.layout, command.dims, "stack", False)
    reads = [*_inexact(step.results or step.writes), theirs]
    name = f"The {command.reduction} over {', '.join(command.dims)}"
    rows = (*range(len(inputs)),) * 2
    after = nans.AfterOp(name, len(inputs), _unpadded(reads), (), "", False, True, rows)
    return [
        Step(step.lane, before, inputs, results=[ours]),
        Step(step.lane, stack, [ours], results=[theirs]),
        step,
        _probe(step.lane, sought, after, reads),
    ]


def _not_finite(values: Iterable[object]) -> Iterator[complex]:
    for value in values:
        if isinstance(value, list):
            yield from _not_finite(value)
        elif isinstance(value, float | complex) and not cmath.isfinite(value):
            yield value


def _inexact(refs: Iterable[Ref]) -> list[Ref]:
    dtypes = ((ref, ref.signature.meta.dtype) for ref in refs)
    return [ref for ref, dtype in dtypes if dtype.is_floating_point or dtype.is_complex]


def _probe(lane: Lane, sought: nans.Sought, moment: nans.Moment, reads: Sequence[Ref] = ()) -> Step:
    return Step(lane, NanProbe(tuple(ref.id for ref in reads), (), sought, moment), reads)


_paddings: weakref.WeakKeyDictionary[Signature, nans.Unpadded] = weakref.WeakKeyDictionary()


def _unpadded(refs: Sequence[Ref]) -> tuple[nans.Unpadded, ...]:
    """Ops run on the padding of an uneven part too, and what they make of it means nothing."""
    for ref in refs:
        if (signature := ref.signature) not in _paddings:
            layout, found = signature.place.layout, {}
            split = *unfolded(signature.whole.shape, signature.spread), layout.sizes
            for rank in layout.ranks if signature.sharded else ():
                lengths = tuple(map(len, part_region(*split, [*layout.coords(rank).values()])))
                if lengths != part_shape(*split):
                    found[rank] = part_shape(*split), lengths
            _paddings[signature] = found
    return tuple(_paddings[ref.signature] for ref in refs)
