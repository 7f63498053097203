"""Tasks that run side by side compute what each would alone."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import weakref

import anyio
import pytest
import torch
from support import assert_same
from torch import nn

import amonarch

MODES = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
    lambda: torch.autocast("cpu", torch.float16),
    lambda: torch.autocast("cpu", enabled=False),
]


def traits(y):
    return y.dtype, y.requires_grad, y.is_inference()


async def test_tasks_keep_their_modes_across_any_await(one):
    async def work(mode, layer, x, pause):
        seen = []
        for _ in range(2):
            with mode():
                await pause()
                seen.append(traits(layer(x)))
                await pause()
            seen.append(traits(layer(x)))
            await pause()
        return seen

    async def no_pause():
        pass

    local = nn.Linear(2, 2), torch.ones(1, 2)
    alone = [await work(mode, *local, no_pause) for mode in MODES]
    handles = amonarch.distribute(local, one)
    pauses = itertools.cycle([lambda: asyncio.sleep(0), lambda: amonarch.fetch(handles[1])])
    tasks = [work(mode, *handles, next(pauses)) for mode in MODES for _ in range(2)]
    assert await asyncio.gather(*tasks) == [seen for seen in alone for _ in range(2)]


@pytest.mark.parametrize("mode", MODES)
async def test_tasks_start_with_their_creators_modes(one, mode):
    async def child():
        await amonarch.fetch(x)
        return traits(layer(x))

    local = nn.Linear(2, 2), torch.ones(1, 2)
    with mode():
        expected = traits(local[0](local[1]))
    layer, x = amonarch.distribute(local, one)
    with mode():
        assert await asyncio.gather(child(), child()) == [expected] * 2
        assert traits(layer(x)) == expected
    assert traits(layer(x)) == (torch.float32, True, False)


async def test_a_task_that_waits_in_autocast_keeps_no_old_weights_for_another():
    def train():
        torch.manual_seed(0)
        layer, outputs = nn.Linear(2, 2), []
        for _ in range(2):
            with torch.autocast("cpu"):
                outputs.append(layer(torch.ones(1, 2)).detach())
            layer.weight.data.add_(1)
        return outputs

    async def hold():
        with torch.autocast("cpu"):
            await asyncio.Event().wait()

    expected, holder = train(), asyncio.create_task(hold())
    await asyncio.sleep(0)
    assert_same(train(), expected)
    holder.cancel()
    await asyncio.wait([holder])
    assert_same(train(), expected)


def test_a_mode_that_is_set_for_good_outlasts_its_task():
    async def cell():
        torch.set_grad_enabled(False)
        await asyncio.sleep(0)

    async def kernel():
        await asyncio.create_task(cell())

    with torch.enable_grad():
        asyncio.run(kernel())
        assert not torch.is_grad_enabled()


async def test_a_task_can_be_inspected_and_frees_what_it_held_when_cancelled():
    async def waits():
        watchers.append(weakref.ref(held := torch.ones(1)))
        await asyncio.Event().wait()
        return held

    watchers, task = [], asyncio.create_task(waits())
    await asyncio.sleep(0)
    assert "waits" in repr(task) and task.get_stack()[0].f_code is waits.__code__
    assert inspect.getcoroutinestate(task.get_coro()) == inspect.CORO_SUSPENDED
    gc.disable()
    try:
        task.cancel()
        await asyncio.wait([task])
        del task
        assert watchers[0]() is None
    finally:
        gc.enable()
    async with anyio.create_task_group() as group:
        group.start_soon(waits)
        group.cancel_scope.cancel()
