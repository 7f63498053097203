"""Trains a small GPT on real text, data-parallel on worker processes."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import AsyncIterator, Iterable
from functools import partial
from itertools import islice

import torch
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

import amonarch
from amonarch.demo.corpus import Corpus
from amonarch.demo.gpt import GPT, Config, next_token_loss

ROWS_PER_WORKER = 16
STEPS_AHEAD = 4


def make_optimizer(model: GPT, steps: int) -> tuple[AdamW, LambdaLR]:
    optimizer = AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.99), fused=True)
    warm_up_then_decay = lambda step: min((step + 1) / 20, 1 - 0.95 * step / steps)  # noqa: E731
    return optimizer, LambdaLR(optimizer, warm_up_then_decay)


def take_step(model: GPT, optimizer: Optimizer, batch: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss = next_token_loss(model(batch[:, :-1]), batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


async def train(
    mesh: amonarch.DeviceMesh, model: GPT, batches: Iterable[torch.Tensor], steps: int
) -> AsyncIterator[float]:
    """Moves `model` to the mesh, trains it, and yields each step's loss."""
    amonarch.distribute(model, mesh)
    optimizer, scheduler = make_optimizer(model, steps)
    step = amonarch.compile(partial(take_step, model, optimizer), warmup=1)

    # A loss is awaited only once later steps are queued, so the workers never wait for us.
    losses: deque[amonarch.Future[torch.Tensor]] = deque()
    for batch in islice(batches, steps):
        losses.append(amonarch.fetch(step(amonarch.shard(batch, mesh, dp=0))))
        scheduler.step()
        if len(losses) > STEPS_AHEAD:
            yield (await losses.popleft()).item()
    for last in losses:
        yield (await last).item()


async def main(
    corpus: Corpus, config: Config, batches: Iterable[torch.Tensor], steps: int, workers: int
) -> None:
    torch.manual_seed(0)
    model = GPT(config)
    async with amonarch.local_mesh(dp=workers) as mesh:
        size = sum(p.numel() for p in model.parameters())
        print(f"{size:,} parameters, {len(corpus.tokens):,} characters, {mesh} on {mesh.device}")
        with tqdm(total=steps, unit="step", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
            async for loss in train(mesh, model, batches, steps):
                if bar.n % max(1, steps // 10) == 0 or bar.n == steps - 1:
                    bar.write(f"step {bar.n:4}  loss {loss:.4f}")
                bar.update()
        prompt = amonarch.shard(corpus.tokens[None, : config.context], mesh)
        sample = await amonarch.fetch(model.eval().generate(prompt, 400)[0, config.context :])
    print(f"\nA sample:\n{corpus.decode(sample)}")
