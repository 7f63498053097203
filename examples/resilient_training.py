"""Trains a GPT through the loss of a worker, and ends on the same loss as an undisturbed run."""

from __future__ import annotations

import asyncio
import copy
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Sequence

import torch
from local_run import small_job

import amonarch
from amonarch.demo.gpt import GPT, next_token_loss

SAVE_EVERY = 5


async def train(
    mesh: amonarch.DeviceMesh, model: GPT, batches: Sequence[torch.Tensor], directory: str
) -> AsyncIterator[tuple[int, float]]:
    """Yields each step's number and loss. After a loss, it goes back to the last checkpoint."""
    amonarch.distribute(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

    @amonarch.compile(warmup=1)
    def step(batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = next_token_loss(model(batch[:, :-1]), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def state() -> dict:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": done}

    done, saved, lost = 0, False, False
    while done < len(batches):
        try:
            if lost:  # inside the `try`, since another worker may be lost meanwhile
                await mesh.restart()
                done, lost = (await amonarch.load(directory, into=state()))["done"], False
                print(f"restarted, and reloaded the checkpoint of step {done}")
            torch.manual_seed(done)  # so that a repeated step drops out the same units
            loss = step(amonarch.shard(batches[done], mesh, dp=0))
            value = (await amonarch.fetch(loss)).item()
            done += 1
            if not saved or done % SAVE_EVERY == 0:
                await amonarch.save(state(), directory)
                saved = True
            yield done, value
        except amonarch.WorkerLost as error:
            if not saved:
                raise
            print(f"lost: {str(error).splitlines()[0]}")
            lost = True


async def final_loss(mesh: amonarch.DeviceMesh, model: GPT, batches, kill_after: int | None):
    with tempfile.TemporaryDirectory() as directory:
        async for done, loss in train(mesh, copy.deepcopy(model), batches, directory):
            print(f"step {done:2}  loss {loss:.6f}")
            if done == kill_after:
                kill_after = None
                os.kill((await mesh.status())[-1].pid, signal.SIGKILL)
    return loss


async def main(mesh: amonarch.DeviceMesh, steps: int = 12, kill_after: int = 7) -> None:
    _, model, batches = small_job(steps, dropout=0.1)
    undisturbed = await final_loss(mesh, model, batches, None)
    print("\nAgain, and this time a worker is killed:")
    disturbed = await final_loss(mesh, model, batches, kill_after)
    torch.testing.assert_close(disturbed, undisturbed, rtol=1e-6, atol=0)
    print(f"Both runs end on a loss of {disturbed:.6f}.")


if __name__ == "__main__":
    with amonarch.local_mesh(dp=2) as mesh:
        asyncio.run(main(mesh))
