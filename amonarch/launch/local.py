"""Workers on this machine."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import anyio
import torch
from anyio.abc import UNIXSocketStream

from amonarch.controller.launcher import not_launched
from amonarch.controller.relays import Relay
from amonarch.launch.opening import Opening
from amonarch.launch.options import Options
from amonarch.launch.supervision import Supervised, SupervisorLine, keep_from_forks
from amonarch.protocol.geometry import Layout
from amonarch.protocol.relaying import FEWEST_RELAYED
from amonarch.protocol.replies import how_it_ended
from amonarch.protocol.supervision import LAST_WORDS
from amonarch.transport.link import SHARED_BYTES, Link, map_shared
from amonarch.transport.memory_files import memory_file

_BOOTSTRAP = (
    "import json, sys; config = json.load(sys.stdin); sys.path[:] = config['path']; "
    "from amonarch.host.supervisor import supervise_local_mesh; supervise_local_mesh(config)"
)
_LONGEST_SOCKET_DIRECTORY = 60  # a socket's whole path may have about 100 bytes


def local_mesh(
    sizes: Mapping[str, int] | None = None,
    /,
    *,
    device: str | torch.device | None = None,
    threads: int | None = None,
    stall_after: float = 60.0,
    lost_after: float = 30.0,
    start_timeout: float = 600.0,
    **dims: int,
) -> Opening:
    """Starts worker processes on this machine, and gives their `DeviceMesh`. Like the other
    launchers, use it with `async with`, `await` or `with`.

    Workers have `RANK`, `LOCAL_RANK` and `WORLD_SIZE` set, and this process's `sys.path` and
    working directory as they are at the start.

    Args:
        **dims: The size of each dimension, as in `dp=2, tp=4`. Ranks are in row-major order. With
            none, there is one dimension, `gpu`, with a rank for each GPU, or else two CPU ranks.
        sizes: The same as a dict.
        device: "cpu" or "cuda". By default it is CUDA if every rank can have a GPU of its own.
        threads: Torch's threads in each worker. By default, its share of the host's cores.
        stall_after: A command that runs for this many seconds is explained on the `amonarch`
            logger, and goes on.
        lost_after: A worker that is stopped or cut off for this many seconds counts as lost. A
            busy one never does.
        start_timeout: The seconds that workers have to start. Then `WorkerLost` names the ranks
            that are missing, and those that were refused.
    """
    options = Options(device, threads, stall_after, lost_after, start_timeout)
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"name the mesh's dimensions, as in local_mesh(dp=2), not {sizes!r:.80}")
    gpus = torch.cuda.device_count()
    dims = {**(sizes or {}), **dims} or {"gpu": gpus if gpus and options.device != "cpu" else 2}
    layout = Layout.of(dims)
    size = len(layout.ranks)
    if options.device == "cuda" and gpus < size:
        raise ValueError(
            f"{size} CUDA ranks need {size} GPUs and torch sees {gpus}; "
            "make the mesh smaller, or pass device='cpu'"
        )
    kind = str(options.device or ("cuda" if gpus >= size else "cpu"))
    return Opening(layout, _LocalLauncher(size, options, kind), options)


class _LocalLauncher(Supervised):
    """One supervisor forks all the workers. Their sockets are in a directory of this user's."""

    def __init__(self, size: int, options: Options, device: str) -> None:
        super().__init__(size, options)
        self.device = device
        self._threads = options.threads or max(1, len(os.sched_getaffinity(0)) // size)
        self._environment = {"NCCL_SOCKET_IFNAME": "=lo"} | dict(os.environ)
        self._environment["OMP_NUM_THREADS"] = str(self._threads)
        self._path = [os.path.abspath(entry) for entry in sys.path]
        self._directory = ""
        self._memory: int | None = None
        self._line: SupervisorLine | None = None
        self._wanted: anyio.Event | None = None
        self._links = 0

    def shared_memory(self, rank: int) -> memoryview:
        if self._memory is None:
            # It has no name, so nothing is left of it however the processes end.
            self._memory = memory_file()
            os.ftruncate(self._memory, self.size * SHARED_BYTES)
        return map_shared(self._memory, rank)

    def start(self, rank: int, link: Link) -> None:
        if not os.path.isdir(self._directory):
            roomy = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_SOCKET_DIRECTORY
            self._directory = tempfile.mkdtemp(prefix="amonarch-", dir=None if roomy else "/tmp")
        self._links += 1
        self.post(rank, f"ipc://{self._directory}/{self._links}.sock")
        link.listen(self.posts[rank].address)
        self._fill_vacancies()
        if self._wanted is not None:
            self._wanted.set()

    def _fill_vacancies(self) -> None:
        if self._line is not None:
            for rank in self.vacant():
                gpu = rank if self.device == "cuda" else None
                placement = {"local_rank": rank, "gpu": gpu, "threads": self._threads}
                placement["local_size"] = self.size
                self.order_start(
                    rank, self._line, socket.gethostname(), host="127.0.0.1", **placement
                )

    async def run(self) -> None:
        try:
            while True:  # the supervisor too can be killed, and is replaced with its workers
                self._wanted = anyio.Event()
                try:
                    await (self._supervise() if self.vacant() else self._wanted.wait())
                except OSError as error:
                    for rank in self.vacant():
                        self.exited(rank, not_launched(error))
                        self.end(rank)
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)
            if self._memory is not None:
                os.close(self._memory)

    async def _supervise(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs, tempfile.TemporaryFile() as stderr, contextlib.ExitStack() as stack:
            relay, their_relay = None, None
            if self.size >= FEWEST_RELAYED:
                our_relay, their_relay = map(stack.enter_context, socket.socketpair())
                stack.callback((relay := Relay(keep_from_forks(our_relay))).close)
            with theirs, their_relay or contextlib.nullcontext():
                descriptors = theirs.fileno(), None if their_relay is None else their_relay.fileno()
                supervisor = self._spawn(*descriptors, stderr.fileno())
            try:
                stream = await UNIXSocketStream.from_socket(keep_from_forks(ours))
                line = self._line = SupervisorLine(stream, self.options.lost_after)
                line.relay = relay
                self._fill_vacancies()
                try:
                    await line.attend(self.heard)
                finally:
                    self._line = None
                    if any(post.pid for post in self.posts.values()):
                        await line.dismiss()
                    await anyio.aclose_forcefully(stream)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    supervisor.wait(0.2)  # for its own exit code
            finally:
                supervisor.kill()
                how = how_it_ended(supervisor.wait())
            if relay is not None and line.is_silent:
                how = f"was silent for {self.options.lost_after:g} s (lost_after)"
            stderr.seek(0)
            for post in self.posts.values():
                if post.pid is None:
                    post.output = stderr.read().decode(errors="replace")[-LAST_WORDS:]
                    stderr.seek(0)
            self.line_cut(line, f"lost its supervisor, which {how},")

    def _spawn(self, line: int, relay: int | None, stderr: int) -> subprocess.Popen[bytes]:
        assert self._memory is not None
        config = {"line": line, "memory": self._memory, "directory": self._directory}
        config |= {"controller": os.getpid(), "path": self._path, "relay": relay}
        with tempfile.TemporaryFile() as stdin:
            stdin.write(json.dumps(config).encode())
            stdin.seek(0)
            # In a session of its own, so that Ctrl-C reaches the controller alone.
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP],
                stdin=stdin,
                stdout=stderr,
                stderr=stderr,
                env=self._environment,
                pass_fds=[fd for fd in (line, relay, self._memory) if fd is not None],
                start_new_session=True,
            )
