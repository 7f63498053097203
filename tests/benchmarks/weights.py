"""How much the controller's memory grows over a model's life on a mesh."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import amonarch


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _life(mesh: amonarch.DeviceMesh, width: int, folder: str) -> float:
    """Initialises, loads, trains, saves, resumes and exports a Llama. Gives its size in MiB."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    amonarch.save_pretrained(amonarch.parallelize(model, mesh, fsdp="dp"), folder).result()
    model = amonarch.from_pretrained(AutoModelForCausalLM, folder, mesh, fsdp="dp").result()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = amonarch.shard(torch.randint(1000, (2, 8)), mesh, dp=0)
    with mesh.activate():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    amonarch.save(state, f"{folder}/checkpoint").result()
    amonarch.load(f"{folder}/checkpoint", into=state).result()
    amonarch.save_pretrained(model, folder).result()
    return sum(parameter.nbytes for parameter in model.parameters()) / 2**20


def controller() -> dict[str, float]:
    """The rise of the peak resident memory, after a tiny model has had all the code imported."""
    transformers.logging.disable_progress_bar()
    with amonarch.local_mesh(dp=2, device="cpu") as mesh, tempfile.TemporaryDirectory() as folder:
        _life(mesh, 8, folder)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = _mib("VmHWM")
        size = _life(mesh, 768, folder)
        return {"growth_mib": _mib("VmHWM") - before, "model_mib": size}
