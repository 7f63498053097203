"""A model so small that issuing its ops is most of the work, as it often is on a GPU."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable

import torch
import transformers
from harness import in_turns
from torch import nn

import amonarch

_BATCH, _TOKENS, _VOCABULARY, _NEW_TOKENS = 2, 16, 256, 32
_STEPS = 5

Work = Callable[[], object]
Place = Callable[[torch.Tensor], torch.Tensor]


def tiny_llama() -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=8,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config)


def _tokens(length: int = _TOKENS) -> torch.Tensor:
    """The same for every contender, and with no padding, which is token 0."""
    generator = torch.Generator().manual_seed(length)
    with amonarch.no_mesh.activate():
        return torch.randint(1, _VOCABULARY, (_BATCH, length), generator=generator)


def _finish(model: nn.Module) -> None:
    """Reads a value that the last ops wrote, so that the worker's time counts."""
    first = next(model.parameters())
    assert (first if first.grad is None else first + first.grad).sum().isfinite()


def _step(model: nn.Module, place: Place, compiled: bool) -> Work:
    optimizer, tokens = torch.optim.AdamW(model.parameters()), place(_tokens())

    def step(tokens: torch.Tensor) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    records = compiled and isinstance(tokens, amonarch.Tensor)
    run = amonarch.compile(step, warmup=1) if records else step

    def steps() -> None:
        for _ in range(_STEPS):
            run(tokens)
        _finish(model)

    return steps


def step(model: nn.Module, place: Place) -> Work:
    return _step(model, place, compiled=False)


def compiled_step(model: nn.Module, place: Place) -> Work:
    return _step(model, place, compiled=True)


def compiled_model(model: nn.Module, place: Place) -> Work:
    tokens = place(_tokens())
    run = amonarch.compile(model) if isinstance(tokens, amonarch.Tensor) else model

    def passes() -> None:
        for _ in range(_STEPS):
            model.zero_grad()
            run(tokens, labels=tokens, use_cache=False).loss.backward()
        _finish(model)

    return passes


def generate(model: nn.Module, place: Place) -> Work:
    tokens = place(_tokens())
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    model.eval()
    return lambda: model.generate(tokens, do_sample=False, pad_token_id=0, **lengths).tolist()


def new_length(model: nn.Module, place: Place) -> Work:
    # Handles and global tensors would share what is inferred, so they get different lengths.
    probe = place(_tokens())
    is_global = isinstance(probe, amonarch.Tensor) and bool(probe.sharding)
    lengths = itertools.count(_TOKENS // 4 + 1 - is_global, 2)

    def once() -> None:
        tokens = place(_tokens(next(lengths)))
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        _finish(model)

    return once


def _beside_local(make: Callable[[nn.Module, Place], Work], repeats: int) -> dict[str, float]:
    """Milliseconds. Global tensors have their batch split, along a dimension of one worker."""
    model = tiny_llama()
    with amonarch.local_mesh(dp=1, device="cpu", threads=1) as mesh:

        def on_mesh(place: Place) -> Work:
            work = make(amonarch.distribute(copy.deepcopy(model), mesh), place)

            def run() -> None:
                with mesh.activate():
                    work()

            return run

        works = {
            "handles": on_mesh(lambda tensor: amonarch.distribute(tensor, mesh)),
            "global": on_mesh(lambda tensor: amonarch.shard(tensor, mesh, dp=0)),
            "local": make(model, lambda tensor: tensor),
        }
        return {name: seconds * 1e3 for name, seconds in in_turns(works, repeats).items()}


def steps() -> dict[str, float]:
    return {name: ms / _STEPS for name, ms in _beside_local(step, 9).items()}


def compiled_steps() -> dict[str, float]:
    return {name: ms / _STEPS for name, ms in _beside_local(compiled_step, 9).items()}


def compiled_models() -> dict[str, float]:
    return {name: ms / _STEPS for name, ms in _beside_local(compiled_model, 9).items()}


def generations() -> dict[str, float]:
    return _beside_local(generate, 5)


def new_lengths() -> dict[str, float]:
    return _beside_local(new_length, 11)
