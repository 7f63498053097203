"""Gradients cross to a second CUDA stream and back, with the device as far behind as can be."""

import pytest
import rig
import torch
from support import eventually
from torch import nn

import amonarch


@pytest.mark.parametrize("dims", [{}, {"gpu": 0}])
@pytest.mark.parametrize("compiled", [False, True])
def test_buckets_race_with_nothing(two, dims, compiled):
    with two.activate(), torch.device("cuda"):
        weights = [amonarch.shard(torch.empty(1024, 1024), two, dims) for _ in range(6)]
        x = amonarch.shard(torch.empty(7, 1024), two, gpu=0)
        # Its gradient comes last and fills no bucket, so it is summed on the first stream.
        bias = nn.Parameter(amonarch.shard(torch.empty(1024), two))
    weights = [nn.Parameter(weight) for weight in weights]
    optimizer = torch.optim.SGD([bias, *weights], lr=0.1)

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            y = x + bias
            for weight in weights:
                y = y @ amonarch.shard(weight, two)
            y.mean().backward()
        optimizer.step()

    step = amonarch.compile(step) if compiled else step
    for _ in range(4):
        step()
    amonarch.ready(weights).result()
    pids = rig.pids(two)
    before = rig.counts(pids)[0]
    with two.traffic() as traffic, rig.hold(pids):
        step()
        eventually(lambda: (rig.counts(pids)[0] - before).launches > 0)
    amonarch.ready(weights).result()
    sums = [item for item in traffic if item.nbytes >= 4 << 20]
    assert {item.kind for item in sums} == {"reduce_scatter" if dims else "all_reduce"}
    assert len(sums) >= 10 and rig.detectors.take() == []
