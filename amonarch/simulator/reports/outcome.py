"""What a simulation found. Each figure is worked out when it is first read."""

from __future__ import annotations

import dataclasses
import functools
import linecache
from collections.abc import Iterable
from typing import NamedTuple

import numpy

from amonarch.controller.merging import label
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.memory import Changes, changes_of
from amonarch.simulator.model.record import Flags
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.model.timing import Timing, Track
from amonarch.simulator.model.work import Collective, Transfer


class MemoryHolder(NamedTuple):
    """A line of the program that holds memory at the peak.

    Attributes:
        nbytes: The bytes that were allocated there, and are live at the peak.
        filename: The line's file.
        lineno: Its number.
        function: The name of the function that it is in.
    """

    nbytes: int
    filename: str
    lineno: int
    function: str

    @property
    def line(self) -> str:
        """Its source text."""
        return linecache.getline(self.filename, self.lineno).strip()


@dataclasses.dataclass(frozen=True)
class StreamReport:
    """One stream of a simulated rank. Memory counts for the stream that allocated it.

    Attributes:
        busy: The seconds in which it computes or communicates.
        memory: The bytes that are live at the end.
        peak_memory: The most bytes that are live at once.
    """

    busy: float
    memory: int
    peak_memory: int


@dataclasses.dataclass(frozen=True)
class RankReport:
    """The time and the memory of one simulated rank.

    Attributes:
        rank: Its number.
        coords: Its position along each mesh dimension.
        busy: The seconds in which any of its streams computes or communicates.
        compute: The seconds in which any computes.
        communication: The seconds in which any communicates.
        idle: The seconds that are not busy, which include waiting for a peer.
        memory: The bytes that are live at the end.
        peak_memory: The most bytes that are live at once.
        fits: Whether the hardware has that many.
        streams: A `StreamReport` for each stream's name.
        peak_holders: The lines of the program that hold the peak, largest first.
    """

    rank: int
    coords: dict[str, int]
    busy: float
    compute: float
    communication: float
    idle: float
    memory: int
    peak_memory: int
    fits: bool
    streams: dict[str, StreamReport]
    peak_holders: list[MemoryHolder] = dataclasses.field(repr=False)


class TimeSpent(NamedTuple):
    """The `seconds` that some tasks add to a program's time. For `busy` of them a rank's main
    stream works, and for `exposed` it communicates and does not compute, at most."""

    seconds: float
    busy: float
    exposed: float


class Cohort:
    """Ranks with one timeline."""

    def __init__(self, timing: Timing, number: int, capacity: float) -> None:
        self.ranks = timing.cohorts.members[number]
        self._timing = timing
        self._number = number
        self._capacity = capacity

    @functools.cached_property
    def label(self) -> str:
        return label(self._timing.graph.layout, self.ranks)

    @functools.cached_property
    def tracks(self) -> dict[str, Track]:
        return self._timing.tracks(self._number)

    @functools.cached_property
    def changes(self) -> Changes:
        return changes_of(self._timing, self._number, self.tracks)

    def changes_on(self, stream: str) -> Changes:
        graph = self._timing.graph
        return self.changes.where(graph.lanes_on(stream)[graph.tasks.lane[self.changes.task]])

    def communicates(self, track: Track) -> Flags:
        """For each task of the track."""
        graph = self._timing.graph
        return graph.works_of(Collective | Transfer)[graph.tasks.work[track.tasks]]

    @functools.cached_property
    def first(self) -> RankReport:
        graph, changes = self._timing.graph, self.changes
        tracks = [(track, self.communicates(track)) for track in self.tracks.values()]
        busy = _covered((track, slice(None)) for track, _ in tracks)
        streams = {}
        for name, track in self.tracks.items():
            own = self.changes_on(name)
            streams[name] = StreamReport(float((track.end - track.start).sum()), own.live, own.peak)
        held = changes.held_at_peak(graph.tasks.origin).most_common()
        return RankReport(
            rank=self.ranks[0],
            coords=graph.layout.coords(self.ranks[0]),
            busy=busy,
            compute=_covered((track, ~talks) for track, talks in tracks),
            communication=_covered(tracks),
            idle=self._timing.time - busy,
            memory=changes.live,
            peak_memory=changes.peak,
            fits=changes.peak <= self._capacity,
            streams=streams,
            peak_holders=[
                MemoryHolder(nbytes, *(graph.origins[origin] or ("", 0, "")))
                for origin, nbytes in held
            ],
        )


def _covered(chosen: Iterable[tuple[Track, Flags | slice]]) -> float:
    """The time in which at least one of the chosen tasks runs."""
    spans = [(track.start[which], track.end[which]) for track, which in chosen]
    start, end = (numpy.concatenate(times) for times in zip(*spans, strict=True))
    order = numpy.argsort(start, kind="stable")
    reach = numpy.maximum.accumulate(numpy.append(0.0, end[order]))
    return float((reach[1:] - numpy.maximum(start[order], reach[:-1])).sum())


class Outcome:
    def __init__(self, graph: TaskGraph, hardware: HardwareSpec) -> None:
        self.hardware = hardware
        self.timing = timing = Timing(graph, hardware)
        self.size = len(graph.layout.ranks)
        count = len(timing.cohorts.members)
        self.cohorts = [Cohort(timing, number, hardware.memory) for number in range(count)]

    def cohort_of(self, rank: int) -> Cohort:
        return self.cohorts[self.timing.cohorts.of_rank[rank]]

    def span(self, first: int, last: int) -> TimeSpent:
        """Of the tasks from `first` up to `last`."""
        start = end = busy = exposed = 0.0
        for cohort in self.cohorts:
            working, computing = [], []
            for track in cohort.tracks.values():
                start = max(start, track.end[track.tasks < first].max(initial=0.0))
                end = max(end, track.end[track.tasks < last].max(initial=0.0))
                inside = (first <= track.tasks) & (track.tasks < last)
                working.append((track, inside))
                computing.append((track, inside & ~cohort.communicates(track)))
            exposed = max(exposed, _covered(working) - _covered(computing))
            busy = max(busy, _covered(working[:1]))
        return TimeSpent(float(end - start), busy, exposed)

    @functools.cached_property
    def fullest(self) -> Cohort:
        return max(self.cohorts, key=lambda cohort: cohort.changes.peak)
