"""The debugger knows whom a stream waits for, though on a device it goes on after a launch."""

import pytest
import torch
from support import eventually

import amonarch
from amonarch import WouldDeadlock, distribute, ready


@amonarch.remote(propagate=torch.clone)
def paused(x):
    breakpoint()
    return x.clone()


@pytest.fixture
def debugger(eight):
    eight.debugger.mode = "manual"
    yield eight.debugger
    eight.debugger.mode = "ignore"
    eight.debugger.resume_all().result()
    eventually(lambda: not eight.debugger.sessions)
    eight.debugger.mode = "auto"


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("how", ["reduce", "send"])
async def test_blocking_behind_a_paused_peer_raises(two, debugger, how, connected):
    def from_the_second():
        if how == "send":
            return x.slice_mesh(gpu=1).to_mesh(two.slice(gpu=0))
        return x.reduce("gpu").slice_mesh(gpu=0)

    with amonarch.Stream(f"{how} {connected}").activate():
        x = distribute(torch.ones(()), two)
        if connected:
            ready(from_the_second()).result()
        paused(distribute(torch.ones(()), two.slice(gpu=1)))
        result = from_the_second()
        with pytest.raises(WouldDeadlock, match="rank 1"):
            amonarch.inspect(result)
        await debugger.resume_all()
        assert amonarch.inspect(result) == (1 if how == "send" else 2)
