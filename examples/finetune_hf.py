"""Fine-tunes a pretrained transformers model whose weights are split over four workers.

    python examples/finetune_hf.py [--model NAME_OR_FOLDER] [--out FOLDER]

It is the loop for one device, but for the three lines that are numbered. The script then shows what
a long job needs: it saves, loses a worker, resumes on two of the others with the same losses, and
exports a folder that transformers opens.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
import tempfile
from collections.abc import Iterable
from itertools import islice
from pydoc_data.topics import topics

import torch
from torch.optim import AdamW
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import amonarch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, MAX_TOKENS = 6, 32  # the rows need not divide among the workers

Batch = dict[str, torch.Tensor]


async def start(name: str, mesh: amonarch.DeviceMesh) -> tuple[PreTrainedModel, AdamW]:
    model = await amonarch.from_pretrained(  # 1: each worker reads its own part of the weights
        AutoModelForCausalLM, name, mesh, fsdp="dp", torch_dtype=torch.float32
    )
    # It comes in evaluation mode. With `model.train()`, dropout would make the two runs differ.
    return model, AdamW(model.parameters(), lr=5e-5)


async def train(
    model: PreTrainedModel, optimizer: AdamW, mesh: amonarch.DeviceMesh, batches: Iterable[Batch]
) -> list[float]:
    losses = []
    for batch in batches:
        with mesh.activate():  # 2: the tensors that the model makes for itself go on the mesh
            loss = model(**amonarch.shard(batch, mesh, dp=0)).loss  # 3: each worker gets some rows
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        print(f"loss {losses[-1]:.5f}")
    return losses


def state(model: PreTrainedModel, optimizer: AdamW) -> dict[str, object]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def make_batches(name: str, count: int) -> list[Batch]:
    """Paragraphs of Python's own manual, padded to the longest of their batch."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(texts: list[str]) -> Batch:
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
        batch = tokenizer(texts, return_tensors="pt", **options)
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    texts = sorted(p for p in paragraphs if p[:1].isupper() and p.endswith("."))
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(texts, ROWS, shuffle=True, collate_fn=collate, generator=order)
    return list(islice(loader, count))


async def main(name: str = MODEL, out: str = "tuned", steps: int = 4) -> list[float]:
    batches = make_batches(name, steps)
    early, late = batches[: steps // 2], batches[steps // 2 :]
    with tempfile.TemporaryDirectory() as checkpoint:
        async with amonarch.local_mesh(dp=4) as mesh:
            print("On four workers:")
            model, optimizer = await start(name, mesh)
            losses = await train(model, optimizer, mesh, early)
            await amonarch.save(state(model, optimizer), checkpoint)
            print("Saved.")
            undisturbed = await train(model, optimizer, mesh, late)

            os.kill((await mesh.status())[-1].pid, signal.SIGKILL)
            try:
                await train(model, optimizer, mesh, late)
            except amonarch.WorkerLost as error:
                print(f"Rank {error.rank} is lost. From the checkpoint, on two of the others:")
            del model, optimizer

            pair = mesh.slice(dp=slice(2))
            model, optimizer = await start(name, pair)
            saved = await amonarch.load(checkpoint, pair, into=state(model, optimizer))
            optimizer.load_state_dict(saved["optimizer"])
            resumed = await train(model, optimizer, pair, late)
            torch.testing.assert_close(resumed, undisturbed, rtol=1e-4, atol=0)
            print("The losses are the same.")
            await amonarch.save_pretrained(model, out)
    AutoTokenizer.from_pretrained(name).save_pretrained(out)
    print(f"Open the result with AutoModelForCausalLM.from_pretrained({out!r}).")
    return losses + resumed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--out", default="tuned", help="the folder to export to")
    options = parser.parse_args()
    asyncio.run(main(options.model, options.out))
