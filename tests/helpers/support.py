"""Helpers that tests share."""

import contextlib
import functools
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch.utils._pytree import tree_map_only

import amonarch
from amonarch.launch.supervision import Supervised

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def cuda_mesh(**options):
    """With too few GPUs, ranks share the first, and NCCL is told that each is on its own host."""
    order_start = Supervised.order_start

    def on_first_gpu(launcher, *args, **placement):
        order_start(launcher, *args, **placement | {"gpu": 0})

    def pose_as_host():
        os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"

    def opening():
        return amonarch.local_mesh(device="cuda", **options)

    with contextlib.ExitStack() as stack:
        try:
            mesh = stack.enter_context(opening())
        except ValueError:
            stack.enter_context(mock.patch.object(Supervised, "order_start", on_first_gpu))
            with mock.patch.object(torch.cuda, "device_count", lambda: 64):
                sharing = opening()
            mesh = stack.enter_context(sharing)
        mesh.pose_as_hosts = functools.partial(call_on_all, mesh, pose_as_host)
        mesh.pose_as_hosts()
        yield mesh


def call_on_all(mesh, function, *args):
    with mesh.activate():
        return amonarch.remote(function).call_on_all_and_fetch(*args).result()


def pids_of(mesh):
    return [rank.pid for rank in mesh.status().result()]


def per_rank(mesh, values):
    """A tensor that is `values[i]` on the mesh's `i`th rank."""
    stacked = torch.stack(list(values)).unflatten(0, [*mesh.sizes.values()] or [1])
    split = {name: dim for dim, name in enumerate(mesh.names)}
    return amonarch.distribute(stacked, mesh, split).view(values[0].shape)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def on_device_of(mesh, function, *args):
    """What plain torch gives on such a device, fetched. A GPU rounds otherwise than the CPU."""
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(mesh.device), args)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*moved))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Gate:
    """Holds a stream until the test opens it. No test need guess how long things take."""

    def __init__(self, directory, name="gate"):
        self.path = str(directory / name)

    def wait(self):
        Path(f"{self.path}.reached").touch()
        while not os.path.exists(self.path):
            time.sleep(0.005)

    def hold(self, tensor):
        """A copy of `tensor` that is computed once the gate opens."""
        return amonarch.remote(self._after, propagate=torch.clone)(tensor)

    def _after(self, tensor):
        self.wait()
        return tensor.clone()

    def reached(self):
        return os.path.exists(f"{self.path}.reached")

    def open(self):
        Path(self.path).touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


def fail_on(rank, tensor, error=None):
    """A copy of `tensor` that fails on the worker with this global rank."""

    def copy_or_raise(tensor):
        if int(os.environ["RANK"]) == rank:
            raise error or ValueError(f"planned failure on {rank}")
        return tensor.clone()

    return amonarch.remote(copy_or_raise, propagate=torch.clone)(tensor)


def counted(fn, **options):
    """`fn` compiled, and a list that gains an item whenever its body runs."""

    def body(*args, **kwargs):
        runs.append(None)
        return fn(*args, **kwargs)

    runs = []
    return amonarch.compile(body, **({"verify": False} | options)), runs


def start_script(directory, source, **options):
    script = directory / "script.py"
    script.write_text(textwrap.dedent(source))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [sys.executable, "-u", script], env=environment, text=True, **(pipes | options)
    )


def run_script(directory, source, **options):
    with start_script(directory, source, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=100)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
