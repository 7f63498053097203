import asyncio
import threading

import anyio
import pytest
import torch
import uvloop
from support import Gate, assert_same, fail_on

import amonarch
from amonarch import distribute, fetch_shard
from amonarch.controller.future import Future, settle


@pytest.fixture
def x(pair):
    return distribute(torch.arange(4.0), pair)


async def test_a_future_can_be_awaited_again_and_read_blocking(x):
    future = fetch_shard(x + 1)
    first = await future
    assert_same(first, torch.arange(4.0) + 1)
    assert await future is first and future.result() is first
    assert future.done() and not future.cancelled() and future.exception() is None
    assert not future.cancel()


async def test_asyncio_combinators(x):
    def fetches():
        return [fetch_shard(x[i]) for i in range(4)]

    assert await asyncio.gather(*fetches()) == [0, 1, 2, 3]
    done, pending = await asyncio.wait(fetches())
    assert sorted(future.result() for future in done) == [0, 1, 2, 3] and not pending
    assert sorted([await next_one for next_one in asyncio.as_completed(fetches())]) == [0, 1, 2, 3]
    assert await asyncio.wait_for(asyncio.shield(fetch_shard(x[2])), 30) == 2
    assert (await asyncio.gather(x, x * 2))[0] is x


async def test_wait_returns_the_first_to_finish(x, tmp_path):
    with Gate(tmp_path) as gate:
        early, late = fetch_shard(x), fetch_shard(gate.hold(x))
        assert await asyncio.wait([early, late], return_when="FIRST_COMPLETED") == ({early}, {late})
    await late


@pytest.mark.parametrize("backend", ["asyncio", "trio", "uvloop"])
def test_any_event_loop(x, backend, tmp_path):
    seen = {}

    async def note(i):
        seen[i] = await fetch_shard(x[i])

    async def main():
        async with anyio.create_task_group() as tasks:
            for i in range(4):
                tasks.start_soon(note, i)
        with Gate(tmp_path) as gate:
            held = fetch_shard(gate.hold(x)[3])
            with anyio.move_on_after(0.01) as scope:
                await held
            called = anyio.Event()
            held.add_done_callback(lambda _: called.set())
        await called.wait()
        return scope.cancelled_caught, await held

    outcome = uvloop.run(main()) if backend == "uvloop" else anyio.run(main, backend=backend)
    assert outcome == (True, 3) and seen == {0: 0, 1: 1, 2: 2, 3: 3}


async def test_a_timeout_detaches_one_waiter_alone(x, tmp_path):
    with Gate(tmp_path) as gate:
        future = fetch_shard(gate.hold(x))
        patient = asyncio.ensure_future(future)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.01)
        with pytest.raises(TimeoutError):
            future.result(timeout=0.01)
        assert not future.done()
    assert_same(await patient, torch.arange(4.0))


async def test_cancel_drops_the_answer_and_the_work_goes_on(x, tmp_path):
    with Gate(tmp_path) as gate:
        held = gate.hold(x)
        future = fetch_shard(held)
        assert future.cancel() and future.cancelled() and future.done()
    with pytest.raises(asyncio.CancelledError):
        await future
    assert_same(await fetch_shard(held), torch.arange(4.0))


async def test_callbacks_run_on_the_loop_that_added_them(x, tmp_path):
    ran_on, removed = asyncio.get_running_loop().create_future(), []
    with Gate(tmp_path) as gate:
        future = fetch_shard(gate.hold(x))
        future.add_done_callback(removed.append)
        future.add_done_callback(lambda _: ran_on.set_result(threading.current_thread()))
        assert future.remove_done_callback(removed.append) == 1
    assert await ran_on is threading.current_thread() and not removed


def test_a_callback_without_a_loop_may_block(x):
    results, called = [], threading.Event()

    def callback(_):
        results.append(amonarch.inspect(x[1]))
        called.set()

    fetch_shard(x).add_done_callback(callback)
    assert called.wait(30) and results == [1]


async def test_one_future_from_several_threads_and_loops(x):
    future = fetch_shard(x[3])

    async def wait():
        return await future

    assert (
        await asyncio.gather(*(asyncio.to_thread(asyncio.run, wait()) for _ in range(3))) == [3] * 3
    )


async def test_blocking_reads_finish_inside_a_coroutine(x):
    assert (x * 2).sum().item() == 12 and amonarch.inspect(x[1]) == 1


async def test_a_failure_is_the_futures_exception(x):
    future = fetch_shard(fail_on(0, x))
    assert isinstance(future.exception(), amonarch.RemoteException)
    with pytest.raises(ValueError, match="planned failure"):
        await future


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
async def test_torch_modes_do_not_leak_across_an_await(x, mode, tmp_path):
    def state():
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    async def holder(future):
        with mode():
            inside = state()
            await future
            return inside == state() != (True, False, False)

    with Gate(tmp_path) as gate:
        task = asyncio.create_task(holder(fetch_shard(gate.hold(x))))
        await asyncio.sleep(0)
        assert state() == (True, False, False)
    assert await task and state() == (True, False, False)


async def test_cancelling_a_waiter_looks_at_no_other():
    future, compared, called = Future(lambda outcome: outcome), [], []

    class Callback:
        __hash__ = None

        def __eq__(self, other):
            compared.append(other)
            return isinstance(other, Callback)

        def __call__(self, _):
            called.append(self)

    future.add_done_callback(Callback())
    future.add_done_callback(Callback())
    compared.clear()
    *cancelled, kept = [asyncio.ensure_future(future) for _ in range(100)]
    await asyncio.sleep(0)
    for task in cancelled:
        task.cancel()
    await asyncio.wait(cancelled)
    assert not compared and future.remove_done_callback(Callback()) == 2
    settle(future, 5)
    assert await kept == 5 and not called
