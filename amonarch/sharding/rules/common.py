"""What the rules of several families of ops share."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import torch

from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules.calls import Named, OpCall
from amonarch.sharding.rules.labels import Labels
from amonarch.sharding.rules.strategies import OnParts, Operand, Parts


def broadcast(
    operand: Operand, shape: Sequence[int], labels: Sequence[Hashable] | None = None
) -> list[Hashable]:
    """The operand's labels, if it is broadcast to a shape whose dimensions have these."""
    at = range(len(shape) - operand.ndim, len(shape))
    return [
        None if dim < 0 or size != shape[dim] else dim if labels is None else labels[dim]
        for dim, size in zip(at, operand.shape, strict=True)
    ]


def along(
    call: OpCall, dims: Collection[int], ndim: int, operands: Sequence[Operand] | None = None
) -> Labels:
    """For an op that works along `dims` of `ndim`, and on each position of the others alone.

    A tensor has either all the dimensions, or only the others. Any other tensor is never split.
    """
    kept = [dim for dim in range(ndim) if dim not in dims]
    layouts = {len(kept): kept, ndim: list(range(ndim))}
    operands = call.inputs if operands is None else operands
    shapes = [x.shape for x in (*operands, *call.results) if x and len(x.shape) in layouts]
    sizes = {pair for shape in shapes for pair in zip(layouts[len(shape)], shape, strict=True)}
    alike = {dim for dim in kept if sum(other == dim for other, _ in sizes) == 1}

    def labels(shape: Sequence[int]) -> list[Hashable] | None:
        layout = layouts.get(len(shape))
        return None if layout is None else [dim if dim in alike else None for dim in layout]

    return Labels(
        {x: labels(x.shape) or () for x in operands},
        [result and labels(result.shape) for result in call.results] or [None],
        fills=dict.fromkeys(call.operands_named("index", "indices"), 0),
    )


def keeps_sums(operands: Collection[Operand], result: Meta) -> Collection[Operand]:
    """The operands, if their casts to the result's dtype commute with addition."""

    def inexact(dtype: torch.dtype) -> bool:
        return dtype.is_floating_point or dtype.is_complex

    dtypes = {result.dtype, *(x.meta.dtype for x in operands)}
    alike = len(dtypes) == 1 and torch.bool not in dtypes
    wide = all(dtype.itemsize > 1 for dtype in dtypes)  # 8-bit floats have no sum
    return operands if alike or (wide and all(map(inexact, dtypes))) else ()


def precise(tensor: torch.Tensor) -> torch.Tensor:
    """Torch's kernels compute in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def on_parts(parts: Parts, call: OpCall, plan: OnParts, given: Named) -> Named:
    """The arguments without any `out=`, and with each tensor's part as the plan wants it."""
    wanted = dict(zip(call.operands, zip(plan.inputs, plan.fills, strict=True), strict=True))

    def part(operand: object, value: object) -> object:
        if isinstance(operand, Operand) and isinstance(value, torch.Tensor):
            return parts.of(value, *wanted[operand])
        if isinstance(operand, list | tuple) and isinstance(value, list | tuple):
            return list(map(part, operand, value))
        return value

    return {
        name: part(call[name], value) for name, value in given.items() if name not in call.out_names
    }
