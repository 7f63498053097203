"""amonarch's side of the benchmarks of `compile`."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time

import allocator
import ddp
import torch
from harness import in_turns
from workloads import ADDS, STEPS, add_chain, data_parallel

import amonarch


def adds() -> dict[str, float]:
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh:
        local = (torch.zeros(4), torch.ones(4))
        a, x = amonarch.distribute(local, mesh)
        chain = amonarch.compile(lambda a: add_chain(a, x, 100))

        def replays() -> None:
            total = a
            for _ in range(ADDS // 100):
                total = chain(total)
            assert amonarch.inspect(total)[0] == ADDS

        seconds = in_turns({"replay_us": replays, "local_us": lambda: add_chain(*local)}, 41)
    return {name: value / ADDS * 1e6 for name, value in seconds.items()}


def call_cost() -> dict[str, float]:
    """CPU time of the calling thread, with the two sizes taking turns."""
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh, mesh.activate():
        a, x = torch.zeros(4), torch.ones(4)
        chains = {n: amonarch.compile(lambda a, n=n: add_chain(a, x, n)) for n in (10, 10_000)}
        times: dict[int, list[float]] = {n: [] for n in chains}
        for _ in range(12):
            for n, chain in chains.items():
                for _ in range(20):
                    start = time.thread_time()
                    result = chain(a)
                    times[n].append(time.thread_time() - start)
                assert amonarch.inspect(result)[0] == n
    return {f"{n}_us": statistics.median(seconds) * 1e6 for n, seconds in times.items()}


def guards() -> dict[str, float]:
    """CPU time to check the Python state that a 32-layer transformer's training step reads."""
    with amonarch.local_mesh(rank=1, device="cpu", threads=1) as mesh:
        layers = [torch.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(32)]
        model, x = amonarch.distribute((torch.nn.Sequential(*layers), torch.ones(4, 2, 8)), mesh)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        @amonarch.compile(warmup=1)
        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        amonarch.inspect([step() for _ in range(4)])
        ((recording,),) = step._recordings.values()
        times = []
        for _ in range(41):
            amonarch.inspect(step())
            start = time.thread_time()
            assert recording.fits([])
            times.append(time.thread_time() - start)
    return {"check_ms": statistics.median(times) * 1e3, "millisecond": 1}


def _step(mesh: amonarch.DeviceMesh, name: str):
    model, batch, make_optimizer, step = data_parallel(name)
    model, batch = amonarch.distribute((model, batch), mesh)
    optimizer = make_optimizer(model.parameters())

    def average() -> None:
        amonarch.reduce_([p.grad for p in model.parameters()], "dp", "avg")

    return lambda: step(model, optimizer, average, *batch)


def _against_ddp(
    name: str, backends: dict[str, str | None], ddp_options: dict[str, list[str]]
) -> dict[str, float]:
    """Each contender has processes of its own, which are idle during the others' turns."""
    count, works = STEPS[name], {}
    with contextlib.ExitStack() as stack:
        for figure, backend in backends.items():
            mesh = stack.enter_context(amonarch.local_mesh(dp=2, device="cpu", threads=1))
            step = amonarch.compile(_step(mesh, name), warmup=1, backend=backend)
            works[figure] = lambda step=step: amonarch.inspect([step() for _ in range(count)])
        for figure, options in ddp_options.items():
            works[figure] = functools.partial(stack.enter_context(ddp.job(name, *options)), count)
        return {figure: 1e3 * seconds / count for figure, seconds in in_turns(works, 11).items()}


def mlp() -> dict[str, float]:
    return _against_ddp("mlp", {"replay": None}, {"DDP": []})


def gpt() -> dict[str, float]:
    backends = {"replay": None, "inductor": "inductor"}
    return _against_ddp("gpt", backends, {"DDP": [], "compiled DDP": ["compile"]})


def peak_memory() -> dict[str, float]:
    figures = {}
    for how in ("eager", "replay"):
        with amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh, mesh.activate():
            # From before the model is made, so that every tensor is counted.
            allocator.watch.call_on_shard_and_fetch()
            with amonarch.no_mesh.activate():
                step = _step(mesh, "gpt")
            run = step if how == "eager" else amonarch.compile(step, warmup=1)
            for call in range(7):
                if call == 1:
                    allocator.mark.call_on_shard_and_fetch()
                run()
            figures[f"{how}_mib"] = allocator.peak.call_on_shard_and_fetch().result() / 2**20
    return figures
