"""The simulator: how it scales, and how close it comes to real CPU meshes."""

from __future__ import annotations

import asyncio
import copy
import statistics
import time
from itertools import islice

import pipeline
import tensor_parallel
import torch
import train_gpt
from corpus import Corpus
from gpt import GPT, Config, next_token_loss
from harness import in_turns
from local_run import small_job
from replay import _profile

import amonarch

FEW, MANY = 4, 24
TURNS = 5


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


async def _data_parallel(mesh, model, batches) -> None:
    async for _ in train_gpt.train(mesh, model, batches, len(batches)):
        pass


def _job(example: str):
    """The example's training function, mesh, model and batches, at the size at which it runs."""
    if example == "dp":
        corpus = Corpus.load()
        config = Config(vocabulary=len(corpus.alphabet), dropout=0.05)
        batches = corpus.batches(2 * train_gpt.ROWS_PER_WORKER, config.context)
        return _data_parallel, {"dp": 2}, GPT(config), list(islice(batches, MANY))
    _, model, batches = small_job(MANY)
    if example == "tp":
        return tensor_parallel.train, {"dp": 1, "tp": 2}, model, batches
    return pipeline.train, {"pp": 2}, model, batches


def _accuracy(example: str) -> dict[str, float]:
    """A step's time is the difference between a long run and a short one, which both set up."""
    train, dims, model, batches = _job(example)

    def run(mesh, steps: int) -> float:
        fresh, start = copy.deepcopy(model), time.perf_counter()
        asyncio.run(train(mesh, fresh, batches[:steps]))
        return time.perf_counter() - start

    def simulated(steps: int) -> amonarch.Workload:
        sim = amonarch.Simulator(dims, device="cpu", placeholder=0)
        run(sim.mesh, steps)
        return sim.workload()

    short, long = simulated(FEW), simulated(MANY)
    real, predicted = [], []
    with amonarch.local_mesh(dims, device="cpu", threads=1) as mesh:
        with mesh.activate():
            _profile.call_on_all_and_fetch("start")
            _profile.call_on_all_and_fetch("mark")
        run(mesh, FEW)
        with mesh.activate():
            peak = max(_profile.call_on_all_and_fetch("stop").result())
        for _ in range(TURNS):
            hardware = amonarch.Hardware.measure(mesh, rounds=3)
            predicted.append(long.report(hardware).time - short.report(hardware).time)
            real.append(run(mesh, MANY) - run(mesh, FEW))
    return {
        "simulated_ms": 1e3 * statistics.median(predicted) / (MANY - FEW),
        "real_ms": 1e3 * statistics.median(real) / (MANY - FEW),
        "simulated_mib": short.report(hardware).peak_memory / 2**20,
        "real_mib": peak / 2**20,
    }


def dp() -> dict[str, float]:
    return _accuracy("dp")


def tp() -> dict[str, float]:
    return _accuracy("tp")


def pp() -> dict[str, float]:
    return _accuracy("pp")
