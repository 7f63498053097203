"""Clusters that have a name.

Peak rates are those of NVIDIA's data sheets for SXM boards, without sparsity.
docs/planning.md tells which of the other constants are fitted, and to what.
"""

from __future__ import annotations

import torch

from amonarch.simulator.hardware import Hardware

A100 = Hardware(
    name="a100",
    flops={
        torch.float64: 19.5e12,
        torch.float32: 19.5e12,
        torch.float16: 312e12,
        torch.bfloat16: 312e12,
        torch.int8: 624e12,
    },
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
    flops={
        torch.float64: 67e12,
        torch.float32: 67e12,
        torch.float16: 989e12,
        torch.bfloat16: 989e12,
        torch.float8_e4m3fn: 1979e12,
        torch.float8_e5m2: 1979e12,
        torch.int8: 1979e12,
    },
    memory_bandwidth=3.35e12,
    host_bandwidth=50e9,
    link_bandwidth=450e9,
    network_bandwidth=50e9,
    collective_bandwidth=A100.collective_bandwidth * 450e9 / A100.link_bandwidth,
)

PRESETS = {hardware.name: hardware for hardware in (A100, H100)}
