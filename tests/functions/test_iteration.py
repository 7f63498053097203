import asyncio
import contextlib
import itertools

import pytest
import torch
from support import assert_same

import amonarch
from amonarch import OpaqueRef, distribute, fetch_shard, remote
from amonarch.testing import finish_work


@remote
def multiples(x, count):
    for factor in range(count):
        yield {"factor": factor, "values": x * factor}


@remote
def endless(log):
    try:
        for number in itertools.count():
            log.value.append(number)
            yield number
    finally:
        log.value.append("closed")


async def new_log(mesh):
    with mesh.activate():
        return await remote(lambda: OpaqueRef([]))()


def read(log):
    return remote(lambda log: log.value).call_on_shard_and_fetch(log)


async def test_items_come_from_the_chosen_rank(pair, live_tensors):
    x = distribute(torch.arange(4.0), pair, split={"dp": 0})
    items = [item async for item in multiples.iterate(x, 3, shard={"dp": 1})]
    assert_same(items, [{"factor": n, "values": torch.tensor([2.0, 3.0]) * n} for n in range(3)])
    assert [item async for item in multiples.iterate(x, count=0)] == []
    with pair.activate():
        assert [item async for item in remote(lambda: iter([None, ()])).iterate()] == [None, ()]
    del x
    assert not any(live_tensors())


async def test_it_stays_one_item_ahead_and_leaves_its_stream_free(one):
    log = await new_log(one)
    async for number in endless.iterate(log):
        assert await read(log) == list(range(number + 2))
        if number == 2:
            break
    while (made := await read(log))[-1] != "closed":  # the loop finalizes what `break` dropped
        await asyncio.sleep(0)
    assert made == [0, 1, 2, 3, "closed"]


async def test_cancelling_closes_it(one):
    log, begun = await new_log(one), asyncio.Event()

    async def consume():
        async for _ in endless.iterate(log):
            begun.set()

    task = asyncio.create_task(consume())
    await begun.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (await read(log))[-1] == "closed"


async def test_an_error_comes_after_the_items_and_harms_no_argument(one):
    @remote
    def failing(x):
        yield x.sum().item()
        raise KeyError("late")

    x, seen = distribute(torch.ones(3), one), []
    with pytest.raises(KeyError, match="late"):
        async for item in failing.iterate(x):
            seen.append(item)
    assert seen == [3]
    async with contextlib.aclosing(failing.iterate(x)) as items:
        assert await anext(items) == 3  # the error of the item ahead is nobody's
    assert (await fetch_shard(x)).tolist() == [1, 1, 1]


async def test_errors_name_the_users_line_when_the_loop_drives_the_generator(one):
    def unclean(count):
        try:
            yield from range(count)
        finally:
            raise KeyError("cleaning up")

    with one.activate():
        ended, abandoned = (remote(unclean).iterate(count) for count in (0, 5))
    with pytest.raises(KeyError, match=r"(?s)ended, abandoned = .*cleaning up"):
        await asyncio.ensure_future(anext(ended))
    await anext(abandoned)
    await asyncio.ensure_future(abandoned.aclose())  # as the loop does after a `break`
    with pytest.raises(KeyError, match=r"(?s)ended, abandoned = .*cleaning up"):
        finish_work(one, timeout=60)


async def test_modes_and_random_numbers_are_each_generators_own(one):
    def look():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *modes, torch.is_autocast_enabled("cpu"), torch.empty(0).device.type

    def draws(seed, mode):
        torch.manual_seed(seed)
        with eval(mode, {"torch": torch}):
            for _ in range(2):
                yield look(), torch.rand((), device="cpu").item()
        yield look(), torch.rand((), device="cpu").item()

    modes = ["torch.no_grad()", "torch.inference_mode()", "torch.autocast('cpu')"]
    cases = list(enumerate([*modes, "torch.device('meta')"]))
    plain, expected = look(), [list(draws(*case)) for case in cases]
    with one.activate():
        generators = [remote(draws).iterate(*case) for case in cases]
        for turn in range(3):
            for generator, items in zip(generators, expected, strict=True):
                assert await anext(generator) == items[turn]
                assert await remote(look).call_on_shard_and_fetch() == plain
        unfinished = remote(draws).iterate(0, modes[1])
        await anext(unfinished)
        await unfinished.aclose()
        del unfinished, generators, generator
        assert await remote(look).call_on_shard_and_fetch() == plain


async def test_writes_are_checked_at_each_item(one):
    def count_up(x):
        yield 0
        yield x.add_(1).item()

    x = distribute(torch.zeros(1), one)
    assert [n async for n in remote(count_up, mutates=["x"]).iterate(x)] == [0, 1]
    assert x.item() == 1
    with pytest.raises(amonarch.UsageError, match="read-only"):
        [n async for n in remote(count_up).iterate(x)]


async def test_misuse(pair):
    with pair.activate():
        with pytest.raises(amonarch.UsageError, match="returned a int"):
            await anext(remote(lambda: 1).iterate())
        with pytest.raises(TypeError, match="iterate"):
            multiples(None, 1)
        with pytest.raises(amonarch.UsageError, match="all the group's ranks"):
            multiples.iterate(pair.process_group(), 1)
        with pytest.raises(amonarch.UsageError), amonarch.coalescing():
            multiples.iterate(None, 1)
