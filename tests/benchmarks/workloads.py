"""The programs that every contender runs."""

from __future__ import annotations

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
