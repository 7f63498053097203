"""A worker process as its supervisor holds it. Whatever it starts ends with it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy

from amonarch.protocol.supervision import LAST_WORDS, Start, Vitals
from amonarch.worker.process import Process

_PR_SET_PDEATHSIG = 1


class Child:
    """Forks. `inherited` are the supervisor's descriptors, which the worker must not hold open.

    `variables` are added to its environment.
    """

    def __init__(
        self,
        start: Start,
        memory: int | None,
        relay: socket.socket | None,
        variables: Mapping[str, str],
        inherited: Sequence[int],
    ) -> None:
        self.start = start
        self._relay = relay
        self._variables = variables
        self._frames_sent = memoryview(mmap.mmap(-1, 8)).cast("Q")
        supervisor = os.getpid()
        opened: list[int] = []
        try:
            opened.append(_nameless_file())
            opened.append(_nameless_file())
            opened += os.pipe()
            self.pid = os.fork()
        except OSError:  # the supervisor goes on, and may be short of descriptors already
            for descriptor in opened:
                os.close(descriptor)
            raise
        *self._outputs, lifeline, self._lifeline = opened
        if self.pid == 0:
            self._become_worker(supervisor, lifeline, memory, [*inherited, self._lifeline])
        os.close(lifeline)

    @property
    def descriptors(self) -> list[int]:
        return [*self._outputs, self._lifeline]

    def vitals(self) -> Vitals:
        # Left waitable, so that it is seen for as long as it stays stopped.
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        change = os.waitid(os.P_PID, self.pid, flags)
        stopped = change is not None and change.si_code == os.CLD_STOPPED
        output = self.last_output() if stopped else ""
        return Vitals(self.start.rank, self.start.serial, self._frames_sent[0], stopped, output)

    def last_output(self) -> str:
        tails = (
            os.pread(file, LAST_WORDS, max(0, os.fstat(file).st_size - LAST_WORDS))
            for file in self._outputs
        )
        return b"".join(tails).decode(errors="replace")

    def has_exited(self) -> bool:
        # Left unreaped, so that its id is not reused before its session is killed.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        killed: set[int] = set()
        while found := _session(self.pid) - killed:
            killed |= found
            for pid in found:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)

    def bury(self) -> int:
        """Its exit code."""
        self.kill()
        for descriptor in self.descriptors:
            os.close(descriptor)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _become_worker(
        self, supervisor: int, lifeline: int, memory: int | None, inherited: Sequence[int]
    ) -> NoReturn:
        try:
            os.setsid()
            _die_with_supervisor(lifeline)
            if os.getppid() != supervisor:
                os._exit(1)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            nothing = os.open(os.devnull, os.O_RDONLY)
            for descriptor in inherited:  # not closed, since Python objects still name some
                os.dup2(nothing, descriptor, inheritable=False)
            for standard, descriptor in enumerate([nothing, *self._outputs]):
                os.dup2(descriptor, standard)
            sys.stdout.reconfigure(line_buffering=True, encoding="utf-8")  # type: ignore[union-attr]
            numpy.random.seed()
            os.environ.update(self._variables)
            Process(self.start, self._outputs, memory, self._frames_sent, self._relay).run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _nameless_file() -> int:
    """Nothing is left of it, however the processes end."""
    with tempfile.TemporaryFile(prefix="amonarch-") as file:
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
        return os.dup(file.fileno())


def _die_with_supervisor(lifeline: int) -> None:
    """The kernel sends the signal, since this process may be stopped or stuck by then."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # That spares its children. The pipe's closing signals the whole group.
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _session(leader: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                members.add(pid)
    return members
