"""One cohort's device memory over time."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy

from amonarch.simulator.model.record import Flags, Integers, Seconds
from amonarch.simulator.model.timing import Timing, Track


class Changes(NamedTuple):
    """Allocations and frees in the order in which they happen. A free has negative `nbytes`."""

    time: Seconds
    nbytes: Integers
    task: Integers

    def where(self, chosen: Flags | Integers) -> Changes:
        return Changes(self.time[chosen], self.nbytes[chosen], self.task[chosen])

    @property
    def live(self) -> int:
        return int(self.nbytes.sum())

    @property
    def levels(self) -> Integers:
        """The bytes in use after each change."""
        return numpy.cumsum(self.nbytes)

    @property
    def peak(self) -> int:
        return int(self.levels.max(initial=0))

    def held_at_peak(self, origins: Integers) -> Counter[int]:
        """Bytes by the origin of the task that allocated them."""
        until = int(self.levels.argmax()) + 1 if len(self.nbytes) else 0
        held = numpy.zeros(origins.max(initial=0) + 1, numpy.int64)
        numpy.add.at(held, origins[self.task[:until]], self.nbytes[:until])
        return Counter({origin: nbytes for origin, nbytes in enumerate(held.tolist()) if nbytes})


def changes_of(timing: Timing, cohort: int, tracks: dict[str, Track]) -> Changes:
    """A storage is freed when every stream that held it has come to its delete."""
    graph = timing.graph
    allocations, releases, own = graph.allocations, graph.releases, timing.lanes_of(cohort)
    is_ours = own[graph.allocation_lanes]
    ours = numpy.flatnonzero(is_ours)
    task, nbytes, lane = (
        allocations.task[ours],
        allocations.nbytes[ours],
        graph.allocation_lanes[ours],
    )
    taken, freed = numpy.zeros(len(ours)), numpy.zeros(len(ours))
    freed_before = numpy.zeros(len(ours), numpy.int64)
    for stream, track in tracks.items():
        lanes = own & graph.lanes_on(stream)
        made = lanes[lane]
        taken[made] = track.start[numpy.searchsorted(track.tasks, task[made])]
        here = numpy.flatnonzero(lanes[releases.lane])
        here = here[is_ours[releases.allocation[here]]]
        which, before = numpy.searchsorted(ours, releases.allocation[here]), releases.before[here]
        reached = numpy.append(0.0, track.end)[numpy.searchsorted(track.tasks, before)]
        numpy.maximum.at(freed, which, numpy.maximum(reached, timing.issued[before - 1]))
        numpy.maximum.at(freed_before, which, before)
    gone = freed_before > 0
    time = numpy.concatenate([taken, freed[gone]])
    place = numpy.concatenate([2 * task + 1, 2 * freed_before[gone]])
    nbytes, task = numpy.concatenate([nbytes, -nbytes[gone]]), numpy.concatenate([task, task[gone]])
    return Changes(time, nbytes, task).where(numpy.lexsort((place, time)))
