"""The demo's replayed step on global tensors, beside the same step with `reduce_` by hand."""

from __future__ import annotations

from collections.abc import Callable

import torch
from harness import in_turns
from workloads import STEPS, data_parallel

import amonarch


def demo_step(mesh: amonarch.DeviceMesh, by_hand: bool) -> Callable[[], amonarch.Future]:
    """As in the demo, each call uploads a batch and asks for the loss."""
    model, (rows,), make_optimizer, step = data_parallel("gpt")
    batch = torch.cat([rows, rows.flip(1)])
    optimizer = make_optimizer(amonarch.distribute(model, mesh).parameters())

    def average() -> None:
        if by_hand:
            amonarch.reduce_([p.grad for p in model.parameters()], "dp", "avg")

    replayed = amonarch.compile(lambda tokens: step(model, optimizer, average, tokens), warmup=1)
    if by_hand:
        return lambda: amonarch.fetch_shard(replayed(amonarch.distribute(batch, mesh, {"dp": 0})))
    return lambda: amonarch.fetch(replayed(amonarch.shard(batch, mesh, dp=0)))


def demo() -> dict[str, float]:
    count = STEPS["gpt"]
    with amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh:
        steps = {"global": demo_step(mesh, False), "by hand": demo_step(mesh, True)}
        works = {
            name: lambda step=step: [loss.result() for loss in [step() for _ in range(count)]]
            for name, step in steps.items()
        }
        return {name: 1e3 * seconds / count for name, seconds in in_turns(works, 21).items()}
