"""The table of rules, by op name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from amonarch.sharding.rules.calls import Named, OpCall
from amonarch.sharding.rules.labels import Labels
from amonarch.sharding.rules.strategies import OnParts, Parts

#: Computes the op's results from its arguments, which are global tensors. The caller then
#: casts them to the op's dtypes, and copies them to any `out=`.
Composition = Callable[[Parts, Named], object]
#: `None` means that the op has to gather. `Labels` that leave the operands as they lie may depend
#: only on what `precedents.likeness` tells apart. A rule that looks further calls `solve` itself.
Rule = Callable[[OpCall], Labels | OnParts | Composition | None]

SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    """A rule serves every overload of the ops, also those that work in place or take `out=`."""

    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
