"""Faults between hosts. A cut is silent, and takes gloo's connections with it.

The run ends by printing how long each fault took to show.
"""

import os
import re
import signal
import subprocess
import time

import psutil
import pytest
import torch
from fault_scenes import SCENES, later, survivors_of, victim_of
from hosts import HERE
from supervisors import KEY, assert_works, family
from support import Gate, assert_same, call_on_all, eventually, is_gone, pids_of

from amonarch import WorkerLost, distribute, fetch_all, fetch_shard, listen_mesh, remote
from amonarch.protocol.relaying import FEWEST_RELAYED

LOST_AFTER = 4
PATIENCE = 4 * LOST_AFTER


def listening(host=HERE, port=0, key=KEY, **dims):
    options = {"device": "cpu", "threads": 1, "interface": "eth1", "start_timeout": 60}
    return listen_mesh(f"{host}:{port}", key=key, lost_after=LOST_AFTER, **options, **dims)


@pytest.fixture
def spread(new_host, processes):
    """Three ranks, the last on a host of its own, and a function that brings another for it."""
    opening, first, last = listening(n=3), new_host(), new_host()

    def join(rank, host):
        return processes.worker(opening.address, rank, first=host.enter)

    supervisors = [join(0, first), join(1, first), join(2, last)]
    with opening as mesh:
        yield mesh, last, supervisors[2], lambda: join(2, new_host())


def start_sleepers(mesh):
    call_on_all(mesh, lambda: subprocess.Popen(["sleep", "600"]).pid)


@pytest.mark.parametrize("scene", SCENES)
def test_a_cut_link(spread, tmp_path, stopwatch, scene):
    mesh, host, supervisor, bring_another = spread
    survivors, local = survivors_of(mesh), torch.arange(5.0)
    kept = distribute(local, survivors)
    start_sleepers(victim_of(mesh))
    futures = SCENES[scene](mesh, tmp_path)
    stranded = family(supervisor.pid)
    assert len(stranded) == 3 and not any(future.done() for future in futures)

    host.cut()
    futures += later(mesh)
    stopwatch(
        PATIENCE,
        raised=lambda: all(future.done() for future in futures),
        stranded_exited=lambda: all(map(is_gone, stranded)),
        survivors_free=lambda: futures[-1].done() and not running(survivors),
    )
    for future in futures:
        with pytest.raises(WorkerLost, match=f"rank 2 .*was silent.*{host.name}") as lost:
            future.result()
        assert lost.value.rank == 2
    assert supervisor.wait() == 1 and "lost its controller" in supervisor.output
    assert not mesh.debugger.sessions
    assert_same(fetch_all(kept.reduce("n")).result(30), [2 * local] * 2)

    restarted = mesh.restart()
    assert not restarted.done()
    bring_another()
    restarted.result(30)
    everywhere = kept.slice_mesh(n=1).to_mesh(mesh)
    assert_same(fetch_all(everywhere.reduce("n")).result(30), [3 * local] * 3)


def running(mesh):
    return any(rank.running for rank in mesh.status().result())


def test_a_worker_that_comes_back_too_late_is_not_heard(spread, tmp_path, capsys):
    mesh, host, supervisor, bring_another = spread
    gate, spoke, old = Gate(tmp_path), tmp_path / "spoke", pids_of(mesh)[2]

    def answer_late():
        gate.wait()
        print("from the old worker", flush=True)
        spoke.touch()
        return "late"

    with victim_of(mesh).activate():
        late = remote(answer_late).call_on_shard_and_fetch()
    eventually(gate.reached)
    os.kill(supervisor.pid, signal.SIGSTOP)  # or it would end the worker in time
    host.cut()
    gate.open()
    eventually(spoke.exists)
    assert isinstance(late.exception(PATIENCE), WorkerLost)
    bring_another()
    mesh.restart().result(30)
    pids = pids_of(mesh)
    assert not is_gone(old)

    host.mend()
    eventually(lambda: is_gone(old), 60)  # its next try to deliver has been answered
    os.kill(supervisor.pid, signal.SIGCONT)
    assert supervisor.wait() == 1
    assert_works(mesh)
    assert pids_of(mesh) == pids and "from the old worker" not in str(capsys.readouterr())


def test_a_short_cut_loses_nothing(spread):
    mesh, host, _, _ = spread
    assert_works(mesh)
    host.cut()
    total = fetch_all(mesh.rank("n").reduce("n"))
    with pytest.raises(TimeoutError):
        total.result(0.3)
    host.mend()
    assert total.result(30) == [3] * 3


@pytest.mark.parametrize("fault", ["killed", "cut"])
def test_remote_workers_do_not_outlive_their_controller(
    new_host, processes, tmp_path, stopwatch, fault
):
    home, hosts, size = new_host(), [new_host(), new_host()], 2 * len(SCENES)

    def control():
        home.enter()
        with listening(home.addresses[0], 29600, KEY, scene=len(SCENES), n=2) as mesh:
            start_sleepers(mesh)
            futures = []
            for number, name in enumerate(sorted(SCENES, key="transfer".__eq__)):
                (directory := tmp_path / name).mkdir()
                futures += SCENES[name](mesh.slice(scene=number), directory)
            print("in every scene", flush=True)
            time.sleep(600)

    before = {*os.listdir("/dev/shm"), *os.listdir(os.environ["TMPDIR"])}
    controller, address = processes.call(control), f"{home.addresses[0]}:29600"
    supervisors = [processes.worker(address, r, first=hosts[r % 2].enter) for r in range(size)]
    eventually(lambda: "in every scene" in controller.output or is_gone(controller.pid), 100)
    others = family(*(supervisor.pid for supervisor in supervisors))
    assert len(others) == 3 * size, controller.output

    controller.kill() if fault == "killed" else home.cut()
    stopwatch(PATIENCE, exited=lambda: all(map(is_gone, others)))
    for supervisor in supervisors:
        assert supervisor.wait() == 1 and "lost its controller" in supervisor.output
    for host in hosts:
        assert not subprocess.check_output(host.command("ss", "--no-header", "--listening", "-tx"))
    left = {*os.listdir("/dev/shm"), *os.listdir(os.environ["TMPDIR"])} - before
    assert not [name for name in left if not name.startswith(("pymp-", "torchinductor"))]


def test_a_stopped_controller_keeps_its_workers(new_host, processes, tmp_path):
    gate = Gate(tmp_path)

    def control():
        with listening(HERE, 29600, KEY, n=1) as mesh:
            gate.wait()
            assert_works(mesh)

    controller = processes.call(control)
    supervisor = processes.worker(f"{HERE}:29600", 0, first=new_host().enter)
    eventually(gate.reached)
    psutil.Process(controller.pid).suspend()
    time.sleep(1.5 * LOST_AFTER)
    psutil.Process(controller.pid).resume()
    gate.open()
    assert (controller.wait(), supervisor.wait()) == (0, 0), controller.output


def test_a_large_transfer_over_a_slow_link_is_not_a_death(new_host, processes):
    opening, host = listening(n=1), new_host()
    processes.worker(opening.address, 0, first=host.enter)
    local = torch.arange(1 << 17, dtype=torch.int32)
    with opening as mesh:
        pids = pids_of(mesh)
        host.slow_down("700kbit")
        started = time.monotonic()
        back = fetch_shard(distribute(local, mesh) + 1).result()
        assert time.monotonic() - started > 2 * LOST_AFTER  # or the link was not slow
        assert_same(back, local + 1)
        assert pids_of(mesh) == pids


@pytest.mark.parametrize("what", ["host", "relay", "link"])
def test_a_cut_of_any_connection_of_a_relaying_host(new_host, processes, stopwatch, what):
    opening, host, many = listening(n=FEWEST_RELAYED), new_host(), f"--workers={FEWEST_RELAYED}"
    supervisor = processes.worker(opening.address, 0, many, first=host.enter)
    with opening as mesh:
        assert_works(mesh)
        pids = pids_of(mesh)
        if what == "host":
            host.cut()
        else:
            pid = supervisor.pid if what == "relay" else pids[-1]
            listed = subprocess.check_output(host.command("ss", "-tnp", "dst", HERE), text=True)
            found = re.findall(rf":(\d+) +{HERE}:.*pid={pid},fd=(\d+)", listed)
            port, _ = max(found, key=lambda each: int(each[1]))  # a relay's is the later one
            rule = f"ip rule add ipproto tcp sport {port} blackhole"
            subprocess.run(host.command(*rule.split()), check=True)
        total = fetch_all(distribute(torch.ones(1 << 16), mesh).sum())
        stopwatch(PATIENCE, raised=total.done)
        with pytest.raises(WorkerLost, match="was silent"):
            total.result()
        if what != "link":
            eventually(lambda: all(map(is_gone, pids)), PATIENCE)
            assert supervisor.wait() == 1
            processes.worker(opening.address, 0, many, first=new_host().enter)
        mesh.restart().result(60)
        assert_works(mesh)
        assert (pids_of(mesh)[:-1] == pids[:-1]) == (what == "link")
