"""When each task runs.

A task starts when it has been issued, the one before it on its stream has ended, and what it waits
for has happened. Python visits only the tasks that wait; numpy does the stretches between them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy

from amonarch.simulator.model import work as kinds
from amonarch.simulator.model.costs import collective_seconds, local_seconds, send_seconds
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.record import Flags, Integers, Seconds
from amonarch.simulator.model.spec import HardwareSpec


class Track(NamedTuple):
    """The tasks of one stream of one cohort. Time spent waiting lies between them."""

    tasks: Integers
    start: Seconds
    end: Seconds


class Timing:
    """`issued` is when the controller has issued each task, and `time` is when all have ended."""

    def __init__(self, graph: TaskGraph, hardware: HardwareSpec) -> None:
        self.graph = graph
        self.cohorts = graph.cohorts(hardware.devices_per_host)
        tasks = graph.tasks
        prices = [self._price(hardware, work) for work in graph.works]
        longest = numpy.array([max(price.values(), default=0.0) for price in prices])
        # Every duration is a multiple of one power of two, so all sums are exact. Events that
        # coincide on two streams then compare equal, and the order of issue decides between them.
        per_command = hardware.issue_overhead + hardware.command_overhead
        bound = longest[tasks.work].sum() + per_command * tasks.issued.sum()
        gaps = numpy.zeros(len(tasks.work))
        if hardware.dispatch_overhead and len(gaps):
            gaps = _starved(graph, longest, hardware.dispatch_overhead)
        self._tick = math.ldexp(1.0, math.frexp(bound + gaps.sum())[1] - 52)
        self._prices = [{key: self._exact(s) for key, s in price.items()} for price in prices]
        self._seconds = numpy.array([price.get(None, 0.0) for price in self._prices])[tasks.work]
        self._seconds += (tasks.issued & ~graph.waits) * self._exact(hardware.command_overhead)
        #: The idle part at the start of each task's seconds.
        self._gaps = numpy.round(gaps / self._tick) * self._tick
        self._seconds += self._gaps
        self.issued = numpy.cumsum(tasks.issued, dtype=float) * self._exact(hardware.issue_overhead)
        #: For each cohort, the start and the duration of each of its tasks that wait.
        self._waited: list[list[float]] = [[] for _ in self.cohorts.members]
        self.time = self._run() if len(tasks.work) else 0.0

    def _exact(self, seconds: float) -> float:
        return round(seconds / self._tick) * self._tick

    def _price(self, hardware: HardwareSpec, work: kinds.Work) -> dict[Hashable, float]:
        """Seconds for each set of cohorts that meet, for each sender, or under `None` for all."""
        if isinstance(work, kinds.Local):
            return {None: local_seconds(hardware, work)}
        if isinstance(work, kinds.Collective):
            return {
                cohorts: collective_seconds(hardware, work.pattern, work.nbytes, spread)
                for cohorts, spread in self.cohorts.meetings[work.groups]
            }
        if isinstance(work, kinds.Together):
            seconds = local_seconds(hardware, work.function)
            return {cohorts: seconds for cohorts, _ in self.cohorts.meetings[work.groups]}
        if isinstance(work, kinds.Transfer):
            senders = self.cohorts.senders[work.route].items()
            return {by: send_seconds(hardware, work.nbytes, fanout) for by, fanout in senders}
        return {}

    def _run(self) -> float:
        graph, waited = self.graph, self._waited
        first, stretches = graph.stretches.first, graph.stretches[1:]
        done = numpy.cumsum(self._seconds)
        before = done - self._seconds
        last = numpy.append(first[1:], len(done)) - 1
        totals = done[last] - before[first]
        # When each stretch would end on a stream that was idle, and so paced by the controller.
        soonest = numpy.maximum.reduceat(self.issued - before, first) + done[last]

        streams = {lane.stream: [0.0] * len(waited) for lane in graph.lanes}
        clocks_of = [streams[lane.stream] for lane in graph.lanes]
        of_lane, prices, kind_of = self.cohorts.of_lane, self._prices, list(map(type, graph.works))
        receivers = [
            self.cohorts.receivers[work.route] if isinstance(work, kinds.Receiving) else {}
            for work in graph.works
        ]
        ends: dict[int, dict[int, float]] = {}
        delays = numpy.zeros(len(done))
        delay = 0.0  # how long the controller has waited so far
        rows = zip(*stretches, totals.tolist(), soonest.tolist(), strict=True)
        for at, (lane, work, follows, awaited, total, floor) in enumerate(rows):
            clocks, cohorts = clocks_of[lane], of_lane[lane]
            floor += delay
            if work < 0:
                for cohort in cohorts:
                    end = clocks[cohort] + total
                    clocks[cohort] = end if end > floor else floor
            elif (kind := kind_of[work]) is kinds.Collective or kind is kinds.Together:
                for group, seconds in prices[work].items():
                    assert isinstance(group, frozenset)
                    start = max(floor, *[clocks[cohort] for cohort in group])
                    for cohort in group:
                        if kind is kinds.Collective or cohort in cohorts:
                            waited[cohort] += (start, seconds)
                            clocks[cohort] = start + seconds
            elif kind is kinds.Awaiting:
                delays[first[at]] = longer = max(0.0, max(ends[follows].values()) - floor)
                delay += longer
            else:
                for cohort in cohorts:
                    ready = seconds = 0.0
                    if kind is kinds.Waiting:
                        ready = ends[follows][cohort]
                    elif kind is kinds.Sending:
                        seconds = prices[work][cohort]
                    elif cohort in receivers[work]:
                        sender, is_own = receivers[work][cohort]
                        seconds = 0.0 if is_own else prices[work][sender]
                        ready = ends[follows][sender] - seconds
                    start = max(floor, clocks[cohort], ready)
                    waited[cohort] += (start, seconds)
                    clocks[cohort] = start + seconds
            if awaited:
                ends[at] = {cohort: clocks[cohort] for cohort in cohorts}
        self.issued += numpy.cumsum(delays)
        return max(float(self.issued[-1]), *map(max, streams.values()))

    def tracks(self, cohort: int) -> dict[str, Track]:
        """By stream."""
        graph = self.graph
        own = self.lanes_of(cohort)
        tasks = numpy.flatnonzero(own[graph.tasks.lane])
        ready, seconds, waits = self.issued[tasks], self._seconds[tasks], graph.waits[tasks]
        ready[waits], seconds[waits] = numpy.array(self._waited[cohort]).reshape(-1, 2).T
        streams = numpy.array([lane.stream for lane in graph.lanes], object)
        tracks = {}
        for stream in dict.fromkeys(["main", *streams[own]]):
            here = graph.lanes_on(stream)[graph.tasks.lane[tasks]]
            done = numpy.cumsum(seconds[here])
            end = done + numpy.maximum.accumulate(ready[here] - (done - seconds[here]))
            start = end - seconds[here] + self._gaps[tasks[here]]
            tracks[stream] = Track(tasks[here], start, end)
        return tracks

    def lanes_of(self, cohort: int) -> Flags:
        return numpy.array([cohort in cohorts for cohorts in self.cohorts.of_lane], bool)


def _launches(work: kinds.Work) -> int:
    if isinstance(work, kinds.FunctionWork):
        return len(work.ops)
    return 0 if isinstance(work, kinds.Free | kinds.Waiting | kinds.Awaiting) else 1


def _starved(graph: TaskGraph, seconds: Seconds, dispatch: float) -> Seconds:
    """The idle time before each task. `seconds` is what each of the graph's `works` takes.

    A host launches kernels one by one, and runs ahead of its device. Long kernels let it build a
    lead, which later short ones use up. It loses the lead at each receive, and whenever the
    controller waits. Each lane is taken alone, so ranks do not matter here.
    """
    tasks, works = graph.tasks, graph.works
    order = numpy.argsort(tasks.lane.astype(numpy.min_scalar_type(tasks.lane.max())), kind="stable")
    work, lane = tasks.work[order], tasks.lane[order]
    pauses = numpy.cumsum(graph.works_of(kinds.Awaiting)[tasks.work])[order]
    afresh = numpy.ones(len(order), bool)
    afresh[1:] = (lane[1:] != lane[:-1]) | (pauses[1:] != pauses[:-1])
    afresh[1:] |= graph.works_of(kinds.Receiving)[work[:-1]]
    run = numpy.cumsum(afresh) - 1

    counts = numpy.array([_launches(each) for each in works])
    # A function's first kernel starts while the host launches its others.
    own = numpy.minimum(counts, 1) * dispatch + numpy.maximum((counts - 1) * dispatch - seconds, 0)
    lost = (counts * dispatch - seconds)[work]
    behind = numpy.cumsum(lost) - lost
    behind += own[work] - behind[afresh][run]
    behind[graph.waits[order] | (behind < 0)] = 0  # the op after a collective waits for both
    # Each run is lifted above those before it, so that one running maximum serves them all.
    lift = numpy.maximum.reduceat(behind, numpy.flatnonzero(afresh))
    worst = numpy.maximum.accumulate(behind + (numpy.cumsum(lift) - lift)[run])
    gaps = numpy.empty(len(order))
    gaps[order] = numpy.diff(worst, prepend=0.0)
    return gaps
