"""One call of an op, as a rule sees it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from amonarch.dispatch.traits import traits_of
from amonarch.handles.spread import Copies, Split, Spread
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules.strategies import Operand
from amonarch.torch_compat.dispatcher import Args, Kwargs
from amonarch.torch_compat.operators import OpOverload, schema_of

#: An op's arguments by name, defaults included. Only its schema knows their types.
Named = Mapping[str, Any]


@functools.cache
def _defaults(op: OpOverload) -> Kwargs:
    arguments = schema_of(op).arguments
    return {each.name: each.default_value for each in arguments if each.has_default_value()}


def named(op: OpOverload, args: Args, kwargs: Kwargs) -> Named:
    return {**_defaults(op), **dict(zip(traits_of(op).names, args, strict=False)), **kwargs}


def operands_in(values: Iterable[object]) -> list[Operand]:
    """An op's arguments nest no deeper than a list."""
    flat = (each for v in values for each in (v if isinstance(v, list | tuple) else (v,)))
    return [each for each in flat if isinstance(each, Operand)]


class OpCall:
    """`name` is that of the op's plain variant, and `call[name]` an argument or `None`."""

    def __init__(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        results: Sequence[Meta | None],
        sizes: Sequence[int],
    ) -> None:
        traits = traits_of(op)
        self.op = op
        self.name = traits.name if traits.name.endswith("__") else traits.name.removesuffix("_")
        self.args, self.kwargs = args, kwargs
        self.arguments = named(op, args, kwargs)
        self.results = results
        self.sizes = sizes
        self.operands = operands_in((*args, *kwargs.values()))
        self.out_names = [name for name in traits.names if name in traits.outs]
        self.outs = self.operands_named(*self.out_names)
        self.inputs = [operand for operand in self.operands if operand not in self.outs]
        self.written = set(self.operands_named(*traits.written(self.arguments)))

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def operands_named(self, *names: str) -> list[Operand]:
        return operands_in(map(self.arguments.get, names))

    @property
    def first(self) -> Operand:
        return self.operands[0]

    @property
    def whole(self) -> Spread:
        """The spread in which every rank holds all of a tensor."""
        return (Copies.EQUAL,) * len(self.sizes)

    @property
    def result(self) -> Meta:
        return next(result for result in self.results if result is not None)


def dims_of(dims: int | Iterable[int] | None, ndim: int) -> set[int]:
    """As reductions read their `dim`: none means all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return {dim % ndim for dim in listed} if ndim else set()


def is_split(spread: Spread, dims: Iterable[int]) -> bool:
    split = {relation.dim for relation in spread if isinstance(relation, Split)}
    return not split.isdisjoint(dims)
