"""From a worker's death to the next finished step."""

from __future__ import annotations

import os
import signal
import tempfile

from harness import median_seconds
from workloads import data_parallel

import amonarch


def gpt() -> dict[str, float]:
    model, batch, make_optimizer, step = data_parallel("gpt")
    with (
        amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh,
        tempfile.TemporaryDirectory() as directory,
    ):
        model, batch = amonarch.distribute((model, batch), mesh)
        optimizer = make_optimizer(model.parameters())

        def average() -> None:
            amonarch.reduce_([p.grad for p in model.parameters()], "dp", "avg")

        train = amonarch.compile(lambda: step(model, optimizer, average, *batch), warmup=1)
        amonarch.inspect([train() for _ in range(5)])
        state = [model.state_dict(), optimizer.state_dict(), batch]
        amonarch.save(state, directory, replicated="dp").result()

        def kill_and_recover() -> None:
            os.kill(mesh.status().result()[1].pid, signal.SIGKILL)
            if not isinstance(amonarch.fetch_shard(train()).exception(), amonarch.WorkerLost):
                raise AssertionError("the step outlived its worker")
            mesh.restart().result()
            amonarch.load(directory, into=state).result()
            amonarch.inspect(train())

        return {"seconds": median_seconds(kill_and_recover, 5, warmup=0)}
