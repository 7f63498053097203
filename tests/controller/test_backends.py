"""One program runs on each backend, which differ only in what running the work would give."""

import pytest
import torch

import amonarch
from amonarch.controller.backend import Backend
from amonarch.controller.controller import Controller
from amonarch.handles.mesh import controller_of


@pytest.fixture(params=["live", "simulated", "mock"])
def x(request, one):
    if request.param == "mock":
        with amonarch.mock_cuda():
            return torch.ones(2, 3, device="cuda")
    mesh = one if request.param == "live" else amonarch.Simulator(dp=1).mesh
    return amonarch.distribute(torch.ones(2, 3), mesh)


def test_no_backend_borrows_from_the_live_one(x):
    assert type(controller_of(x.mesh)).__bases__ == (Backend,)
    assert Controller.__subclasses__() == []


async def test_work_is_issued_and_awaited_alike(x, one):
    side = amonarch.Stream("side")
    with amonarch.coalescing():
        y = amonarch.remote(lambda x: x @ x.T, propagate="mocked")(x)
    lent, borrow = side.borrow(y)
    with borrow, side.activate():
        total = await lent.sum(0)
    assert total.shape == (2,) and await x.mesh.restart() is None
    if x.mesh is one:
        assert await amonarch.fetch_shard(y[0, 0]) == 3
    else:
        with pytest.raises(amonarch.NoValues, match="fetch_shard"):
            await amonarch.fetch_shard(y[0, 0])


def test_a_pipe_with_no_propagator_is_refused_where_no_producer_runs():
    with amonarch.Simulator(dp=1).mesh.activate():
        pipe = amonarch.create_pipe(lambda pipe: pipe.send(1))
    with pytest.raises(amonarch.NoValues, match=r"(?s)pipe\.recv\(\).*remote_generator"):
        pipe.recv()
