"""Tracks a NaN to one rank, one sample and one line.

The averaged loss is NaN on every rank, so it does not say where the fault is. This finds the rank,
stops it alone at a breakpoint, and asks pdb. Run with `--prompt` to type the commands yourself.
"""

from __future__ import annotations

import argparse
import asyncio

import torch

import amonarch

ROWS, FEATURES = 8, 5


def make_batch(ranks: int, faulty_sample: int) -> torch.Tensor:
    batch = torch.randn(ranks * ROWS, FEATURES)
    batch[faulty_sample] = 1.0  # a stuck sensor: the data is finite, and looks harmless
    return batch


def shape_of_loss(batch: torch.Tensor, weights: torch.Tensor, stop_at_nan: bool) -> torch.Tensor:
    return batch.new_empty(())


@amonarch.remote(propagate=shape_of_loss)
def loss_of(batch: torch.Tensor, weights: torch.Tensor, stop_at_nan: bool) -> torch.Tensor:
    spread = batch.std(dim=1, keepdim=True)
    scaled = (batch - batch.mean(dim=1, keepdim=True)) / spread
    loss = (scaled @ weights).square().mean()
    if stop_at_nan and loss.isnan():
        breakpoint()
    return loss


async def ask(session: amonarch.DebugSession, command: str) -> str:
    answer = await session.command(command)
    print(f"[rank {session.rank}] (Pdb) {command}\n{answer}", end="")
    return answer


async def find_nan(mesh: amonarch.DeviceMesh, data: torch.Tensor) -> int:
    """The index in `data` of the sample that causes the NaN."""
    batch = amonarch.distribute(data, mesh, {"dp": 0})
    weights = amonarch.distribute(torch.randn(FEATURES), mesh)
    losses = loss_of(batch, weights, stop_at_nan=False)
    print("averaged loss:", await amonarch.fetch_shard(losses.reduce("dp", "avg")))
    print("before averaging:", await amonarch.fetch_all(losses))

    mesh.debugger.mode = "manual"
    again = loss_of(batch, weights, stop_at_nan=True)
    session = await mesh.debugger.next()
    print(f"paused at {session.coords}, in {session.function}")
    await ask(session, "p batch.isnan().any().item(), scaled.isnan().any().item()")
    row = int(await ask(session, "p scaled.isnan().any(dim=1).nonzero().item()"))
    await ask(session, f"p batch[{row}], spread[{row}]")
    await session.resume()
    await again
    return session.rank * ROWS + row


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", action="store_true", help="debug in the terminal")
    options = parser.parse_args()
    torch.manual_seed(0)
    data = make_batch(ranks=4, faulty_sample=21)
    async with amonarch.local_mesh(dp=4) as mesh:
        if options.prompt:
            batch = amonarch.distribute(data, mesh, {"dp": 0})
            weights = amonarch.distribute(torch.randn(FEATURES), mesh)
            print("loss:", loss_of(batch, weights, stop_at_nan=True).reduce("dp", "avg").item())
        else:
            sample = await find_nan(mesh, data)
            print(f"sample {sample} is constant, so scaling it divides 0 by 0")


if __name__ == "__main__":
    asyncio.run(main())
