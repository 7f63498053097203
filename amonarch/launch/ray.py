"""Workers in a placement group of a Ray cluster.

One task on each node supervises that node's ranks, and each worker sees the GPUs of its own bundle.
`restart()` starts a lost supervisor again, wherever its bundles are by then.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import ModuleType

import torch

from amonarch.controller.exits import close_at_exit
from amonarch.launch.extras import IMPORTED_FROM, require
from amonarch.launch.listening import layout_for
from amonarch.launch.opening import Opening
from amonarch.launch.options import Options
from amonarch.launch.scheduled import FailedStart, Scheduled, Standing, check_count
from amonarch.protocol.replies import how_it_ended
from amonarch.protocol.supervision import LAST_WORDS
from amonarch.transport.access import KEY_VARIABLE, format_address

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_QUIET_WAIT = 2.0
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_PR_SET_PDEATHSIG = 1


def ray_mesh(
    sizes: Mapping[str, int] | None = None,
    /,
    *,
    cpus_per_worker: int = 1,
    gpus_per_worker: int | None = None,
    resources: Mapping[str, float] | None = None,
    strategy: str = "PACK",
    address: str | None = None,
    interface: str | None = None,
    ports: Iterable[int] | None = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    stall_after: float = 60.0,
    lost_after: float = 30.0,
    start_timeout: float = 600.0,
    **dims: int,
) -> Opening:
    """A mesh in a Ray placement group, with a bundle for each rank.

    The other options are those of `listen_mesh` and `local_mesh`.

    Args:
        cpus_per_worker: The CPUs of each bundle, and the default for `threads`.
        gpus_per_worker: By default 1 if `device` is "cuda", or if it is not given and the cluster
            has enough.
        resources: More for each bundle, such as `{"memory": 2**33}`.
        strategy: "PACK", "SPREAD", "STRICT_PACK" or "STRICT_SPREAD".
        address: Where this process listens. By default, on its Ray node's address and any port.
    """
    check_count("cpus_per_worker", cpus_per_worker, 1)
    check_count("gpus_per_worker", gpus_per_worker, 0)
    threads = cpus_per_worker if threads is None else threads
    options = Options(device, threads, stall_after, lost_after, start_timeout)
    layout = layout_for(sizes, dims)
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {_STRATEGIES}, not {strategy!r}")
    if not isinstance(resources, Mapping | None) or {"CPU", "GPU"} & set(resources or ()):
        raise ValueError(
            f"`resources` is a dict such as {{'memory': 2**33}}, not {resources!r}; "
            "CPUs and GPUs go in cpus_per_worker and gpus_per_worker"
        )
    if gpus_per_worker is None and options.device is not None:
        gpus_per_worker = int(options.device == "cuda")
    if options.device == "cuda" and gpus_per_worker == 0:
        raise ValueError("device='cuda' needs a GPU for each rank; leave gpus_per_worker out")
    size = len(layout.ranks)
    ray = _connected_ray(size * cpus_per_worker)
    bundle = {"CPU": cpus_per_worker, **(resources or {})}
    engine = _Ray(ray, size, bundle, gpus_per_worker, strategy)
    address = format_address(ray.util.get_node_ip_address(), 0) if address is None else address
    launcher = Scheduled(engine, size, options, address, interface, ports)
    return Opening(layout, launcher, options, launcher.address)


def _connected_ray(cpus: int) -> ModuleType:
    ray = require("ray", "ray")
    if not ray.is_initialized():
        from amonarch.launch import ray_start  # which other meshes need not wait for

        ray_start.connect(ray, cpus)
    # Handlers run last first, and Ray's would end the workers before they have finished.
    atexit.register(close_at_exit)
    return ray


class _Ray:
    """A scout finds each bundle's node and GPUs. Then a task on each node runs its supervisor.

    That task is in the node's first bundle, and the group keeps the others reserved. Ray ends the
    task and the supervisor if this process is killed.
    """

    name = "Ray"
    longest_pause = 0.5

    def __init__(
        self, ray: ModuleType, size: int, bundle: dict[str, float], gpus: int | None, strategy: str
    ) -> None:
        self._ray = ray
        self._size = size
        self._bundle = bundle
        self._gpus = gpus
        self._strategy = strategy
        self._group: object = None
        self._tasks: dict[int, object] = {}
        self._scouts: dict[int, object] = {}
        self._command: list[str] = []
        self._key = ""
        self._asked_at = 0.0

    def place(self, ranks: Sequence[int], command: list[str], key: str) -> None:
        ray = self._still_connected()
        if self._group is None:
            if self._gpus is None:
                self._gpus = int(ray.cluster_resources().get("GPU", 0) >= self._size)
            self._bundle |= {"GPU": self._gpus} if self._gpus else {}
            self._group = ray.util.placement_group([self._bundle] * self._size, self._strategy)
        self._asked_at, self._command, self._key = time.monotonic(), command, key
        # These may be stopped or cut off, and hold their bundles.
        for task in {self._tasks.pop(rank) for rank in ranks if rank in self._tasks}:
            ray.cancel(task, force=True)
        for rank in ranks:
            if rank in self._scouts:
                ray.cancel(self._scouts[rank], force=True)
            self._scouts[rank] = self._run_in(rank, f"amonarch scout {rank}", _scouting_task())

    def look(self, ranks: Sequence[int]) -> Standing:
        self._still_connected()
        failures = self._start_supervisors([rank for rank in ranks if rank in self._scouts])
        ended = self._ended({self._tasks[rank] for rank in ranks if rank in self._tasks})
        how = {task: self._failure(task) for task in ended}
        failures |= {rank: how[self._tasks[rank]] for rank in ranks if self._tasks.get(rank) in how}
        return Standing({r: failures[r] for r in ranks if r in failures}, self._waiting())

    def _start_supervisors(self, ranks: list[int]) -> dict[int, FailedStart]:
        """Once all their scouts are back. It returns the ranks whose scouts failed."""
        if len(self._ended([self._scouts[rank] for rank in ranks])) < len(ranks):
            return {}
        failures: dict[int, FailedStart] = {}
        nodes: dict[str, dict[int, str]] = {}
        for rank in sorted(ranks):
            try:
                node, visible = self._ray.get(self._scouts.pop(rank))
            except self._ray.exceptions.RayError as error:
                failures[rank] = FailedStart("failed in Ray before it joined.", str(error))
            else:
                nodes.setdefault(node, {})[rank] = visible if self._gpus else ""
        for gpus in nodes.values():
            command = [*self._command, "--rank=" + ",".join(map(str, gpus))]
            command += [f"--env={rank}:{_VISIBLE_GPUS}={own}" for rank, own in gpus.items()]
            first, arguments = min(gpus), (command, self._key, str(IMPORTED_FROM))
            task = self._run_in(first, f"amonarch rank {first}", _supervising_task(), *arguments)
            self._tasks |= dict.fromkeys(gpus, task)
        return failures

    def _run_in(
        self, bundle: int, name: str, function: Callable[..., object], *arguments: object
    ) -> object:
        ray = self._ray
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, bundle)
        needs = {"num_cpus": self._bundle["CPU"], "num_gpus": self._gpus}
        task = ray.remote(max_retries=0, max_calls=1)(function)
        return task.options(name=name, scheduling_strategy=where, **needs).remote(*arguments)

    def _ended(self, tasks: Collection[object]) -> list[object]:
        return self._ray.wait(list(tasks), num_returns=len(tasks), timeout=0)[0] if tasks else []

    def release(self) -> None:
        if self._group is not None and self._ray.is_initialized():
            self._ray.util.remove_placement_group(self._group)

    def _still_connected(self) -> ModuleType:
        if not self._ray.is_initialized():  # any call would now start a cluster
            raise RuntimeError("ray.shutdown() was called; start a new mesh")
        return self._ray

    def _failure(self, task: object) -> FailedStart:
        try:
            code, output = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            return FailedStart("failed in Ray before it joined.", str(error))
        return FailedStart(f"{how_it_ended(code)} in Ray before it joined.", output)

    def _waiting(self) -> str:
        ray = self._ray
        if time.monotonic() - self._asked_at < _QUIET_WAIT:
            return ""
        if ray.util.placement_group_table(self._group).get("state") == "CREATED":
            return ""
        total = ray.cluster_resources()
        has = {name: total.get(name, 0) for name in self._bundle}
        return (
            f"Waiting for Ray to place {self._size} workers ({self._strategy}) with {self._bundle} "
            f"each. The cluster has {has} in all."
        )


def _scouting_task() -> Callable[[], tuple[str, str]]:
    """Nested for the same reason as the next."""

    def scout() -> tuple[str, str]:
        node = sys.modules["ray"].get_runtime_context().get_node_id()
        return node, os.environ.get(_VISIBLE_GPUS, "")

    return scout


def _supervising_task() -> Callable[..., tuple[int, str]]:
    """Nested, so that it travels by value and Ray's process need not import torch too."""

    def supervise(command: list[str], key: str, fallback: str) -> tuple[int, str]:
        path = os.pathsep.join([*filter(None, sys.path), fallback])
        environment = os.environ | {KEY_VARIABLE: key, "PYTHONPATH": path}
        prctl = ctypes.CDLL(None).prctl
        with tempfile.TemporaryFile() as output:
            code = subprocess.call(
                [sys.executable, *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
            output.seek(0)
            return code, output.read()[-LAST_WORDS:].decode(errors="replace")

    return supervise
