"""The physical constants of a cluster."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from amonarch.simulator.work import OpWork

if TYPE_CHECKING:
    from amonarch.simulator.workload import Workload
    from amonarch.tensors.mesh import DeviceMesh

OpCost = float | Callable[[OpWork], float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """Per device, in FLOP/s, bytes and seconds. What is not given is free or unlimited.

    `flops` is one rate, or one for each dtype; a dtype that is left out gets the lowest.
    `link_*` is between devices of one host and `network_*` between hosts, each in one direction.
    Consecutive ranks share a host. `host_bandwidth` is between a device and its host's memory.
    `launch_overhead` is added to each op, and `collective_overhead` to each collective or send.
    `issue_overhead` is the controller's time for one command, and `command_overhead` is what
    taking one costs a stream, views included. The steps of a replay pay neither.
    `dispatch_overhead` is a worker's time to launch one kernel, which overlaps earlier kernels.
    `collective_bandwidth` is how fast a collective goes through its own buffer, besides the links.
    `op_costs` maps an op ("mm", "aten.mm" or "aten.mm.default") or a remote function's name to
    its seconds, or to a function from its `OpWork` to seconds.
    """

    name: str = "custom hardware"
    flops: float | Mapping[torch.dtype, float] = math.inf
    flops_efficiency: float = 1.0
    memory: float = math.inf
    memory_bandwidth: float = math.inf
    memory_efficiency: float = 1.0
    host_bandwidth: float = math.inf
    link_bandwidth: float = math.inf
    link_latency: float = 0.0
    link_efficiency: float = 1.0
    devices_per_host: int | None = None
    network_bandwidth: float = math.inf
    network_latency: float = 0.0
    network_efficiency: float = 1.0
    launch_overhead: float = 0.0
    collective_overhead: float = 0.0
    issue_overhead: float = 0.0
    command_overhead: float = 0.0
    dispatch_overhead: float = 0.0
    collective_bandwidth: float = math.inf
    op_costs: Mapping[str, OpCost] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith(("_latency", "_overhead")):
                check_seconds(name, value)
            elif name.endswith("_efficiency"):
                if not (_is_number(value) and 0 < value <= 1):
                    raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
            elif name.endswith("_bandwidth") or name == "memory":
                _check_positive(name, value)
        self._check_flops()
        hosted = self.devices_per_host
        if hosted is not None and (type(hosted) is not int or hosted < 1):
            raise ValueError(f"devices_per_host must be a positive integer or None, not {hosted!r}")
        if hosted is None and (self.network_bandwidth != math.inf or self.network_latency):
            raise ValueError(
                "a network joins hosts, and all ranks share one; give devices_per_host"
            )
        if not isinstance(self.op_costs, Mapping):
            raise TypeError(
                f"op_costs maps names to seconds, as in {{'mm': 1e-3}}: {self.op_costs!r}"
            )
        for op, cost in self.op_costs.items():
            if not callable(cost):
                check_seconds(f"the cost of {op}", cost)
        # An op's `str` is its name, so torch.ops.aten.mm serves as a key too.
        object.__setattr__(self, "op_costs", {str(op): cost for op, cost in self.op_costs.items()})

    def _check_flops(self) -> None:
        if not isinstance(self.flops, Mapping):
            _check_positive("flops", self.flops)
            return
        if not self.flops or not all(isinstance(dtype, torch.dtype) for dtype in self.flops):
            raise ValueError(
                f"flops is a rate, or a dict from torch dtypes to rates: {self.flops!r}"
            )
        for dtype, rate in self.flops.items():
            _check_positive(f"flops for {dtype}", rate)

    def replace(self, **changes: Any) -> Hardware:
        """A copy with other values for some fields."""
        return dataclasses.replace(self, **changes)

    @staticmethod
    def preset(name: str) -> Hardware:
        """The hardware that a name such as "h100" stands for."""
        from amonarch.simulator.presets import PRESETS  # which are made of this class

        if not isinstance(name, str):
            raise TypeError(f"hardware is a Hardware or one of {list(PRESETS)}, not {name!r}")
        if name.lower() not in PRESETS:
            raise ValueError(
                f"unknown hardware {name!r}; use one of {list(PRESETS)}, or give a Hardware(...)"
            )
        return PRESETS[name.lower()]

    @staticmethod
    def measure(mesh: DeviceMesh, workload: Workload | None = None, *, rounds: int = 5) -> Hardware:
        """Profiles a real mesh, which should be idle. Blocks for some seconds.

        It times common ops at several sizes, and also each op of `workload` at its own size.
        """
        from amonarch.simulator.measuring import measure  # which simulates with this class

        return measure(mesh, workload, rounds)


def as_hardware(hardware: Hardware | str) -> Hardware:
    return hardware if isinstance(hardware, Hardware) else Hardware.preset(hardware)


def check_seconds(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return float(value)


def _check_positive(name: str, value: Any) -> None:
    if not (_is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number, not {value!r}; omit it for no limit")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
