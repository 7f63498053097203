"""Faults of the network that the workers alone share, while the controller hears them all."""

import contextlib
import subprocess
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from hosts import HERE
from supervisors import KEY
from support import Gate, eventually, pids_of

import amonarch
from amonarch import Stream, fetch_all, listen_mesh, remote

LOST_AFTER = 6


@pytest.fixture
def apart(new_host, processes):
    """Three ranks, and the host that the last has to itself."""
    options = {"device": "cpu", "threads": 1, "interface": "eth1", "lost_after": LOST_AFTER}
    opening, first, last = listen_mesh(f"{HERE}:0", key=KEY, n=3, **options), new_host(), new_host()
    for rank, host in enumerate([first, first, last]):
        processes.worker(opening.address, rank, first=host.enter)
    # A chain of transfers shows its first failure, and the others are raised at close.
    with contextlib.suppress(dist.DistNetworkError), opening as mesh:
        pids = pids_of(mesh)
        yield mesh, last
        assert pids_of(mesh) == pids


def switch(host, how):
    subprocess.run(f"ip -n switches link set {host.name}-1 {how}".split(), check=True)


def reset(host):
    subprocess.run(host.command("ss", "-K", "-t", "dst", "10.2.0.0/24"), capture_output=True)


def throttle(host, how):
    subprocess.run(f"tc -n switches qdisc {how.format(f'{host.name}-1')}".split(), check=True)


def hosted_sum(group, value):
    total = torch.tensor(value)
    dist.all_reduce(total, group=group)
    return total.item()


def pass_around(group, value):
    rank, received = group.rank(), torch.tensor(0)
    sending = dist.isend(torch.tensor(3 * value), (rank + 1) % 3, group)
    dist.recv(received, (rank - 1) % 3, group)
    sending.wait()
    return received.item()


def ways_to_triple(mesh, name=""):
    """Functions that give a future of three times a value on each rank, each on its own stream."""
    first, last, group = mesh.slice(n=0), mesh.slice(n=2), mesh.process_group("n")

    def there_and_back(x):
        return (x.slice_mesh(n=2).to_mesh(first) * 3).to_mesh(mesh)

    def across_meshes(x):
        return x.reduce("n").slice_mesh(n=0).to_mesh(last).to_mesh(mesh)

    def way(label, issue, hosted=False):
        def run(value):
            with mesh.activate(), Stream(label + name).activate():
                if hosted:
                    return remote(issue).call_on_all_and_fetch(group, value)
                return fetch_all(issue(torch.full((), value)))

        return run

    return [
        way("reduce", lambda x: x.reduce("n")),
        way("to_mesh", there_and_back),
        way("replay", amonarch.compile(across_meshes)),
        way("collective", hosted_sum, hosted=True),
        way("send", pass_around, hosted=True),
    ]


def assert_in_step(ways):
    futures = [(value, way(value)) for value in (1, 10, 100) for way in ways]
    for value, future in futures:
        assert future.result(60) == [3 * value] * 3


def assert_network_errors(futures):
    for future in futures:
        with pytest.raises(dist.DistNetworkError, match="was reset, or carried nothing"):
            future.result(60)


def test_after_a_reset_work_fails_once(apart):
    mesh, host = apart
    ways = ways_to_triple(mesh)
    for _ in range(2):
        assert_in_step(ways)
        reset(host)
        assert_network_errors([way(1) for way in ways])
    assert_in_step(ways)


@pytest.mark.parametrize("waits", ["before its collective", "after its collective"])
def test_a_reset_within_a_call_never_mixes_the_calls_behind_it(apart, tmp_path, waits):
    mesh, host = apart
    group = mesh.process_group("n")

    def held_up(group, gate, rank):
        if group.rank() == rank and "before" in waits:
            gate.wait()
        total = hosted_sum(group, 1)
        if group.rank() == rank and "after" in waits:
            gate.wait()
        return total

    for rank in range(3):
        with Gate(tmp_path, str(rank)) as gate:
            calls = {1: remote(held_up).call_on_all_and_fetch(group, gate, rank)}
            calls |= {v: remote(hosted_sum).call_on_all_and_fetch(group, v) for v in range(2, 9)}
            eventually(gate.reached)
            time.sleep(0.2)  # gloo aborts a process whose write meets a reset on gloo's own thread
            reset(host)
        failed = [call for call in calls.values() if call.exception(60)]
        assert len(failed) <= 1
        assert_network_errors(failed)
        assert all(call in failed or call.result() == [3 * v] * 3 for v, call in calls.items())


def test_a_reset_in_the_middle_of_a_message(apart):
    mesh, host = apart
    first, last = mesh.slice(n=0), mesh.slice(n=2)
    with first.activate():
        large = torch.ones(1 << 20)
    amonarch.ready(large.to_mesh(last)).result(60)
    throttle(host, "add dev {} root tbf rate 1mbit burst 4kb latency 200ms")
    moving = amonarch.ready(large.to_mesh(last))
    with pytest.raises(TimeoutError):
        moving.result(1.5 * LOST_AFTER)  # a slow link is no cut
    reset(host)
    assert_network_errors([moving])
    throttle(host, "delete dev {} root")
    assert amonarch.inspect(large.to_mesh(last).sum()) == 1 << 20


@pytest.mark.parametrize("connected", [True, False])
def test_a_cut_is_an_error_within_lost_after(apart, stopwatch, connected):
    mesh, host = apart
    ways = ways_to_triple(mesh)
    assert_in_step(ways)
    if not connected:
        ways = ways_to_triple(mesh, " anew")
    switch(host, "nomaster")
    futures = [way(1) for way in ways]
    stopwatch(2 * LOST_AFTER, raised=lambda: all(future.done() for future in futures))
    assert_network_errors(futures)
    switch(host, "master switch1")
    assert_in_step(ways)


def test_a_slow_or_stopped_peer_is_not_cut(apart, tmp_path):
    mesh, _ = apart
    gate, group = Gate(tmp_path), mesh.process_group("n")

    def late_sum(group):
        if group.rank() == 2:
            gate.wait()
        return hosted_sum(group, 1)

    total = remote(late_sum).call_on_all_and_fetch(group)
    eventually(gate.reached)
    time.sleep(LOST_AFTER)
    last = psutil.Process(pids_of(mesh)[2])
    last.suspend()
    time.sleep(0.6 * LOST_AFTER)
    last.resume()
    gate.open()
    assert total.result(60) == [3] * 3
