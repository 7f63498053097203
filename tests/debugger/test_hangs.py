"""Stalls explain themselves, runaway functions can be ended, and pauses leave nothing stuck."""

import asyncio
import ctypes
import os
import queue
import signal
import threading
import time

import pytest
import torch
from support import Gate, eventually, per_rank

import amonarch
from amonarch import RemoteException, fetch_all, fetch_shard, remote

STALL_AFTER = 0.5


def on_first_rank(action, x):
    def act_and_copy(x):
        if os.environ["RANK"] == "0":
            action()
        return x.clone()

    return remote(act_and_copy, propagate=torch.clone)(x)


def warm_up(x):
    """Importing this module, and connecting, can be a stall of their own."""
    return x.clone()


def pause():
    breakpoint()


def stalls(caplog):
    logged = [record.getMessage() for record in caplog.records if record.name == "amonarch"]
    return [text for text in logged if "warm_up" not in text]


async def test_a_stall_is_explained_once_and_a_pause_is_no_stall(tmp_path, caplog):
    options = {"stall_after": STALL_AFTER, "lost_after": 1, "device": "cpu"}
    async with amonarch.local_mesh(dp=3, **options) as mesh:
        mesh.debugger.mode = "manual"
        x = mesh.rank("dp") + 1
        await remote(warm_up, propagate=torch.clone)(x).reduce("dp")

        # Longer than `lost_after` too, for the paused rank and for the peers that wait for it.
        total = on_first_rank(pause, x).reduce("dp")
        session = await mesh.debugger.next()
        await asyncio.sleep(3 * STALL_AFTER)
        await session.resume()
        assert await fetch_all(total) == [6, 6, 6]
        assert stalls(caplog) == []

        await asyncio.sleep(STALL_AFTER)
        with Gate(tmp_path) as gate:
            total = on_first_rank(gate.wait, x).reduce("dp")
            eventually(lambda: stalls(caplog))
            await asyncio.sleep(2.5 * STALL_AFTER)
        assert await fetch_shard(total) == 6
        (warning,) = stalls(caplog)
        assert "rank 0 (dp=0), stream main: in " in warning
        assert "in wait\n" in warning and "action()" in warning  # the gate may be at either line
        assert "ranks 1, 2, stream main: in Reduce" in warning
        assert 'total = on_first_rank(gate.wait, x).reduce("dp")' in warning
        assert "Not arrived: rank 0 (dp=0), in " in warning

        # A lost worker ends its session, and closing resumes the rest, for good.
        def pause_twice(path):
            breakpoint()
            breakpoint()
            (path / os.environ["RANK"]).touch()

        with mesh.activate():
            done = remote(pause_twice)(tmp_path)
        eventually(lambda: len(mesh.debugger.sessions) == 3)
        doomed = mesh.debugger.sessions[2]
        os.kill((await mesh.status())[2].pid, signal.SIGKILL)
        for waiting in (doomed.command("p 1"), done):
            with pytest.raises(amonarch.WorkerLost):
                await waiting
    assert (tmp_path / "0").exists() and (tmp_path / "1").exists()
    assert mesh.debugger.sessions == []
    with pytest.raises(amonarch.MeshClosed):
        await mesh.debugger.next()


async def test_stacks_merges_equal_ranks(mesh, tmp_path):
    def wait_at(gate):
        (tmp_path / os.environ["RANK"]).touch()
        gate.wait()

    with Gate(tmp_path) as gate, mesh.slice(dp=0).activate():
        done = remote(wait_at)(gate)
        eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
        text = eventually(lambda: "ranks 0, 1," in (now := mesh.stacks().result()) and now)
    await done
    assert text.count("    gate.wait()") == 1
    assert "done = remote(wait_at)(gate)" in text
    assert repr(text).endswith("\nranks 2, 3: idle")


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    "runaway",
    [spin, lambda: time.sleep(1000), lambda: threading.Event().wait(), lambda: queue.Queue().get()],
    ids=["loop", "sleep", "event", "queue"],
)
async def test_interrupt_ends_a_runaway_function_and_keeps_the_rest(pair, tmp_path, runaway):
    def run_away():
        (tmp_path / "running").touch()
        runaway()

    x = per_rank(pair, torch.tensor([1, 2]))
    total = on_first_rank(run_away, x).reduce("dp")
    eventually((tmp_path / "running").exists)
    if pair.device.type == "cpu":  # a CUDA stream launches it and goes on
        eventually(lambda: pair.status().result()[1].running == {"main": "Reduce"})
    assert await pair.interrupt() == [0]
    with pytest.raises(RemoteException) as raised:
        await fetch_shard(total, dp=1)
    assert isinstance(raised.value.exception, KeyboardInterrupt)
    assert await pair.interrupt() == []
    assert await fetch_shard(x.reduce("dp")) == 3


@pytest.mark.needs_values("a false sum leaves its interrupts unawaited")
async def test_interrupts_land_only_in_functions(one):
    def count(x):
        return x + sum(1 for _ in range(2000))

    x, call = per_rank(one, torch.tensor([0])), remote(count, propagate=torch.clone)
    for _ in range(20):
        results = [(fetch_shard(call(x)), fetch_shard(x + 1)) for _ in range(20)]
        await asyncio.gather(*(one.interrupt() for _ in range(10)))
        for called, plain in results:
            assert await plain == 1
            error = called.exception()
            assert type(error.exception) is KeyboardInterrupt if error else called.result() == 2000


async def test_interrupt_reaches_a_join(one, tmp_path):
    def join(gate):
        (thread := threading.Thread(target=gate.wait)).start()
        thread.join()

    with Gate(tmp_path) as gate, one.activate():
        joining = remote(join)(gate)
        eventually(gate.reached)
        assert await one.interrupt() == [0]
        with pytest.raises(RemoteException, match="KeyboardInterrupt"):
            await joining


async def test_a_silent_or_lost_rank_is_reported_and_hides_no_other(caplog, monkeypatch):
    monkeypatch.setattr("amonarch.debugger.stacks._SILENT_PATIENCE", 2)
    async with amonarch.local_mesh(n=2, device="cpu", stall_after=1) as mesh:
        pid = (await mesh.status())[1].pid
        with mesh.slice(n=1).activate():
            stuck = remote(lambda: ctypes.PyDLL(None).sleep(600))()
        eventually(lambda: "has been silent" in caplog.text)
        assert "stuck = remote(" in caplog.text
        assert await mesh.stacks() == "rank 0 (n=0): idle\nrank 1 (n=1): no answer"
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(amonarch.WorkerLost):
            await stuck
        assert "rank 0 (n=0): idle" in await mesh.stacks() and await mesh.interrupt() == []
