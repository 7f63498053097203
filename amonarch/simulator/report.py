"""What a simulation found. Each figure is worked out when it is first read."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy

from amonarch.controller.merging import label
from amonarch.debugger.trace import write_events
from amonarch.simulator import perfetto, table
from amonarch.simulator.hardware import Hardware
from amonarch.simulator.memory import Changes, changes_of
from amonarch.simulator.timing import Timing, Track
from amonarch.simulator.work import Collective, Transfer
from amonarch.simulator.workload import Workload


class MemoryHolder(NamedTuple):
    """A line of the program, and the bytes made there that are live at the peak."""

    nbytes: int
    filename: str
    lineno: int
    function: str

    @property
    def line(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()


@dataclasses.dataclass(frozen=True)
class StreamReport:
    """Memory counts for the stream that allocated it, whichever borrows it."""

    busy: float
    memory: int
    peak_memory: int


@dataclasses.dataclass(frozen=True)
class RankReport:
    """Seconds and bytes. `memory` is live at the end. `peak_holders` has the largest first.

    `busy` is the time in which any stream computes or communicates, and `idle` is the rest.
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


class Cohort:
    """Ranks with one timeline."""

    def __init__(self, timing: Timing, number: int, capacity: float) -> None:
        self.ranks = timing.cohorts.members[number]
        self._timing = timing
        self._number = number
        self._capacity = capacity

    @functools.cached_property
    def label(self) -> str:
        return label(self._timing.workload.layout, self.ranks)

    @functools.cached_property
    def tracks(self) -> dict[str, Track]:
        return self._timing.tracks(self._number)

    @functools.cached_property
    def changes(self) -> Changes:
        return changes_of(self._timing, self._number, self.tracks)

    def changes_on(self, stream: str) -> Changes:
        workload = self._timing.workload
        return self.changes.where(workload.lanes_on(stream)[workload.tasks.lane[self.changes.task]])

    def communicates(self, track: Track) -> numpy.ndarray:
        """For each task of the track."""
        workload = self._timing.workload
        return workload.works_of(Collective | Transfer)[workload.tasks.work[track.tasks]]

    @functools.cached_property
    def first(self) -> RankReport:
        workload, changes = self._timing.workload, self.changes
        tracks = [(track, self.communicates(track)) for track in self.tracks.values()]
        busy = _covered((track, slice(None)) for track, _ in tracks)
        streams = {}
        for name, track in self.tracks.items():
            own = self.changes_on(name)
            streams[name] = StreamReport(float((track.end - track.start).sum()), own.live, own.peak)
        held = changes.held_at_peak(workload.tasks.origin).most_common()
        return RankReport(
            rank=self.ranks[0],
            coords=workload.layout.coords(self.ranks[0]),
            busy=busy,
            compute=_covered((track, ~talks) for track, talks in tracks),
            communication=_covered(tracks),
            idle=self._timing.time - busy,
            memory=changes.live,
            peak_memory=changes.peak,
            fits=changes.peak <= self._capacity,
            streams=streams,
            peak_holders=[
                MemoryHolder(nbytes, *(workload.origins[origin] or ("", 0, "")))
                for origin, nbytes in held
            ],
        )


def _covered(chosen: Iterable[tuple[Track, Any]]) -> float:
    """The time in which at least one of the chosen tasks runs."""
    spans = [(track.start[which], track.end[which]) for track, which in chosen]
    start, end = (numpy.concatenate(times) for times in zip(*spans, strict=True))
    order = numpy.argsort(start, kind="stable")
    reach = numpy.maximum.accumulate(numpy.append(0.0, end[order]))
    return float((reach[1:] - numpy.maximum(start[order], reach[:-1])).sum())


class _Ranks(Sequence[RankReport]):
    def __init__(self, timing: Timing, cohorts: list[Cohort]) -> None:
        self._layout = timing.workload.layout
        self._cohorts = [cohorts[number] for number in timing.cohorts.of_rank]

    def __len__(self) -> int:
        return len(self._cohorts)

    def __repr__(self) -> str:
        return f"<reports of {len(self)} ranks>"

    @overload
    def __getitem__(self, rank: int) -> RankReport: ...
    @overload
    def __getitem__(self, rank: slice) -> list[RankReport]: ...
    def __getitem__(self, rank: int | slice) -> RankReport | list[RankReport]:
        if isinstance(rank, slice):
            return [self[each] for each in range(len(self))[rank]]
        if not -len(self) <= rank < len(self):
            raise IndexError(f"rank {rank} is out of range; use 0 to {len(self) - 1}")
        rank %= len(self)
        coords = self._layout.coords(rank)
        return dataclasses.replace(self._cohorts[rank].first, rank=rank, coords=coords)


class Report:
    """`time` is the seconds until all that was issued has run. `ranks` has a `RankReport` each."""

    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self.hardware = hardware
        self._timing = timing = Timing(workload, hardware)
        self.time: float = timing.time
        count = len(timing.cohorts.members)
        self._cohorts = [Cohort(timing, number, hardware.memory) for number in range(count)]
        self.ranks: Sequence[RankReport] = _Ranks(timing, self._cohorts)

    @property
    def cohorts(self) -> list[list[int]]:
        """The sets of ranks that did the same work, each of which was simulated once."""
        return [list(cohort.ranks) for cohort in self._cohorts]

    @property
    def peak_memory(self) -> int:
        """That of the fullest rank."""
        return max(cohort.changes.peak for cohort in self._cohorts)

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.hardware.memory

    def save_trace(self, path: str | os.PathLike[str], ranks: Iterable[int] | None = None) -> None:
        """Writes a trace that Perfetto opens. Of over 16 ranks, it draws one for each cohort."""
        chosen = range(len(self.ranks)) if ranks is None else [self.ranks[r].rank for r in ranks]
        write_events(path, perfetto.events(self, chosen))

    def __repr__(self) -> str:
        return table.text(self)
