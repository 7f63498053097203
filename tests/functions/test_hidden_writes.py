"""Writes to a read-only argument that bump no version of it."""

import numpy
import pytest
import torch

import amonarch
from amonarch import distribute, remote

LARGE = (1 << 18) + 1


def through_another_tensor(x):
    holder = torch.empty(0)
    holder.data = x
    holder.add_(1)


WRITES = [
    lambda x: x.data.add_(1),
    lambda x: torch.nn.Parameter(x)[5:].data.zero_(),
    lambda x: x.detach().numpy()[-1:].fill(2),
    lambda x: numpy.asarray(x).fill(2),
    lambda x: torch.from_dlpack(x).add_(1),
    through_another_tensor,
]


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.cpu_only("numpy has no GPU")
async def test_a_hidden_write_is_refused_unless_it_is_declared(one, size):
    for write in WRITES:

        def writing(x, write=write):
            write(x)

        writing(expected := torch.ones(size))
        with pytest.raises(amonarch.UsageError, match="read-only"):
            await remote(writing)(distribute(torch.ones(size), one))
        await remote(writing, mutates=["x"])(x := distribute(torch.ones(size), one))
        assert torch.equal(await amonarch.fetch(x), expected)


@pytest.mark.cpu_only("numpy has no GPU")
async def test_reading_by_the_same_ways_is_no_write(one):
    def reading(x):
        own = x.clone()
        own.data.add_(1)
        own.numpy().fill(2)
        sparse = own[:2].to_sparse().data
        return float(x.data.sum() + x.numpy()[::2].max() + own[0] + sparse.sum())

    x = torch.ones(LARGE)
    assert await remote(reading)(distribute(x, one)) == reading(x)
