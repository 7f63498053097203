"""ZeRO-3: each rank keeps a shard of the parameters, their gradients and the optimizer's state.

A layer's full weights exist only while it runs. They are gathered on a second stream while the
layer before it computes. Backward gathers them again and recomputes the layer from its input.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from local_run import compare, make_optimizer, small_job, train_locally
from torch import nn

import amonarch
from amonarch.demo.gpt import GPT, next_token_loss

MAIN, COMMS = amonarch.Stream("main"), amonarch.Stream("comms")


class ShardedLayer:
    """Takes over `layer`'s parameters as one flat tensor, of which each rank has a row."""

    def __init__(self, layer: nn.Module, mesh: amonarch.DeviceMesh) -> None:
        flat = nn.utils.parameters_to_vector(layer.parameters()).detach()
        rows = F.pad(flat, (0, -len(flat) % mesh.size("dp"))).view(mesh.size("dp"), -1)
        self.shard = nn.Parameter(amonarch.distribute(rows, mesh, {"dp": 0})[0])
        self.layer = layer.to("meta")

    def gather(self) -> tuple[torch.Tensor, amonarch.Borrow]:
        # The borrow stays out, since dropping it makes the main stream wait for the gather.
        lent, borrow = COMMS.borrow(self.shard.detach())
        with COMMS.activate():
            return lent.reduce("dp", "stack"), borrow

    def __call__(self, weights: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        shapes = dict(self.layer.named_parameters())
        sizes = [p.numel() for p in shapes.values()]
        parts = weights.flatten()[: sum(sizes)].split(sizes)
        views = {
            name: part.view(p.shape) for (name, p), part in zip(shapes.items(), parts, strict=True)
        }
        return torch.func.functional_call(self.layer, views, x)


def with_weights(layers: Sequence[ShardedLayer]) -> Iterator[tuple[ShardedLayer, torch.Tensor]]:
    """Each layer with its full weights, which are freed when the loop moves on."""
    upcoming = layers[0].gather()
    for layer, following in zip_longest(layers, layers[1:]):
        full, shard_borrow = upcoming
        shard_borrow.drop()
        weights, borrow = MAIN.borrow(full)
        if following:
            upcoming = following.gather()
        # The end of this borrow holds back the gather after next: two layers are whole at most.
        with borrow:
            yield layer, weights
            weights.drop()  # or it would be kept for as long as autograd might want it
        full.drop()


def forward_backward(
    mesh: amonarch.DeviceMesh, layers: Sequence[ShardedLayer], batch: torch.Tensor
) -> torch.Tensor:
    """Sets the shards' gradients, and gives the loss."""
    batch = amonarch.distribute(batch, mesh, {"dp": 0})
    x, saved = batch[:, :-1], []
    with mesh.vary_rng("dp"):
        for layer, weights in with_weights(layers):
            saved.append((x, torch.get_rng_state()))
            x = layer(weights, x)
        loss = next_token_loss(x.requires_grad_(), batch)
        loss.backward()
        for layer, weights in with_weights(layers[::-1]):
            grad, (x, rng_state) = x.grad, saved.pop()
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(rng_state)  # to drop out what the forward did
                layer(weights.requires_grad_(), x.requires_grad_(x.is_floating_point())).backward(
                    grad
                )
            layer.shard.grad = weights.grad.reduce("dp", "avg", scatter=True)
            weights.grad = None
    return loss.detach().reduce("dp", "avg")


async def train(
    mesh: amonarch.DeviceMesh, model: GPT, batches: Iterable[torch.Tensor]
) -> list[float]:
    layers = [ShardedLayer(layer, mesh) for layer in model.layers]
    # It sees only the shards, so its state is sharded too.
    optimizer, losses = make_optimizer(layer.shard for layer in layers), []
    for batch in batches:
        losses.append(forward_backward(mesh, layers, batch))
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in await amonarch.fetch_shard(losses)]


async def main() -> None:
    _, model, batches = small_job(steps=10)
    expected, _ = train_locally(model, batches)
    async with amonarch.local_mesh(dp=2) as mesh:
        compare(await train(mesh, model, batches), expected)


if __name__ == "__main__":
    asyncio.run(main())
