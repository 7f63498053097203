"""Lets `multiprocessing` carry a script's classes and functions, as a `DataLoader` needs.

They reach a producer by value, so they are in no module there. Plain pickle can then neither send
them to a process that `spawn` or `forkserver` starts, nor bring their instances back from any.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
from collections import ChainMap
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

import cloudpickle

from amonarch.shipping.custom_ops import teach_cloudpickle
from amonarch.torch_compat.patches import Patch


class _ProcessPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], protocol: int | None) -> None:
        # The reducers that share tensors' memory and pass descriptors.
        sharing: Any = reduction.ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(sharing, cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol)

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, BaseProcess):
            return _new_process, (type(obj),), obj.__getstate__()
        return super().reducer_override(obj)


def _dump(obj: object, file: IO[bytes], protocol: int | None = None) -> None:
    _ProcessPickler(file, protocol).dump(obj)


def _dumps(obj: object, protocol: int | None = None) -> memoryview:
    _dump(obj, file := io.BytesIO(), protocol)
    return file.getbuffer()


def _new_process(kind: type[BaseProcess]) -> BaseProcess:
    """Runs in the new process, which has yet to learn how to answer."""
    _replace_pickler()
    return kind.__new__(kind)


@Patch.SPAWNING.once
def _replace_pickler() -> None:
    teach_cloudpickle()
    Patch.SPAWNING.set(reduction, "dump", _dump)
    Patch.SPAWNING.set(reduction.ForkingPickler, "dumps", staticmethod(_dumps))


def install() -> None:
    """For a producer's process, which is ours alone."""
    _replace_pickler()
    process: Any = multiprocessing.current_process()
    process._config["semprefix"] = f"/amonarch-{os.getpid()}"


def remove_semaphores(producer: int) -> None:
    """Those of a killed producer. The tracker that would have done it was killed with it."""
    for path in Path("/dev/shm").glob(f"sem.amonarch-{producer}-*"):
        with contextlib.suppress(OSError):
            path.unlink()
