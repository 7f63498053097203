"""Batch norm writes its running statistics while autograd records, also through a borrow."""

import copy

import pytest
import torch
from torch import nn

import amonarch


@pytest.mark.parametrize("splits", [{}, {"dp": 0}], ids=["whole", "split"])
async def test_a_mutably_borrowed_batch_norm_trains(pair, splits):
    local, x = nn.BatchNorm1d(3), torch.arange(12.0).view(4, 3).square()
    model, side = amonarch.distribute(copy.deepcopy(local), pair), amonarch.Stream("side")
    lent, borrow = side.borrow(model, mutable=True)
    with borrow, side.activate():
        loss = lent(amonarch.shard(x, pair, **splits)).exp().sum()
    loss.backward()
    local(x).exp().sum().backward()
    ours, theirs = ([*m.buffers(), m.weight.grad, m.bias.grad] for m in (model, local))
    torch.testing.assert_close(await amonarch.fetch(ours), theirs)
