"""The one-process run that the parallel examples check themselves against."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from itertools import islice

import torch

from amonarch.demo.corpus import Corpus
from amonarch.demo.gpt import GPT, Config, next_token_loss


def small_job(steps: int, dropout: float = 0.0) -> tuple[Corpus, GPT, list[torch.Tensor]]:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more would only compete with the workers, on a model this small
    corpus = Corpus.load()
    config = Config(
        vocabulary=len(corpus.alphabet), context=32, width=48, layers=4, dropout=dropout
    )
    return corpus, GPT(config), list(islice(corpus.batches(16, config.context), steps))


def make_optimizer(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    # Not Adam, which would hide a gradient that is wrong by a factor.
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train_locally(model: GPT, batches: Iterable[torch.Tensor]) -> tuple[list[float], list[GPT]]:
    """Trains a copy. Gives each step's loss, and the model after 0, 1, 2... steps."""
    losses, versions = [], [copy.deepcopy(model)]
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss = next_token_loss(model(batch[:, :-1]), batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        versions.append(copy.deepcopy(model))
    return losses, versions


def compare(losses: Sequence[float], expected: Sequence[float]) -> None:
    for step, (loss, local) in enumerate(zip(losses, expected, strict=True)):
        print(f"step {step:2}  loss {loss:.5f}  local {local:.5f}")
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    print("The losses match the local run.")
