"""Pipeline parallelism: each slice of the mesh along `pp` runs one stage of the model.

The schedule is 1F1B. Once the pipeline is full, a stage alternates one forward with one backward,
so it holds the activations of a few microbatches, however many there are.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import pairwise

import torch
from local_run import compare, make_optimizer, small_job, train_locally
from torch import nn

import amonarch
from amonarch.demo.gpt import GPT, next_token_loss

FORWARD, BACKWARD = 1, -1  # the direction in which the result travels


def schedule(stages_after: int, microbatches: int) -> list[int]:
    ahead = min(stages_after, microbatches)
    return [FORWARD] * ahead + [FORWARD, BACKWARD] * (microbatches - ahead) + [BACKWARD] * ahead


class Stage:
    def __init__(self, layers: nn.Module, mesh: amonarch.DeviceMesh) -> None:
        self.layers = amonarch.distribute(layers, mesh)
        self.mesh = mesh
        self.inbox: dict[int, deque[torch.Tensor]] = {FORWARD: deque(), BACKWARD: deque()}
        self.in_flight: deque[tuple[torch.Tensor, torch.Tensor]] = deque()

    def forward(self) -> torch.Tensor:
        x = self.inbox[FORWARD].popleft()
        y = self.layers(x.requires_grad_(x.is_floating_point()))
        self.in_flight.append((x, y))
        # Autograd would follow to_mesh through every stage at once, and the schedule must decide.
        return y.detach()

    def backward(self) -> torch.Tensor | None:
        x, y = self.in_flight.popleft()
        y.backward(self.inbox[BACKWARD].popleft())
        return x.grad


def cut(model: GPT, mesh: amonarch.DeviceMesh) -> list[Stage]:
    count, layers = mesh.size("pp"), model.layers
    if count > len(layers):
        raise ValueError(f"{len(layers)} layers are too few for {count} stages")
    bounds = pairwise(len(layers) * i // count for i in range(count + 1))
    return [Stage(layers[start:end], mesh.slice(pp=i)) for i, (start, end) in enumerate(bounds)]


def forward_backward(stages: list[Stage], batch: torch.Tensor, microbatches: int) -> torch.Tensor:
    """Sets the gradients, and gives the loss, which is on the last stage."""
    first, last = stages[0], stages[-1]
    parts = batch.chunk(microbatches)
    first.inbox[FORWARD] += (amonarch.distribute(part[:, :-1], first.mesh) for part in parts)
    targets = deque(amonarch.distribute(parts, last.mesh))
    plans = [deque(schedule(len(stages) - 1 - i, len(parts))) for i in range(len(stages))]
    losses = []
    while any(plans):
        # A stream waits at each receive, so a round issues all its work before any transfer.
        results = []
        for i, (stage, plan) in enumerate(zip(stages, plans, strict=True)):
            if plan and stage.inbox[plan[0]]:
                way = plan.popleft()
                results.append(
                    (i + way, way, stage.forward() if way == FORWARD else stage.backward())
                )
        for to, way, result in results:
            if to == len(stages):
                logits, target = result.requires_grad_(), targets.popleft()
                loss = next_token_loss(logits, target) * len(target) / len(batch)
                last.inbox[BACKWARD] += torch.autograd.grad(loss, logits)
                losses.append(loss.detach())
            elif to >= 0:
                stages[to].inbox[way].append(result.to_mesh(stages[to].mesh))
    return torch.stack(losses).sum()


async def train(
    mesh: amonarch.DeviceMesh, model: GPT, batches: Iterable[torch.Tensor], microbatches: int = 4
) -> list[float]:
    stages, losses = cut(model, mesh), []
    optimizers = [make_optimizer(stage.layers.parameters()) for stage in stages]
    for batch in batches:
        losses.append(forward_backward(stages, batch, microbatches))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [loss.item() for loss in await amonarch.fetch_shard(losses)]


async def main() -> None:
    _, model, batches = small_job(steps=10)
    expected, _ = train_locally(model, batches)
    async with amonarch.local_mesh(pp=3) as mesh:
        compare(await train(mesh, model, batches), expected)


if __name__ == "__main__":
    asyncio.run(main())
