"""Clusters that have a name.

Peak rates are those of NVIDIA's data sheets for SXM boards, without sparsity. Efficiencies,
latencies and overheads are estimates.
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
    flops_efficiency=0.75,
    memory=80 * 2**30,
    memory_bandwidth=2.039e12,
    memory_efficiency=0.8,
    host_bandwidth=25e9,
    link_bandwidth=300e9,
    link_latency=2e-6,
    link_efficiency=0.75,
    devices_per_host=8,
    network_bandwidth=12.5e9,
    network_latency=5e-6,
    network_efficiency=0.9,
    launch_overhead=4e-6,
    collective_overhead=30e-6,
    issue_overhead=15e-6,
)

H100 = Hardware(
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
    flops_efficiency=0.7,
    memory=80 * 2**30,
    memory_bandwidth=3.35e12,
    memory_efficiency=0.8,
    host_bandwidth=50e9,
    link_bandwidth=450e9,
    link_latency=2e-6,
    link_efficiency=0.8,
    devices_per_host=8,
    network_bandwidth=50e9,
    network_latency=5e-6,
    network_efficiency=0.9,
    launch_overhead=4e-6,
    collective_overhead=30e-6,
    issue_overhead=15e-6,
)

PRESETS = {hardware.name: hardware for hardware in (A100, H100)}
