"""Clusters that have a name.

Peak rates are those of NVIDIA's data sheets for SXM boards, without sparsity.
docs/planning.md tells which of the other constants are fitted, and to what.
"""

from __future__ import annotations

import torch

from amonarch.simulator.hardware import Hardware

_DTYPES = {
    "wide": (torch.float64, torch.float32),
    "half": (torch.float16, torch.bfloat16),
    "float8": (torch.float8_e4m3fn, torch.float8_e5m2),
    "int8": (torch.int8,),
}


def _rates(**by_kind: float) -> dict[torch.dtype, float]:
    return {dtype: rate for kind, rate in by_kind.items() for dtype in _DTYPES[kind]}


A100 = Hardware(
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
    # As tests/benchmarks/fit_a100.py prints them.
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

# Not fitted: its own rates, with the A100's efficiencies, latencies and overheads.
H100 = A100.replace(
    name="h100",
    flops=_rates(wide=67e12, half=989e12, float8=1979e12, int8=1979e12),
    memory_bandwidth=3.35e12,
    host_bandwidth=50e9,
    link_bandwidth=450e9,
    network_bandwidth=50e9,
    collective_bandwidth=A100.collective_bandwidth * 450e9 / A100.link_bandwidth,
)

PRESETS = {hardware.name: hardware for hardware in (A100, H100)}
