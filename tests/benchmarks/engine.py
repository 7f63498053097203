"""amonarch's side of the eager benchmarks."""

from __future__ import annotations

import asyncio
import json
import statistics
import time
import types
from collections.abc import Callable
from unittest import mock

import psutil
import torch
from harness import in_turns, median_seconds
from peers import rpc_server
from workloads import ADDS, LARGE, add_chain, mlp, mlp_step

import amonarch
from amonarch.debugger.status import watch


def _adds(workers: int, split: bool = False) -> dict[str, float]:
    with amonarch.local_mesh(rank=workers, device="cpu", threads=1) as mesh:
        local = (torch.zeros(4), torch.ones(4))
        a, x = amonarch.shard(local, mesh, rank=0) if split else amonarch.distribute(local, mesh)
        cpu = []

        def work() -> None:
            start = time.process_time()
            with mesh.activate():
                assert amonarch.inspect(add_chain(a, x))[0] == ADDS
            cpu.append(time.process_time() - start)

        seconds = in_turns({"add_us": work, "local_us": lambda: add_chain(*local)}, 15)
    seconds["cpu_us"] = statistics.median(cpu)
    return {name: value / ADDS * 1e6 for name, value in seconds.items()}


def adds_on_one() -> dict[str, float]:
    return _adds(1)


def global_adds() -> dict[str, float]:
    return _adds(1, split=True)


def adds_on_eight() -> dict[str, float]:
    return _adds(8)


def _cpu_us(work: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(1 + 5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times[1:]) / count * 1e6


def _controller_cpu(workers: int) -> dict[str, float]:
    """The time of all the controller's threads."""
    ops, fetches = 4000, 100

    def add() -> None:
        total = a
        for _ in range(ops):
            total = total + x
        assert amonarch.inspect(total)[0] == ops

    async def fetch() -> None:
        for _ in range(fetches):
            await amonarch.fetch_shard(x)

    opening = amonarch.local_mesh(rank=workers, device="cpu", threads=1)
    with opening as mesh, asyncio.Runner() as loop:
        a, x = amonarch.distribute((torch.zeros(4), torch.ones(4)), mesh)
        return {
            "op_us": _cpu_us(add, ops),
            "fetch_us": _cpu_us(lambda: loop.run(fetch()), fetches),
        }


def cpu_on_one() -> dict[str, float]:
    return _controller_cpu(1)


def cpu_on_64() -> dict[str, float]:
    return _controller_cpu(64)


def transfers() -> dict[str, float]:
    trips = 100

    async def round_trips() -> None:
        for _ in range(trips):
            await amonarch.fetch_shard(small)

    opening = amonarch.local_mesh(rank=1, device="cpu", threads=1)
    with rpc_server() as (put, get), opening as mesh, asyncio.Runner() as loop:
        small = amonarch.distribute(torch.ones(4), mesh)
        put(torch.ones(4))
        works = {
            "trip": lambda: loop.run(round_trips()),
            "rpc_trip": lambda: [get() for _ in range(trips)],
        }
        figures = {name: seconds / trips * 1e6 for name, seconds in in_turns(works, 41).items()}
        large = torch.randn(LARGE)
        remote = amonarch.distribute(large, mesh)
        works = {
            "upload": lambda: amonarch.ready(amonarch.distribute(large, mesh)).result(),
            "rpc_upload": lambda: put(large),
            "fetch": lambda: amonarch.inspect(remote),
            "rpc_fetch": get,
        }
        return figures | {name: seconds * 1e3 for name, seconds in in_turns(works, 11).items()}


def mlp_steps() -> dict[str, float]:
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh:
        model, x, labels = amonarch.distribute(mlp(), mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def steps() -> None:
            for _ in range(50):
                mlp_step(model, optimizer, x, labels)
            amonarch.ready(list(model.parameters())).result()

        with mesh.activate():
            return {"step_ms": median_seconds(steps, 7) / 50 * 1e3}


def rows() -> dict[str, float]:
    count = 10_000
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh, mesh.activate():
        table, a, x = torch.ones(count, 4), torch.zeros(4), torch.ones(4)

        def index() -> None:
            for i in range(count):
                row = table[i]
            amonarch.inspect(row)

        seconds = in_turns({"row": index, "add": lambda: amonarch.inspect(add_chain(a, x))}, 9)
        return {"row_us": seconds["row"] / count * 1e6, "add_us": seconds["add"] / ADDS * 1e6}


def start() -> dict[str, float]:
    began = time.perf_counter()
    with amonarch.local_mesh(rank=8, device="cpu") as mesh:
        mesh.status().result()
        return {"seconds": time.perf_counter() - began}


def memory() -> dict[str, float]:
    figures = {}
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh, mesh.activate():
        processes = {"controller": psutil.Process()}
        processes["worker"] = psutil.Process(mesh.status().result()[0].pid)
        a, x = torch.zeros(4), torch.ones(4)
        for when, count in (("early", 200_000), ("late", 1_800_000)):
            a = amonarch.ready(add_chain(a, x, count)).result()
            for name, process in processes.items():
                figures[f"{name}_{when}"] = process.memory_info().rss / 2**20
        assert amonarch.inspect(a)[0] == 2_000_000
    return figures


def watched_training() -> dict[str, float]:
    """Small ops, so that the controller is the bottleneck, where the view is drawn too."""
    pictures: list[str] = []
    publisher = types.SimpleNamespace(publish=lambda data, **_: pictures.append(json.dumps(data)))
    kernel = types.SimpleNamespace(display_pub=publisher, execution_count=1)
    with (
        amonarch.local_mesh(dp=1, device="cpu", threads=1) as mesh,
        mock.patch.object(watch, "_kernel_shell", lambda: kernel),
    ):
        layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
        model, x = amonarch.distribute((layers, torch.randn(16, 32)), mesh)
        optimizer = torch.optim.AdamW(model.parameters())

        def step_ms() -> float:
            start, steps = time.perf_counter(), 0
            while time.perf_counter() - start < 0.9:
                optimizer.zero_grad()
                (loss := model(x).square().mean()).backward()
                optimizer.step()
                steps += 1
            loss.item()
            return (time.perf_counter() - start) / steps * 1e3

        step_ms()
        turns = []
        for _ in range(11):
            plain = step_ms()
            with mesh.watch():  # it draws at once, so each turn pays for a whole picture
                turns.append((plain, step_ms()))
    assert sum("cmd/s" in picture for picture in pictures) >= 11
    plain = statistics.median(plain for plain, _ in turns)
    return {"plain": plain, "watched": plain * statistics.median(b / a for a, b in turns)}
