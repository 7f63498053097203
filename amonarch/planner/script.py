"""The lines of Python that run a plan. `trials.py` simulates the same program."""

from __future__ import annotations

import json

from amonarch.planner.blueprints import Blueprint
from amonarch.planner.jobs import Choices

_SCRIPT = """\
import torch
import torch.nn.functional as F
from transformers import AutoConfig, {auto}

import amonarch

config = AutoConfig.from_pretrained({name!r})
with torch.device("meta"):
    model = {auto}.from_config(config, dtype=torch.float32{kernels})
{recompute}
with amonarch.{launcher}({dims}) as mesh:
    # To start from trained weights, add weights=FOLDER.
    amonarch.parallelize(model, mesh, {options}dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    accumulation = {accumulation}
    for step in range(3):
        for _ in range(accumulation):
            tokens = torch.randint({vocabulary}, ({rows}, {seq} + 1))  # your data goes here
            inputs, targets = amonarch.shard((tokens[:, :-1], tokens[:, 1:]), mesh{splits})
            with mesh.activate():
                logits = model({inputs}, use_cache=False).logits
                losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
                del logits
                loss = losses.float().mean()
                (loss / accumulation).backward()
        with mesh.activate():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(step, loss.item())
"""


def script_for(blueprint: Blueprint, choices: Choices, seq: int, per_host: int) -> str:
    options = (
        f"{name}={json.dumps(value) if isinstance(value, str) else value}, "
        for name, value in choices.options.items()
    )
    dims = [f"{name}={size}" for name, size in choices.dims.items()]
    if not (is_local := choices.gpus <= per_host):
        dims += [f"workers_per_node={per_host}", "gpus_per_worker=1"]
    return _SCRIPT.format(
        auto=blueprint.auto_class,
        name=blueprint.name,
        kernels="".join(f", {key}={value!r}" for key, value in blueprint.kernels.items()),
        recompute=f"model.{blueprint.recomputing}()\n" if choices.recompute else "",
        launcher="local_mesh" if is_local else "slurm_mesh",
        dims=", ".join(dims),
        options="".join(options),
        accumulation=choices.accumulation,
        vocabulary=blueprint.vocabulary,
        rows=choices.rows,
        seq=seq,
        splits="".join(f", {name}=0" for name in choices.splits),
        inputs=", ".join(f"{name}=inputs" for name in blueprint.inputs),
    )
