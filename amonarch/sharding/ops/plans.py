"""The plan by which each rank runs an op on its parts, and whose results are global tensors."""

from __future__ import annotations

import cmath
from collections.abc import Callable, Sequence
from typing import Any

from amonarch.dispatch.arguments import Arguments, Template
from amonarch.dispatch.inference import Constant, Inferred, Same
from amonarch.dispatch.ops import infer_once
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.relations import Relations, relate
from amonarch.dispatch.traits import Traits, traits_of
from amonarch.handles.handle import Handle, offset_of, ref_of
from amonarch.handles.place import Place, laid_out_like
from amonarch.handles.spread import Split, Spread, part_shape
from amonarch.protocol.commands import Output
from amonarch.protocol.metadata import Meta
from amonarch.sharding.ops.moving import with_own
from amonarch.sharding.rules.strategies import OnParts
from amonarch.torch_compat.dispatcher import Args, Kwargs


class Misfit(Exception):
    """The op cannot run on these parts, or does not give the parts of its results."""


class ScalingPlan(Plan):
    """Scales a partial sum. By 0 or by infinity, the terms could give another NaN than the sum."""

    otherwise: Callable[[Sequence[Handle], list[object]], object]

    def run(self, handles: Sequence[Handle], scalars: list[object], *rest: Any) -> object:  # type: ignore[override]
        if scales_safely(scalars):
            return super().run(handles, scalars, *rest)
        return self.otherwise(handles, scalars)


def scales_safely(scalars: Sequence[Any]) -> bool:
    return all(scalar and cmath.isfinite(scalar) for scalar in scalars)


def has_split(spread: Spread) -> bool:
    return any(isinstance(relation, Split) for relation in spread)


def laid_out_for(part: Meta, whole: Meta, spread: Spread) -> Meta:
    """The layout that a new part needs, for every view of its whole to be a view of it too."""
    if not has_split(spread):
        return whole
    if not whole.is_dense or part.same_layout((ordered := laid_out_like(whole, part.shape)).stride):
        return part
    return ordered


def plan_on_parts(
    place: Place,
    strategy: OnParts,
    args: Args,
    kwargs: Kwargs,
    wholes: Inferred,
    *,
    mirrored: bool = False,
    shifts: tuple[int, int] = (0, 0),
    kind: type[Plan] = Plan,
    parsed: tuple[Arguments, Template] | None = None,
) -> Plan:
    """The arguments are those for the parts, with the spreads that `strategy` asks for.

    `wholes` is what the call returns on one device. `shifts` are those that `Plan.run` is given.
    `parsed` spares taking the arguments apart, if the caller has done so.
    """
    traits = traits_of(strategy.op)
    arguments, template = parsed or (
        Arguments(traits, args, kwargs),
        Template(traits, args, kwargs, place.mesh.device.type),
    )
    inputs = [ref_of(handle).signature for handle in arguments.handles]
    parts = _infer_parts(traits, template, arguments)
    if parts.reshaped or len(parts.results) != len(wholes.results):
        raise Misfit(traits.label)

    results: list[Output | Same | Constant] = []
    spreads: list[Spread] = []
    shown: list[tuple[Meta, int] | None] = []
    for at, (part, whole) in enumerate(zip(parts.results, wholes.results, strict=True)):
        if not isinstance(whole, Output):
            results.append(whole)
            continue
        spread, opaque = strategy.outputs[at], at in traits.unchecked
        shape = part_shape(whole.meta.shape, spread, place.layout.sizes)
        if not isinstance(part, Output) or part.meta.dtype != whole.meta.dtype:
            raise Misfit(traits.label)
        if part.meta.shape != shape and not opaque:
            raise Misfit(traits.label)
        if part.storage is None:
            part = part if opaque else Output(laid_out_for(part.meta, whole.meta, spread))
            shown.append((whole.meta, 0) if has_split(spread) else None)
        else:
            base = inputs[part.storage]
            apart = mirrored or has_split(spread) or base.whole is not base.meta
            shown.append((whole.meta, whole.offset - shifts[1]) if apart else None)
        results.append(part)
        spreads.append(spread)

    own = relate(place, traits, template, [signature.spread for signature in inputs], len(spreads))
    made = [*map(with_own, spreads, own.made)]
    written = {at: with_own(strategy.inputs[at], spread) for at, spread in own.written.items()}
    varying = [
        name
        for axis, name in enumerate(place.layout.names)
        if name in own.varying
        or any(isinstance(s[axis], Split) for s in (*made, *written.values()))
    ]
    relations = Relations(made, written, tuple(varying))
    inferred = Inferred(results, wholes.structure, {})
    return kind(place, traits, template, inputs, inferred, shifts[0], relations, shown)


def _infer_parts(traits: Traits, template: Template, arguments: Arguments) -> Inferred:
    metas = [ref_of(handle).signature.meta for handle in arguments.handles]
    offsets = [offset_of(handle) if traits.absolute_offsets else 0 for handle in arguments.handles]
    try:
        inferred = infer_once(traits, template, arguments, metas, offsets)
    except Exception as error:  # the call is valid on the wholes, so the user is not at fault
        raise Misfit(traits.label) from error
    if inferred is None:
        raise Misfit(traits.label)
    return inferred
