"""`make test-cluster` runs these under `isolated`, where they can reach no real host."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import time
from pathlib import Path

import pytest
from hosts import Host, create_switches
from supervisors import KEY, Processes
from support import eventually
from training import losses_on

import amonarch


@pytest.fixture(scope="session", autouse=True)
def isolated():
    if not os.environ.get("AMONARCH_ISOLATED"):
        pytest.exit("these tests change the network; run them with `make test-cluster`", 2)
    create_switches()


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


_numbers = itertools.count()


@pytest.fixture
def new_host():
    """Each has an address that no earlier one had, so no stale neighbour entry names it."""
    with contextlib.ExitStack() as stack:

        def make():
            (host := Host(next(_numbers))).create()
            stack.callback(host.remove)
            return host

        yield make


@pytest.fixture
def start():
    """Runs a command with the key in its environment."""
    with contextlib.ExitStack() as stack:

        def run(command):
            process = subprocess.Popen(command, env=os.environ | {"AMONARCH_KEY": KEY})
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        yield run


@pytest.fixture(scope="session")
def local_losses():
    with amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh:
        losses = asyncio.run(losses_on(mesh))
    assert losses[-1] < losses[0]
    return losses


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")

    def is_idle():
        assert daemons.poll() is None, (folder / "log").read_text()
        asked = ["sinfo", "--noheader", "--format=%T"]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip() == "idle"

    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        script = Path(__file__).with_name("slurm")
        with subprocess.Popen([script, folder], stdout=log, stderr=log) as daemons:
            try:
                eventually((folder / "munge.socket").exists)
                eventually(is_idle)
                yield
            finally:
                daemons.terminate()


@pytest.fixture
def stopwatch(record_property):
    """Waits for all of the named conditions, and notes when each first held."""

    def watch(patience, **conditions):
        started = time.monotonic()

        def all_have_held():
            for name in [name for name, condition in conditions.items() if condition()]:
                del conditions[name]
                record_property(name, time.monotonic() - started)
            return not conditions

        try:
            eventually(all_have_held, patience)
        finally:
            assert not conditions, f"never held: {', '.join(conditions)}"

    return watch


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if times := [f"{name} {seconds:.2f} s" for name, seconds in report.user_properties]:
            terminalreporter.line(f"{report.head_line}: {', '.join(times)}")
