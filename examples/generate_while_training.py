"""One part of a mesh trains while another generates text, each driven by its own asyncio task.

Before each sample the generator takes the trainer's newest weights, straight from worker to worker.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Iterable

import torch
from local_run import compare, make_optimizer, small_job, train_locally

import amonarch
from amonarch.demo.gpt import GPT, next_token_loss


class Trainer:
    def __init__(self, model: GPT, mesh: amonarch.DeviceMesh) -> None:
        self.model = amonarch.distribute(copy.deepcopy(model), mesh)
        self.mesh = mesh
        self.steps = 0  # issued, though perhaps not yet computed

    async def train(self, batches: Iterable[torch.Tensor]) -> list[float]:
        optimizer, losses = make_optimizer(self.model.parameters()), []
        for batch in batches:
            # No await until the step is issued, so no other task sees half an update.
            batch = amonarch.distribute(batch, self.mesh)
            optimizer.zero_grad()
            loss = next_token_loss(self.model(batch[:, :-1]), batch)
            loss.backward()
            optimizer.step()
            self.steps += 1
            losses.append((await amonarch.fetch_shard(loss.detach())).item())
        return losses


class Generator:
    def __init__(self, model: GPT, mesh: amonarch.DeviceMesh) -> None:
        self.model = amonarch.distribute(copy.deepcopy(model), mesh).eval()
        self.mesh = mesh

    async def follow(
        self, trainer: Trainer, training: asyncio.Future, prompt: torch.Tensor, count: int
    ) -> AsyncIterator[tuple[int, torch.Tensor]]:
        """Samples, each with the number of steps behind it. The last has the final weights."""
        prompt, final = amonarch.distribute(prompt, self.mesh), False
        while not final:
            final, steps = training.done(), trainer.steps
            # The copy takes its place in the trainer's stream, between two steps.
            self.model.load_state_dict(amonarch.to_mesh(trainer.model.state_dict(), self.mesh))
            tokens = self.model.generate(prompt, count, temperature=0)
            yield steps, await amonarch.fetch_shard(tokens)


async def main() -> None:
    corpus, model, batches = small_job(steps=12)
    model.double()  # so that rounding cannot change which token is likeliest
    expected, versions = train_locally(model, batches)
    prompt, count = corpus.tokens[None, :8], 16
    async with amonarch.local_mesh(role=2) as mesh, asyncio.TaskGroup() as tasks:
        trainer = Trainer(model, mesh.slice(role=0))
        generator = Generator(model, mesh.slice(role=1))
        training = tasks.create_task(trainer.train(batches))
        async for steps, tokens in generator.follow(trainer, training, prompt, count):
            print(f"after {steps:2} steps: {corpus.decode(tokens[0])!r}")
            local = versions[steps].generate(prompt, count, temperature=0)
            torch.testing.assert_close(tokens, local)
    compare(training.result(), expected)


if __name__ == "__main__":
    asyncio.run(main())
