"""Fine-tunes a pretrained Hugging Face model, data-parallel, fed by an ordinary DataLoader.

Given a 2-D attention mask, transformers reads it to see whether there is any padding. If only one
rank's rows have some, one program would have to take both branches, and `RanksDisagree` is raised.
A 4-D mask is used as it is, so this script passes one.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import islice
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import amonarch

MODEL = "distilbert/distilgpt2"
STEPS, ROWS, MAX_TOKENS = 4, 4, 32
IGNORED = -100

Batch = Mapping[str, torch.Tensor]


def additive_mask(present: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For (row, head, query, key): a token attends to those up to it that are not padding."""
    visible = present.bool()[:, None, None, :].expand(-1, 1, present.size(1), -1).tril()
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)


def share_of_loss(mesh: amonarch.DeviceMesh, model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """Each rank's part of the whole batch's loss. The parts add up to it."""
    # The last batch of an epoch may not split evenly. Rows of pure padding count for nothing.
    filler = (0, 0, 0, -len(batch["input_ids"]) % mesh.size("dp"))
    tokens, present = F.pad(batch["input_ids"], filler), F.pad(batch["attention_mask"], filler)
    targets = tokens[:, 1:].masked_fill(present[:, 1:] * present[:, :-1] == 0, IGNORED)
    # Ranks hold different numbers of tokens, so an average of their means would be biased.
    count = max(1, int((targets != IGNORED).sum()))
    tokens, present, targets = amonarch.distribute((tokens, present, targets), mesh, {"dp": 0})
    with mesh.activate(), mesh.vary_rng("dp"):
        mask = additive_mask(present, model.dtype)
        logits = model(tokens, attention_mask=mask, use_cache=False).logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum") / count


async def finetune(
    mesh: amonarch.DeviceMesh,
    model: PreTrainedModel,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
) -> AsyncIterator[float]:
    """Trains a model that is on `mesh`, and yields each step's loss."""
    for batch in batches:
        optimizer.zero_grad()
        loss = share_of_loss(mesh, model, batch)
        loss.backward()
        amonarch.reduce_([p.grad for p in model.parameters()], "dp", "sum")
        optimizer.step()
        yield (await amonarch.fetch_shard(loss.detach().reduce("dp", "sum"))).item()


def local_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """The library's own loss, for a batch that is padded on the right."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
    return model(**batch, labels=labels).loss


async def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    def collate(texts: list[str]) -> Batch:
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
        return tokenizer(texts, return_tensors="pt", **options)

    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    texts = sorted(
        (p for p in paragraphs if p[:1].isupper() and p.endswith(".")), key=lambda p: (len(p), p)
    )
    # The longest texts are cut to one length, so only the last rank gets any padding.
    held_out = collate([*texts[1 - ROWS :], texts[0]])
    loader = DataLoader(texts[1 : 1 - ROWS], batch_size=ROWS, shuffle=True, collate_fn=collate)
    expected = local_loss(model, held_out).item()

    async with amonarch.local_mesh(dp=2) as mesh:

        async def held_out_loss() -> float:
            with torch.no_grad():
                loss = share_of_loss(mesh, model.eval(), held_out).reduce("dp", "sum")
            return (await amonarch.fetch_shard(loss)).item()

        amonarch.distribute(model, mesh)
        before = await held_out_loss()
        print(f"held-out loss {before:.5f}  local {expected:.5f}")
        torch.testing.assert_close(before, expected, rtol=1e-4, atol=0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        async for loss in finetune(mesh, model.train(), optimizer, islice(loader, STEPS)):
            print(f"training loss {loss:.5f}")
        print(f"held-out loss {await held_out_loss():.5f}")


if __name__ == "__main__":
    asyncio.run(main())
