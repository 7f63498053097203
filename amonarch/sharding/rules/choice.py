"""The one entry to the rules."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from amonarch.handles.spread import Split
from amonarch.protocol.commands import flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules import (  # noqa: F401  (they fill the table)
    attention,
    borrowed,
    images,
    indexing,
    losses,
    norms,
    pointwise,
    precedents,
    products,
    reductions,
    shapes,
)
from amonarch.sharding.rules.calls import OpCall, named
from amonarch.sharding.rules.labels import Labels, solve
from amonarch.sharding.rules.strategies import Composed, OnParts, Parts, Strategy
from amonarch.sharding.rules.table import RULES, Composition
from amonarch.torch_compat.dispatcher import Args, Kwargs
from amonarch.torch_compat.operators import OpOverload


def choose(
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
    results: Sequence[Meta | None] | None,
    sizes: Sequence[int],
) -> Strategy:
    """How to run a call whose tensors are `Operand`s on a mesh of these sizes. It never fails.

    `results` are the flat results of the op on the wholes, or `None` if they depend on the data.
    """
    if results is None:
        return _gathered(OpCall(op, args, kwargs, (), sizes))
    likeness = precedents.likeness(op, args, kwargs, results, sizes)
    if (known := precedents.recall(likeness, results, sizes)) is not None:
        return known
    call = OpCall(op, args, kwargs, results, sizes)
    rule = RULES.get(call.name) or pointwise.rule_for(call)
    answer = rule(call) if rule and call.inputs else None
    if answer is None:
        return _gathered(call)
    if isinstance(answer, Labels):
        return precedents.keep(likeness, call, solve(call, answer))
    return answer if isinstance(answer, OnParts) else _composed(call, answer)


def _gathered(call: OpCall) -> OnParts:
    whole, count = call.whole, len(call.operands)
    gathers = any(isinstance(r, Split) for x in call.operands if x.meta.numel for r in x.spread)
    outputs = (whole,) * len(call.results)
    return OnParts(call.op, (whole,) * count, (None,) * count, outputs, gathers=gathers)


def _composed(call: OpCall, compose: Composition) -> Composed:
    op, results, out_names = call.op, call.results, call.out_names

    def run(parts: Parts, *args: object, **kwargs: object) -> object:
        arguments = named(op, args, kwargs)
        returned = compose(parts, arguments)
        made = [
            value.to(meta.dtype) if isinstance(value, torch.Tensor) and meta else None
            for value, meta in zip(flatten_returns(returned), results, strict=True)
        ]
        if out_names:
            outs = flatten_returns([arguments[name] for name in out_names])
            made = [out.copy_(value) for out, value in zip(outs, made, strict=True)]
        return type(returned)(made) if isinstance(returned, tuple | list) else made[0]

    return Composed(run)
