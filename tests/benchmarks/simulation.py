"""The simulator: how it scales, and how close it comes to real CPU meshes."""

from __future__ import annotations

import asyncio
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import allocator
import pipeline
import tensor_parallel
import torch
import train_gpt
from harness import in_turns, median_seconds
from local_run import small_job

import amonarch
from amonarch.demo.corpus import Corpus
from amonarch.demo.gpt import GPT, Config, next_token_loss

WARMUP, STEPS = 3, 20
TURNS = 4

T = TypeVar("T")


class _Job(NamedTuple):
    train: Callable[..., Awaitable[object]]
    dims: dict[str, int]
    model: GPT
    batches: list[torch.Tensor]


def scale() -> dict[str, float]:
    """A whole simulation: the mesh, the model, one step and the printed report."""
    model = GPT(Config(vocabulary=1000, context=128, width=128, layers=8))

    def simulate(ranks: int, upload: bool) -> None:
        sim = amonarch.Simulator(dp=ranks)
        copied = amonarch.distribute(copy.deepcopy(model), sim.mesh)
        optimizer = torch.optim.AdamW(copied.parameters(), fused=True)
        if upload:
            batch = torch.zeros(4 * ranks, 129, dtype=torch.int64)
            batch = amonarch.distribute(batch, sim.mesh, {"dp": 0})
        else:
            with sim.mesh.activate(), sim.mesh.vary_rng("dp"):
                batch = torch.randint(1000, (4, 129), device="cuda")
        next_token_loss(copied(batch[:, :-1]), batch).backward()
        for parameter in copied.parameters():
            parameter.grad.reduce_("dp", "avg")
        optimizer.step()
        str(sim.report())

    works = {
        f"{'uploaded' if upload else 'made'}_{ranks}_ms": lambda r=ranks, u=upload: simulate(r, u)
        for ranks in (8, 1024)
        for upload in (False, True)
    }
    return {name: 1e3 * seconds for name, seconds in in_turns(works, 7).items()}


def _planning(shape: tuple[int, int, int], flags: str, bound: float) -> dict[str, float]:
    """The whole command in a new process, for a model shaped like Llama 3."""
    layers, width, inner = shape
    config = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    config |= {"num_attention_heads": width // 128, "num_key_value_heads": 8}

    def seconds(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return median_seconds(lambda: subprocess.check_output(command), 1, warmup=0)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        took = seconds("-m", "amonarch", "plan", folder, "--seq", "4096", *flags.split())
    return {"seconds": took, "import_torch": seconds("-c", "import torch"), "bound": bound}


def one_plan() -> dict[str, float]:
    flags = "--gpus 512 --fsdp 512 --tp 1 --micro-batch 1 --accumulation 8"
    return _planning((80, 8192, 28672), f"{flags} --recompute --no-keep-gathered", 15)


def search() -> dict[str, float]:
    return _planning((32, 4096, 14336), "--gpus 64", 120)


async def _data_parallel(mesh, model, batches) -> None:
    async for _ in train_gpt.train(mesh, model, batches, WARMUP + STEPS):
        pass


def _job(example: str) -> _Job:
    """At the size at which the example runs."""
    if example == "dp":
        corpus = Corpus.load()
        config = Config(vocabulary=len(corpus.alphabet), dropout=0.05)
        batches = corpus.batches(2 * train_gpt.ROWS_PER_WORKER, config.context)
        return _Job(_data_parallel, {"dp": 2}, GPT(config), list(islice(batches, WARMUP + STEPS)))
    _, model, batches = small_job(WARMUP + STEPS)
    if example == "tp":
        return _Job(tensor_parallel.train, {"dp": 1, "tp": 2}, model, batches)
    return _Job(pipeline.train, {"pp": 2}, model, batches)


def _run(job: _Job, mesh: amonarch.DeviceMesh, steps: int, read: Callable[[], T]) -> tuple[T, T]:
    """Trains a new model. Gives `read()` when the warm-up has finished, and when all has."""
    readings = []

    def batches() -> Iterator[torch.Tensor]:
        yield from job.batches[:WARMUP]
        with mesh.activate():
            amonarch.ready(torch.zeros(())).result()
        readings.append(read())
        yield from job.batches[WARMUP : WARMUP + steps]

    async def train() -> None:
        await job.train(mesh, copy.deepcopy(job.model), batches())
        readings.append(read())

    asyncio.run(train())
    return readings[0], readings[1]


def _memory(job: _Job) -> dict[str, float]:
    """Of the rank on which the simulator is furthest from torch's allocator."""
    sim = amonarch.Simulator(job.dims, hardware=amonarch.Hardware(), device="cpu", placeholder=0)
    ranks = _run(job, sim.mesh, 2, sim.report)[1].ranks
    with amonarch.local_mesh(job.dims, device="cpu", threads=1) as mesh:
        with mesh.activate():
            allocator.watch.call_on_all_and_fetch().result()
        _run(job, mesh, 2, lambda: None)
        with mesh.activate():
            peaks = allocator.peak.call_on_all_and_fetch().result()
    pairs = [(rank.peak_memory, peak) for rank, peak in zip(ranks, peaks, strict=True)]
    simulated, real = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
    return {"simulated_mib": simulated / 2**20, "real_mib": real / 2**20}


def _time(job: _Job) -> dict[str, float]:
    """Profiles and real steps take turns, so that their means share the machine's drift.

    The profile is the general one: it has seen nothing of the job, not even the sizes of its ops.
    """
    sim = amonarch.Simulator(job.dims, device="cpu", placeholder=0)
    warm, done = _run(job, sim.mesh, STEPS, sim.workload)
    simulated, real = [], []
    with amonarch.local_mesh(job.dims, device="cpu", threads=1) as mesh:
        _run(job, mesh, 1, lambda: None)
        for _ in range(TURNS):
            hardware = amonarch.Hardware.measure(mesh, rounds=2)
            simulated.append((done.report(hardware).time - warm.report(hardware).time) / STEPS)
            start, end = _run(job, mesh, STEPS, time.perf_counter)
            real.append((end - start) / STEPS)
    return {
        "simulated_ms": 1e3 * statistics.mean(simulated),
        "real_ms": 1e3 * statistics.mean(real),
    }


def _accuracy(example: str) -> dict[str, float]:
    job = _job(example)
    return _memory(job) | _time(job)


def dp() -> dict[str, float]:
    return _accuracy("dp")


def tp() -> dict[str, float]:
    return _accuracy("tp")


def pp() -> dict[str, float]:
    return _accuracy("pp")
