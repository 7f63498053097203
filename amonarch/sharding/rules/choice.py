"""The one entry to the rules."""

from __future__ import annotations

from collections.abc import Sequence

from amonarch.handles.spread import Copies, Split
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules.strategies import OnParts, Operand, Strategy
from amonarch.shipping import trees
from amonarch.torch_compat.private import Args, Kwargs, OpOverload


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
    operands = trees.find((args, kwargs), Operand)
    equal = (Copies.EQUAL,) * len(sizes)
    return OnParts(
        op,
        (equal,) * len(operands),
        (None,) * len(operands),
        (equal,) * len(results or ()),
        gathers=any(isinstance(r, Split) for operand in operands for r in operand.spread),
    )
