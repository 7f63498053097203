"""`amonarch doctor`: what is installed, and whether workers can start and reach each other."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import math
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata

import psutil
import torch

from amonarch.launch.local import local_mesh
from amonarch.movement.fetch import fetch_all
from amonarch.protocol.versions import VERSION

_LIBRARIES = ("numpy", "pynng", "anyio", "cloudpickle", "cryptography")
_GRACE = 30.0
_LONGEST_TIMEOUT = 86_400.0
_START_REMEDY = (
    "Workers run this Python with this environment, and use sockets in {temporary}. Mend what "
    "their output above names, or set TMPDIR to a local folder. On a slow disk, raise --timeout."
)
_COLLECTIVE_REMEDY = {
    "cpu": "Ranks reach each other by TCP on 127.0.0.1. Check that the loopback interface is up "
    "(`ip link set lo up`), and that no firewall covers it. On a busy machine, raise --timeout.",
    "cuda": "Run again with NCCL_DEBUG=INFO, and check the driver with `nvidia-smi`. In a "
    "container, NCCL needs room in /dev/shm. Until then, meshes work with device='cpu'.",
}


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "report versions and devices, and try a collective on two workers"
    parser = commands.add_parser("doctor", help=summary, description=summary.capitalize() + ".")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="for workers to start, and again for their collective (default: %(default)g)",
    )
    parser.set_defaults(run=_run)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"give a positive number of seconds, not {text!r}")
    return min(seconds, _LONGEST_TIMEOUT)


def _run(options: argparse.Namespace) -> int:
    # A wedged driver can hang a call that holds Python's lock. This timer needs no lock: it
    # prints where each thread is, and exits with 1. Workers end with their controller.
    last_resort = functools.partial(
        faulthandler.dump_traceback_later, 2 * options.timeout + _GRACE, exit=True, file=2
    )
    try:
        last_resort()
        for name, value in (*_versions(), *_machine()):
            _show(name, value)
        for name, value in _gpus():
            _show(name, value)
        trials = {"cpu": 2, "cuda": min(2, torch.cuda.device_count())}
        passed = []
        for device, ranks in trials.items():
            if ranks:
                last_resort()
                passed.append(_try_collective(device, ranks, options.timeout))
        return 0 if all(passed) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        faulthandler.cancel_dump_traceback_later()


def _show(name: str, value: str) -> None:
    print(f"{name:<16} {value}".replace("\n", "\n" + " " * 17), flush=True)


def _versions() -> Iterator[tuple[str, str]]:
    yield "amonarch", f"{VERSION} in {os.path.dirname(os.path.dirname(__file__))}"
    yield "Python", f"{platform.python_version()} at {sys.executable}"
    yield "torch", torch.__version__
    yield "libraries", ", ".join(f"{name} {_version_of(name)}" for name in _LIBRARIES)


def _version_of(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown"


def _machine() -> Iterator[tuple[str, str]]:
    yield "system", platform.platform()
    yield "cpu", f"{len(os.sched_getaffinity(0))} cores, {_gib(psutil.virtual_memory().total)}"


def _gpus() -> Iterator[tuple[str, str]]:
    count = torch.cuda.device_count()
    if not count:
        yield "gpu", f"none ({_why_no_gpu()})"
    for index in range(count):
        try:
            gpu = torch.cuda.get_device_properties(index)
        except (RuntimeError, AssertionError) as error:
            yield f"gpu {index}", f"unusable: {error}"
        else:
            yield f"gpu {index}", f"{gpu.name}, {_gib(gpu.total_memory)}, CUDA {torch.version.cuda}"


def _why_no_gpu() -> str:
    if not torch.backends.cuda.is_built():
        return "this torch is built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}"
    if shutil.which("nvidia-smi") is None:
        return "no NVIDIA driver was found"
    return f"torch sees none; check that `nvidia-smi` lists one, with CUDA {torch.version.cuda}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.0f} GiB"


def _try_collective(device: str, ranks: int, timeout: float) -> bool:
    name, began = f"{device} collective", time.monotonic()
    remedy = _START_REMEDY.format(temporary=tempfile.gettempdir())
    try:
        with local_mesh(dp=ranks, device=device, start_timeout=timeout) as mesh:
            remedy = _COLLECTIVE_REMEDY[device]
            total = (mesh.rank("dp").to(device) + 1.0).reduce("dp")  # type: ignore[attr-defined]
            sums = [value.item() for value in fetch_all(total).result(timeout)]
            if sums != [ranks * (ranks + 1) / 2] * ranks:
                raise RuntimeError(f"the sum of 1 to {ranks} came back as {sums}")
    except Exception as error:
        _show(name, f"FAILED: {type(error).__name__}: {error}")
        _show("remedy", remedy)
        return False
    who = "2 workers" if ranks == 2 else "1 worker"
    _show(name, f"ok: {who} started and summed a tensor in {time.monotonic() - began:.1f} s")
    return True
