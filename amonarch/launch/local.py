"""Workers on this machine."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping

import anyio
import torch

from amonarch.controller.shell import Shell
from amonarch.launch.opening import Opening
from amonarch.protocol.geometry import Layout
from amonarch.protocol.replies import how_it_ended
from amonarch.transport import SHARED_BYTES, map_shared

_BOOTSTRAP = (
    "import json, sys; config = json.loads(sys.stdin.readline()); sys.path[:] = config['path']; "
    "from amonarch.worker.supervisor import Supervisor; Supervisor(config).run()"
)
_LONGEST_SOCKET_DIRECTORY = 60  # a socket's whole path may have about 100 bytes
_LAST_WORDS_BYTES = 4000
_STOP_PATIENCE = 5.0


def local_mesh(
    sizes: Mapping[str, int] | None = None,
    /,
    *,
    device: str | torch.device | None = None,
    threads: int | None = None,
    stall_after: float = 60.0,
    lost_after: float = 30.0,
    **dims: int,
) -> Opening:
    """A mesh of worker processes on this machine, with the given dimensions.

    `threads` is each worker's number of torch threads; by default, its share of the cores.
    A command that runs for `stall_after` seconds is explained on the `amonarch` logger.
    A stopped worker counts as lost after `lost_after` seconds.
    """
    gpus = torch.cuda.device_count()
    kind = None if device is None else str(device)
    if kind not in (None, "cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}; rank i gets GPU i")
    dims = {**(sizes or {}), **dims} or {"gpu": gpus if gpus and kind != "cpu" else 2}
    layout = Layout.of(dims)
    size = len(layout.ranks)
    if kind == "cuda" and gpus < size:
        raise ValueError(
            f"{size} CUDA ranks need {size} GPUs and torch sees {gpus}; "
            "make the mesh smaller, or pass device='cpu'"
        )
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be a positive integer, not {threads!r}")
    for name, seconds in (("stall_after", stall_after), ("lost_after", lost_after)):
        if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
            raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
    kind = kind or ("cuda" if gpus >= size else "cpu")
    launcher = _LocalLauncher(
        size, kind, threads or max(1, _cores() // size), lost_after, stall_after
    )
    return Opening(Shell(layout, launcher, lost_after, stall_after), kind)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _LocalLauncher:
    """Sockets, stores and logs live in a directory that only this user can enter."""

    def __init__(
        self, size: int, device: str, threads: int, lost_after: float, stall_after: float
    ) -> None:
        self._config = {
            "size": size,
            "device": device,
            "threads": threads,
            "heartbeat": min(0.25, lost_after / 8),
            "stall_after": stall_after,
            "controller": os.getpid(),
            "path": [os.path.abspath(entry) for entry in sys.path],
        }
        self._size = size
        self._environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        self._directory = ""
        self._memory: int | None = None
        self._pids: dict[int, int] = {}

    def address(self, rank: int) -> str:
        if not self._directory:
            roomy = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_DIRECTORY
            self._directory = tempfile.mkdtemp(prefix="amonarch-", dir=None if roomy else "/tmp")
        return f"ipc://{self._directory}/{rank}.sock"

    def shared_memory(self, rank: int) -> memoryview | None:
        if self._memory is None and hasattr(os, "memfd_create"):
            # It has no name, so nothing is left of it however the processes end.
            self._memory = os.memfd_create("amonarch")
            os.ftruncate(self._memory, self._size * SHARED_BYTES)
        return None if self._memory is None else map_shared(self._memory, rank)

    async def run(self, exited: Callable[[int, str], None]) -> None:
        addresses = [self.address(rank) for rank in range(self._size)]
        config = self._config | {"addresses": addresses, "directory": self._directory}
        config["memory"] = self._memory
        inherited = [] if self._memory is None else [self._memory]
        with contextlib.ExitStack() as cleanup:
            for descriptor in inherited:
                cleanup.callback(os.close, descriptor)
            cleanup.callback(shutil.rmtree, self._directory, ignore_errors=True)
            with open(os.path.join(self._directory, "supervisor.stderr"), "wb") as stderr:
                # In a session of its own, so that Ctrl-C reaches the controller alone.
                supervisor = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=self._environment,
                    bufsize=0,
                    pass_fds=inherited,
                    start_new_session=True,
                )
            cleanup.callback(self._stop, supervisor)
            assert supervisor.stdin and supervisor.stdout
            with contextlib.suppress(BrokenPipeError):
                supervisor.stdin.write(json.dumps(config).encode() + b"\n")
            await self._follow(supervisor.stdout.fileno(), exited)
            how = how_it_ended(supervisor.wait())
            for rank in range(self._size):
                exited(rank, f"lost its parent process, which {how},")

    async def _follow(self, events: int, exited: Callable[[int, str], None]) -> None:
        unread = b""
        while True:
            await anyio.wait_readable(events)
            if not (data := os.read(events, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            # Whatever an import printed is on the same stream.
            for event in (json.loads(line) for line in lines if line.startswith(b'{"rank"')):
                if "pid" in event:
                    self._pids[event["rank"]] = event["pid"]
                else:
                    exited(event["rank"], how_it_ended(event["code"]))
                    del self._pids[event["rank"]]

    def _stop(self, supervisor: subprocess.Popen[bytes]) -> None:
        assert supervisor.stdin and supervisor.stdout
        if not self._pids or supervisor.poll() is not None:
            for rank in self._pids:
                self.end(rank)
            supervisor.kill()
        with contextlib.suppress(BrokenPipeError):
            supervisor.stdin.write(b"\n")
        try:
            supervisor.wait(_STOP_PATIENCE)
        except subprocess.TimeoutExpired:
            supervisor.kill()
            supervisor.wait()
        supervisor.stdin.close()
        supervisor.stdout.close()

    def is_running(self, rank: int) -> bool:
        if rank not in self._pids:
            return True  # still starting
        try:
            with open(f"/proc/{self._pids[rank]}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0] not in "TZ"
        except OSError:
            return False

    def end(self, rank: int) -> None:
        if rank in self._pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pids[rank], signal.SIGKILL)

    def epitaph(self, rank: int) -> str:
        names = (
            [f"{rank}.stdout", f"{rank}.stderr"] if rank in self._pids else ["supervisor.stderr"]
        )
        output = "".join(_tail(os.path.join(self._directory, name)) for name in names).rstrip()
        process = f", pid {self._pids[rank]}" if rank in self._pids else ""
        said = f"Its last output:\n{output}" if output else "It printed nothing."
        return f"on host {socket.gethostname()}{process}. {said}"


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _LAST_WORDS_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
