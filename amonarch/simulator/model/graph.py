"""All that a program issued, ready to be timed on any hardware."""

from __future__ import annotations

import functools
from types import UnionType
from typing import NamedTuple

import numpy

from amonarch.protocol.geometry import Layout
from amonarch.simulator.model.record import Flags, Integers, Record, Tables
from amonarch.simulator.model.symmetry import Cohorts
from amonarch.simulator.model.work import Local


class Stretches(NamedTuple):
    """Tasks in a row on one lane that wait for nobody. Any other task is a stretch of its own.

    `follows` is the stretch whose end each waits for, or -1. `awaited` is its inverse, as flags.
    """

    first: Integers
    lane: list[int]
    work: list[int]
    follows: list[int]
    awaited: list[bool]


class TaskGraph:
    """A copy of a record, which later work leaves as it is."""

    def __init__(self, layout: Layout, tables: Tables, record: Record) -> None:
        self.layout = layout
        self.works = list(tables.works.items)
        self.lanes = list(tables.lanes.items)
        self.origins = list(tables.origins.items)
        self.calls = dict(tables.calls)
        self.tasks, self.allocations, self.releases = record.columns()
        self._cohorts: dict[int | None, Cohorts] = {}

    def cohorts(self, per_host: int | None) -> Cohorts:
        if per_host not in self._cohorts:
            size = len(self.layout.ranks)
            self._cohorts[per_host] = Cohorts(size, self.lanes, self.works, per_host)
        return self._cohorts[per_host]

    def works_of(self, kind: type | UnionType) -> Flags:
        return numpy.array([isinstance(work, kind) for work in self.works], bool)

    def lanes_on(self, stream: str) -> Flags:
        return numpy.array([lane.stream == stream for lane in self.lanes], bool)

    @functools.cached_property
    def waits(self) -> Flags:
        """For each task, whether it may wait for another stream or rank."""
        return ~self.works_of(Local)[self.tasks.work]

    @functools.cached_property
    def allocation_lanes(self) -> Integers:
        return self.tasks.lane[self.allocations.task]

    @functools.cached_property
    def stretches(self) -> Stretches:
        tasks, waits = self.tasks, self.waits
        followers = numpy.flatnonzero(tasks.follows)
        awaited = numpy.zeros(len(waits), bool)
        awaited[followers - tasks.follows[followers]] = True
        begins = numpy.ones(len(waits), bool)
        begins[1:] = waits[1:] | waits[:-1] | awaited[:-1] | (tasks.lane[1:] != tasks.lane[:-1])
        first, stretch_of = numpy.flatnonzero(begins), numpy.cumsum(begins) - 1
        back = tasks.follows[first]
        is_awaited = numpy.zeros(len(first), bool)
        is_awaited[stretch_of[awaited]] = True
        return Stretches(
            first,
            tasks.lane[first].tolist(),
            numpy.where(waits[first], tasks.work[first], -1).tolist(),
            numpy.where(back > 0, stretch_of[first - back], -1).tolist(),
            is_awaited.tolist(),
        )
