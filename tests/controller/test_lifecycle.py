"""Starting, closing and dying. These need workers of their own."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from support import (
    ROOT,
    Gate,
    assert_same,
    fail_on,
    is_gone,
    pids_of,
    run_script,
)

import amonarch
from amonarch import MeshClosed, WorkerLost, distribute, fetch_shard, local_mesh, remote


async def test_close_finishes_work_and_raises_an_unseen_failure_once(mesh, capfd):
    own = await local_mesh(device="cpu")
    assert own.sizes == {"gpu": 2}
    pids, x = pids_of(own), distribute(torch.arange(3.0), own)
    with pytest.raises(amonarch.WrongMesh, match="fetch_shard"):
        x.to_mesh(mesh)
    assert await fetch_shard([x[1], mesh.rank("dp")]) == [1, 0]
    with pytest.raises(ValueError, match="on 0"):
        await fail_on(0, x)
    fail_on(1, x)
    remote(lambda t: print("unfinished", os.getpid(), end=""))(x)
    early = fetch_shard(x + 1)
    with pytest.raises(ValueError, match="on 1"):
        await own.close()
    await own.close()
    own.exit()
    assert_same(await early, torch.arange(3.0) + 1)
    assert capfd.readouterr().out.count("unfinished") == 2
    for use in (lambda: fetch_shard(x), lambda: x + 1, own.status, lambda: own.rank("gpu")):
        with pytest.raises(MeshClosed):
            use()
    assert all(map(is_gone, pids))


def test_a_block_left_by_an_exception_does_not_wait(tmp_path):
    with pytest.raises(KeyError), local_mesh({"n": 1}, device="cpu", threads=3) as mesh:
        with mesh.activate():
            assert remote(torch.get_num_threads)().result() == 3
        pids, never = pids_of(mesh), fetch_shard(Gate(tmp_path).hold(mesh.rank("n")))
        raise KeyError
    assert isinstance(never.exception(), MeshClosed) and all(map(is_gone, pids))


def test_a_worker_that_cannot_start_shows_its_stderr(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('this torch is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    children = set(psutil.Process().children())
    failure = r"(?s)could not start.*this torch is broken"
    with pytest.raises(WorkerLost, match=failure), local_mesh(n=2, device="cpu"):
        pass
    assert set(psutil.Process().children()) == children


def test_a_failure_that_nobody_awaits_sets_the_exit_code(tmp_path):
    result = run_script(
        tmp_path,
        """
        import asyncio, torch, amonarch

        async def main():
            mesh = await amonarch.local_mesh(n=2, device="cpu")
            with mesh.activate():
                torch.ones(2)[torch.tensor([5])]

        asyncio.run(main())
        """,
    )
    assert result.returncode == 1 and result.stderr.count("Nothing awaited") == 1
    assert "torch.ones(2)[torch.tensor([5])]" in result.stderr


def test_a_mistake_at_a_prompt_does_not_cost_the_queued_work_at_exit():
    lines = """
import torch, amonarch
mesh = amonarch.local_mesh(n=1, device="cpu").__enter__()
oops
amonarch.distribute(torch.ones(2), mesh)[torch.tensor([5])]
exit()
"""
    command = [sys.executable, "-i"]
    result = subprocess.run(command, input=lines, cwd=ROOT, text=True, capture_output=True)
    assert "NameError" in result.stderr and "Nothing awaited" in result.stderr
    assert result.returncode == 1


def test_a_forked_child_has_no_mesh_and_leaves_its_parents_alone(mesh):
    with mesh.activate():
        x = torch.ones(2)
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(MeshClosed, match="forked"):
                    fetch_shard(x)
                status = int(type(torch.ones(1)) is not torch.Tensor)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0 and x.sum().item() == 2


def test_a_forked_child_waits_for_nothing_of_its_parents(one, tmp_path):
    with Gate(tmp_path) as gate:
        future = fetch_shard(gate.hold(one.rank()))
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                one.exit()  # as when `sys.exit()` unwinds the mesh's `with`
                with pytest.raises(MeshClosed, match="forked"):
                    future.result()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    assert future.result() == 0


def test_a_local_mesh_listens_on_loopback_alone(mesh):
    # Only a hosted group uses gloo within a host.
    barrier = remote(lambda group: group.barrier().wait())
    barrier.call_on_all_and_fetch(mesh.process_group("dp")).result()
    sockets = [s for pid in pids_of(mesh) for s in psutil.Process(pid).net_connections()]
    assert sockets and {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.slow
def test_one_ctrl_c_ends_a_task_whether_or_not_it_awaits(tmp_path):
    result = run_script(
        tmp_path,
        """
        import asyncio, os, signal, threading, torch, amonarch
        from amonarch.controller import interrupts

        async def loops(x):
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                x.add_(1).item()

        async def blocks(x):
            with amonarch.Stream("stuck").activate(), x.mesh.activate():
                never = amonarch.remote(lambda: threading.Event().wait())()
            os.kill(os.getpid(), signal.SIGINT)
            never.result()

        async def awaits(x):
            interrupts._GRACE = 100  # however busy the machine is
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()

        async def main(scene):
            async with amonarch.local_mesh(n=1, device="cpu") as mesh:
                x = amonarch.distribute(torch.ones(2), mesh).sum()
                try:
                    await scene(x)
                except BaseException as error:
                    await amonarch.save(x, scene.__name__)
                    print(type(error).__name__)
                    raise

        for scene in (loops, blocks, awaits):
            try:
                asyncio.run(main(scene))
            except KeyboardInterrupt:
                print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        """,
        cwd=tmp_path,
    )
    assert result.stdout.split() == ["KeyboardInterrupt", "True"] * 2 + ["CancelledError", "True"]
    assert len(list(tmp_path.glob("*/manifest.json"))) == 3 and not result.stderr
