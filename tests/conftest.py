"""Tests share one mesh of four CPU workers, since each start imports torch again."""

import contextlib
import functools
import gc
import signal
import sys

import pytest
import rig
import torch
from support import cuda_mesh

import amonarch
from amonarch.testing import finish_work

collect_ignore = [] if rig.ACTIVE else ["cuda"]  # `make test-cuda` runs those


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="put the shared mesh on GPUs")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_mesh(pytestconfig):
    on_cpu = functools.partial(amonarch.local_mesh, device="cpu")
    with (cuda_mesh if pytestconfig.getoption("cuda") else on_cpu)(dp=2, tp=2) as mesh:
        yield mesh


@pytest.fixture(autouse=True)
def no_detected_faults():
    """On the null CUDA runtime, a detector that fires is an error of the test."""
    if not rig.ACTIVE:
        yield
        return
    with rig.detectors.watching_results():
        yield
    faults = rig.detectors.take()
    assert not faults, "\n".join(f"{fault.detector}: {fault.what}" for fault in faults[:20])


@pytest.fixture(autouse=True)
def no_unseen_failures(request, no_detected_faults):
    """A failure on the shared mesh that nothing awaited is an error of the test that caused it."""
    mesh = request.getfixturevalue("shared_mesh") if "shared_mesh" in request.fixturenames else None
    yield
    if mesh is None:
        return
    try:
        finish_work(mesh, timeout=60)
    except amonarch.AmonarchError as unseen:
        with contextlib.suppress(amonarch.AmonarchError):  # so that the next test starts clean
            finish_work(mesh, timeout=60)
        if not request.node.get_closest_marker("leaves_failures"):
            unseen.add_note("Await it; or if it is left on purpose, mark the test leaves_failures.")
            raise


@pytest.fixture
def mesh(shared_mesh, pytestconfig):
    """dp=2, tp=2."""
    if pytestconfig.getoption("cuda"):  # where an index out of range costs the worker its life
        for _ in range(2):
            shared_mesh.status().exception()
            shared_mesh.restart().result()
        shared_mesh.pose_as_hosts()
    torch.manual_seed(0)
    return shared_mesh


@pytest.fixture
def pair(mesh):
    """dp=2."""
    return mesh.slice(tp=0)


@pytest.fixture
def one(mesh):
    """A single rank."""
    return mesh.slice(dp=0, tp=0)


@pytest.fixture
def live_tensors(mesh):
    """A function that gives each rank's number of tensors, less those it had at first."""

    def count():
        for _ in range(3):  # freeing a tensor can expose another cycle
            gc.collect()
        while any(rank.running for rank in mesh.status().result()):
            pass
        return [rank.tensors for rank in mesh.status().result()]

    # Pytest keeps the last failed test's frames, and so its tensors, until the next test's call.
    for name in ("last_exc", "last_value", "last_traceback"):
        if hasattr(sys, name):
            setattr(sys, name, None)
    before = count()
    return lambda: [now - then for now, then in zip(count(), before, strict=True)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
