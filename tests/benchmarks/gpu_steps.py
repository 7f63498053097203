"""A GPT's training step on one GPU: eager, replayed and graphed, beside plain torch."""

import copy
import os
import sys
import time

import torch

import amonarch
from amonarch.demo.gpt import GPT, Config, next_token_loss

WARM_UP, TIMED = 5, 30
SIZES = {"small": Config(512, 128, 256, 4, 4), "large": Config(8192, 512, 1024, 16, 4)}
REAL_VALUES = "NULL_CUDA_FOLDER" not in os.environ


def training_step(model, batch, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, **options)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = next_token_loss(model(batch[:, :-1]), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def graphed(step):
    """As in torch's manual. Like every other form, it takes one step at each call."""
    graph, side, losses = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def call():
        if not losses:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                first = step()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                losses.append(step())
            return first
        graph.replay()
        return losses[0]

    return call


def measure(step):
    """Milliseconds for a step, and the last loss."""
    for _ in range(WARM_UP):
        step().item()
    started = time.perf_counter()
    for _ in range(TIMED):
        loss = step()
    value = loss.item()
    return (time.perf_counter() - started) / TIMED * 1e3, value


def compare(config, mesh):
    model = GPT(config)
    batch = torch.randint(config.vocabulary, (8, config.context + 1))

    def plain(**options):
        return training_step(copy.deepcopy(model).cuda(), batch.cuda(), **options)

    def ours():
        return training_step(*amonarch.distribute((copy.deepcopy(model), batch), mesh))

    forms = {
        "torch, eager": plain,
        "torch, graphed": lambda: graphed(plain(capturable=True)),
        "eager": ours,
        "replayed": lambda: amonarch.compile(ours(), warmup=1),
        "graphed": lambda: amonarch.compile(ours(), warmup=1, backend="cudagraphs"),
    }
    return {name: measure(make()) for name, make in forms.items()}


def main():
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    agree = True
    with amonarch.local_mesh(gpu=1, device="cuda") as mesh:
        for size, config in SIZES.items():
            results = compare(config, mesh)
            plain_time, plain_loss = results["torch, eager"]
            for name, (taken, loss) in results.items():
                ratio = taken / plain_time
                print(f"{size:6}{name:16}{taken:8.2f} ms {ratio:6.2f} of torch's   loss {loss:.3f}")
                agree &= not REAL_VALUES or abs(loss - plain_loss) <= 0.02 * plain_loss
    return 0 if agree else "the losses differ"


if __name__ == "__main__":
    sys.exit(main())
