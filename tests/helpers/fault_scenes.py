"""What a worker can be doing when a fault strikes.

A scene takes a mesh with one dimension `n`, and an empty directory. It returns once the last rank
is in the situation, and the others are waiting for it. Its result is a list of futures that cannot
settle while that rank lives; `later(mesh)` gives more, to ask for after the fault.
"""

import os
import time

import torch
import torch.distributed as dist
from support import Gate, eventually

import amonarch
from amonarch import fetch_shard, ready, remote


def victim_of(mesh):
    return mesh.slice(n=mesh.size() - 1)


def survivors_of(mesh):
    return mesh.slice(n=slice(mesh.size() - 1))


def _on_last_rank(mesh, action):
    """Each rank's coordinate, once the last has done `action`."""
    last = mesh.size() - 1

    def act(coordinate):
        if coordinate == last:
            action()
        return coordinate.clone()

    return remote(act, propagate=torch.clone)


def _watch(total):
    return [ready(total), fetch_shard(total.slice_mesh(n=0))]


def _await_survivors_in(mesh, what):
    def running():
        return [rank.running.get("main") for rank in survivors_of(mesh).status().result()]

    eventually(lambda: all(name and (what is None or name == what) for name in running()))


def later(mesh):
    return _watch(mesh.rank("n").reduce("n"))


def idle(mesh, directory):
    ready(mesh.rank("n").reduce("n")).result()
    return []


def computing(mesh, directory):
    started = directory / "computing"

    def multiply():
        started.touch()
        while True:
            torch.ones(200, 200) @ torch.ones(200, 200)
            time.sleep(0.002)

    result = _on_last_rank(mesh, multiply)(mesh.rank("n"))
    eventually(started.exists)
    return [ready(result), fetch_shard(result + 1, n=0)]


def collective(mesh, directory):
    """The last rank waits in one too, on another stream, so that both sides are caught."""
    idle(mesh, directory)
    gate, other = Gate(directory), Gate(directory, "other")
    total = _on_last_rank(mesh, gate.wait)(mesh.rank("n")).reduce("n")

    def sum_without_first(group):
        if dist.get_rank(group) == 0:
            while os.path.exists(f"/proc/{pid}") and not os.path.exists(other.path):
                time.sleep(0.005)
        dist.all_reduce(torch.ones(4), group=group)

    pid = victim_of(mesh).status().result()[0].pid
    with amonarch.Stream("side").activate(), mesh.activate():
        hosted = remote(sum_without_first)(mesh.process_group("n"))
    eventually(gate.reached)
    _await_survivors_in(mesh, "Reduce")
    return [*_watch(total), hosted]


def replay(mesh, directory):
    gate, armed = Gate(directory), directory / "armed"
    wait_if_armed = _on_last_rank(mesh, lambda: armed.exists() and gate.wait())
    coordinate = mesh.rank("n")
    step = amonarch.compile(lambda: wait_if_armed(coordinate + 0).reduce("n") * 2)
    ready([step() for _ in range(4)]).result()
    armed.touch()
    futures = [*_watch(step()), *_watch(step())]
    eventually(gate.reached)
    _await_survivors_in(mesh, None)
    return futures


def transfer(mesh, directory):
    """To and from the controller, and from rank to rank for longer than any test lasts."""
    victim, first = victim_of(mesh), mesh.slice(n=0)
    with amonarch.no_mesh.activate():
        local = torch.empty(1 << 23)
    with victim.activate():
        large = torch.ones(1 << 23, device=mesh.device)
    ready(large.to_mesh(first)).result()
    for _ in range(5000):
        received = large.to_mesh(first)
    with amonarch.Stream("side").activate():
        fetch_shard([amonarch.distribute(local, victim) for _ in range(2)]).cancel()
    return [ready(received), fetch_shard(large)]


def paused(mesh, directory):
    mesh.debugger.mode = "manual"
    total = _on_last_rank(mesh, lambda: breakpoint())(mesh.rank("n")).reduce("n")
    futures = _watch(total)
    eventually(lambda: mesh.debugger.sessions)
    _await_survivors_in(mesh, "Reduce")
    return futures


SCENES = {
    scene.__name__: scene for scene in (idle, computing, collective, replay, transfer, paused)
}
