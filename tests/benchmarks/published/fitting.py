"""Fits constants of a `Hardware` to measured times."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy

import amonarch


class Timed(Protocol):
    def seconds(self, hardware: amonarch.Hardware) -> float: ...


class Constant(NamedTuple):
    """A field of `Hardware`, a first guess, and the range in which it is plausible."""

    name: str
    guess: float
    least: float
    most: float

    def linear(self, value: float) -> float:
        """To and from the scale on which time is linear in it, or nearly so."""
        return value if self.name.endswith(("_latency", "_overhead")) else 1 / value


_NUDGE = 0.03
_NOISE = 0.01  # errors below this count by their squares


def fit(
    hardware: amonarch.Hardware,
    constants: list[Constant],
    parts: dict[str, list[tuple[Timed, float]]],
    rounds: int,
) -> amonarch.Hardware:
    """Gauss-Newton on the sum of the parts' mean errors."""
    rows = list(parts.values())
    steps = [step for some in rows for step in some]
    weights = numpy.concatenate([numpy.full(len(some), 1 / len(some)) for some in rows])
    unit = numpy.array([c.linear(c.guess) for c in constants])
    bounds = numpy.sort([[c.linear(c.least), c.linear(c.most)] for c in constants]) / unit[:, None]

    def at(point: numpy.ndarray) -> amonarch.Hardware:
        values = zip(constants, (point * unit).tolist(), strict=True)
        return hardware.replace(**{c.name: c.linear(value) for c, value in values})

    def errors_on(candidate: amonarch.Hardware) -> numpy.ndarray:
        return numpy.array([step.seconds(candidate) / seconds - 1 for step, seconds in steps])

    def show(errors: numpy.ndarray) -> None:
        each = numpy.split(abs(errors), numpy.cumsum([len(some) for some in rows])[:-1])
        print(*(f"{p}: {e.mean():.1%}." for p, e in zip(parts, each, strict=True)))
        print(*(f"  {c.name}={getattr(at(point), c.name):.3g}," for c in constants), flush=True)

    point = numpy.ones(len(constants))
    show(errors := errors_on(at(point)))
    for _ in range(rounds):
        nudged = point + _NUDGE * numpy.eye(len(point))
        slopes = numpy.array([errors_on(at(near)) - errors for near in nudged]) / _NUDGE
        point = _descend(point, errors, slopes, weights, bounds)
        show(errors := errors_on(at(point)))
    return at(point)


def _descend(point, errors, slopes, weights, bounds) -> numpy.ndarray:
    """The best point within `bounds` if the errors were linear, by reweighted least squares."""
    point = point.copy()
    for _ in range(5000):
        for at, slope in enumerate(slopes):
            pull = slope * weights / numpy.maximum(abs(errors), _NOISE)
            if slope.any():
                best = numpy.clip(point[at] - pull @ errors / (pull @ slope), *bounds[at])
                errors, point[at] = errors + (best - point[at]) * slope, best
    return point
