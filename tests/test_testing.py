"""`amonarch.testing`, in a user's project with a pytest of its own."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, is_gone

from amonarch.testing import mesh_fixture

CONFTEST = """
from amonarch.testing import mesh_fixture

mesh = mesh_fixture(dp=2, device="cpu", finish_timeout=5)
"""

TESTS = """
import os, signal, time
import amonarch, pytest

pids = []


def check(mesh):
    assert amonarch.inspect((mesh.rank("dp") + 1).reduce("dp")) == 3
    pids.append([rank.pid for rank in mesh.status().result()])
    print("workers", *pids[-1])


def test_first(mesh):
    check(mesh)
    with mesh.activate(), pytest.raises(ZeroDivisionError):
        amonarch.remote(lambda: 1 / 0)().result()
    mesh.debugger.mode = "ignore"


@pytest.mark.asyncio
async def test_shares_the_workers_and_loses_one(mesh):
    check(mesh)
    assert pids[1] == pids[0] and mesh.debugger.mode == "auto"
    os.kill(pids[1][1], signal.SIGKILL)
    with pytest.raises(amonarch.WorkerLost):
        await mesh.rank("dp")


def test_leaves_a_failure_unseen(mesh):
    check(mesh)
    with mesh.activate(), amonarch.Stream("side").activate():
        amonarch.remote(lambda: time.sleep(0.2) or {}["unseen"])()


def test_leaves_work_running(mesh):
    check(mesh)
    with mesh.activate():
        amonarch.remote(lambda: time.sleep(600))()


def test_closes_the_mesh(mesh):
    check(mesh)
    mesh.exit()


def test_last(mesh):
    check(mesh)
"""


@pytest.mark.slow
def test_workers_are_shared_and_no_test_harms_the_next(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_mine.py").write_text(TESTS)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-s", "-p", "pytest_asyncio.plugin"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=110,
    ).stdout
    assert "6 passed, 2 errors" in output, output
    _, unseen, running = output.split("ERROR at teardown of ")
    assert unseen.startswith("test_leaves_a_failure_unseen") and "KeyError: 'unseen'" in unseen
    assert running.startswith("test_leaves_work_running") and "time.sleep(600)" in running
    pids = [int(pid) for pair in re.findall(r"workers (\d+) (\d+)", output) for pid in pair]
    assert len(pids) == 12 and all(map(is_gone, pids))


def test_a_bad_timeout_is_refused_at_once():
    with pytest.raises(ValueError, match="finish_timeout"):
        mesh_fixture(dp=2, finish_timeout=0)
