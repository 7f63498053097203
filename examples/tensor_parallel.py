"""Code for each rank: tensor parallelism along `tp` and data parallelism along `dp`, by hand.

`parallelize(model, mesh, tp="tp")` would do this for you. Here you see the collectives themselves.
Each rank holds some of the attention heads and some of the feed-forward units. The model's code is
unchanged: two hooks on each of those sublayers do all the communication.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

import torch
from local_run import compare, make_optimizer, small_job, train_locally

import amonarch
from amonarch.demo.gpt import GPT, Block, next_token_loss


def parallelize(model: GPT, mesh: amonarch.DeviceMesh) -> None:
    if model.config.heads % mesh.size("tp"):
        raise ValueError(f"{model.config.heads} heads do not split over tp={mesh.size('tp')}")
    for block in model.layers:
        if not isinstance(block, Block):
            continue
        attention, feed_forward = block.attention, block.feed_forward
        amonarch.distribute([attention.qkv, feed_forward.up], mesh, {"tp": 0})
        amonarch.distribute([attention.out, feed_forward.out], mesh, {"tp": 1})
        for sublayer in (attention, feed_forward):
            # Every shard reads the input, so its gradient is the sum of theirs.
            sublayer.register_forward_pre_hook(lambda _, args: args[0].replicated("tp"))
            # The ranks go on to compute copies of one loss, which must count only once.
            sublayer.register_forward_hook(lambda _, args, y: y.reduce("tp", grad="identity"))
    amonarch.distribute(model, mesh)  # replicates what is still local


def forward_backward(mesh: amonarch.DeviceMesh, model: GPT, batch: torch.Tensor) -> torch.Tensor:
    """Sets the gradients, and gives the loss."""
    batch = amonarch.distribute(batch, mesh, {"dp": 0})
    with mesh.vary_rng("dp"):  # along tp the activations are copies, and must drop out alike
        loss = next_token_loss(model(batch[:, :-1]), batch)
    loss.backward()
    amonarch.reduce_([p.grad for p in model.parameters()], "dp", "avg")
    return loss.detach().reduce("dp", "avg")


async def train(
    mesh: amonarch.DeviceMesh, model: GPT, batches: Iterable[torch.Tensor]
) -> list[float]:
    parallelize(model, mesh)
    optimizer, losses = make_optimizer(model.parameters()), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(forward_backward(mesh, model, batch))
        optimizer.step()
    return [loss.item() for loss in await amonarch.fetch_shard(losses)]


async def main() -> None:
    _, model, batches = small_job(steps=10)
    expected, _ = train_locally(model, batches)
    async with amonarch.local_mesh(dp=2, tp=2) as mesh:
        compare(await train(mesh, model, batches), expected)


if __name__ == "__main__":
    asyncio.run(main())
