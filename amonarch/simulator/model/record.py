"""What was issued, as columns of integers that say nothing of the hardware.

Tasks are in an order in which each comes after all that it waits for.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy
from numpy.typing import NDArray

from amonarch.protocol.replies import Origin
from amonarch.simulator.model.work import OpWork, Work

T = TypeVar("T", bound=Hashable)
Integers = NDArray[numpy.int64]
Seconds = NDArray[numpy.float64]
Flags = NDArray[numpy.bool_]
#: Positional and named, with a `Meta` for each tensor.
OpArguments = tuple[Sequence[object], dict[str, object]]


class Table(Generic[T]):
    """Numbers things as they first appear."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._numbers: dict[T, int] = {}

    def number(self, item: T) -> int:
        number = self._numbers.setdefault(item, len(self.items))
        if number == len(self.items):
            self.items.append(item)
        return number


class Crew(NamedTuple):
    """A lane whose ranks have no order."""

    ranks: frozenset[int]
    stream: str


class Tables:
    """What the integers of a record stand for."""

    def __init__(self) -> None:
        self.works: Table[Work] = Table()
        self.lanes: Table[Crew] = Table()
        self.origins: Table[Origin] = Table()
        #: Arguments with which each op was called, so that it can be timed on a real mesh.
        self.calls: dict[OpWork, OpArguments] = {}

    def lane(self, ranks: Iterable[int], stream: str) -> int:
        return self.lanes.number(Crew(frozenset(ranks), stream))


class Tasks(NamedTuple):
    """`follows` is how many tasks back the one lies that each waits for, or 0.

    `issued` is 1 for a command from the controller, and 0 for a step of a replay.
    """

    work: Integers
    lane: Integers
    origin: Integers
    follows: Integers
    issued: Integers


class Allocations(NamedTuple):
    """Device memory, taken when a task starts, on its lane."""

    nbytes: Integers
    task: Integers


class Releases(NamedTuple):
    """A lane lets go of an allocation when it has run its tasks `before` a position.

    An allocation has none until it is freed, and then one for each lane that held it.
    """

    allocation: Integers
    lane: Integers
    before: Integers


class Record:
    """It only grows. A `replayed` one is a template, to be appended to another."""

    def __init__(self, replayed: bool = False) -> None:
        self.replayed = replayed
        self.task_count = 0
        self.allocation_count = 0
        self._issued = int(not replayed)
        self._tasks = array("q")
        self._allocations = array("q")
        self._releases = array("q")

    def add(
        self, work: int, lane: int, origin: int, after: int | None = None, goes_on: bool = False
    ) -> int:
        """A task that `goes_on` is a further part of the command before it."""
        task, issued = self.task_count, 0 if goes_on else self._issued
        self._tasks.extend((work, lane, origin, 0 if after is None else task - after, issued))
        self.task_count = task + 1
        return task

    def allocate(self, nbytes: int, task: int) -> int:
        self._allocations.extend((nbytes, task))
        self.allocation_count += 1
        return self.allocation_count - 1

    def release(self, allocation: int, lane: int, before: int) -> None:
        self._releases.extend((allocation, lane, before))

    def append(self, other: Record) -> None:
        tasks, allocations = self.task_count, self.allocation_count
        self._tasks.extend(other._tasks)
        self._allocations.frombytes(_shifted(other._allocations, 0, tasks))
        self._releases.frombytes(_shifted(other._releases, allocations, 0, tasks))
        self.task_count += other.task_count
        self.allocation_count += other.allocation_count

    def columns(self) -> tuple[Tasks, Allocations, Releases]:
        """Copies, which later work leaves as they are."""
        return (
            Tasks(*_rows(self._tasks, len(Tasks._fields)).T.copy()),
            Allocations(*_rows(self._allocations, len(Allocations._fields)).T.copy()),
            Releases(*_rows(self._releases, len(Releases._fields)).T.copy()),
        )


def _rows(flat: array[int], width: int) -> Integers:
    return numpy.frombuffer(flat, numpy.int64).reshape(-1, width)


def _shifted(flat: array[int], *offsets: int) -> bytes:
    return (_rows(flat, len(offsets)) + offsets).tobytes()
