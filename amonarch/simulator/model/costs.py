"""The seconds that work takes on given hardware."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from amonarch.simulator.model.spec import HardwareSpec, check_seconds
from amonarch.simulator.model.work import Free, FunctionWork, Local, OpWork, Pattern

_FUSED_ATTENTION = "aten._scaled_dot_product_"


class Spread(NamedTuple):
    """A group of `size` ranks on so many `hosts`, each of which has `per_host` of them or more."""

    size: int
    hosts: int
    per_host: int


class Fanout(NamedTuple):
    """How many of a sender's receivers are itself, on its host, and on other hosts."""

    own: int
    inside: int
    between: int


def local_seconds(hardware: HardwareSpec, work: Local) -> float:
    if isinstance(work, Free):
        return 0.0
    if isinstance(work, FunctionWork):
        return _function_seconds(hardware, work)
    override = _override(hardware, work)
    return op_seconds(hardware, work) if override is None else override


def op_seconds(hardware: HardwareSpec, op: OpWork) -> float:
    efficiency = hardware.flops_efficiency
    if hardware.attention_efficiency is not None and op.name.startswith(_FUSED_ATTENTION):
        efficiency = hardware.attention_efficiency * (2 if op.causal else 1)
    computing = op.flops / (flop_rate(hardware, op.dtype) * efficiency)
    moving = op.nbytes / (hardware.memory_bandwidth * hardware.memory_efficiency)
    crossing = op.host_bytes / hardware.host_bandwidth
    return hardware.launch_overhead + max(computing, moving, crossing)


def flop_rate(hardware: HardwareSpec, dtype: torch.dtype) -> float:
    if isinstance(hardware.flops, Mapping):
        return hardware.flops.get(dtype) or min(hardware.flops.values())
    return hardware.flops


def collective_seconds(
    hardware: HardwareSpec, pattern: Pattern, nbytes: int, group: Spread
) -> float:
    """A ring, which runs at the pace of its slowest link."""
    if group.size == 1:
        return 0.0
    bandwidth = hardware.link_bandwidth * hardware.link_efficiency
    if group.hosts > 1:
        network = hardware.network_bandwidth * hardware.network_efficiency
        if pattern is Pattern.ALL_TO_ALL:  # all that is for other hosts crosses, not one ring
            network *= (group.size - 1) / (group.size - group.per_host)
        else:  # a host's members run parallel rings, so each one's network port helps
            network *= group.per_host
        bandwidth = network if group.size == group.hosts else min(bandwidth, network)
    latency = (group.size - group.hosts) * hardware.link_latency
    latency += (group.hosts - 1) * hardware.network_latency
    laps = 2 if pattern is Pattern.ALL_REDUCE else 1
    moving = (group.size - 1) / group.size * nbytes / bandwidth
    own = nbytes / (2 * hardware.collective_bandwidth)
    return hardware.collective_overhead + laps * (latency + moving + own)


def send_seconds(hardware: HardwareSpec, nbytes: int, fanout: Fanout) -> float:
    """A sender serves its receivers one after another."""
    copy = op_seconds(hardware, OpWork("copy", nbytes=2 * nbytes))
    inside = hardware.link_latency + nbytes / (hardware.link_bandwidth * hardware.link_efficiency)
    network = hardware.network_bandwidth * hardware.network_efficiency
    between = hardware.network_latency + nbytes / network
    overhead = hardware.collective_overhead if fanout.inside or fanout.between else 0.0
    return overhead + fanout.own * copy + fanout.inside * inside + fanout.between * between


def _function_seconds(hardware: HardwareSpec, function: FunctionWork) -> float:
    if (override := _override(hardware, OpWork(function.name))) is not None:
        return override
    if function.seconds is not None:
        return function.seconds
    return sum(local_seconds(hardware, op) for op in function.ops) or hardware.launch_overhead


def _override(hardware: HardwareSpec, op: OpWork) -> float | None:
    """The most specific entry of `op_costs` wins."""
    if not hardware.op_costs:
        return None
    packet = op.name.rpartition(".")[0]
    for name in (op.name, packet, packet.partition(".")[2]):
        if (cost := hardware.op_costs.get(name)) is not None:
            return check_seconds(f"the cost of {name}", cost(op) if callable(cost) else cost)
    return None
