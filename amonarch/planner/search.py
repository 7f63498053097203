"""Which plans are worth simulating. It only chooses, and every figure is a simulation's."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from amonarch.planner.jobs import Choices, Figures, Request

#: A plan is not simulated if it could gain no more than this over the best so far.
_WORTHWHILE = 1.005
#: At least this share of the state is split under `fsdp`. The rest may stay whole.
_SPLIT_SHARE = 0.9
_MOST_GPUS = 1 << 16


#: It also gets the share of the search that is done.
Simulate = Callable[[Choices, float], Figures]


class Limits(NamedTuple):
    """What the model and the hardware allow. `tp` has the degrees to try, unless one is given."""

    tp: list[int]
    can_recompute: bool
    memory: float
    per_host: int


class Search:
    """First each `tp`, with and without recomputation, in its leanest form: fully sharded, and
    at the largest micro-batch that fits. Then the promising ones trade memory for less traffic."""

    def __init__(self, request: Request, limits: Limits, simulate: Simulate) -> None:
        self._request, self._limits, self._simulate = request, limits, simulate
        self._tried: dict[Choices, Figures] = {}
        self._done = 0.0

    def run(self) -> list[Figures]:
        """Those that fit, fastest first; and then the others, smallest first."""
        leanest: list[Figures] = []
        recomputing_pays = True
        for at, tp in enumerate(degrees := tp_degrees(self._request, self._limits)):
            self._done = at / len(degrees) / 2
            found: list[Figures] = []
            ways = _recomputations(self._request, self._limits)
            if at and not leanest and not self._lean(tp, ways[-1]):
                continue  # the other way takes more memory still
            for recompute in ways:
                if recomputing_pays or not found:
                    found += self._lean(tp, recompute)
            if found:
                leanest += found
                fastest = max(found, key=lambda each: each.tokens_per_second)
                recomputing_pays = fastest.choices.recompute
                if max(each.ceiling for each in found) < self._best():
                    break  # a larger `tp` only communicates more
        for at, lean in enumerate(sorted(leanest, key=lambda each: -each.tokens_per_second)):
            self._done = (1 + at / len(leanest)) / 2
            self._refine(lean.choices)
        return sorted(
            self._tried.values(),
            key=lambda each: -each.tokens_per_second if each.fits else each.peak,
        )

    def _try(self, choices: Choices) -> Figures:
        if choices not in self._tried:
            self._tried[choices] = self._simulate(choices, self._done)
        return self._tried[choices]

    def _best(self) -> float:
        return max((f.tokens_per_second for f in self._tried.values() if f.fits), default=0.0)

    def _lean(self, tp: int, recompute: bool) -> list[Figures]:
        """The plan with the largest micro-batch that fits, if any does."""
        request, memory = self._request, self._limits.memory
        fsdp, keep = request.fsdp_degrees(tp)[-1], bool(request.keep_gathered)
        ladder = [request.choices(tp, fsdp, n, recompute, keep) for n in request.micro_batches(tp)]
        fitting: list[Figures] = []
        while ladder:
            at = 0
            if fitting:  # memory grows no faster than the micro-batch, so these steps are safe
                last = fitting[-1]
                room = (memory - last.state) / (last.peak - last.state) * last.choices.micro_batch
                at = max(bisect.bisect([each.micro_batch for each in ladder], room) - 1, 0)
            if (
                len(fitting) > 1
                and _least_peak(fitting[-2], fitting[-1], ladder[at].micro_batch) > memory
            ):
                break
            if (figures := self._try(ladder[at])).fits:
                fitting.append(figures)
            ladder = ladder[at + 1 :] if figures.fits else ladder[:at]
        return fitting[-1:]

    def _refine(self, lean: Choices) -> None:
        request, tp = self._request, lean.tp
        for keep in (True, False) if request.keep_gathered is None else (request.keep_gathered,):
            sizes = [n for n in request.micro_batches(tp) if n <= lean.micro_batch]
            for fsdp in reversed(request.fsdp_degrees(tp)):
                if fsdp == 1 and keep and request.keep_gathered is None:
                    continue  # nothing is gathered
                while sizes:
                    choices = request.choices(tp, fsdp, sizes[-1], lean.recompute, keep)
                    if self._is_outdone(choices):
                        sizes = []
                    elif self._could_fit(choices) and self._try(choices).fits:
                        break
                    else:
                        sizes.pop()

    def _relatives(self, choices: Choices) -> list[Figures]:
        return [
            figures
            for other, figures in self._tried.items()
            if (other.tp, other.recompute) == (choices.tp, choices.recompute)
        ]

    def _is_outdone(self, choices: Choices) -> bool:
        """With less sharding or a smaller micro-batch, a GPU has no less work for each token."""
        return choices not in self._tried and any(
            each.ceiling < _WORTHWHILE * self._best()
            for each in self._relatives(choices)
            if each.choices.micro_batch >= choices.micro_batch and each.choices.fsdp >= choices.fsdp
        )

    def _could_fit(self, choices: Choices) -> bool:
        """Not if a leaner plan would be too large with this one's share of the state."""
        return all(
            each.peak * (each.choices.micro_batch == choices.micro_batch)
            + each.state * (each.choices.fsdp / choices.fsdp - 1) * _SPLIT_SHARE
            <= self._limits.memory
            for each in self._relatives(choices)
            if each.choices.fsdp >= choices.fsdp
            and each.choices.keep_gathered <= choices.keep_gathered
        )


def _least_peak(first: Figures, second: Figures, size: int) -> float:
    """A floor for the peak at a larger micro-batch, since the peak is convex in it."""
    a, b = first.choices.micro_batch, second.choices.micro_batch
    # A step of one micro-batch holds no earlier gradients, which are under half of the state.
    relief = second.state / 2 * (second.choices.accumulation > 1)
    return second.peak + (second.peak - first.peak) * (size - b) / (b - a) - relief


def tp_degrees(request: Request, limits: Limits) -> list[int]:
    usable = (tp for tp in request.tp_degrees() if request.tp or tp in limits.tp)
    return [tp for tp in usable if request.micro_batches(tp)]


def _recomputations(request: Request, limits: Limits) -> list[bool]:
    if request.recompute is not None:
        return [request.recompute]
    return [False, True] if limits.can_recompute else [False]


def fewest_gpus(
    request: Request, limits: Limits, smallest: Figures, simulate: Simulate
) -> Figures | None:
    """A plan that fits on as few GPUs as any does, which are one host's or whole hosts.

    `smallest` is the plan that came nearest. Its micro-batches are kept, and `fsdp` grows.
    """
    near = smallest.choices
    loose = request._replace(
        batch=None, fsdp=None, micro_batch=near.micro_batch, accumulation=near.accumulation
    )

    def leanest(gpus: int) -> Figures:
        wider, found = loose._replace(gpus=gpus), []
        degrees = tp_degrees(wider, limits)
        for tp in dict.fromkeys([degrees[-1], degrees[0]]):
            flags = near.micro_batch, near.recompute, near.keep_gathered
            found.append(simulate(wider.choices(tp, gpus // tp, *flags), 1.0))
            if found[-1].fits:
                break
        return min(found, key=lambda each: each.peak)

    host = limits.per_host
    every = [*range(1, host), *range(host, _MOST_GPUS + 1, host)]
    floor = near.fsdp * near.tp * smallest.state * _SPLIT_SHARE / limits.memory
    if near.dp == 1:  # or else the same GPUs might do, with more sharding
        floor = max(floor, request.gpus + 1)
    counts = [n for n in every if n % (request.tp or 1) == 0 and n >= floor]
    low, high, best = 0, 0, None
    while low < len(counts) and best is None:
        figures = leanest(counts[high])
        if figures.fits:
            best = figures
        elif counts[high] >= host and figures.peak - 2 * figures.state > limits.memory:
            return None  # all that more GPUs could take over is not enough
        else:
            low, high = high + 1, min(2 * high + 1, len(counts) - 1)
    while low < high and best is not None:
        middle = (low + high) // 2
        if (figures := leanest(counts[middle])).fits:
            best, high = figures, middle
        else:
            low = middle + 1
    return best
