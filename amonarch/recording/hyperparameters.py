"""Lets an optimizer's floats, such as `lr`, change between replays.

While a function is recorded, each is a float subclass that remembers the arithmetic done with it.
Ops receive plain floats, so every result is given a value of its own, by which it is found again.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Sequence

Formula = Callable[[], float]

_NUDGE = 1e-9
_random = random.SystemRandom()


class HyperparameterTrace:
    """`formulas` compute each traced value anew, and `branches` must all stay true.

    `values` are the stand-ins that were used. `again` repeats those of an earlier trace.
    """

    def __init__(self, again: Sequence[float] = ()) -> None:
        self.inputs: list[Formula] = []
        self.values: list[float] = []
        self.formulas: dict[float, Formula] = {}
        self.branches: list[Callable[[], bool]] = []
        #: Whether code other than torch's has had a traced value, and may use it untraced.
        self.is_exposed = False
        #: Whether one has certainly gone where tracing cannot follow.
        self.has_escaped = False
        self._again = iter(again)

    def stand_in(self, read: Formula) -> Traced:
        """Nearly the value of `read()`, and equal to no other float in the program."""
        self.inputs.append(read)
        self.values.append(next(self._again, None) or _nudged(read() or _NUDGE**3))
        return Traced(self.values[-1], read(), read, self)


def _nudged(value: float) -> float:
    return value * (1 - _NUDGE * _random.random())


class Traced(float):
    exact: float
    formula: Formula
    trace: HyperparameterTrace

    def __new__(
        cls, value: float, exact: float, formula: Formula, trace: HyperparameterTrace
    ) -> Traced:
        traced = super().__new__(cls, value)
        traced.exact, traced.formula, traced.trace = exact, formula, trace
        if value:  # zero times anything is the same zero as everybody's
            trace.formulas[value] = formula
        return traced

    def __neg__(self) -> Traced:
        return Traced(-float(self), -self.exact, lambda: -self.formula(), self.trace)

    def __bool__(self) -> bool:
        return self != 0


def current(value: object) -> object:
    """What a value that a body returned or assigned is for the present settings."""
    return value.formula() if type(value) is Traced else value


def _parts(value: float) -> tuple[float, Formula]:
    return (value.exact, value.formula) if isinstance(value, Traced) else (value, lambda: value)


def _arithmetic(function: Callable[[float, float], float], swapped: bool) -> Callable[..., object]:
    def apply(ours: float, theirs: float) -> float:
        return function(theirs, ours) if swapped else function(ours, theirs)

    def method(self: Traced, other: object) -> object:
        if not isinstance(other, int | float):
            return NotImplemented
        ours, (exact, theirs) = self.formula, _parts(other)
        value = apply(float(self), float(other))
        if not isinstance(other, Traced) and value == other:
            value = _nudged(value)  # the traced part was rounded away
        return Traced(value, apply(self.exact, exact), lambda: apply(ours(), theirs()), self.trace)

    return method


def _comparison(function: Callable[[float, float], bool]) -> Callable[..., object]:
    def method(self: Traced, other: object) -> object:
        if not isinstance(other, int | float):
            return NotImplemented
        ours, (exact, theirs) = self.formula, _parts(other)
        outcome = function(self.exact, exact)
        self.trace.branches.append(lambda: function(ours(), theirs()) == outcome)
        return outcome

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), swapped=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, _name), swapped=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Traced, f"__{_name}__", _comparison(getattr(operator, _name)))
