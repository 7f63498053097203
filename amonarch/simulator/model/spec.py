"""The physical constants of a cluster, and the clusters that have a name."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Self

import torch

from amonarch.simulator.model.work import OpWork

OpCost = float | Callable[[OpWork], float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HardwareSpec:
    """One device, in FLOP/s, bytes and seconds. What is not given is free or unlimited.

    Attributes:
        name: What reports call it.
        flops: One rate, or a dict of rates by dtype. A dtype that is left out gets the lowest.
        flops_efficiency: The share of that rate which kernels reach.
        attention_efficiency: The share that fused attention reaches, on the half of its FLOPs that
            a causal mask leaves. With `None`, attention is timed as any op is, mask or no mask.
        memory: The device's capacity.
        memory_bandwidth: How fast the device reads and writes its memory.
        memory_efficiency: The share of that which kernels reach.
        host_bandwidth: Between a device and its host's memory.
        link_bandwidth: Between the devices of one host, in one direction.
        link_latency: Of one hop inside a host.
        link_efficiency: The share of `link_bandwidth` that transfers reach.
        devices_per_host: So many consecutive ranks share a host. With `None`, all do.
        network_bandwidth: Between hosts, for each device and in one direction.
        network_latency: Of one hop between hosts.
        network_efficiency: The share of `network_bandwidth` that transfers reach.
        launch_overhead: Added to each op.
        collective_overhead: Added to each collective or send.
        issue_overhead: The controller's time for one command. A replay is one command.
        command_overhead: What taking a command costs a stream, even if it is a view.
        dispatch_overhead: A worker's time to launch one kernel, in a replay too. It overlaps
            earlier kernels, except across a receive or a wait of the controller. For
            `backend="cudagraphs"`, set it to 0.
        collective_bandwidth: How fast an all-reduce goes through its own buffer, which adds to its
            time on the links. Other collectives pay half.
        op_costs: Maps an op ("mm", "aten.mm" or "aten.mm.default") or a remote function's name to
            its seconds, or to a function from its `OpWork` to seconds.
    """

    name: str = "custom hardware"
    flops: float | Mapping[torch.dtype, float] = math.inf
    flops_efficiency: float = 1.0
    attention_efficiency: float | None = None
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
            elif name.endswith("_efficiency") and (name, value) != ("attention_efficiency", None):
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

    def __eq__(self, other: object) -> bool:
        """By fields, since an old pickle lacks the later ones, and has their defaults."""
        names = [field.name for field in dataclasses.fields(self)]
        return isinstance(other, HardwareSpec) and all(
            getattr(self, name) == getattr(other, name) for name in names
        )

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

    def replace(self, **changes: object) -> Self:
        """A copy with other values for some fields."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def check_seconds(name: str, value: float) -> float:
    if not (_is_number(value) and 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return float(value)


def _check_positive(name: str, value: float) -> None:
    if not (_is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number, not {value!r}; omit it for no limit")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


# Peak rates are those of NVIDIA's data sheets for SXM boards, without sparsity.
# The host's and the network's figures, and `issue_overhead`, are assumed. The rest are fitted to
# published runs, in which `dispatch_overhead` is Megatron's host time for each kernel.
_DTYPES = {
    "wide": (torch.float64, torch.float32),
    "half": (torch.float16, torch.bfloat16),
    "float8": (torch.float8_e4m3fn, torch.float8_e5m2),
    "int8": (torch.int8,),
}


def _rates(**by_kind: float) -> dict[torch.dtype, float]:
    return {dtype: rate for kind, rate in by_kind.items() for dtype in _DTYPES[kind]}


# The rates and memory are the nominal ones of the 80 GB SXM boards, without sparsity. The host's
# bandwidth, the network and `issue_overhead` are assumed. `dispatch_overhead` is Megatron's host
# time, shared out over its kernels.
A100 = HardwareSpec(
    name="a100",
    flops=_rates(wide=19.5e12, half=312e12, int8=624e12),
    memory=80 * 2**30,
    memory_bandwidth=2.039e12,
    host_bandwidth=25e9,
    link_bandwidth=300e9,
    devices_per_host=8,
    network_bandwidth=12.5e9,
    network_latency=5e-6,
    issue_overhead=15e-6,
    # As tests/benchmarks/published/fit_a100.py prints them.
    link_efficiency=0.92,
    link_latency=0.5e-6,
    collective_overhead=63.6e-6,
    collective_bandwidth=695e9,
    flops_efficiency=0.837,
    memory_efficiency=0.761,
    launch_overhead=8e-6,
    dispatch_overhead=37e-6,
    network_efficiency=0.95,
)

# Its own rates, with the A100's constants for links, collectives and launches.
H100 = A100.replace(
    name="h100",
    flops=_rates(wide=67e12, half=989e12, float8=1979e12, int8=1979e12),
    memory_bandwidth=3.35e12,
    host_bandwidth=50e9,
    link_bandwidth=450e9,
    network_bandwidth=50e9,
    collective_bandwidth=A100.collective_bandwidth * 450e9 / A100.link_bandwidth,
    # As tests/benchmarks/published/h100.py --fit prints them.
    flops_efficiency=0.568,
    attention_efficiency=0.184,
    memory_efficiency=0.53,
)

PRESETS = {hardware.name: hardware for hardware in (A100, H100)}
