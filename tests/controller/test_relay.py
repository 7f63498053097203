"""A supervisor with many workers sends to them all, and merges their replies."""

import os
import random
import signal
import socket

import psutil
import pytest
import torch
from fault_scenes import SCENES, later, survivors_of
from support import Gate, assert_same, call_on_all, eventually, is_gone, pids_of

import amonarch
from amonarch import RemoteException, WorkerLost, distribute, fetch_all, fetch_shard, remote
from amonarch.controller.ledger import WINDOW_COMMANDS, Ledger
from amonarch.controller.liveness import Pulse
from amonarch.controller.outbox import Outbox, Run
from amonarch.host.relay import HeldReplies
from amonarch.protocol.relaying import FEWEST_RELAYED, HEARTBEAT, LAST, SWITCH
from amonarch.protocol.supervision import Vitals
from amonarch.transport.wire import Wire, framed
from amonarch.worker.paths import Arrivals

SIZE = FEWEST_RELAYED
LONG = 40_000  # floats, which is too many for a relay


@pytest.fixture(scope="module")
def many():
    with amonarch.local_mesh(n=SIZE, device="cpu") as mesh:
        yield mesh


@pytest.fixture(scope="module")
def mortals():
    with amonarch.local_mesh(n=SIZE, device="cpu", lost_after=2) as mesh:
        yield mesh


def assert_works(mesh):
    assert fetch_all(mesh.rank("n").reduce("n")).result(60) == [sum(range(SIZE))] * SIZE


def test_a_fetch_from_all_ranks_is_one_message(many):
    x, network = distribute(torch.ones(4), many), many._world.controller.network
    fetch_shard(x).result()
    before = network.frames_sent
    for _ in range(10):
        fetch_shard(x).result()
    assert 10 <= network.frames_sent - before < 20


def test_short_and_long_messages_keep_their_order_both_ways(many):
    rng, local = random.Random(0), torch.zeros(SIZE, LONG)
    x, futures, expected = distribute(local[0], many), [], []
    for step in range(40):
        match rng.choice(["upload", "op", "one rank"]):
            case "upload":
                x += distribute(torch.full((LONG,), float(step)), many)
                local += step
            case "op":
                x.mul_(-1).add_(many.rank("n"))
                local.mul_(-1).add_(torch.arange(SIZE)[:, None])
            case "one rank":
                amonarch.ready(distribute(local[0], many.slice(n=step % SIZE)) + 1)
        length = rng.choice([2, LONG])
        futures.append(fetch_all(x[:length]))
        expected.append(list(local[:, :length].clone()))
        if step % 5 == 4:
            futures[-1].result(60)
            assert all(future.done() for future in futures)
    assert_same([future.result() for future in futures], expected)


def test_equal_answers_are_separate_tensors(many):
    values = fetch_all(many.rank("n") * 0).result()
    values[0] += 1
    assert values == [1] + [0] * (SIZE - 1)
    results = call_on_all(many, lambda: torch.zeros(()))
    results[0] += 1
    assert results == [1] + [0] * (SIZE - 1)


def test_output_and_a_failures_line_come_before_the_result(many, capsys):
    def speak_and_fail(t):
        print("said")
        if os.environ["RANK"] == "5":
            raise KeyError("five")
        return t + 0

    failed = remote(speak_and_fail, propagate=torch.clone)(many.rank("n"))
    with pytest.raises(RemoteException, match=r"(?s)rank 5.*test_relay\.py.*five"):
        fetch_shard(failed).result(60)
    assert f"[all {SIZE} ranks] said" in capsys.readouterr().out


def test_a_stopped_worker_holds_up_no_neighbour(many):
    x, pid = distribute(torch.zeros(10_000), many), pids_of(many)[-1]
    os.kill(pid, signal.SIGSTOP)
    try:
        for step in range(60):  # more than its socket takes
            x += distribute(torch.full((10_000,), float(step)), many)
            everywhere = fetch_all(x[0])
        assert fetch_all(x[0].slice_mesh(n=slice(SIZE - 1))).result(60) == [1770] * (SIZE - 1)
        assert not everywhere.done()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert everywhere.result(60) == [1770] * SIZE


def test_closing_waits_for_answers_that_the_relay_holds(tmp_path):
    gate = Gate(tmp_path)
    with amonarch.local_mesh(n=SIZE, device="cpu") as mesh:
        slow = remote(lambda t: (gate.wait(), t + 1)[1], propagate=torch.clone)
        futures = [fetch_all(slow(mesh.rank("n"))), fetch_shard(mesh.rank("n").expand(LONG) + 1)]
        gate.open()
    assert futures[0].result(0) == [*range(1, SIZE + 1)] and futures[1].result(0).sum() == LONG


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(("how", "words"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "stop")])
def test_a_fault_behind_a_relay(mortals, tmp_path, scene, how, words):
    mortals.restart().result()
    kept, pid = distribute(torch.ones(()), survivors_of(mortals)), pids_of(mortals)[-1]
    futures = SCENES[scene](mortals, tmp_path)
    os.kill(pid, how)
    for future in [*futures, *later(mortals)]:
        with pytest.raises(WorkerLost, match=f"rank {SIZE - 1} .*{words}"):
            future.result(30)
    assert fetch_all(kept.reduce("n")).result(30) == [SIZE - 1] * (SIZE - 1)
    mortals.restart().result()
    assert_works(mortals)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "words"), [(signal.SIGKILL, ""), (signal.SIGSTOP, "silent")])
def test_a_relaying_supervisor_that_dies_or_stops_is_replaced(mortals, how, words):
    mortals.restart().result()
    pids = pids_of(mortals)
    psutil.Process(pids[0]).parent().send_signal(how)
    for n in range(SIZE):
        with pytest.raises(WorkerLost, match=words or None):
            eventually(lambda n=n: not mortals.slice(n=n).status().result(30))
    eventually(lambda: all(map(is_gone, pids)))
    mortals.restart().result(120)
    assert_works(mortals)


def test_answers_are_held_until_the_last_and_equal_ones_merge():
    held = HeldReplies()
    held.expect(7, [0, 1, 2])
    held.add(0, 7, 5, b"none")
    held.add(0, HEARTBEAT, 5, b"old")
    held.add(0, HEARTBEAT, 6, b"new")
    held.add(1, 7, 3, b"none")
    assert not held.is_due
    held.forget(2)
    assert held.is_due and held.take(heartbeats=False) == [(b"none", {0: 5, 1: 3})]
    assert held.take(heartbeats=True) == [(b"new", {0: 6})] and not held.is_due
    for ident in (LAST, -2, 9, 8):  # which nobody said to expect
        held.add(0, ident, 6, b"%d" % ident)
    assert held.is_due and [int(body) for body, _ in held.take(heartbeats=True)] == [8, 9, -2, LAST]


@pytest.mark.parametrize("seed", range(20))
def test_a_worker_restores_the_order_however_its_paths_race(seed):
    rng, paths, current, sent = random.Random(seed), ([], []), 0, [b"%d" % n for n in range(50)]
    for body in sent:
        if rng.random() < 0.3:
            paths[current].append(SWITCH)
            current = 1 - current
        paths[current].append(body)
    arrivals, taken = Arrivals(), []
    while any(paths):
        path = rng.choice([path for path in paths if path])
        body = path.pop(0)
        taken += arrivals.from_link((body, [])) if path is paths[0] else arrivals.from_relay([body])
    assert [body for body, _ in taken] == sent


def test_a_wire_queues_what_its_peer_does_not_take_and_tells_a_cut_last():
    told, sent, received = [], [b"", *(bytes([n]) * 300_000 for n in range(9))], []
    ours, theirs = (Wire(end, lambda: told.append(True)) for end in socket.socketpair())
    for message in sent:
        ours.send(framed(message))
    assert told == [True]
    while not ours.flush():
        received += theirs.receive()
    ours.close()
    while not theirs.is_cut:
        received += theirs.receive()
    theirs.close()
    assert received == sent


def test_relayed_heartbeats_do_not_hide_a_cut_link():
    def verdicts(frames_sent):
        pulse = Pulse(lost_after=2)
        for _ in range(9):
            pulse.relayed = True
            yield pulse.check(5, Vitals(0, 0, frames_sent, False, ""))

    assert not any(verdicts(5)) and "do not arrive" in [*verdicts(6)][-1]


def test_joined_runs_keep_their_lines_and_fill_the_window():
    ledger, lane = Ledger(SIZE, {}), Outbox().lane_for(range(SIZE), "main")
    for ident in range(2 * WINDOW_COMMANDS):
        ledger.sent([Run(lane, ident, 0, [], [ident])])
        if ledger.window_is_full(lane):
            break
    assert WINDOW_COMMANDS < ident < 1.1 * WINDOW_COMMANDS
    ledger.sent([Run(lane, ident + 1, 0, [], ["latest"])])
    assert (ledger.site_of(3, 77), ledger.site_of(3, ident + 1)) == (77, "latest")
    for rank in range(SIZE):
        assert ledger.window_is_full(lane)
        ledger.progressed(rank, {"main": ident})
    assert not ledger.window_is_full(lane)
