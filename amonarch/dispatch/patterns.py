"""Carries what an op returned for some sizes over to other sizes, with no run on fake tensors.

Many ops only ask which of their sizes are equal, which are 0 or 1, and in what order the dimensions
lie. Each size of their results is one of those given, or follows from them. Calls that agree in all
that have one pattern, and so one answer.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from amonarch.dispatch.arguments import Template
from amonarch.dispatch.traits import Traits
from amonarch.handles.place import Signature
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.dispatcher import Kwargs
from amonarch.torch_compat.settings import current_settings


class Outline(NamedTuple):
    """A dense tensor whose sizes are given by their numbers in a `SizePattern`."""

    numbers: tuple[int, ...]
    innermost_first: Sequence[int]
    like: Meta


class SizePattern:
    """Numbers a call's sizes in the order in which they first appear. 0 and 1 keep theirs."""

    def __init__(self, metas: Sequence[Meta]) -> None:
        self._numbers = {0: 0, 1: 1}
        #: Calls with equal keys have one pattern.
        self.key: list[object] = [(self.numbered(meta.shape), _layout(meta)) for meta in metas]

    def numbered(self, sizes: Any) -> object:
        numbers = self._numbers
        if type(sizes) is list or type(sizes) is tuple:
            return tuple([n if n < 0 else numbers.setdefault(n, len(numbers)) for n in sizes])
        return self.numbered([sizes]) if type(sizes) is int else sizes

    def outline(self, meta: Meta) -> Outline | None:
        shape, stride = meta.shape, meta.stride
        if not self._numbers.keys() >= {*shape}:
            return None
        order = sorted(range(len(shape)), key=lambda dim: (stride[dim], shape[dim] > 1))
        outline = Outline(tuple(self._numbers[size] for size in shape), order, meta)
        return outline if self.filled(outline) == meta else None

    def filled(self, outline: Outline) -> Meta:
        shape = tuple(map([*self._numbers].__getitem__, outline.numbers))
        strides, step = [1] * len(shape), 1
        for dim in outline.innermost_first:
            strides[dim] = step
            step *= shape[dim] or 1
        return Meta(shape, tuple(strides), *outline.like[2:])


def pattern_of_call(
    traits: Traits, template: Template, metas: Sequence[Meta], scalars: Sequence[object]
) -> SizePattern:
    pattern = SizePattern(metas)
    pattern.key += traits, current_settings(), *map(type, scalars)
    bound = dict(template.bound)
    if traits.name in _DERIVED_SIZES:
        pattern.key.append(pattern.numbered(_DERIVED_SIZES[traits.name](metas, bound)))
    for name, value in bound.items():
        pattern.key += name, pattern.numbered(value) if name in traits.sizes else repr(value)
    return pattern


def pattern_of_plan(
    traits: Traits, key: Sequence[object], args: Sequence[Any], kwargs: Kwargs
) -> SizePattern | None:
    """Of a call and its plan's key. Parts and wholes count."""
    if (has_own_sizes := traits.sizes or traits.name in _DERIVED_SIZES) and kwargs:
        return None
    if traits.is_sized:  # `Plan.resized` writes that argument anew
        key = [item for item in key if item != tuple(args[1])]
    metas, rest = [], list[object]()
    for item in key:
        if type(item) is not Signature:
            rest.append(item)
            continue
        metas.append(item.meta)
        rest += item.place, item.spread
        if item.sharded:
            metas.append(item.whole)
            # Where the parts of one tensor are even, so are those of another in this proportion.
            sizes = zip(item.meta.shape, item.whole.shape, strict=True)
            rest.append(tuple([part and whole / part for part, whole in sizes]))
    pattern = SizePattern(metas)
    if has_own_sizes:
        bound = dict(zip(traits.names, args, strict=False))
        rest += [pattern.numbered(bound.get(name)) for name in traits.sizes]
        if traits.name in _DERIVED_SIZES:  # along a dimension that is whole on every rank
            wholes = [item.whole for item in key if type(item) is Signature]
            rest += pattern.numbered(_DERIVED_SIZES[traits.name](wholes, bound)), bound.get("shape")
    pattern.key += rest
    return pattern


@functools.lru_cache(maxsize=1024)
def _layout(meta: Meta) -> Hashable:
    steps = sorted({0, 1, *meta.stride})
    return *map(steps.index, meta.stride), meta.is_dense, *meta[2:]


def _joined(metas: Sequence[Meta], bound: dict[str, Any]) -> list[int]:
    """`cat` skips an empty vector, whatever the dimension."""
    dim = bound.get("dim", 0)
    return [sum(meta.shape[dim] for meta in metas if -len(meta.shape) <= dim < len(meta.shape))]


def _counted(metas: Sequence[Meta], bound: dict[str, Any]) -> list[int]:
    """The length then stands for the bounds, which leave `bound`."""
    start, end, step = bounds = bound.get("start", 0), bound["end"], bound.get("step", 1)
    is_plain = all(type(n) is int and abs(n) < 1 << 24 for n in bounds)  # exact even as floats
    if not (is_plain and step and (length := len(range(start, end, step)))):
        return []
    for name in ("start", "end", "step"):
        bound.pop(name, None)
    return [length]


def _padded(metas: Sequence[Meta], bound: dict[str, Any]) -> list[int]:
    shape, pad = metas[0].shape, bound["pad"]
    if min(pad, default=0) < 0:  # whether so much can be cut off depends on the sizes themselves
        bound["shape"] = shape
    pairs = zip(reversed(shape), pad[::2], pad[1::2], strict=False)
    return [*map(sum, pairs)]


#: For the ops that work out sizes of their own. Each may change `bound` to suit.
_DERIVED_SIZES = {"cat": _joined, "arange": _counted, "constant_pad_nd": _padded}
