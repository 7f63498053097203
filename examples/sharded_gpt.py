"""A GPT in the style of Megatron-LM, as functions of one rank's share of the weights.

Along `tp`, each rank has some of the heads, of the feed-forward units and of the vocabulary.
Activations are (position, sequence, feature), so that the heads of all sequences are one batch of
matrices with no copy. Attention keeps its whole matrix of scores, as in the published runs that
the simulator is compared with.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import amonarch

Weights = dict[str, torch.Tensor]

#: The weights that are split over `tp`, and along which of their dimensions.
SPLIT = {"words": 0, "qkv": 0, "qkv_bias": 0, "mix": 1, "up": 0, "up_bias": 0, "down": 1}
_TILE = 128  # each rank's part of the vocabulary is padded to whole tiles of a matrix product


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    seq: int
    vocabulary: int = 50_257
    dropout: float = 0.1
    dtype: torch.dtype = torch.bfloat16

    def shapes(self, part: str, tp: int) -> dict[str, tuple[int, ...]]:
        """One rank's weights of the "embedding", of a "block" or of the "head"."""
        whole, share = self.hidden, self.hidden // tp
        words = {"words": (math.ceil(self.vocabulary / (tp * _TILE)) * _TILE, whole)}
        if part == "embedding":
            return words | {"positions": (self.seq, whole)}
        if part == "head":
            return words | {"norm": (whole,), "norm_bias": (whole,)}
        vectors = ("norm", "norm_bias", "mix_bias", "second_norm", "second_norm_bias", "down_bias")
        return dict.fromkeys(vectors, (whole,)) | {
            "qkv": (3 * share, whole),
            "qkv_bias": (3 * share,),
            "mix": (whole, share),
            "up": (4 * share, whole),
            "up_bias": (4 * share,),
            "down": (whole, 4 * share),
        }


class Shard:
    """The model's maths on a mesh with `dp` and `tp`."""

    def __init__(self, model: Model, mesh: amonarch.DeviceMesh) -> None:
        self.model = model
        self.mesh = mesh
        self.tp = mesh.size("tp")
        self.rank = mesh.rank("tp").to(mesh.device)
        future = torch.full((model.seq, model.seq), -math.inf, device=mesh.device)
        self.causal_mask = future.triu(1).to(model.dtype)

    def _enter(self, x: torch.Tensor) -> torch.Tensor:
        """As `x.replicated("tp")`, but the gradient is summed in place, which saves a copy."""
        if self.tp > 1 and x.requires_grad:
            x.register_hook(lambda grad: grad.reduce_("tp"))
        return x

    def _sum(self, x: torch.Tensor) -> torch.Tensor:
        """As `x.reduce("tp", grad="identity")`, but in place. No op has saved `x`."""
        if self.tp > 1:
            x.detach().reduce_("tp")
        return x

    def _drop(self, x: torch.Tensor, generator: torch.Generator, *varying: str) -> torch.Tensor:
        """Dropout, less its scaling, which the next op does for nothing."""
        if not self.model.dropout:
            return x
        with self.mesh.vary_rng(*varying):
            kept = torch.empty_like(x, dtype=torch.bool)
            return x * kept.bernoulli_(1 - self.model.dropout, generator=generator)

    def _own(self, tokens: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each token is among this rank's `count` words, and whether it is there at all."""
        at = tokens - self.rank * count
        inside = at.clamp(0, count - 1)
        return inside, (inside == at).unsqueeze(-1)

    def embed(self, w: Weights, tokens: torch.Tensor) -> torch.Tensor:
        at, is_here = self._own(tokens, len(w["words"]))
        return self._sum(F.embedding(at, w["words"]) * is_here) + w["positions"].unsqueeze(1)

    def block(self, w: Weights, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        seq, sequences, hidden = x.shape
        width, boost = hidden // self.model.heads, 1 / (1 - self.model.dropout)

        h = self._enter(F.layer_norm(x, (hidden,), w["norm"], w["norm_bias"]))
        heads = F.linear(h, w["qkv"], w["qkv_bias"]).view(seq, -1, 3 * width).transpose(0, 1)
        q, k, v = heads.chunk(3, dim=-1)
        scores = torch.baddbmm(self.causal_mask, q, k.transpose(1, 2), alpha=width**-0.5)
        h = torch.bmm(self._drop(scores.softmax(-1), generator, "dp", "tp"), v) * boost
        del scores
        h = self._sum(F.linear(h.transpose(0, 1).reshape(seq, sequences, -1), w["mix"]))
        # Along tp these activations are copies, and must drop out alike.
        x = x.add(self._drop(h + w["mix_bias"], generator, "dp"), alpha=boost)

        h = self._enter(F.layer_norm(x, (hidden,), w["second_norm"], w["second_norm_bias"]))
        h = F.gelu(F.linear(h, w["up"], w["up_bias"]), approximate="tanh")
        h = self._sum(F.linear(h, w["down"]))
        return x.add(self._drop(h + w["down_bias"], generator, "dp"), alpha=boost)

    def logits(self, w: Weights, x: torch.Tensor) -> torch.Tensor:
        """For this rank's words."""
        h = self._enter(F.layer_norm(x, x.shape[-1:], w["norm"], w["norm_bias"]))
        return F.linear(h, w["words"])

    def cross_entropy(
        self, logits: torch.Tensor, targets: torch.Tensor, weight: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`weight` times the mean loss, and its gradient, which is the softmax less the one-hot."""
        at, is_here = self._own(targets, logits.shape[-1])
        at, scale = at.unsqueeze(-1), weight / targets.numel()
        work = logits.to(torch.float32, copy=True)
        work -= work.amax(-1, keepdim=True).reduce_("tp", "max")
        right = (work.gather(-1, at) * is_here).reduce_("tp")
        total = work.exp_().sum(-1, keepdim=True).reduce_("tp")
        work.mul_(scale / total).scatter_add_(-1, at, is_here * -scale)
        return (total.log() - right).sum() * scale, work.to(logits.dtype)

    def scatter(self, x: torch.Tensor) -> torch.Tensor:
        """Each rank's part of an activation that all of `tp` hold, so that it is sent only once."""
        return x.reshape(self.tp, -1).index_select(0, self.rank)[0] if self.tp > 1 else x

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        whole = part.reduce("tp", "stack") if self.tp > 1 else part
        return whole.view(self.model.seq, -1, self.model.hidden)
