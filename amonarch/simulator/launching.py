"""How long a device waits for its host, which launches kernels one by one and runs ahead of it.

Long kernels let the host build a lead, which later short ones use up. It loses the lead at each
receive, and whenever the controller waits. Each lane is taken alone, so ranks do not matter here.
"""

from __future__ import annotations

import numpy

from amonarch.simulator.record import Seconds
from amonarch.simulator.work import Awaiting, Free, Function, Receiving, Waiting, Work
from amonarch.simulator.workload import Workload


def launches(work: Work) -> int:
    if isinstance(work, Function):
        return len(work.ops)
    return 0 if isinstance(work, Free | Waiting | Awaiting) else 1


def starved(workload: Workload, seconds: Seconds, dispatch: float) -> Seconds:
    """The idle time before each task. `seconds` is what each of the workload's `works` takes."""
    tasks, works = workload.tasks, workload.works
    order = numpy.argsort(tasks.lane.astype(numpy.min_scalar_type(tasks.lane.max())), kind="stable")
    work, lane = tasks.work[order], tasks.lane[order]
    pauses = numpy.cumsum(workload.works_of(Awaiting)[tasks.work])[order]
    afresh = numpy.ones(len(order), bool)
    afresh[1:] = (lane[1:] != lane[:-1]) | (pauses[1:] != pauses[:-1])
    afresh[1:] |= workload.works_of(Receiving)[work[:-1]]
    run = numpy.cumsum(afresh) - 1

    counts = numpy.array([launches(each) for each in works])
    # A function's first kernel starts while the host launches its others.
    own = numpy.minimum(counts, 1) * dispatch + numpy.maximum((counts - 1) * dispatch - seconds, 0)
    lost = (counts * dispatch - seconds)[work]
    behind = numpy.cumsum(lost) - lost
    behind += own[work] - behind[afresh][run]
    behind[workload.waits[order] | (behind < 0)] = 0  # the op after a collective waits for both
    # Each run is lifted above those before it, so that one running maximum serves them all.
    lift = numpy.maximum.reduceat(behind, numpy.flatnonzero(afresh))
    worst = numpy.maximum.accumulate(behind + (numpy.cumsum(lift) - lift)[run])
    gaps = numpy.empty(len(order))
    gaps[order] = numpy.diff(worst, prepend=0.0)
    return gaps
