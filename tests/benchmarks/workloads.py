"""The programs that every contender runs."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

ADDS = 20_000
LARGE = 16 << 20  # floats: 64 MiB


def add_chain(a: torch.Tensor, x: torch.Tensor, count: int = ADDS) -> torch.Tensor:
    for _ in range(count):
        a = a + x
    return a


def mlp() -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """A model, its input and its labels."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    return model, torch.randn(128, 256), torch.randint(10, (128,))


def mlp_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss


def gpt() -> tuple[nn.Module, torch.Tensor]:
    """The model that `make demo` trains, and one rank's batch."""
    from amonarch.demo.gpt import (  # it loads amonarch, which Monarch's process must be without
        GPT,
        Config,
    )

    torch.manual_seed(0)
    config = Config(vocabulary=103, dropout=0.05)
    return GPT(config), torch.randint(config.vocabulary, (16, config.context + 1))


def data_parallel(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...], Callable, Callable]:
    """A model, a batch, a maker of its optimizer, and its step.

    The step calls `average()` between backward and the update.
    """
    if name == "mlp":
        model, *batch = mlp()

        def step(model, optimizer, average, x, labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            average()
            optimizer.step()
            return loss.detach()

        return model, tuple(batch), lambda p: torch.optim.SGD(p, lr=0.01), step

    from amonarch.demo.gpt import next_token_loss

    def step(model, optimizer, average, tokens):
        optimizer.zero_grad()
        loss = next_token_loss(model(tokens[:, :-1]), tokens)
        loss.backward()
        average()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    model, tokens = gpt()
    return model, (tokens,), lambda p: torch.optim.AdamW(p, lr=1e-3, fused=True), step


STEPS = {"mlp": 40, "gpt": 10}
