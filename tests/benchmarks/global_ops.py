"""The cost of issuing a cached op on global tensors, beside handles and DTensor."""

from __future__ import annotations

import statistics
import time

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import add_chain

import amonarch

_ADDS = 2000


def adds() -> dict[str, float]:
    """The calling thread's CPU time. DTensor's peer is not there, as an add does not need it."""
    parts = torch.zeros(4), torch.ones(4)
    wholes = [part.repeat(2) for part in parts]
    with amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh:
        operands = {
            "handles_us": amonarch.distribute(wholes, mesh, split={"dp": 0}),
            "global_us": amonarch.shard(wholes, mesh, dp=0),
        }
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        devices = init_device_mesh("cpu", (2,))
        operands["dtensor_us"] = [DTensor.from_local(part, devices, [Shard(0)]) for part in parts]
        seconds: dict[str, list[float]] = {name: [] for name in operands}
        for _ in range(16):
            for name, (a, x) in operands.items():
                start = time.thread_time()
                total = add_chain(a, x, _ADDS)
                seconds[name].append(time.thread_time() - start)
                here = total.to_local() if isinstance(total, DTensor) else amonarch.inspect(total)
                assert here[0] == _ADDS
    return {name: statistics.median(times[1:]) / _ADDS * 1e6 for name, times in seconds.items()}
