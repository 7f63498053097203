"""Imports torch once, forks a local mesh's workers, and ends them when the controller goes.

It reports their ids and exits as JSON lines on stdout. It must never open a socket of nng's or
touch CUDA: neither survives a fork.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import select
import shutil
import signal
import sys
import traceback
from typing import Any, NoReturn

import numpy

from amonarch.worker.process import Process, Settings

_PR_SET_PDEATHSIG = 1
_PARENT_CHECK = 0.25


class Supervisor:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._ranks: dict[int, int] = {}

    def run(self) -> NoReturn:
        child_exited, signal_fd = os.pipe()
        os.set_blocking(signal_fd, False)
        signal.set_wakeup_fd(signal_fd)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        gc.freeze()  # or each worker's collector would copy the pages that they share
        try:
            for rank in range(self._config["size"]):
                self._start(rank)
            # A child of the controller may hold stdin open, so the parent is watched as well.
            while os.getppid() == self._config["controller"]:
                ready, _, _ = select.select([0, child_exited], [], [], _PARENT_CHECK)
                if 0 in ready:
                    break
                if ready:
                    os.read(child_exited, 4096)
                self._reap()
        except Exception:
            traceback.print_exc()
        finally:
            for pid in self._ranks:
                _kill(pid)
            for pid in self._ranks:
                os.waitpid(pid, 0)
            shutil.rmtree(self._config["directory"], ignore_errors=True)
            os._exit(0)

    def _start(self, rank: int) -> None:
        supervisor = os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_worker(rank, supervisor)
        os.setpgid(pid, pid)
        self._ranks[pid] = rank
        _report(rank=rank, pid=pid)

    def _reap(self) -> None:
        while self._ranks:
            # Left unreaped at first, so that its id is not reused before its group is killed.
            exited = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if exited is None:
                return
            _kill(exited.si_pid)
            _, status = os.waitpid(exited.si_pid, 0)
            _report(rank=self._ranks.pop(exited.si_pid), code=os.waitstatus_to_exitcode(status))

    def _become_worker(self, rank: int, supervisor: int) -> NoReturn:
        config = self._config
        try:
            os.setpgid(0, 0)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(1)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            prefix = os.path.join(config["directory"], str(rank))
            _redirect(0, os.devnull, os.O_RDONLY)
            _redirect(1, f"{prefix}.stdout", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            _redirect(2, f"{prefix}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            sys.stdout.reconfigure(line_buffering=True, encoding="utf-8")  # type: ignore[union-attr]
            numpy.random.seed()
            names = ("size", "directory", "device", "threads", "heartbeat", "memory", "stall_after")
            shared = {name: config[name] for name in names}
            Process(Settings(rank, address=config["addresses"][rank], **shared)).run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _redirect(descriptor: int, path: str, flags: int) -> None:
    opened = os.open(path, flags, 0o600)
    os.dup2(opened, descriptor)
    os.close(opened)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _report(**event: int) -> None:
    os.write(1, b"\n" + json.dumps(event).encode() + b"\n")
