"""An op on global tensors that has no plan. It is given one, or else it moves its operands."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from amonarch.dispatch.arguments import Arguments, Template
from amonarch.dispatch.inference import Constant, Inferred
from amonarch.dispatch.ops import dispatch, infer_once, keep_plan
from amonarch.dispatch.plan import Plan, nest
from amonarch.dispatch.special_ops import point_at
from amonarch.dispatch.traits import RUNNING_STATISTICS, Traits, traits_of
from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.caches import remember
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import (
    Handle,
    meta_of,
    offset_of,
    ref_of,
    shown_offset_of,
    spread_of,
    whole_meta_of,
    wrap,
)
from amonarch.handles.issue import check_access, common_place
from amonarch.handles.place import Place
from amonarch.handles.spread import Copies, Partial, Spread, is_global, is_own
from amonarch.movement.parts import mask_padding, part_of
from amonarch.movement.redistribution import redistribute, settled
from amonarch.movement.settling import settle_in_place
from amonarch.protocol.commands import Output, fill_arguments, flatten_returns, structure_of
from amonarch.sharding.ops.composed import run_composed
from amonarch.sharding.ops.memory import bytes_of, in_whole_memory, kept_apart, resize
from amonarch.sharding.ops.mirrors import mirror
from amonarch.sharding.ops.moving import (
    compacted,
    gathered,
    issue,
    moved,
    store,
    without_own,
)
from amonarch.sharding.ops.plans import Misfit, ScalingPlan, plan_on_parts, scales_safely
from amonarch.sharding.rules.choice import choose
from amonarch.sharding.rules.strategies import Composed, OnParts, Operand, Strategy
from amonarch.torch_compat.autograd import running_backward_id
from amonarch.torch_compat.dispatcher import Args, Kwargs, NoFunctionHooks
from amonarch.torch_compat.tensors import base_of
from amonarch.torch_compat.views import bump_versions

aten = torch.ops.aten

_WAYS = 256
_BY_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter"}
_AS_RESHAPES = {"_reshape_alias": aten.view.default, "_reshape_alias_copy": aten.view_copy.default}


def run_global(
    place: Place, traits: Traits, args: Args, kwargs: Kwargs, arguments: Arguments
) -> object:
    if traits.name in _AS_RESHAPES:
        return dispatch(_AS_RESHAPES[traits.name], args[:2], {}, None)
    if scope.current().variations:  # copies of a part draw alike, whatever `vary_rng` says
        with scope.changed(variations=()):
            return run_global(place, traits, args, kwargs, arguments)
    if traits.op is aten.add.Tensor and not kwargs and (terms := _as_terms(arguments.handles)):
        return dispatch(traits.op, terms, {}, None)
    route = place.plans.get((OpRoute, *arguments.key))
    return (route or OpRoute(place, traits, args, kwargs, arguments)).run(args, kwargs, arguments)


def _as_terms(handles: Sequence[Handle]) -> list[Handle] | None:
    """Autograd adds up the gradients of a tensor one by one. If one of them is a partial sum, the
    total stays one, so that a single all-reduce serves however many more are to come."""
    if len(handles) != 2 or running_backward_id() < 0 or torch.is_grad_enabled():
        return None
    a, b = (ref_of(handle).signature for handle in handles)
    if a.place is not b.place or (a.whole.shape, a.whole.dtype) != (b.whole.shape, b.whole.dtype):
        return None
    pairs = [{*pair} for pair in zip(a.spread, b.spread, strict=True)]
    mixed = {Partial(), Copies.EQUAL}
    if mixed not in pairs or any(len(pair) > 1 and pair != mixed for pair in pairs):
        return None
    spread = tuple(Partial() if pair == mixed else pair.pop() for pair in pairs)
    return redistribute(handles, [spread, spread])


@dataclass
class _Way:
    """`wholes` is what the call returns on one device, unless that depends on the data.

    With `compacts`, a view is taken of a contiguous copy, since the part as it lies has none.
    """

    wholes: Inferred | None
    strategy: Strategy
    compacts: bool = False
    plans: dict[Hashable, Plan] = field(default_factory=dict)


class OpRoute:
    """An op for one signature. Its way also depends on which of its operands are parameters."""

    def __init__(
        self, place: Place, traits: Traits, args: Args, kwargs: Kwargs, arguments: Arguments
    ) -> None:
        self._place, self._traits = place, traits
        self._key = tuple(arguments.key)
        self._template = template = Template(traits, args, kwargs, place.mesh.device.type)
        self._labels = template.labels()
        self._writes = template.positions(traits.written(template.bound))
        self._statistics = template.positions(RUNNING_STATISTICS)
        self._ways: dict[Hashable, _Way] = {}
        common_place(arguments.handles, self._labels)
        if any(is_own(r) for handle in arguments.handles for r in spread_of(handle)):
            self._refuse_own(arguments.handles)

    def _refuse_own(self, handles: Sequence[Handle]) -> None:
        """Global tensors may have values of their own along a dimension that none of them uses."""
        parts = [
            spread_of(handle)
            for at, handle in enumerate(handles)
            if is_global(spread_of(handle)) or (at in self._writes and _is_sharded(handle))
        ]
        for axis, name in enumerate(self._place.layout.names if parts else ()):
            relations = [spread[axis] for spread in parts]
            if any(map(is_own, relations)) and all(isinstance(r, Copies) for r in relations):
                continue
            for handle, label in zip(handles, self._labels, strict=True):
                if is_own(spread_of(handle)[axis]):
                    raise UsageError(
                        f"{label} has each rank's own value along {name!r}, so it does not mix "
                        f"with a global tensor. Make its values the parts of one with "
                        f"assemble(tensor, {name}=0), or their sum with {name}='partial'; or take "
                        "the global tensor's parts with local()"
                    )

    def run(self, args: Args, kwargs: Kwargs, arguments: Arguments) -> object:
        traits, handles, scalars = self._traits, arguments.handles, arguments.scalars
        common_place(handles, self._labels)
        check_access(handles, self._labels, self._writes, self._statistics)
        # A position decides a view's offset. Scaling by 0, infinity or NaN resolves a partial sum.
        numbers = tuple(scalars) if traits.positional else scales_safely(scalars)
        roles = [*map(_is_parameter, handles)]
        key = numbers, *roles
        if (way := self._ways.get(key)) is None:
            wholes = self._infer(arguments)
            if wholes is not None and (wholes.reshaped or traits.changes_metadata):
                return self._reshape(wholes, args, kwargs, handles)
            if traits.name in _BY_STRIDES and _is_sharded(handles[0]):
                return self._by_strides(wholes, args, kwargs)
            answers = traits.aliases and not self._writes
            if (
                wholes
                and answers
                and all(isinstance(result, Constant) for result in wholes.results)
            ):
                return nest(wholes.structure, (result[0] for result in wholes.results))
            way = _Way(wholes, self._choose(arguments, roles, wholes))
            if (plan := self._direct_plan(way, args, kwargs, arguments)) is not None:
                shift, shown_shift = self._shifts(args)
                return plan.run(handles, scalars, shift, arguments.generator, 4, shown_shift)
            remember(self._ways, key, way, _WAYS)
            keep_plan(self._place, (OpRoute, *self._key), self)
        if isinstance(way.strategy, Composed):
            result = run_composed(way.strategy, traits.op, args, kwargs, handles, way.wholes)
        elif way.wholes is None or not (traits.aliases or self._writes):
            result = self._run_gathered(arguments)
        elif settle_in_place(handles, way.strategy.inputs):
            return dispatch(traits.op, args, kwargs, None)
        else:
            result = self._run_moved(way, arguments)
        if self._writes and not traits.aliases:  # autograd bumps only what an op returns
            bump_versions([handles[position] for position in self._writes])
        return result

    def _infer(self, arguments: Arguments) -> Inferred | None:
        traits, handles = self._traits, arguments.handles
        offsets = [shown_offset_of(handle) if traits.absolute_offsets else 0 for handle in handles]
        metas = [*map(whole_meta_of, handles)]
        return infer_once(traits, self._template, arguments, metas, offsets)

    def _filled(self, tensors: Sequence[object], scalars: Sequence[object]) -> tuple[Args, Kwargs]:
        args, kwargs = fill_arguments(
            (self._template.args, self._template.kwargs), tensors, scalars
        )
        return args, kwargs

    def _choose(self, arguments: Arguments, roles: list[bool], wholes: Inferred | None) -> Strategy:
        handles, scalars = arguments.handles, arguments.scalars
        if not any(is_global(spread_of(handle)) for handle in handles):
            return self._gathering(wholes)
        results = wholes and [
            r.meta
            if isinstance(r, Output)
            else None
            if isinstance(r, Constant)
            else whole_meta_of(handles[r.position])
            for r in wholes.results
        ]

        def ask(spreads: list[Spread]) -> Strategy:
            metas = map(whole_meta_of, handles)
            args, kwargs = self._filled([*map(Operand, metas, spreads, roles)], scalars)
            return choose(self._traits.op, args, kwargs, results, self._place.layout.sizes)

        spreads = [without_own(spread_of(handle)) for handle in handles]
        strategy = ask(spreads)
        if isinstance(strategy, OnParts) and strategy.scales and not scales_safely(scalars):
            return ask([*map(settled, spreads)])
        return strategy

    def _gathering(self, wholes: Inferred | None) -> OnParts:
        equal, count = self._place.equal, len(self._labels)
        outputs = (equal,) * len(wholes.results if wholes else ())
        return OnParts(self._traits.op, (equal,) * count, (None,) * count, outputs, gathers=True)

    def _shifts(self, args: Args) -> tuple[int, int]:
        """Those of a `select` or `slice`, whose plan serves every position."""
        if not self._traits.positional:
            return 0, 0
        tensor, dim, start = args[:3]
        assert isinstance(tensor, Handle) and isinstance(dim, int) and isinstance(start, int)
        whole = whole_meta_of(tensor)
        first = start % whole.shape[dim] if start < 0 else start
        return first * meta_of(tensor).stride[dim], first * whole.stride[dim]

    def _direct_plan(
        self, way: _Way, args: Args, kwargs: Kwargs, arguments: Arguments
    ) -> Plan | None:
        """If the operands serve as they lie, later calls find the plan as those on handles do."""
        strategy, traits, handles = way.strategy, self._traits, arguments.handles
        if (
            not isinstance(strategy, OnParts)
            or way.wholes is None
            or not (traits.aliases or self._writes)
            or any(fill is not None for fill in strategy.fills)
            or [*strategy.inputs] != [without_own(spread_of(handle)) for handle in handles]
            or not traits.varies.isdisjoint(strategy.replaced)
        ):
            return None
        part_args, part_kwargs = strategy.arguments(args, kwargs)
        if strategy.op is not traits.op:
            theirs = Arguments(traits_of(strategy.op), part_args, part_kwargs)
            if traits.positional or theirs.scalars or arguments.scalars:
                return None
        kind = ScalingPlan if strategy.scales and arguments.scalars else Plan
        call = self._place, strategy, part_args, part_kwargs, way.wholes
        is_same = strategy.op is traits.op and not strategy.replaced
        parsed = (arguments, self._template) if is_same else None
        try:
            plan = plan_on_parts(*call, shifts=self._shifts(args), kind=kind, parsed=parsed)
        except Misfit:
            return None
        if isinstance(plan, ScalingPlan):
            plan.otherwise = self._run_again
        is_alike = strategy.op is traits.op and traits.sizes.issuperset(strategy.replaced)
        plan.is_resizable &= is_alike and strategy.is_precedent
        keep_plan(self._place, self._key, plan)
        return plan

    def _run_again(self, handles: Sequence[Handle], scalars: list[object]) -> object:
        args, kwargs = self._filled(handles, scalars)
        with NoFunctionHooks():
            return self.run(args, kwargs, Arguments(self._traits, args, kwargs))

    def _run_moved(self, way: _Way, arguments: Arguments) -> object:
        strategy, wholes, handles = way.strategy, way.wholes, arguments.handles
        assert isinstance(strategy, OnParts) and wholes is not None
        outputs = (result for result in wholes.results if isinstance(result, Output))
        viewed = {output.storage for output in outputs if output.storage is not None}
        capture = open_capture()
        mark = None if capture is None else capture.mark()
        operands = moved(handles, strategy.inputs)
        for at, fill in enumerate(strategy.fills):
            if fill is not None:
                operands[at] = mask_padding(operands[at], fill)
            if at in viewed and way.compacts:
                operands[at] = compacted(operands[at])
        copies = [at for at, handle in enumerate(handles) if operands[at] is not handle]
        mirrored = viewed.intersection(copies)
        for at in mirrored:
            mirror(copy := operands[at], handles[at])
            operands[at] = wrap(ref_of(copy), offset_of(copy), shown_offset_of(handles[at]))

        args, kwargs = strategy.arguments(*self._filled(operands, arguments.scalars))
        theirs = Arguments(traits_of(strategy.op), args, kwargs)
        if (plan := way.plans.get(key := tuple(theirs.key))) is None:
            try:
                plan = way.plans[key] = plan_on_parts(
                    self._place, strategy, args, kwargs, wholes, mirrored=bool(mirrored)
                )
            except Misfit:
                if viewed and not way.compacts:
                    way.compacts = True
                elif strategy != self._gathering(wholes):
                    way.strategy = self._gathering(wholes)
                else:
                    raise
                way.plans.clear()
                if capture and mark is not None:  # a recording must not differ from the next one
                    capture.roll_back(mark, "it was never made", "it was never sent")
                return self._run_moved(way, arguments)
        result = plan.run(theirs.handles, theirs.scalars, 0, arguments.generator)
        written = [at for at in copies if at in self._writes]
        store([handles[at] for at in written], [operands[at] for at in written])
        return _swapped(result, {id(operands[at]): handles[at] for at in written})

    def _run_gathered(self, arguments: Arguments) -> object:
        """For an op whose results depend on the data, or that only checks its operands."""
        traits, handles = self._traits, arguments.handles
        outs = self._template.positions(traits.outs)
        others = iter(gathered([handle for at, handle in enumerate(handles) if at not in outs]))
        operands = [
            issue(aten.new_zeros.default, part_of(handle), [0]) if at in outs else next(others)
            for at, handle in enumerate(handles)
        ]
        args, kwargs = self._filled(operands, arguments.scalars)
        if arguments.generator is not None and "generator" in kwargs:
            kwargs = {**kwargs, "generator": arguments.generator}
        result = dispatch(traits.op, args, kwargs, None)
        for at in self._writes:
            handle, value = handles[at], operands[at]
            if whole_meta_of(handle).shape != meta_of(value).shape:
                resize(handle, meta_of(value), shown_offset_of(handle), self._labels[at])
            if ref_of(value).shared_storage() is not ref_of(handle).storage:
                store([handle], [value])
        return _swapped(result, {id(operands[at]): handles[at] for at in self._writes})

    def _reshape(
        self, wholes: Inferred, args: Args, kwargs: Kwargs, handles: Sequence[Handle]
    ) -> object:
        """For an op that changes a handle's shape or strides, and for an `out=` of another size."""
        traits = self._traits
        if traits.changes_metadata and not traits.name.startswith("resize"):
            if wholes.reshaped:
                packet = getattr(aten, traits.name.removesuffix("_"))
                op = getattr(packet, traits.label.rpartition(".")[2], None) or packet.int
                point_at(handles[0], issue(op, *args, **kwargs))
            return args[0]
        for at, (meta, offset) in wholes.reshaped.items():
            offset += 0 if traits.absolute_offsets else shown_offset_of(handles[at])
            resize(handles[at], meta, offset, self._labels[at])
        return args[0] if traits.changes_metadata else dispatch(traits.op, args, kwargs, None)

    def _by_strides(self, wholes: Inferred | None, args: Args, kwargs: Kwargs) -> object:
        tensor, reach = args[0], None
        assert isinstance(tensor, Handle)
        is_view = self._traits.name == "as_strided"
        if is_view and wholes is not None and isinstance(view := wholes.results[0], Output):
            reach = bytes_of(view.meta, shown_offset_of(tensor) + view.offset)
        result = issue(self._traits.op, in_whole_memory(tensor, reach), *args[1:], **kwargs)
        return kept_apart(result) if is_view else result


def _is_sharded(handle: Handle) -> bool:
    return bool(ref_of(handle).signature.sharded)


def _is_parameter(handle: Handle) -> bool:
    return isinstance(handle, nn.Parameter) or isinstance(base_of(handle), nn.Parameter)


def _swapped(result: object, originals: dict[int, Handle]) -> object:
    """An op that was run on copies returns the tensors that it was given."""
    if not originals:
        return result
    flat: Iterator[object] = (originals.get(id(value), value) for value in flatten_returns(result))
    return nest(structure_of(result), flat)
