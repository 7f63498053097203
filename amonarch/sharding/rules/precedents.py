"""Carries a strategy over to a call of other sizes, as when a batch has a new sequence length.

A rule's labels depend only on which of a call's sizes are equal, and which are 0 or 1. The sizes
themselves matter only if an operand has to move or is padded, and no such strategy is kept.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Hashable, Sequence

from amonarch.dispatch.traits import traits_of
from amonarch.handles.caches import remember
from amonarch.handles.spread import Split, Spread, part_shape
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules.calls import OpCall
from amonarch.sharding.rules.strategies import OnParts, Operand
from amonarch.torch_compat.dispatcher import Args, Kwargs
from amonarch.torch_compat.operators import OpOverload

_KEPT = 4096
#: The arguments that only repeat the first result's shape.
_SIZES = frozenset({"size", "input_sizes", "input_size"})

_strategies: dict[Hashable, OnParts] = {}


def likeness(
    op: OpOverload, args: Args, kwargs: Kwargs, results: Sequence[Meta | None], sizes: Sequence[int]
) -> Hashable:
    """Equal for two calls if a strategy that is kept for one serves the other."""
    traits, numbers = traits_of(op), {0: 0, 1: 1}
    key: list[object] = [traits, *sizes]
    first = results[0].shape if results and results[0] else ()

    def add(name: str, value: object) -> None:
        if type(value) is Operand:
            shape = value.meta.shape
            key.extend([numbers.setdefault(size, len(numbers)) for size in shape])
            key.append((value.meta.dtype, value.spread))
            for relation in value.spread:
                if type(relation) is Split and relation.dim:  # where a view would put the split
                    outside = math.prod(shape[: relation.dim])
                    key.extend([n == outside for n in itertools.accumulate(first, operator.mul)])
        elif type(value) is list:
            key.append((list, len(value)))
            for item in () if name in _SIZES else value:
                add(name, item)
        else:
            key.append((name, type(value) if name in traits.varies else value))

    for name, value in (*zip(traits.names, args, strict=False), *kwargs.items()):
        add(name, value)
    for result in results:
        if result is not None:
            key += [numbers.setdefault(size, len(numbers)) for size in result.shape]
        key.append(result and result.dtype)
    ranks = math.prod(sizes)
    return *key, *[math.gcd(size, ranks) for size in numbers]


def recall(key: Hashable, results: Sequence[Meta | None], sizes: Sequence[int]) -> OnParts | None:
    strategy = _strategies.get(key)
    if strategy is None or not strategy.replaced or results[0] is None:
        return strategy
    shape = list(part_shape(results[0].shape, strategy.outputs[0], sizes))
    return dataclasses.replace(strategy, replaced=dict.fromkeys(strategy.replaced, shape))


def keep(key: Hashable, call: OpCall, strategy: OnParts) -> OnParts:
    """`strategy` must have been solved from labels. It comes back marked, if it is kept."""
    tensors = zip(
        (*(x.meta for x in call.operands), *call.results),
        (*strategy.inputs, *strategy.outputs),
        strict=True,
    )
    if (
        strategy.inputs == tuple(x.spread for x in call.operands)
        and _SIZES.issuperset(strategy.replaced)
        and all(_is_even(meta.shape, spread, call.sizes) for meta, spread in tensors if meta)
    ):
        strategy = dataclasses.replace(strategy, is_precedent=True)
        remember(_strategies, key, strategy, _KEPT)
    return strategy


def _is_even(shape: Sequence[int], spread: Spread, sizes: Sequence[int]) -> bool:
    splits = [(r, size) for r, size in zip(spread, sizes, strict=True) if isinstance(r, Split)]
    return all(
        split == Split(split.dim)
        and shape[split.dim] % math.prod(size for r, size in splits if r.dim == split.dim) == 0
        for split, _ in splits
    )
