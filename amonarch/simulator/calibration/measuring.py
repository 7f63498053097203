"""`Hardware.measure`: the constants of a real mesh."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from amonarch.api.mesh import DeviceMesh
from amonarch.dispatch.activation import no_mesh
from amonarch.errors import UsageError
from amonarch.functions.decorator import remote
from amonarch.handles.capture import refuse_read
from amonarch.handles.mesh import controller_of
from amonarch.movement.collectives import reduce_
from amonarch.movement.fetch import ready
from amonarch.movement.upload import distribute
from amonarch.protocol.geometry import Layout
from amonarch.recording.api import compile
from amonarch.simulator.calibration import kernels, probes
from amonarch.simulator.model.costs import Spread, collective_seconds
from amonarch.simulator.model.graph import TaskGraph
from amonarch.simulator.model.record import OpArguments
from amonarch.simulator.model.spec import HardwareSpec
from amonarch.simulator.model.timing import Timing
from amonarch.simulator.model.work import OpWork, Pattern
from amonarch.simulator.recording.controller import simulate
from amonarch.torch_compat.dispatcher import InferenceGuard

K = TypeVar("K")

# The first leaves a device idle, and the second keeps it busier than the controller.
_WIDTHS = {"cpu": (16, 128, 48, 256), "cuda": (16, 2048, 512, 4096)}
_DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.bfloat16, torch.float16)}
_LARGE_BYTES = {"cpu": 2 << 20, "cuda": 256 << 20}
_CHAIN = 8
_ONE_RANK = Layout.of({"gpu": 1})


def measure(mesh: DeviceMesh, graph: TaskGraph | None, rounds: int) -> HardwareSpec:
    if not isinstance(mesh, DeviceMesh):
        raise UsageError(f"measure() needs a mesh of real workers, from local_mesh() say: {mesh!r}")
    controller_of(mesh).check_runs("measure() times real workers", "Give it a local_mesh(), say")
    if type(rounds) is not int or rounds < 1:
        raise ValueError(f"rounds must be a positive integer, not {rounds!r}")
    refuse_read("measuring hardware")
    row = mesh.flatten("rank")
    # The probes train, and must leave the caller's random numbers alone.
    with (
        torch.random.fork_rng(devices=[]),
        InferenceGuard(False),
        torch.enable_grad(),
        torch.autocast(row.device.type, enabled=False),
        no_mesh.activate(),
    ):
        samples = _time_ops(row, graph, rounds)
        plain = _device(row, samples, rounds).replace(**_links(row, rounds))
        return _calibrated(row, plain, samples, rounds)


def _time_ops(row: DeviceMesh, graph: TaskGraph | None, rounds: int) -> dict[OpWork, float]:
    """On all ranks at once, since in a program they compete for the host."""
    device = row.device.type
    calls = _common_calls(device) | (graph.calls if graph else {})
    ops = [op for op in calls if kernels.can_time(op.name, calls[op])]
    timer, arguments = remote(kernels.time_ops), [(op.name, calls[op]) for op in ops]
    with row.activate():
        asked = [timer.call_on_all_and_fetch(arguments, device) for _ in range(rounds)]
    times = zip(*(of_rank for future in asked for of_rank in future.result()), strict=True)
    return {op: statistics.median(s) for op, s in zip(ops, times, strict=True) if None not in s}


@functools.cache
def _common_calls(device: str) -> dict[OpWork, OpArguments]:
    simulated, mesh = simulate(_ONE_RANK, device, HardwareSpec())
    for width in _WIDTHS[device]:
        for dtype in _DTYPES[device]:
            step = probes.training_step(mesh, width, dtype)
            step(), step()
            probes.other_ops(mesh, width, dtype)
    return simulated.graph().calls


def _device(row: DeviceMesh, samples: dict[OpWork, float], rounds: int) -> HardwareSpec:
    device = row.device.type
    flops: dict[torch.dtype, float] = {}
    for op, seconds in samples.items():
        if op.flops:
            flops[op.dtype] = max(flops.get(op.dtype, 0), op.flops / seconds)
    plain_ops = [op for op in samples if not op.flops and op.nbytes]
    plain_ops.sort(key=lambda op: op.nbytes)
    tenth = len(plain_ops) // 10
    data = torch.zeros(_LARGE_BYTES[device], dtype=torch.uint8, device="cpu")
    upload = _in_turns({0: lambda: distribute(data, row)}, rounds, repeats=2)[0]
    with row.activate():
        memory = min(remote(kernels.device_memory).call_on_all_and_fetch(device).result())
    return HardwareSpec(
        name=f"measured {device}",
        flops=flops,
        memory=memory,
        memory_bandwidth=statistics.median(op.nbytes / samples[op] for op in plain_ops[-tenth:]),
        launch_overhead=statistics.median(samples[op] for op in plain_ops[:tenth]),
        host_bandwidth=data.nbytes / upload,
    )


def _links(row: DeviceMesh, rounds: int) -> dict[str, float]:
    hosts = [rank.host for rank in row.status().result()]
    per_host = next((at for at, host in enumerate(hosts) if host != hosts[0]), len(hosts))
    found: dict[str, float] = {}
    if per_host > 1:
        inside = row.slice(rank=slice(per_host))
        found["link_latency"], found["link_bandwidth"] = _ring(inside, rounds)
    if per_host < len(hosts):
        between = row.slice(rank=slice(None, None, per_host))
        found["network_latency"], found["network_bandwidth"] = _ring(between, rounds)
        found["devices_per_host"] = per_host
    return found


def _ring(row: DeviceMesh, rounds: int) -> tuple[float, float]:
    """The latency and the bandwidth with which a ring takes as long as the real all-reduce."""
    count, nbytes = row.size(), _LARGE_BYTES[row.device.type]
    with row.activate():
        small, large = (
            torch.zeros(size, dtype=torch.float32, device=row.device)
            for size in (count, nbytes // 4)
        )
    works = {"small": lambda: reduce_(small, "rank"), "large": lambda: reduce_(large, "rank")}
    seconds = _in_turns(works, rounds)
    moving = max(seconds["large"] - seconds["small"], seconds["large"] / 10)
    return seconds["small"] / (2 * (count - 1)), 2 * (count - 1) / count * nbytes / moving


def _calibrated(
    row: DeviceMesh, plain: HardwareSpec, samples: dict[OpWork, float], rounds: int
) -> HardwareSpec:
    """Whole steps show what ops in isolation do not: colder caches, and the cost of commands."""
    steps, device = _steps(row), row.device.type
    # Even this step waits for the workers, so a wall clock would overstate the controller's part.
    issuing = _in_turns({0: steps.pop("tiny")}, rounds, clock=time.process_time)[0]
    if row.size() > 1:
        steps["meeting"] = probes.training_step(row, _WIDTHS[device][1], meeting=True)
    real, simulated = _in_turns(steps, rounds), _simulated_steps(device)
    before, after = simulated["replayed"]
    hardware = _with_samples(plain, samples, 1.0)
    scale = real["replayed"] / (Timing(after, hardware).time - Timing(before, hardware).time)
    before, after = simulated["eager"]
    commands = int(after.tasks.issued.sum() - before.tasks.issued.sum())
    return _with_samples(plain, samples, scale).replace(
        issue_overhead=issuing / commands,
        command_overhead=max(0.0, real["eager"] - real["replayed"]) / commands,
        collective_overhead=_straggling(plain, row.size(), real) if "meeting" in real else 0.0,
    )


def _straggling(plain: HardwareSpec, size: int, real: dict[str, float]) -> float:
    """What a collective costs beyond its ring, since ranks that compute do not arrive together."""
    per_host = plain.devices_per_host or size
    group = Spread(size, math.ceil(size / per_host), per_host)
    ring = collective_seconds(plain, Pattern.ALL_REDUCE, 0, group)
    return max(0.0, (real["meeting"] - real["eager"]) / probes.MEETINGS - ring)


def _steps(mesh: DeviceMesh) -> dict[str, probes.Step]:
    tiny, busy = _WIDTHS[mesh.device.type][:2]
    return {
        "tiny": probes.training_step(mesh, tiny),
        "eager": probes.training_step(mesh, busy),
        "replayed": compile(probes.training_step(mesh, busy), warmup=1, verify=False),
    }


@functools.cache
def _simulated_steps(device: str) -> dict[str, tuple[TaskGraph, TaskGraph]]:
    """What had been issued before and after a step of each."""
    simulated, mesh = simulate(_ONE_RANK, device, HardwareSpec())
    found = {}
    for name, step in _steps(mesh).items():
        step(), step()
        before = simulated.graph()
        step()
        found[name] = before, simulated.graph()
    return found


def _with_samples(plain: HardwareSpec, samples: dict[OpWork, float], scale: float) -> HardwareSpec:
    by_name: dict[str, dict[OpWork, float]] = {}
    for op, seconds in samples.items():
        by_name.setdefault(op.name, {})[op] = seconds * scale
    costs = {name: kernels.MeasuredOp(plain, those) for name, those in by_name.items()}
    return plain.replace(op_costs=costs)


def _in_turns(
    works: Mapping[K, Callable[[], torch.Tensor]],
    rounds: int,
    repeats: int = _CHAIN,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[K, float]:
    """The median seconds of each in a steady flow. Turns share any drift in the machine's speed."""
    times: dict[K, list[float]] = {name: [] for name in works}
    for work in works.values():
        ready([work() for _ in range(4)]).result()
    for _ in range(rounds):
        for name, work in works.items():
            start = clock()
            ready([work() for _ in range(repeats)]).result()
            times[name].append((clock() - start) / repeats)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
