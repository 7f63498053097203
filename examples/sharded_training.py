"""Trains `sharded_gpt` with tensor, data and 1F1B pipeline parallelism, on a mesh (pp, dp, tp).

A stage's forward and backward are each recorded once, so a micro-batch costs the controller two
messages a stage. Forward keeps only each block's input, and backward computes the block again.
Weights and gradients have the model's dtype; Adam works on a float32 copy.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Sequence

import torch
from pipeline import BACKWARD, FORWARD, schedule
from sharded_gpt import SPLIT, Model, Shard, Weights

import amonarch

Places = dict[str, tuple[slice, tuple[int, ...]]]


def parts_of_stage(model: Model, stage: int, stages: int) -> list[str]:
    blocks = ["block"] * (model.layers // stages)
    return ["embedding"] * (stage == 0) + blocks + ["head"] * (stage == stages - 1)


def lay_out(model: Model, parts: list[str], tp: int) -> tuple[list[Places], int]:
    """Where each part's weights are in a rank's buffer, and its length."""
    places: list[Places] = [{} for _ in parts]
    end = 0
    for part, own in zip(parts, places, strict=True):
        for name, shape in model.shapes(part, tp).items():
            if name == "words" and name in places[0]:  # the head's are tied to the embedding's
                own[name] = places[0][name]
            else:
                own[name] = (slice(end, end := end + math.prod(shape)), shape)
    return places, end


class Stage:
    """Its weights lie in one buffer, `flat`, and their gradients at the same places in another."""

    def __init__(self, model: Model, mesh: amonarch.DeviceMesh, parts: list[str], lr: float):
        self.mesh = mesh
        self.embeds, self.predicts = parts[0] == "embedding", parts[-1] == "head"
        self.places, count = lay_out(model, parts, mesh.size("tp"))
        # One for each block, since backward draws their masks again in the opposite order.
        self.generators = {at: torch.Generator() for at, p in enumerate(parts) if p == "block"}
        self.inbox: dict[int, deque[torch.Tensor]] = {FORWARD: deque(), BACKWARD: deque()}
        self.in_flight: deque[tuple[int, list[torch.Tensor]]] = deque()
        with mesh.activate():
            self.shard = Shard(model, mesh)
            self.flat = torch.zeros(count, dtype=model.dtype, device=mesh.device)
            # Gradients are each rank's own, so they are cleared with a zero that is too. After
            # `zero_()` they would count as equal, and `compile` would record backward again.
            zeros = amonarch.assemble(self.flat.new_zeros(1), dp=0, tp=0)
            self.own_zero = amonarch.local(zeros).squeeze()
            self.flat_grad = torch.empty_like(self.flat).fill_(self.own_zero)
            self._initialize()
            self.master = self.flat.to(torch.float32, copy=True)
            self.optimizer = torch.optim.Adam([self.master], lr, fused=True)
            # Made now, so that the first step needs as much memory as any later one.
            self.optimizer.state[self.master] = {
                "step": self.master.new_zeros(()),
                "exp_avg": torch.zeros_like(self.master),
                "exp_avg_sq": torch.zeros_like(self.master),
            }

    def views(self, buffer: torch.Tensor, part: int) -> Weights:
        return {name: buffer[at].view(shape) for name, (at, shape) in self.places[part].items()}

    def _initialize(self) -> None:
        for part in range(len(self.places)):
            for name, weight in self.views(self.flat, part).items():
                if weight.dim() == 2:
                    with self.mesh.vary_rng("tp") if name in SPLIT else contextlib.nullcontext():
                        weight.normal_(std=0.02)
                elif name.endswith("norm"):
                    weight.fill_(1)

    def _seed(self, seed: int) -> None:
        for at, generator in enumerate(self.generators.values()):
            generator.manual_seed(seed + at)

    def forward(self, seed: int) -> torch.Tensor | None:
        self._seed(seed)
        result, kept = self._forward(self.inbox[FORWARD].popleft())
        self.in_flight.append((seed, kept))
        return result

    def backward(self, weight: float) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The gradient to pass back, and the loss. The last stage's inbox holds the targets."""
        seed, kept = self.in_flight.popleft()
        self._seed(seed)
        return self._backward(self.inbox[BACKWARD].popleft(), weight, *kept)

    @amonarch.compile(verify=False)
    def _forward(self, given):
        shard, kept = self.shard, [given] * self.embeds
        x = shard.embed(self.views(self.flat, 0), given) if self.embeds else shard.gather(given)
        for part, generator in self.generators.items():
            kept.append(x)
            x = shard.block(self.views(self.flat, part), x, generator)
        return (None, [*kept, x]) if self.predicts else (shard.scatter(x), kept)

    @amonarch.compile(verify=False)
    def _backward(self, given, weight, *kept):
        shard, loss = self.shard, None
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in kept]
        if self.predicts:
            x, weights = inputs.pop(), self._trainable(-1)
            logits = shard.logits(weights, x)
            loss, grad = shard.cross_entropy(logits.detach(), given, weight)
            (grad,) = self._differentiate(logits, grad, -1, weights, x)
        else:
            grad = shard.gather(given)
        for part, generator in reversed(self.generators.items()):
            x, weights = inputs.pop(), self._trainable(part)
            (grad,) = self._differentiate(
                shard.block(weights, x, generator), grad, part, weights, x
            )
        if not self.embeds:
            return shard.scatter(grad), loss
        weights = self._trainable(0)
        self._differentiate(shard.embed(weights, inputs.pop()), grad, 0, weights)
        return None, loss

    def _trainable(self, part: int) -> Weights:
        return {name: w.requires_grad_() for name, w in self.views(self.flat, part).items()}

    def _differentiate(
        self,
        y: torch.Tensor,
        grad: torch.Tensor,
        part: int,
        weights: Weights,
        *inputs: torch.Tensor,
    ) -> Sequence[torch.Tensor]:
        """Adds to the gradients of a part's weights, and gives those of its inputs."""
        grads = torch.autograd.grad(y, [*weights.values(), *inputs], grad)
        for total, more in zip(self.views(self.flat_grad, part).values(), grads, strict=False):
            total += more
        return grads[len(weights) :]

    def update(self) -> None:
        self.master.grad = self.flat_grad.float()
        self.optimizer.step()
        self.master.grad = None
        self.flat.copy_(self.master)
        self.flat_grad.fill_(self.own_zero)


class Trainer:
    def __init__(self, model: Model, mesh: amonarch.DeviceMesh, micro_batch: int, lr: float = 1e-3):
        count = mesh.size("pp")
        self.model = model
        self.micro_batch = micro_batch
        self.stages = [
            Stage(model, mesh.slice(pp=at), parts_of_stage(model, at, count), lr)
            for at in range(count)
        ]
        first, last = self.stages[0], self.stages[-1]
        if first is not last:  # each has a copy of the tied word embeddings
            words = first.views(first.flat, 0)["words"]
            last.views(last.flat, -1)["words"].copy_(words.to_mesh(last.mesh))
            last.master.copy_(last.flat)

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        """`batch` is local, with `seq + 1` tokens a row. The loss is on the last stage."""
        loss = self.forward_backward(batch)
        for stage in self.stages:
            stage.update()
        return loss

    def forward_backward(self, batch: torch.Tensor) -> torch.Tensor:
        first, last = self.stages[0], self.stages[-1]
        first.inbox[FORWARD] += self._micro_batches(batch[:, :-1], first.mesh)
        last.inbox[BACKWARD] += self._micro_batches(batch[:, 1:], last.mesh)
        losses = self._run_schedule(len(first.inbox[FORWARD]))
        for stage in self.stages:
            stage.flat_grad.reduce_("dp", "avg")
        if first is not last:
            ours = first.views(first.flat_grad, 0)["words"]
            theirs = last.views(last.flat_grad, -1)["words"]
            from_first, from_last = ours.to_mesh(last.mesh), theirs.to_mesh(first.mesh)
            ours += from_last
            theirs += from_first
        return torch.stack(losses).sum().reduce_("dp", "avg")

    def _micro_batches(self, tokens: torch.Tensor, mesh: amonarch.DeviceMesh) -> list[torch.Tensor]:
        own = amonarch.distribute(tokens, mesh, {"dp": 0})
        return [part.t() for part in own.split(self.micro_batch)]

    def _run_schedule(self, count: int) -> list[torch.Tensor]:
        stages, losses = self.stages, []
        plans = [deque(schedule(len(stages) - 1 - at, count)) for at in range(len(stages))]
        with amonarch.no_mesh.activate():
            seed = int(torch.randint(1 << 31, ()))
        while any(plans):
            # A stream waits at each receive, so a round issues all its work before any transfer.
            results = []
            for at, (stage, plan) in enumerate(zip(stages, plans, strict=True)):
                if not (plan and stage.inbox[plan[0]]):
                    continue
                if (way := plan.popleft()) == FORWARD:
                    result = stage.forward(seed := seed + len(stage.generators))
                else:
                    result, loss = stage.backward(1 / count)
                    losses += [] if loss is None else [loss]
                results += [] if result is None else [(stages[at + way], way, result)]
            for neighbour, way, result in results:
                neighbour.inbox[way].append(result.to_mesh(neighbour.mesh))
        return losses
