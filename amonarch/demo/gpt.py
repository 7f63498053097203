"""The model of the demo and the examples. It is plain torch, and knows nothing of amonarch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int = 64
    width: int = 96
    heads: int = 4
    layers: int = 2
    dropout: float = 0.0


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Laid out head by head, so that a share of the rows of `qkv` is a share of the heads.
        heads = self.qkv(x).unflatten(-1, (-1, 3 * self.head_width)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=-1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, 4 * config.width, bias=False)
        self.out = nn.Linear(4 * config.width, config.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Embedding(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Parameter(torch.empty(config.context, config.width))
        nn.init.normal_(self.tokens.weight, std=0.05)
        nn.init.normal_(self.positions, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tokens(tokens) + self.positions[: tokens.size(1)]


class GPT(nn.Module):
    """Tokens to logits. `layers` is one sequence, so that it can be cut into stages."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, config.vocabulary))
        blocks = (Block(config) for _ in range(config.layers))
        self.layers = nn.Sequential(Embedding(config), *blocks, head)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(tokens)

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, count: int, temperature: float = 0.7) -> torch.Tensor:
        """Adds `count` tokens to each row. A temperature of 0 takes the likeliest."""
        for _ in range(count):
            logits = self(tokens[:, -self.config.context :])[:, -1]
            if temperature:
                chosen = torch.multinomial((logits / temperature).softmax(-1), 1)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, chosen], dim=1)
        return tokens


def next_token_loss(logits: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """`logits` come from `batch[:, :-1]`."""
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
