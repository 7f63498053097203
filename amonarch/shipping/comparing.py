"""Whether two objects or two skeletons are equal, although their pickles may differ."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy

from amonarch.shipping.objects import Slot, outline

_COMPARED_AT_ONCE = 1 << 18


def match(ours: bytes, theirs: bytes, count: int) -> list[int] | None:
    """For each of our `count` slots, the one in its place in theirs; `None` if they differ."""
    if ours == theirs:
        return list(range(count))
    pairs: dict[int, int] = {}

    def pair(a: Slot, b: Slot) -> bool:
        return pairs.setdefault(a.number, b.number) == b.number

    if same(outline(ours), outline(theirs), pair) and len(pairs) == count:
        return [pairs[number] for number in range(count)]
    return None


def same(a: object, b: object, slots: Callable[[Slot, Slot], bool] = Slot.__eq__) -> bool:
    """Deep equality in which NaN equals NaN. Equal objects need not pickle to equal bytes."""
    seen: dict[tuple[int, int], object] = {}

    def compare(a: Any, b: Any) -> bool:
        if a is b or (id(a), id(b)) in seen:
            return True
        if type(a) is not type(b):
            return False
        if isinstance(a, Slot):
            return slots(a, b)
        if isinstance(a, numpy.ndarray):
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return False
            if type(a) is not numpy.ndarray:  # it may have more than its elements, such as a mask
                return compare(_contents(a), _contents(b))
            return compare(a.tolist(), b.tolist()) if a.dtype.hasobject else _same_elements(a, b)
        if isinstance(a, float | complex | numpy.generic):
            return bool(a == b or (a != a and b != b))
        if isinstance(a, int | str | bytes | set | frozenset | type):
            return bool(a == b)
        if isinstance(a, types.FunctionType | types.ModuleType):
            return bool(cloudpickle.dumps(a) == cloudpickle.dumps(b))
        seen[id(a), id(b)] = (a, b)  # held, so that the ids stay theirs
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(compare(a[key], b[key]) for key in a)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(compare, a, b))
        try:
            return compare(_contents(a), _contents(b))
        except TypeError:
            return bool(a == b)

    return compare(a, b)


def _same_elements(a: numpy.ndarray[Any, Any], b: numpy.ndarray[Any, Any]) -> bool:
    if a.dtype.names:
        return all(_same_elements(a[name], b[name]) for name in a.dtype.names)
    for start in range(0, a.size, _COMPARED_AT_ONCE):
        x, y = (array.flat[start : start + _COMPARED_AT_ONCE] for array in (a, b))
        if not ((x == y) | ((x != x) & (y != y))).all():
            return False
    return True


def _contents(value: object) -> object:
    """What pickle would write of it."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
