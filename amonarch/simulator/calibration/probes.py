"""Programs to measure hardware with: training steps that use torch's common layers."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from amonarch.api.mesh import DeviceMesh
from amonarch.movement.collectives import reduce_

#: Forward and backward, for each call of a linear layer.
MEETINGS = 2 * 8

Step = Callable[[], torch.Tensor]


class _Layers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = min(128, max(16, width // 8))
        self.embedding = nn.Embedding(2 * width, width)
        self.norm = nn.LayerNorm(width)
        self.attention = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.head = nn.Linear(width, 2 * width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        heads = self.attention(self.norm(x)).unflatten(-1, (3, -1, self.head_width))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        for activation in (F.gelu, F.relu, F.silu):
            x = x + self.down(activation(self.up(self.norm(x))))
        return F.cross_entropy(self.head(F.dropout(x)).flatten(0, 1), tokens.flatten())


def training_step(
    mesh: DeviceMesh, width: int, dtype: torch.dtype = torch.float32, *, meeting: bool = False
) -> Step:
    """On 8 sequences of half as many tokens as `width`. The ranks may meet `MEETINGS` times."""
    with mesh.activate(), mesh.device:
        model = _Layers(width).to(dtype)
        tokens = torch.randint(2 * width, (8, width // 2))
    if meeting:
        _meet_at_each_product(mesh, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(tokens)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _meet_at_each_product(mesh: DeviceMesh, model: nn.Module) -> None:
    with mesh.activate():
        token = torch.zeros(1, device=mesh.device)

    def meet(*_: object) -> None:
        reduce_(token, ())

    def meet_both_ways(_: nn.Module, __: object, y: torch.Tensor) -> None:
        meet()
        y.register_hook(meet)  # type: ignore[no-untyped-call]

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(meet_both_ways)


def other_ops(mesh: DeviceMesh, width: int, dtype: torch.dtype) -> None:
    """Common ones that the training step lacks."""
    with mesh.activate(), mesh.device:
        x = torch.randn(8, width // 2, width, dtype=dtype, requires_grad=True)
        scores = torch.cat([x.tanh(), x.sigmoid() * x.exp()]).softmax(-1)
        (scores @ scores.mT).pow(2).add(1).sqrt().log().mean().backward()
        image = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)).to(dtype)
        F.mse_loss(y := image(x[None]), torch.zeros_like(y)).backward()
        nn.utils.clip_grad_norm_([x], 1.0)
    with mesh.activate():  # torch 2.11 would count steps on the default device, and read them
        for options in ({"fused": True}, {"foreach": True}, {"foreach": False}):
            torch.optim.AdamW([x], **options).step()  # type: ignore[arg-type]
