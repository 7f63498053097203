"""A stock Llama on two ranks: `fsdp` beside FSDP2, and `tp` beside DTensor, under `torchrun`.

Every contender runs the same step, with the same weights, tokens and optimizer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import allocator
import ddp
import torch
import torch.distributed as dist
import transformers
from harness import in_turns
from torch import nn

import amonarch

_BATCH, _TOKENS, _VOCABULARY = 8, 64, 2048
_STEPS = 4

Step = Callable[[], object]


def llama() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=4,
    )
    return transformers.LlamaForCausalLM(config), torch.randint(_VOCABULARY, (_BATCH, _TOKENS))


def _step_of(model: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours(mesh: amonarch.DeviceMesh, how: str, compiled: bool) -> Step:
    """`how` is "fsdp" or "tp"."""
    with amonarch.no_mesh.activate():
        model, tokens = llama()
    step = _step_of(amonarch.parallelize(model, mesh, **{how: "gpu"}))
    step = amonarch.compile(step, warmup=1) if compiled else step

    def run() -> torch.Tensor:
        with mesh.activate():
            return step(amonarch.shard(tokens, mesh, gpu=0 if how == "fsdp" else None))

    return run


def finish(mesh: amonarch.DeviceMesh) -> None:
    """The optimizer's step comes after the loss, so this waits for a later op."""
    with mesh.activate():
        amonarch.ready(torch.zeros(1)).result()


def fsdp2() -> Step:
    from torch.distributed.fsdp import fully_shard

    model, tokens = llama()
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return functools.partial(_step_of(model), tokens.chunk(2)[dist.get_rank()])


def dtensor() -> Step:
    """By the plan that the model ships, which gathers the logits."""
    from torch.distributed.tensor import Replicate, parallel

    model, tokens = llama()
    styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
    plan = {f"model.{name}": styles[how]() for name, how in model.config.base_model_tp_plan.items()}
    plan["lm_head"] = parallel.ColwiseParallel(output_layouts=Replicate())
    parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)
    return functools.partial(_step_of(model), tokens)


def _beside(how: str, peer: str) -> dict[str, float]:
    """Milliseconds. The ranks of each are idle during the others' turns."""
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(amonarch.local_mesh(gpu=2, device="cpu", threads=1))

        def steps(step: Step) -> None:
            for _ in range(_STEPS):
                step()
            finish(mesh)

        works = {
            "eager": functools.partial(steps, ours(mesh, how, compiled=False)),
            "compiled": functools.partial(steps, ours(mesh, how, compiled=True)),
            "peer": functools.partial(stack.enter_context(ddp.job(f"models:{peer}")), _STEPS),
        }
        works["compiled"]()  # with the first turn, this ends recording and generating code
        return {figure: 1e3 * seconds / _STEPS for figure, seconds in in_turns(works, 7).items()}


def fsdp() -> dict[str, float]:
    return _beside("fsdp", "fsdp2")


def tp() -> dict[str, float]:
    return _beside("tp", "dtensor")


def watched_fsdp2(folder: str) -> Step:
    """Writes the peak of its second and third steps."""
    allocator.watch.__wrapped__()
    step, calls = fsdp2(), itertools.count(1)

    def watched() -> None:
        step()
        if (call := next(calls)) == 1:
            allocator.mark.__wrapped__()
        elif call == 3:
            Path(folder, str(dist.get_rank())).write_text(str(allocator.peak.__wrapped__()))

    return watched


def peak_memory() -> dict[str, float]:
    """Rank 0's, in MiB, counted from before the model is made."""
    peaks = {}
    for figure in ("eager", "compiled"):
        with amonarch.local_mesh(gpu=2, device="cpu", threads=1) as mesh, mesh.activate():
            allocator.watch.call_on_shard_and_fetch().result()
            step = ours(mesh, "fsdp", compiled=figure == "compiled")
            step()
            allocator.mark.call_on_shard_and_fetch()
            for _ in range(2 if figure == "eager" else 4):
                step()
            peaks[figure] = allocator.peak.call_on_shard_and_fetch().result()
    with tempfile.TemporaryDirectory() as folder:
        with ddp.job("models:watched_fsdp2", folder) as steps:
            steps(3)
        peaks["peer"] = int(Path(folder, "0").read_text())
    return {figure: peak / 2**20 for figure, peak in peaks.items()}
