import asyncio

import pytest
import torch
from support import assert_same

import amonarch
from amonarch import Stream, coalescing, distribute, fetch_shard, inspect, remote

side = Stream("side")


@pytest.fixture
def x(pair):
    return amonarch.ready(distribute(torch.arange(4.0), pair).clone()).result()


@pytest.fixture
def batches(mesh, monkeypatch):
    """The batches sent that hold more than definitions and deletes."""
    network, sent = mesh._world.controller.network, []
    send = network.send

    def watch(ranks, message):
        commands = [command for run in getattr(message, "runs", ()) for command in run[3]]
        if any(type(command).__name__ not in ("int", "Define") for command in commands):
            sent.append(message)
        send(ranks, message)

    monkeypatch.setattr(network, "send", watch)
    return sent


def test_nested_blocks_go_as_one_message_when_the_outermost_ends(x, batches, live_tensors):
    with coalescing():
        y = x
        for _ in range(5000):
            y = y + 1
        with coalescing():
            lent, borrow = side.borrow(y.reduce("dp"))
            with borrow, side.activate():
                z = lent * 2
        x.mesh.status().result()
        assert not batches
    assert len(batches) == 1
    assert_same(inspect(z), (torch.arange(4.0) + 5000) * 4)
    del y, z, lent, borrow
    assert live_tensors() == [0] * 4


async def test_a_block_that_raises_sends_nothing(x, batches, live_tensors):
    kept, (outer, outer_borrow) = x[1:], side.borrow(other := x + 1)
    await other
    batches.clear()
    with pytest.raises(KeyError), coalescing():
        made, view = x + 1, x[:2]
        x.zero_()
        x.unsqueeze_(0)
        lent, _ = side.borrow(x, mutable=True)
        with outer_borrow, side.activate():
            outer + 1
        other.drop()
        call = remote(print)(made)
        raise KeyError
    x.mesh.status().result()
    assert not batches
    for gone in (made, view, lent):
        with pytest.raises(amonarch.Dropped, match="block that raised"):
            fetch_shard(gone)
    with pytest.raises(amonarch.UsageError, match="never sent"):
        await call
    assert_same(inspect((x.add_(1), outer)), [torch.arange(1.0, 5)] * 2)
    assert_same(inspect(kept), torch.arange(2.0, 5))
    outer_borrow.drop()
    del kept, other, outer
    assert live_tensors() == [0] * 4


async def test_reading_inside_is_refused(x):
    with coalescing():
        later = remote(lambda t: t + 1)(x)
        for read in (lambda: fetch_shard(x), x[0].item, x.tolist, x.nonzero, later.result):
            with pytest.raises(amonarch.UsageError, match="coalescing"):
                read()
        for awaitable in (x, later):
            with pytest.raises(amonarch.UsageError, match="coalescing"):
                await awaitable
    assert_same(inspect(await later), torch.arange(1.0, 5))


def test_a_second_controller_is_refused(x):
    with amonarch.local_mesh(n=1, device="cpu") as other, coalescing():
        y = x + 1
        with pytest.raises(amonarch.UsageError, match="two controllers"):
            other.rank("n")
    assert inspect(y)[0] == 1


async def test_another_task_is_not_swept_in_and_cannot_race_with_the_block(x):
    read, written = x + 0, x + 0

    async def other_task():
        assert_same(await fetch_shard(read + x), torch.arange(4.0) * 2)
        for use in (lambda: made + 1, lambda: view + 1, lambda: written[0], read.zero_, read.drop):
            with pytest.raises(amonarch.UsageError, match="another task still has open"):
                use()

    with coalescing():
        made, view = read + 1, read[1:]
        written.mul_(2)
        await asyncio.create_task(other_task())
    assert inspect([made[3], view[0], written[3]]) == [4, 1, 6]


def test_an_inner_block_that_raises_is_left_out(x, live_tensors):
    with coalescing():
        kept, dying = x + 1, x + 2
        with pytest.raises(KeyError), coalescing():
            kept.drop()
            lost = x.zero_() + 1
            del dying
            raise KeyError
    assert inspect([x[3], kept[3]]) == [3, 4]
    assert live_tensors() == [1, 0, 1, 0]
    with pytest.raises(amonarch.Dropped):
        lost + 1
