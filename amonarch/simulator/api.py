"""The simulator's public classes, which join its parts."""

from __future__ import annotations

import copyreg
import dataclasses
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import overload

import torch

from amonarch.api.mesh import DeviceMesh
from amonarch.debugger.trace import write_events
from amonarch.protocol.geometry import Layout
from amonarch.simulator.calibration.kernels import MeasuredOp
from amonarch.simulator.calibration.measuring import measure
from amonarch.simulator.model import stored
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.spec import PRESETS, HardwareSpec
from amonarch.simulator.model.work import OpWork
from amonarch.simulator.recording.controller import simulate
from amonarch.simulator.reports import perfetto, table
from amonarch.simulator.reports.outcome import MemoryHolder, Outcome, RankReport, StreamReport


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Hardware(HardwareSpec):
    __doc__ = HardwareSpec.__doc__

    @staticmethod
    def preset(name: str) -> Hardware:
        """The hardware that a name such as "h100" stands for."""
        if not isinstance(name, str):
            raise TypeError(f"hardware is a Hardware or one of {list(PRESETS)}, not {name!r}")
        if name.lower() not in PRESETS:
            raise ValueError(
                f"unknown hardware {name!r}; use one of {list(PRESETS)}, or give a Hardware(...)"
            )
        return Hardware(**vars(PRESETS[name.lower()]))

    @staticmethod
    def measure(mesh: DeviceMesh, workload: Workload | None = None, *, rounds: int = 5) -> Hardware:
        """Profiles a real mesh, which should be idle. Blocks for some seconds.

        It times common ops at several sizes, and also each op of `workload` at its own size.
        Those go in `op_costs`, so replacing `flops` changes only the other ops. A mesh of one rank
        has no link to measure, and one on a single host has no network; add those with `replace`.
        """
        if not isinstance(workload, Workload | None):
            raise TypeError(f"workload must be a Simulator's workload() or None, not {workload!r}")
        return Hardware(**vars(measure(mesh, workload._graph if workload else None, rounds)))

    @classmethod
    def _measured_op(cls, plain: Hardware, samples: Mapping[OpWork, float]) -> MeasuredOp:
        """Pickles call it by this name."""
        return MeasuredOp(plain, samples)


def _as_hardware(hardware: Hardware | str) -> Hardware:
    return hardware if isinstance(hardware, Hardware) else Hardware.preset(hardware)


class _Ranks(Sequence[RankReport]):
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __len__(self) -> int:
        return self._outcome.size

    def __repr__(self) -> str:
        return f"<reports of {len(self)} ranks>"

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)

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
        coords = self._outcome.timing.graph.layout.coords(rank)
        return dataclasses.replace(self._outcome.cohort_of(rank).first, rank=rank, coords=coords)


class Report:
    """The time and the memory of a simulated program. It prints as a table, and it pickles.

    Attributes:
        time: The seconds until all that was issued has run.
        ranks: A `RankReport` for each rank.
        hardware: What it was timed on.
    """

    def __init__(self, graph: TaskGraph, hardware: Hardware) -> None:
        self._outcome = outcome = Outcome(graph, hardware)
        self.hardware = hardware
        self.time: float = outcome.timing.time
        self.ranks: Sequence[RankReport] = _Ranks(outcome)

    @property
    def cohorts(self) -> list[list[int]]:
        """The sets of ranks that did the same work, each of which was simulated once."""
        return [list(cohort.ranks) for cohort in self._outcome.cohorts]

    @property
    def peak_memory(self) -> int:
        """The most bytes that any rank holds at once."""
        return self._outcome.fullest.changes.peak

    @property
    def fits(self) -> bool:
        """Whether the hardware has `peak_memory` bytes. A real GPU needs some 6 GB more."""
        return self.peak_memory <= self.hardware.memory

    def save_trace(self, path: str | os.PathLike[str], ranks: Iterable[int] | None = None) -> None:
        """Writes a trace that Perfetto opens. Beyond 16 ranks, it draws one for each cohort."""
        chosen = range(len(self.ranks)) if ranks is None else [self.ranks[r].rank for r in ranks]
        write_events(path, perfetto.events(self._outcome, chosen))

    def __repr__(self) -> str:
        return table.text(self._outcome)

    def __reduce__(self) -> tuple[object, ...]:
        return Workload(self._outcome.timing.graph).report, (self.hardware,)

    def __setstate__(self, state: Mapping[str, object]) -> None:
        """From format 0, which had all its workings."""
        workload, hardware = vars(state["_timing"])["workload"], state["hardware"]
        vars(self).update(vars(workload.report(hardware)))


def outcome_of(report: Report) -> Outcome:
    """For front ends, which draw more than a report's public figures."""
    return report._outcome


class Workload:
    """What was issued to a simulated mesh. It does not depend on the hardware, and it pickles."""

    def __init__(self, graph: TaskGraph) -> None:
        self._graph = graph

    def __repr__(self) -> str:
        return f"<Workload of {len(self._graph.tasks.work):,} tasks on {self._graph.layout}>"

    def report(self, hardware: Hardware | str) -> Report:
        """Its time and memory on `hardware`."""
        return Report(self._graph, _as_hardware(hardware))

    def __getstate__(self) -> dict[str, object]:
        return stored.state_of(self._graph)

    def __setstate__(self, state: Mapping[str, object]) -> None:
        self._graph = stored.graph_from(state)


class Simulator:
    """Predicts a program's time and memory on hardware that you need not have.

    Args:
        sizes: The mesh's dimensions, if you do not give them as keywords.
        hardware: "a100", "h100" or a `Hardware`.
        device: The mesh's device, "cuda" or "cpu".
        placeholder: The number that every element of a tensor reads as. With `None`, a read
            raises `NoValues`.
        **dims: The size of each mesh dimension, as in `dp=64`.

    Attributes:
        mesh: It takes the same program as a real mesh, but starts no process and computes no
            values.
    """

    def __init__(
        self,
        sizes: Mapping[str, int] | None = None,
        /,
        *,
        hardware: Hardware | str = "h100",
        device: str | torch.device = "cuda",
        placeholder: float | None = None,
        **dims: int,
    ) -> None:
        if not isinstance(sizes, Mapping | None):
            raise TypeError(f"dimensions have names, as in Simulator(dp=8), unlike {sizes!r}")
        if str(device) not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
        if not isinstance(placeholder, numbers.Real | None):
            raise TypeError(f"placeholder must be a number or None, not {placeholder!r}")
        layout = Layout.of({**(sizes or {}), **dims} or {"gpu": 1})
        self._hardware = _as_hardware(hardware)
        self._controller, self.mesh = simulate(
            layout, str(device), self._hardware, lambda _: placeholder
        )

    def __repr__(self) -> str:
        return f"Simulator({self._controller.layout}, hardware={self.hardware.name!r})"

    @property
    def hardware(self) -> Hardware:
        """What `report()` times the program on, unless it is given another."""
        return self._hardware

    def report(self, hardware: Hardware | str | None = None) -> Report:
        """Time and memory of all that was issued so far, on this or on other hardware."""
        return self.workload().report(self.hardware if hardware is None else hardware)

    def workload(self) -> Workload:
        """All that was issued so far, to keep, or to time on many kinds of hardware."""
        return Workload(self._controller.graph())


# Users keep these in pickles, which must name nothing but the package's public classes.
_KEPT = (Hardware, MemoryHolder, OpWork, RankReport, Report, StreamReport, Workload)
for _kind in _KEPT:
    _kind.__module__ = "amonarch"
copyreg.pickle(
    MeasuredOp, lambda op: (Hardware._measured_op, (Hardware(**vars(op.plain)), op.samples))
)
stored.open_format_0(MeasuredOp=MeasuredOp, **{kind.__name__: kind for kind in _KEPT})
