"""Workers and controllers that die or stop, and what is left."""

import ctypes
import os
import signal
import subprocess
import tempfile

import chaos
import psutil
import pytest
import torch
from fault_scenes import SCENES, later, survivors_of, victim_of
from support import ROOT, assert_same, call_on_all, eventually, is_gone, pids_of, start_script

import amonarch
from amonarch import WorkerLost, distribute, fetch_all, inspect, remote
from amonarch.controller.liveness import Pulse
from amonarch.protocol.supervision import Vitals

LOST_AFTER = 1


@pytest.fixture(scope="module")
def mortals():
    with amonarch.local_mesh(n=4, device="cpu", lost_after=LOST_AFTER) as mesh:
        yield mesh


@pytest.fixture
def four(mortals):
    mortals.restart().result()
    return mortals


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(("how", "words"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "stop")])
def test_a_fault_fails_what_depends_on_it_and_a_restart_mends_it(four, tmp_path, scene, how, words):
    survivors, local = survivors_of(four), torch.arange(5.0)
    kept, pid = distribute(local, survivors), pids_of(four)[3]
    futures = SCENES[scene](four, tmp_path)
    assert not any(future.done() for future in futures)
    os.kill(pid, how)
    for future in [*futures, *later(four)]:
        with pytest.raises(WorkerLost, match=f"rank 3 .*{words}.*pid {pid}") as lost:
            future.result(30)
        assert lost.value.rank == 3
    assert not four.debugger.sessions
    assert_same(fetch_all(kept.reduce("n")).result(30), [3 * local] * 3)
    eventually(lambda: is_gone(pid) and not any(r.running for r in survivors.status().result()))

    four.restart().result()
    assert_same(fetch_all(kept.slice_mesh(n=1).to_mesh(four).reduce("n")).result(), [4 * local] * 4)


def test_a_rank_that_exits_just_before_a_reduce_is_named_by_every_future(four):
    def die(t):
        if os.environ["RANK"] == "2":
            print("last words", flush=True)
            os._exit(7)
        return t + 0

    x = four.rank("n")
    total = remote(die, propagate=torch.clone)(x).reduce("n")
    futures = [amonarch.ready(t) for t in (total, *(total.slice_mesh(n=n) for n in range(4)), x)]
    for future in (*futures, four.status()):
        with pytest.raises(WorkerLost, match=r"(?s)rank 2 .*code 7.*host.*last words.*restart"):
            future.result()


def test_a_busy_worker_or_controller_is_not_lost(four):
    def hold_pythons_lock():
        ctypes.PyDLL(None).sleep(2 * LOST_AFTER)

    pids = pids_of(four)
    call_on_all(four, hold_pythons_lock)
    pending = fetch_all(distribute(torch.ones(1 << 24), four).sum())
    hold_pythons_lock()
    assert pending.result() == [1 << 24] * 4 and pids_of(four) == pids


def test_a_worker_is_lost_if_its_messages_do_not_arrive_but_not_if_it_sends_none():
    def verdicts(vitals):
        pulse = Pulse(lost_after=2)
        return [pulse.check(5, vitals) for _ in range(9)]

    assert not any(verdicts(Vitals(0, 0, frames_sent=5, stopped=False, output="")))
    for vitals in (Vitals(0, 0, 9, False, ""), Vitals(0, 0, 5, True, ""), None):
        assert not any(verdicts(vitals)[:6]) and "silent" in verdicts(vitals)[-1]


def test_no_descendant_of_a_killed_worker_survives(four):
    def load(pipe):
        yield from torch.utils.data.DataLoader(range(10**6), num_workers=2)

    def start_sleeper():
        return subprocess.Popen(["sleep", "600"], process_group=0).pid

    victim = victim_of(four)
    with victim.activate():
        pipe = amonarch.create_pipe(load, max_messages=2)
    assert pipe.recv().result().item() == 0
    call_on_all(victim, start_sleeper)
    worker = psutil.Process(pids_of(victim)[0])
    descendants = [child.pid for child in worker.children(recursive=True)]
    assert len(descendants) >= 4  # Python 3.14 adds a fork server and its tracker
    worker.kill()
    eventually(lambda: all(map(is_gone, descendants)))
    assert isinstance(victim.status().exception(), WorkerLost)

    four.restart().result()
    for use in (pipe.recv, lambda: pipe.send(1)):
        with pytest.raises(WorkerLost, match="make pipes and OpaqueRefs anew"):
            use()
    pipe.close()
    assert inspect(four.rank("n").reduce("n")) == 6


def test_a_killed_supervisor_takes_its_workers_and_is_replaced_too(four):
    sleepers = call_on_all(four, lambda: subprocess.Popen(["sleep", "600"]).pid)
    pids = pids_of(four)
    psutil.Process(pids[0]).parent().kill()
    for n in range(4):
        with pytest.raises(WorkerLost):
            eventually(lambda n=n: not four.slice(n=n).status().result())
    eventually(lambda: all(map(is_gone, [*pids, *sleepers])))
    four.restart().result()
    assert inspect(four.rank("n").reduce("n")) == 6


EVERY_SCENE = """
    import json, pathlib, subprocess, sys, amonarch
    sys.path.insert(0, {tests!r})
    from fault_scenes import SCENES
    from support import call_on_all

    with amonarch.local_mesh(scene=len(SCENES), n=2, device="cpu") as mesh:
        call_on_all(mesh, lambda: subprocess.Popen(["sleep", "600"]).pid)
        futures = []
        for number, name in enumerate(sorted(SCENES, key="transfer".__eq__)):
            (directory := pathlib.Path(name)).mkdir()
            futures += SCENES[name](mesh.slice(scene=number), directory.resolve())
        print("ready")
        futures[0].result()
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
@pytest.mark.slow
def test_nothing_outlives_its_controller(tmp_path, how):
    source = EVERY_SCENE.format(tests=str(ROOT / "tests/helpers"))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        options = {
            "env": {"TMPDIR": scratch, "AMONARCH_RUNTIME_DIR": f"{scratch}/run"},
            "start_new_session": True,
            "cwd": tmp_path,
        }
        with start_script(tmp_path, source, **options) as controller:
            try:
                assert controller.stdout.readline() == "ready\n", controller.stderr.read()
                family = psutil.Process(controller.pid).children(recursive=True)
                mapped = {part.path for process in family for part in process.memory_maps()}
                assert len(family) == 1 + 2 * 12 and os.listdir(scratch)
                os.killpg(controller.pid, how)
                _, stderr = controller.communicate(timeout=30)
            finally:
                controller.kill()
        eventually(lambda: all(is_gone(process.pid) for process in family))
        assert not [name for name in os.listdir(scratch) if name.startswith("amonarch")]
        assert os.listdir(f"{scratch}/run") == []
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]
    assert stderr.count("Traceback") == (how == signal.SIGINT)


@pytest.mark.slow
def test_a_little_chaos():
    faults = ["kill", "kill while recovering", "stop", "kill while recovering", "kill"]
    times, steps = chaos.run(faults, seed=0)
    assert sum(map(len, times.values())) == len(faults) < steps
