"""`Simulator`: a mesh that takes any program, and tells its time and memory."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

import torch

from amonarch.protocol.geometry import Layout
from amonarch.simulator.controller import SimulatedController
from amonarch.simulator.hardware import Hardware, as_hardware
from amonarch.simulator.report import Report
from amonarch.simulator.workload import Workload
from amonarch.tensors.mesh import DeviceMesh, World


class Simulator:
    """Its `mesh` has the given dimensions, starts no process and computes no values.

    `hardware` is "a100", "h100" or a `Hardware`. Reading a tensor's value raises `NoValues`,
    unless there is a `placeholder`: then every element reads as that number.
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
        self._controller = SimulatedController(
            layout, str(device), as_hardware(hardware), placeholder
        )
        self.mesh: DeviceMesh = World(self._controller, str(device)).mesh(layout)

    def __repr__(self) -> str:
        return f"Simulator({self._controller.layout}, hardware={self.hardware.name!r})"

    @property
    def hardware(self) -> Hardware:
        return self._controller.hardware

    def report(self, hardware: Hardware | str | None = None) -> Report:
        """Time and memory of all that was issued so far, on this or on other hardware."""
        return self.workload().report(self.hardware if hardware is None else hardware)

    def workload(self) -> Workload:
        """All that was issued so far, to keep, or to time on many kinds of hardware."""
        return self._controller.workload()
