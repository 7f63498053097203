"""How long the futures that depend on a worker take to fail, in each of the tests' situations."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import amonarch

sys.path.append(str(Path(__file__).parents[1] / "helpers"))
from fault_scenes import SCENES, later, survivors_of
from support import pids_of

LOST_AFTER = 5


def _seconds(mesh, scene, how):
    """Until the last future has raised, and the survivors have left what they waited in."""
    pid = pids_of(mesh)[-1]
    with tempfile.TemporaryDirectory() as directory:
        futures = scene(mesh, Path(directory))
        began = time.perf_counter()
        os.kill(pid, how)
        for future in [*futures, *later(mesh)]:
            assert isinstance(future.exception(60), amonarch.WorkerLost)
        amonarch.ready(survivors_of(mesh).rank("n").reduce("n")).result(60)
        seconds = time.perf_counter() - began
        mesh.restart().result()
    return seconds


def slowest():
    figures = {"second": 1, "lost_after": LOST_AFTER}
    with amonarch.local_mesh(n=4, device="cpu", lost_after=LOST_AFTER) as mesh:
        for how in (signal.SIGKILL, signal.SIGSTOP):
            figures[how.name] = max(_seconds(mesh, scene, how) for scene in SCENES.values())
    return figures
