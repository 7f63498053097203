"""Fits the constants of the a100 preset to the rows that `a100.py` leaves out, and prints them."""

from __future__ import annotations

import argparse
import gc
from pathlib import Path
from typing import NamedTuple

import numpy
from a100 import ALL_REDUCE, MANY_NODES, ONE_NODE, Part, recorded

import amonarch


class Constant(NamedTuple):
    """A field of `Hardware`, a first guess, and the range in which it is plausible."""

    name: str
    guess: float
    least: float
    most: float

    def linear(self, value: float) -> float:
        """To and from the scale on which time is linear in it, or nearly so."""
        return value if self.name.endswith(("_latency", "_overhead")) else 1 / value


OF_LINKS = [
    Constant("link_efficiency", 0.8, 0.5, 0.92),
    Constant("link_latency", 2e-6, 0.5e-6, 10e-6),
    Constant("collective_overhead", 30e-6, 5e-6, 100e-6),
    Constant("collective_bandwidth", 1e12, 2e11, 2e12),
]
OF_STEPS = [
    Constant("flops_efficiency", 0.8, 0.5, 0.9),
    Constant("memory_efficiency", 0.7, 0.4, 0.9),
    Constant("launch_overhead", 5e-6, 1e-6, 8e-6),
    Constant("dispatch_overhead", 35e-6, 5e-6, 60e-6),
    Constant("network_efficiency", 0.7, 0.3, 0.95),
]
_NUDGE = 0.03
_NOISE = 0.01  # errors below this count by their squares


def fit(
    hardware: amonarch.Hardware,
    constants: list[Constant],
    parts: list[Part],
    options: argparse.Namespace,
) -> amonarch.Hardware:
    """Gauss-Newton on the sum of the parts' mean errors."""
    rows = [part.fitted(options.folder) for part in parts]
    steps = [(recorded(row, options.cache), row.seconds) for some in rows for row in some]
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
        print(*(f"{p.name}: {e.mean():.1%}." for p, e in zip(parts, each, strict=True)))
        print(*(f"  {c.name}={getattr(at(point), c.name):.3g}," for c in constants), flush=True)

    point = numpy.ones(len(constants))
    show(errors := errors_on(at(point)))
    for _ in range(options.rounds):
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the workloads")
    options = parser.parse_args()
    gc.set_threshold(100_000)
    hardware = fit(amonarch.Hardware.preset("a100"), OF_LINKS, [ALL_REDUCE], options)
    fit(hardware, OF_STEPS, [ONE_NODE, MANY_NODES], options)


if __name__ == "__main__":
    main()
