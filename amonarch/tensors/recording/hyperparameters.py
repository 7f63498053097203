"""Lets an optimizer's floats, such as `lr`, change between replays.

While `step` is recorded, each is a float subclass that remembers the arithmetic done with it. Ops
receive plain floats, so every result is given a value of its own, by which it is found again.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable
from typing import Any

Formula = Callable[[], float]

_NUDGE = 1e-9
_random = random.SystemRandom()


class Traced(float):
    formula: Formula
    _formulas: dict[float, Formula]

    def __new__(cls, value: float, formula: Formula, formulas: dict[float, Formula]) -> Traced:
        traced = super().__new__(cls, value)
        traced.formula, traced._formulas = formula, formulas
        if value:  # zero times anything is the same zero as everybody's
            formulas[value] = formula
        return traced

    def __neg__(self) -> Traced:
        return Traced(-float(self), lambda: -self.formula(), self._formulas)


def stand_in(read: Formula, formulas: dict[float, Formula]) -> Traced:
    """Nearly the value of `read()`, and equal to no other float in the program."""
    return Traced((read() or _NUDGE**3) * (1 - _NUDGE * _random.random()), read, formulas)


def _arithmetic(function: Callable[[Any, Any], float], swapped: bool) -> Any:
    def apply(ours: float, theirs: float) -> float:
        return function(theirs, ours) if swapped else function(ours, theirs)

    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        ours, theirs = self.formula, other.formula if isinstance(other, Traced) else lambda: other
        value = apply(float(self), float(other))
        if value == other and not isinstance(other, Traced):
            value *= 1 - _NUDGE * _random.random()  # the traced part was rounded away
        return Traced(value, lambda: apply(ours(), theirs()), self._formulas)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), swapped=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, _name), swapped=True))
