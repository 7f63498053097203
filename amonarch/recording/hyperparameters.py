"""Lets an optimizer's floats, such as `lr` and the count of its steps, change between replays.

While a function is recorded, each is a float subclass that remembers the arithmetic done with it.
Ops receive plain floats, so every result is given a value of its own, by which it is found again.
"""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Hashable
from typing import cast

Formula = Callable[[], float]

_NUDGE = 1e-9


class HyperparameterTrace:
    """`formulas` compute each traced value anew, and `branches` must all stay true.

    Two traces with one `seed` use the same stand-ins.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = random.SystemRandom().getrandbits(64) if seed is None else seed
        self.inputs: list[Formula] = []
        self.formulas: dict[float, Formula] = {}
        self.branches: list[Callable[[], bool]] = []
        #: Whether code other than torch's has had a traced value, and may use it untraced.
        self.is_exposed = False
        #: Whether one has certainly gone where tracing cannot follow.
        self.has_escaped = False
        #: So that the same arithmetic for each of many parameters is done once in a replay.
        self.known: dict[Hashable, object] = {}
        self._random = random.Random(self.seed)

    def stand_in(self, read: Formula, counts: bool = False) -> Traced:
        self.inputs.append(read)
        return Traced(read(), read, self, counts)

    def inherit(self, seed: int, read: Formula) -> None:
        """A seed of another recording, which `read` gives as that one's replay had it."""
        self.inputs.append(read)
        self.formulas[seed] = read

    def value_for(self, exact: float, formula: Formula) -> float:
        """Nearly `exact`, and equal to no other float in the program."""
        if not math.isfinite(exact):
            self.has_escaped = True
            return exact
        near, value = exact if abs(exact) > _NUDGE**3 else _NUDGE**3, exact
        while value == exact or value in self.formulas:
            value = near * (1 + _NUDGE * self._random.random())
        self.formulas[value] = formula
        return value


class Traced(float):
    """It `counts` if it follows from a count of steps, and so is new at every call."""

    exact: float
    formula: Formula
    trace: HyperparameterTrace
    counts: bool

    def __new__(
        cls, exact: float, formula: Formula, trace: HyperparameterTrace, counts: bool
    ) -> Traced:
        traced = super().__new__(cls, trace.value_for(exact, formula))
        traced.exact, traced.formula, traced.trace, traced.counts = exact, formula, trace, counts
        return traced

    def __neg__(self) -> Traced:
        return self._then(operator.neg)

    def __abs__(self) -> Traced:
        return self._then(abs)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        # A second recording shows what became of a setting, but a count may be tested just once.
        self.trace.has_escaped |= self.counts
        return self.real

    def __int__(self) -> int:
        self.trace.has_escaped = True
        return int(self.exact)

    def _then(self, function: Callable[[float], float]) -> Traced:
        ours, known, key = self.formula, self.trace.known, (function, self.real)
        if key not in known:
            exact = function(self.exact)
            known[key] = Traced(exact, lambda: function(ours()), self.trace, self.counts)
        return cast(Traced, known[key])


def current(value: object) -> object:
    """What a value that a body returned or assigned is for the present settings."""
    return value.formula() if type(value) is Traced else value


def _formula(function: Callable[[float, float], float], a: float, b: float) -> Formula:
    """One of the two is traced."""
    if not isinstance(a, Traced):
        second = b.formula  # type: ignore[attr-defined]
        return lambda: function(a, second())
    first = a.formula
    if not isinstance(b, Traced):
        return lambda: function(first(), b)
    second = b.formula
    return lambda: function(first(), second())


def _exact(value: float) -> float:
    return value.exact if isinstance(value, Traced) else value


def _arithmetic(function: Callable[[float, float], float], swapped: bool) -> Callable[..., object]:
    def method(self: Traced, other: object) -> object:
        if not isinstance(other, int | float):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        exact = function(_exact(a), _exact(b))
        if isinstance(exact, complex):
            self.trace.has_escaped = True
            return exact
        counts = self.counts or (isinstance(other, Traced) and other.counts)
        if (key := (function, repr(a.real), repr(b.real))) not in self.trace.known:
            self.trace.known[key] = Traced(exact, _formula(function, a, b), self.trace, counts)
        return self.trace.known[key]

    return method


def _comparison(function: Callable[[float, float], bool]) -> Callable[..., object]:
    def method(self: Traced, other: object) -> object:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome, again = function(self.exact, _exact(other)), _formula(function, self, other)
        if (key := (function, self.real, other.real)) not in self.trace.known:
            self.trace.known[key] = outcome
            self.trace.branches.append(lambda: again() == outcome)
        return outcome

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Traced, f"__{_name}__", _arithmetic(getattr(operator, _name), swapped=False))
    setattr(Traced, f"__r{_name}__", _arithmetic(getattr(operator, _name), swapped=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Traced, f"__{_name}__", _comparison(getattr(operator, _name)))
