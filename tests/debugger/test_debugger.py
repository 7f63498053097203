"""The debugger's async API."""

import asyncio
import bdb
import multiprocessing
import os
import pdb
import re
import sys
import threading
import time
import traceback
import weakref

import debug_nan
import pytest
import torch
import torch.distributed as dist
from support import Gate, assert_same, eventually, fail_on, is_gone, per_rank

import amonarch
from amonarch import RemoteException, UsageError, WouldDeadlock, fetch_all, fetch_shard, remote
from amonarch.controller import ledger


@pytest.fixture(autouse=True)
def debugger(mesh):
    mesh.debugger.mode = "manual"
    yield mesh.debugger
    mesh.debugger.mode = "ignore"
    eventually(lambda: not mesh.debugger.sessions)
    mesh.debugger.mode = "auto"


def numbered(mesh):
    return per_rank(mesh, [torch.tensor(rank + 1.0) for rank in range(mesh.size())])


def double(x):
    result = x * 2
    return result


@remote(propagate=torch.clone)
def paused(x):
    scale = 3
    breakpoint()
    y = double(x)
    return y * scale


@remote(propagate=torch.clone)
def paused_on_rank_0(x):
    if os.environ["RANK"] == "0":
        pdb.set_trace()
    return x.clone()


async def test_a_session_is_in_the_users_frame_and_can_change_it(mesh, debugger):
    y = paused(numbered(mesh.slice(dp=1, tp=0)))
    session = await debugger.next()
    assert (session.rank, session.coords, session.stream) == (2, {"dp": 1, "tp": 0}, "main")
    assert (session.filename, session.function) == (__file__, "paused")
    assert debugger.sessions == [session]
    assert await session.command("p x.cpu()") == "tensor(1.)\n"
    assert await session.command("print(scale + 1)") == "4\n"
    assert "breakpoint()" in await session.command("list")
    assert "NameError" in await session.command("missing")
    assert "Print the value" in await session.command("help p")
    await session.command("scale = 10")
    await session.resume()
    assert debugger.sessions == []
    assert await fetch_shard(y) == 20
    with pytest.raises(UsageError, match="is over"):
        session.command("p x")


async def test_stepping_stays_in_the_users_frames(one, debugger):
    y = paused(numbered(one))
    session = await debugger.next()
    while session.function != "double":
        await session.command("step")
    where = await session.command("where")
    assert [line[-8:] for line in where.splitlines()[::2]] == ["paused()", "double()"]
    await session.command("up")
    assert await session.command("p scale") == "3\n"
    assert "Oldest frame" in await session.command("up")
    seen = set()
    while session.paused:
        seen.add(session.function)
        await session.command("next")
    assert seen <= {"paused", "double"}
    assert await fetch_shard(y) == 6


@pytest.mark.needs_values("the condition is on a computed value")
async def test_a_conditional_breakpoint_holds_in_later_calls_until_cleared(one, debugger):
    x = numbered(one)
    paused(x)
    session = await debugger.next()
    line = double.__code__.co_firstlineno + 2
    assert "Breakpoint" in await session.command(f"break {line}, result == 6")
    await session.command("continue")
    results = [remote(double, propagate=torch.clone)(x * n) for n in (2, 3, 4, 3)]
    session = await debugger.next()
    assert (session.lineno, await session.command("p x.cpu()")) == (line, "tensor(3.)\n")
    await session.command("clear")
    assert "Deleted" in await session.command("y")
    await session.resume()
    assert await fetch_shard(results) == [4, 6, 8, 6]


async def test_interact_runs_blocks_and_can_be_left_either_way(one, debugger):
    y = paused(numbered(one))
    session = await debugger.next()
    for line in ("interact", "for i in range(2):", "    print(i * scale)"):
        await session.command(line)
    assert await session.command("") == "0\n3\n"
    await session.command("exit()")
    assert await session.command("p scale") == "3\n"
    await session.command("interact")
    await session.resume()
    assert await fetch_shard(y) == 6


async def test_cast_reaches_the_matching_ranks(mesh, debugger):
    y = paused(numbered(mesh))
    sessions = await asyncio.gather(*(debugger.next() for _ in range(4)))
    assert sorted(session.rank for session in sessions) == [0, 1, 2, 3]
    assert await debugger.cast("p x.item()", tp=1) == {1: "2.0\n", 3: "4.0\n"}
    assert await mesh.flatten("all").debugger.cast("p scale", all=2) == {2: "3\n"}
    with pytest.raises(ValueError, match="unknown dimension"):
        debugger.cast("p x", pp=0)
    await debugger.resume_all()
    assert await fetch_all(y) == [6, 12, 18, 24]


async def test_other_streams_and_ranks_go_on(mesh, one, debugger):
    paused(numbered(one))
    session = await debugger.next()
    with amonarch.Stream("side").activate():
        assert await fetch_shard(remote(double, propagate=torch.clone)(numbered(one))) == 2
    assert (numbered(mesh.slice(dp=1)).reduce("tp")).item() == 3
    assert session.paused


async def test_a_timed_out_next_does_not_swallow_a_session(one, debugger):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(debugger.next(), 0.01)
    paused(numbered(one))
    assert (await debugger.next()).function == "paused"


async def test_quit_just_before_a_reduce_fails_that_call_alone(mesh, debugger):
    x = numbered(mesh)
    total = paused_on_rank_0(x).reduce(())
    await (await debugger.next()).command("q")
    with pytest.raises(RemoteException, match="quit in the debugger") as raised:
        await fetch_shard(total, dp=1)
    assert isinstance(raised.value.exception, bdb.BdbQuit)
    assert await fetch_shard(x.reduce(())) == 10


async def test_a_function_that_catches_a_quit_can_pause_again(one, debugger):
    def stubborn():
        quits = 0
        for _ in range(3):
            try:
                breakpoint()
                quits += 0
            except bdb.BdbQuit:
                quits += 1
        return quits

    with one.activate():
        result = remote(stubborn).call_on_shard_and_fetch()
    for before, command in enumerate(["quit", "quit", "continue"]):
        session = await debugger.next()
        assert await session.command("p quits") == f"{before}\n"
        await session.command(command)
    assert await result == 2


async def test_a_breakpoint_runs_its_commands_first(one, debugger, capfd):
    def scripted(x):
        breakpoint(header="passing by", commands=["p x * 111", "x += 1", "continue"])
        x *= 2
        breakpoint(commands=["x += 100"])
        with pytest.raises(TypeError, match="list of lines"):
            breakpoint(commands="p x")
        return x

    with one.activate():
        result = remote(scripted).call_on_shard_and_fetch(3)
    session = await debugger.next()
    assert await session.command("p x") == "108\n"
    await session.resume()
    assert await result == 108
    printed = []
    eventually(lambda: printed.append(capfd.readouterr().out) or "333" in "".join(printed))
    assert "passing by" in "".join(printed)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="pdb gained this in Python 3.14")
async def test_an_async_breakpoint_can_await(one, debugger):
    async def waits():
        x = 1
        await pdb.set_trace_async(commands=["x += 1"])
        return x

    def run():
        pdb.set_default_backend("monitoring")
        try:
            return asyncio.run(waits())
        finally:
            pdb.set_default_backend("settrace")

    with one.activate():
        result = remote(run).call_on_shard_and_fetch()
    session = await debugger.next()
    assert session.function == "waits"
    await session.command("y = await asyncio.sleep(0, x * 10)")
    await session.command("x = y")
    await session.resume()
    assert await result == 20


@pytest.mark.parametrize("how", ["quit", "interrupt"])
async def test_peers_in_a_process_group_are_released(pair, debugger, how):
    def all_reduce(x, group, pause):
        if pause and dist.get_rank(group) == 0:
            breakpoint()
        dist.all_reduce(total := x.clone(), group=group)
        return total

    call = remote(all_reduce, propagate=lambda x, *_: x.clone())
    x, group = numbered(pair), pair.process_group("dp")
    total = call(x, group, True)
    session = await debugger.next()
    await (session.command("q") if how == "quit" else pair.interrupt())
    with pytest.raises(RemoteException, match=r"BdbQuit|KeyboardInterrupt"):
        await total
    assert not session.paused
    assert await fetch_all(call(x, group, False)) == [3, 3]


async def test_a_replayed_function_pauses_each_time(one, debugger):
    step = amonarch.compile(lambda x: paused(x + 1) + 1, verify=False)
    x = numbered(one)
    for n in range(4):
        y = step(x * n)
        session = await debugger.next()
        assert await session.command("p x.item()") == f"{n + 1}.0\n"
        await session.resume()
        assert await fetch_shard(y) == 6 * (n + 1) + 1


async def test_a_producer_pauses_and_has_a_post_mortem_until_its_pipe_closes(one, debugger):
    def count(pipe):
        for n in range(2):
            breakpoint()
            yield n
        raise OSError("no more")

    with one.activate():
        pipe = amonarch.create_pipe(count)
    session = await debugger.next()
    assert (session.function, await session.command("p n")) == ("count", "0\n")
    assert "pipe" in session.stream
    with pytest.raises(WouldDeadlock):
        pipe.recv().result()
    await session.command("next")
    assert session.function == "count"
    await session.resume()
    session = await debugger.next()
    assert await session.command("p n") == "1\n"
    await session.resume()
    assert [await pipe.recv(), await pipe.recv()] == [0, 1]  # the refused wait took none
    error = await failure_of(pipe.recv())
    session = await error.post_mortem()
    assert (session.function, await session.command("p n")) == ("count", "1\n")
    pid = int(await session.command("p __import__('os').getpid()"))
    pipe.close()
    assert eventually(lambda: is_gone(pid) and not session.paused)
    with pytest.raises(UsageError, match="open pipes"):
        await error.post_mortem()


async def test_a_thread_of_the_function_can_pause(one, debugger):
    def in_thread():
        thread = threading.Thread(target=lambda: (breakpoint(), None), name="helper")
        thread.start()
        thread.join()

    with one.activate():
        done = remote(in_thread)()
    session = await debugger.next()
    assert session.stream == "thread helper"
    await session.resume()
    await done


async def test_a_step_that_waits_for_a_paused_peer_ends_when_that_resumes(pair, debugger):
    def all_reduce(x, group):
        breakpoint()
        dist.all_reduce(x, group=group)
        return x

    call = remote(all_reduce, propagate=lambda x, _: x, mutates=["x"])
    total = call(numbered(pair), pair.process_group("dp"))
    first, second = await asyncio.gather(debugger.next(), debugger.next())
    stepped = first.command(f"until {all_reduce.__code__.co_firstlineno + 3}")
    printed = first.command("p x.cpu()")
    await second.resume()
    assert "-> return x" in await stepped
    assert await printed == "tensor(3.)\n"
    await first.resume()
    assert await fetch_all(total) == [3, 3]


async def test_a_breakpoint_in_a_forked_child_is_passed_over(one, capfd):
    def in_child():
        child = multiprocessing.get_context("fork").Process(target=lambda: breakpoint())
        child.start()
        child.join()
        return child.exitcode

    with one.activate():
        assert await remote(in_child)() == 0
    assert "num_workers=0" in capfd.readouterr().err


async def test_ignore_runs_on(mesh, debugger):
    debugger.mode = "ignore"
    assert await fetch_all(paused(numbered(mesh))) == [6, 12, 18, 24]
    with pytest.raises(ValueError, match="must be one of"):
        debugger.mode = "off"


@pytest.mark.parametrize("sleep", [False, True])
async def test_pause_breaks_into_a_running_function(pair, debugger, tmp_path, sleep):
    def spin(x, gate):
        going = True
        open(f"{gate.path}{os.environ['RANK']}", "w").close()
        while going:
            if sleep:
                time.sleep(1000)
        return x + 1

    y = remote(spin, propagate=lambda x, _: x.clone())(numbered(pair), Gate(tmp_path))
    eventually(lambda: len(os.listdir(tmp_path)) == 2)
    await debugger.pause(dp=1)
    session = await debugger.next()
    assert (session.rank, session.function, debugger.sessions) == (2, "spin", [session])
    await pair.debugger.pause()
    eventually(lambda: len(debugger.sessions) == 2)
    if sleep:
        await debugger.cast("q")
        with pytest.raises(bdb.BdbQuit):
            await y
    else:
        await debugger.cast("going = False")
        await debugger.resume_all()
        assert await fetch_all(y) == [2, 3]


async def failure_of(tensor):
    with pytest.raises(RemoteException) as raised:
        await tensor
    return raised.value


async def test_post_mortem_opens_the_frame_that_raised_while_streams_go_on(mesh):
    x = numbered(mesh)
    error = await failure_of(fail_on(2, x).reduce("dp"))
    session = await error.post_mortem()
    assert (session.rank, session.function) == (2, "copy_or_raise")
    assert "planned failure on 2" in session.output
    assert await session.command("p tensor.cpu()") == "tensor(3.)\n"
    assert "amonarch/worker" not in await session.command("where")
    assert x.reduce(()).item() == 10
    await session.command("q")
    assert not session.paused
    await (await error.post_mortem()).resume()


async def test_only_the_last_failures_are_kept_and_can_be_released(one, debugger, tmp_path):
    def fail_holding(name):
        held = torch.ones(3)
        weakref.finalize(held, (tmp_path / name).touch)
        raise ValueError(name)

    with one.activate():
        errors = [await failure_of(remote(fail_holding)(str(n))) for n in range(6)]
    eventually(lambda: sorted(os.listdir(tmp_path)) == ["0", "1"])
    with pytest.raises(UsageError, match="last 4 failures"):
        await errors[1].post_mortem()
    session = await errors[2].post_mortem()
    assert await session.command("p name") == "'2'\n"
    await session.resume()
    await debugger.release_frames()
    assert eventually(lambda: len(os.listdir(tmp_path)) == 6)
    with pytest.raises(UsageError, match="release_frames"):
        await errors[5].post_mortem()


async def test_running_out_of_memory_frees_the_kept_frames(one):
    x = numbered(one)
    earlier = await failure_of(fail_on(0, x))
    for error in (await failure_of(fail_on(0, x, torch.OutOfMemoryError())), earlier):
        with pytest.raises(UsageError, match="out of memory"):
            await error.post_mortem()


async def test_debugging_keeps_no_other_value_alive(one, debugger, tmp_path):
    def make(name):
        weakref.finalize(value := torch.ones(1), (tmp_path / name).touch)
        return amonarch.OpaqueRef(value)

    def look_at(ref):
        breakpoint()
        return ref.value.sum().item()

    with one.activate():
        seen, beside = await remote(make)("seen"), await remote(make)("beside")
    done = remote(look_at)(seen)
    await (await debugger.next()).resume()
    assert await done == 1
    await failure_of(fail_on(0, numbered(one)))
    del seen, beside, done
    assert eventually(lambda: len(os.listdir(tmp_path)) == 2)


async def test_blocking_behind_a_pause_raises_even_through_a_peer(mesh, one, debugger):
    y = paused(numbered(one))
    with pytest.raises(WouldDeadlock, match=r"rank 0 .* in paused"):
        y.item()
    moved = y.to_mesh(mesh.slice(dp=1, tp=1))
    with pytest.raises(WouldDeadlock):
        moved.item()
    await debugger.resume_all()
    assert moved.item() == 6


async def test_blocking_beside_a_pause_or_on_another_thread_is_fine(mesh, one, debugger):
    def slow(x):
        time.sleep(1.2)  # long enough to be checked several times
        return x.clone()

    y = paused(numbered(one))
    blocked = asyncio.ensure_future(asyncio.to_thread(y.item))
    session = await debugger.next()
    with amonarch.Stream("side").activate():
        slowly = remote(slow, propagate=torch.clone)(numbered(one))
        assert slowly.to_mesh(mesh.slice(dp=1, tp=0)).item() == 1
    await session.resume()
    assert await blocked == 6


async def test_blocking_behind_a_paused_lender_raises(one, debugger):
    side = amonarch.Stream("side")
    lent, borrow = side.borrow(paused(numbered(one)))
    with borrow, side.activate():
        y = lent + 1
        with pytest.raises(WouldDeadlock):
            y.item()
        await debugger.resume_all()
        assert y.item() == 7


async def test_a_full_window_behind_a_pause_raises(one, debugger, monkeypatch):
    monkeypatch.setattr(ledger, "WINDOW_COMMANDS", 100)
    y = paused(numbered(one))
    with pytest.raises(WouldDeadlock):
        for _ in range(100_000):
            y + 1
    await debugger.resume_all()
    assert_same(await fetch_shard(y), torch.tensor(6.0))


@pytest.mark.parametrize("sample", [3, 21])
@pytest.mark.needs_values("it waits for a kernel to make a NaN")
async def test_the_example_tracks_a_nan_to_its_sample(mesh, sample):
    data = debug_nan.make_batch(ranks=4, faulty_sample=sample)
    assert await debug_nan.find_nan(mesh.flatten("dp"), data) == sample


async def test_a_paused_thread_holds_up_no_later_call(one, debugger):
    with one.activate():
        remote(lambda: threading.Thread(target=lambda: (breakpoint(), None)).start())().result()
        session = await debugger.next()
        assert remote(lambda: time.sleep(1.5) or 3)().result() == 3
    await session.resume()


async def test_an_idle_pool_thread_does_not_hide_a_deadlock(one, debugger):
    y = paused(numbered(one))
    await asyncio.to_thread(lambda: debugger.next().result())
    with pytest.raises(WouldDeadlock):
        y.item()


async def test_a_runaway_command_in_a_post_mortem_can_be_interrupted(one):
    with pytest.raises(RemoteException) as caught:
        await fail_on(0, numbered(one))
    session = await caught.value.post_mortem()
    running = session.command("while True: pass")
    eventually(lambda: one.interrupt().result())
    assert "KeyboardInterrupt" in await running
    await session.resume()


@amonarch.remote(propagate=torch.clone)
def refuse(x):
    try:
        {}["missing"]
    except KeyError as error:
        raise ValueError("no good") from error


async def test_a_traceback_has_none_of_amonarchs_frames(one):
    y = refuse(one.rank())
    with pytest.raises(ValueError) as awaited:
        await y
    with pytest.raises(ValueError) as blocked:
        amonarch.fetch(y).result()
    for caught in (awaited, blocked):
        text = "".join(traceback.format_exception(caught.value))
        assert set(re.findall(r'File "(.*?)"', text)) == {__file__}


async def test_the_status_has_a_failure_that_ended_a_background_task(mesh):
    async def train():
        await refuse(mesh(dp=1, tp=0).rank())

    await asyncio.wait([task := asyncio.create_task(train())])
    failure = (await mesh.status())[2].failure
    assert re.fullmatch(rf"ValueError: no good, issued at {__file__}:\d+, \d+ s ago", failure)
    assert failure in (await mesh.status())._repr_html_() and task.exception()
