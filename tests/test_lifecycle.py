"""Starting, closing and dying. These need workers of their own."""

import json
import os
import signal
import subprocess

import psutil
import pytest
import torch
from support import (
    Gate,
    assert_same,
    eventually,
    fail_on,
    is_gone,
    pids_of,
    run_script,
    start_script,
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


async def test_a_dead_worker_fails_what_depends_on_it_and_no_more(tmp_path):
    def die(t):
        if os.environ["RANK"] == "2":
            print("last words", flush=True)
            os._exit(7)
        return t + 0

    async with local_mesh(n=4, device="cpu", lost_after=1) as mesh:
        x, pids = await mesh.rank("n").reduce("n"), pids_of(mesh)
        total = remote(die, propagate=torch.clone)(x).reduce("n")
        for waiting in (total, total.slice_mesh(n=0), x, mesh.status()):
            with pytest.raises(WorkerLost, match=r"(?s)rank 2 .*code 7.*host.*last words") as lost:
                await waiting
            assert lost.value.rank == 2
        survivors = mesh.slice(n=slice(2))
        assert await fetch_shard(x.slice_mesh(n=slice(2)).to_mesh(survivors).reduce("n")) == 12

        # Holding the interpreter's lock for longer than `lost_after` is no death. Stopping is.
        with survivors.activate():
            await remote(lambda: __import__("ctypes").PyDLL(None).sleep(2), propagate="inspect")()
        os.kill(pids[3], signal.SIGSTOP)
        with pytest.raises(WorkerLost, match="silent"):
            await x.slice_mesh(n=3)
        held = fetch_shard(Gate(tmp_path).hold(survivors.rank("n")))
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(WorkerLost, match="SIGKILL"):
            await held
        Gate(tmp_path).open()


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


STUCK = """
    import json, os, subprocess, time, torch, amonarch

    def start_child():
        return subprocess.Popen(["sleep", "600"]).pid

    with amonarch.local_mesh(n=2, device="cpu") as mesh, mesh.activate():
        pids = [rank.pid for rank in mesh.status().result()]
        pids += amonarch.remote(start_child).call_on_all_and_fetch().result()
        slow = amonarch.remote(lambda t: time.sleep(600 * int(t)) or t + 0, propagate=torch.clone)
        total = slow(mesh.rank("n")).reduce("n")
        print(json.dumps(pids))
        total.item()
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_nothing_outlives_its_controller(tmp_path, how):
    scratch = subprocess.check_output(["mktemp", "-d"], text=True).strip()
    options = {"env": {"TMPDIR": scratch}, "start_new_session": True}
    with start_script(tmp_path, STUCK, **options) as controller:
        try:
            pids = json.loads(controller.stdout.readline())
            pids += [child.pid for child in psutil.Process(controller.pid).children()]
            assert any(name.startswith("amonarch-") for name in os.listdir(scratch))
            os.killpg(controller.pid, how)
            _, stderr = controller.communicate(timeout=30)
        finally:
            controller.kill()
    eventually(lambda: all(map(is_gone, pids)))
    assert not any(name.startswith("amonarch-") for name in os.listdir(scratch))
    assert stderr.count("Traceback") == (how == signal.SIGINT)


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


def test_a_local_mesh_listens_on_loopback_alone(mesh):
    amonarch.ready(mesh.rank("dp").reduce(())).result()
    sockets = [s for pid in pids_of(mesh) for s in psutil.Process(pid).net_connections()]
    assert sockets and {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
