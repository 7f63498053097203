"""Reinforcement learning by GRPO: two workers generate while two others train.

A small Llama learns to count on from a digit, from rewards alone. The sampler's copy of it is split
by tensor parallelism, and the learner's by `fsdp`. Each is driven by an asyncio task of its own,
and the newest weights go from worker to worker before each round of samples.
"""

from __future__ import annotations

import asyncio
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import amonarch

DIGITS, LENGTH = 6, 3  # an answer has LENGTH tokens
GROUP = 16  # answers to one prompt, which are judged against each other
CLIP = 0.2


class Samples(NamedTuple):
    """A row for each answer. `chances` are its tokens' log-probabilities when it was sampled."""

    tokens: torch.Tensor
    chances: torch.Tensor
    rewards: torch.Tensor


def make_model(mesh: amonarch.DeviceMesh, **options: str) -> LlamaForCausalLM:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=DIGITS, num_hidden_layers=1, eos_token_id=None, **sizes)
    with torch.device("meta"):  # the workers initialise their own parts
        model = LlamaForCausalLM(config)
    return amonarch.parallelize(model, mesh, **options)


def reward(tokens: torch.Tensor) -> torch.Tensor:
    """The share of an answer's tokens that are one more than the token before."""
    return (tokens.diff() % DIGITS == 1).float().mean(1)


def chances_of(model: LlamaForCausalLM, tokens: torch.Tensor) -> torch.Tensor:
    scores = model(tokens[:, :-1], use_cache=False).logits.log_softmax(-1)
    return scores.gather(-1, tokens[:, 1:, None]).squeeze(-1)


async def sample(
    model: LlamaForCausalLM,
    mesh: amonarch.DeviceMesh,
    learner: LlamaForCausalLM,
    queue: asyncio.Queue[Samples],
    rounds: int,
) -> None:
    prompts = amonarch.shard(torch.arange(DIGITS).repeat_interleave(GROUP)[:, None], mesh)
    for _ in range(rounds):
        # The copy takes its place in the learner's stream, between two of its steps.
        await amonarch.copy_weights(learner, model)
        with mesh.activate(), torch.no_grad():
            tokens = model.generate(prompts, do_sample=True, max_new_tokens=LENGTH)
            samples = Samples(tokens, chances_of(model, tokens), reward(tokens))
        await queue.put(samples)


async def learn(
    model: LlamaForCausalLM, mesh: amonarch.DeviceMesh, queue: asyncio.Queue[Samples], rounds: int
) -> list[float]:
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=5e-3), []
    for step in range(rounds):
        tokens, old_chances, rewards = amonarch.shard(await queue.get(), mesh, dp=0)
        with mesh.activate():  # nothing is awaited in here, so the sampler never sees half a step
            groups = rewards.view(-1, GROUP)
            spread = groups.std(1, keepdim=True) + 1e-4
            advantages = ((groups - groups.mean(1, keepdim=True)) / spread).view(-1, 1)
            # The samples may come from weights that are a step or two old.
            ratios = (chances_of(model, tokens) - old_chances).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            loss = -torch.minimum(ratios * advantages, clipped * advantages).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        history.append((await amonarch.fetch(rewards.mean())).item())
        print(f"step {step:2}  reward {history[-1]:.3f}")
    return history


async def train(mesh: amonarch.DeviceMesh, rounds: int = 30) -> list[float]:
    """Gives each round's mean reward. `mesh` has the dimensions `role`, of size 2, and `gpu`."""
    sampling, learning = mesh.slice(role=0).rename(gpu="tp"), mesh.slice(role=1).rename(gpu="dp")
    sampler, learner = make_model(sampling, tp="tp").eval(), make_model(learning, fsdp="dp")
    queue: asyncio.Queue[Samples] = asyncio.Queue(1)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sample(sampler, sampling, learner, queue, rounds))
        history = tasks.create_task(learn(learner, learning, queue, rounds))
    return history.result()


async def main() -> None:
    torch.manual_seed(0)
    async with amonarch.local_mesh(role=2, gpu=2) as mesh:
        history = await train(mesh)
    print(f"The reward went from {history[0]:.2f} to {history[-1]:.2f}.")


if __name__ == "__main__":
    asyncio.run(main())
