"""The simulator's time, memory and cohorts."""

import pickle
import random
import sys

import pytest
import torch
from torch import nn

import amonarch
from amonarch import Hardware, Simulator, Stream
from amonarch.simulator.model import symmetry

KIB = 1024
SIDE = Stream("side")


def simulator(hardware=None, /, **dims):
    return Simulator(dims or {"dp": 2}, hardware=hardware or Hardware(), device="cpu")


def kib(count=1):
    return torch.zeros(count * KIB, dtype=torch.uint8)


def takes(seconds, x):
    return amonarch.remote(torch.clone, propagate=torch.clone, cost=seconds)(x)


def next_line():
    return sys._getframe(1).f_lineno + 1


def test_an_op_takes_the_longer_of_its_flops_and_its_bytes_and_a_view_takes_nothing():
    sim = simulator()
    with sim.mesh.activate():
        a, b = torch.empty(64, 32), torch.empty(16, 32)
        (a @ b.t()).view(-1)[3:].unsqueeze(0)
    flops, nbytes = 2 * 64 * 32 * 16, 4 * (64 * 32 + 16 * 32 + 64 * 16)
    assert sim.report(Hardware(flops=1, memory_bandwidth=1)).time == flops
    assert sim.report(Hardware(flops=64, memory_bandwidth=1)).time == nbytes
    assert (
        sim.report(Hardware(flops=1, flops_efficiency=0.5, launch_overhead=7)).time == 2 * flops + 7
    )
    assert sim.report(Hardware(flops={torch.float32: 4, torch.float16: 1})).time == flops / 4


@pytest.mark.parametrize(
    ("op", "floats"),
    [
        (lambda x, _: x.add_(1), 2000),
        (lambda x, _: x.zero_(), 1000),
        (lambda x, _: torch.ones_like(x), 1000),
        (lambda x, _: x[0].expand(100, 10) + 1, 1010),
        (lambda x, index: nn.functional.embedding(index, x), 30 + 30 + 6),
    ],
)
def test_an_op_is_charged_for_the_bytes_that_it_touches(op, floats):
    sim = simulator(Hardware(memory_bandwidth=4))
    with sim.mesh.activate():
        op(torch.empty(100, 10), torch.empty(3, dtype=torch.int64))
    assert sim.report().time == floats


def test_backward_and_attention_have_torchs_flops():
    sim = simulator(Hardware(flops=1))
    with sim.mesh.activate():
        q = torch.empty(2, 4, 16, 8, requires_grad=True)
        y = nn.functional.scaled_dot_product_attention(q, q, q)
        one_product = 2 * 2 * 4 * 16 * 16 * 8
        assert sim.report().time == 2 * one_product
        y.sum().backward()
    assert sim.report().time == 7 * one_product


def test_costs_are_overridden_by_op_or_function():
    sim = simulator(Hardware(launch_overhead=1))
    with sim.mesh.activate():
        takes(5, torch.empty(3, 3).mm(torch.empty(3, 3)).relu())
    assert sim.report().time == 7
    for costs, time in [
        ({"mm": 10}, 16),
        ({torch.ops.aten.mm: 10, "aten.mm.default": 20}, 26),
        ({"aten.relu": lambda op: op.shapes[0][0] * 100}, 306),
        ({"clone": 0}, 2),
    ]:
        assert sim.report(sim.hardware.replace(op_costs=costs)).time == time


def test_a_task_waits_to_be_issued_and_a_replay_is_issued_once():
    def hundred(x):
        for _ in range(100):
            x = x + 1
        return x

    times = []
    for run in (hundred, amonarch.compile(hundred)):
        sim = simulator(Hardware(issue_overhead=4, launch_overhead=1))
        with sim.mesh.activate():
            run(torch.empty(1))
        times.append(sim.report().time)
    assert times == [101 * 4 + 1, 2 * 4 + 100]


async def test_the_controller_waits_only_for_what_it_awaits():
    sim = simulator()
    first, second = (amonarch.distribute(torch.ones(1), sim.mesh.slice(dp=at)) for at in (0, 1))
    pending = amonarch.ready(takes(3, first))
    takes(2, second)
    assert sim.report().time == 3
    await pending
    takes(2, second)
    assert sim.report().time == 5


def test_streams_overlap_and_meet_at_borrows():
    sim = simulator()
    with sim.mesh.activate():
        x = takes(1, kib())
        lent, borrow = SIDE.borrow(x)
        takes(2, x)
        with SIDE.activate():
            takes(4, lent)
            takes(8, kib())  # after the last use, so the owner does not wait for it
        borrow.drop()
        takes(16, x)
    report = sim.report()
    assert report.time == 1 + 4 + 16
    rank = report.ranks[1]
    assert {name: stream.busy for name, stream in rank.streams.items()} == {"main": 19, "side": 12}
    assert (rank.busy, rank.idle) == (21, 0)


def test_a_collective_waits_for_its_latest_member_and_for_no_other_group():
    sim = simulator(Hardware(link_bandwidth=KIB), dp=2, tp=2)
    with sim.mesh.slice(dp=0, tp=1).activate():
        takes(10, kib())
    with sim.mesh.activate():
        kib().reduce("tp")
    with sim.mesh.slice(dp=1).activate():
        takes(3, kib())
    with sim.mesh.slice(dp=0, tp=0).activate():
        takes(0.5, kib())
    report = sim.report()
    assert report.time == 11.5
    assert [rank.compute for rank in report.ranks] == [0.5, 10, 3, 3]
    assert [rank.communication for rank in report.ranks] == [1] * 4
    assert report.cohorts == [[0], [1], [2, 3]]


def test_links_between_hosts_are_slower():
    hardware = Hardware(link_bandwidth=64 * KIB, network_bandwidth=KIB, devices_per_host=2)
    times = {}
    for dims in ("gpu", "host", ()):
        sim = simulator(hardware, host=2, gpu=2)
        with sim.mesh.activate():
            kib().reduce(dims)
        times[dims] = sim.report().time
    assert times == {"gpu": 1 / 64, "host": 1, (): 1.5 / 2}

    sim = simulator(hardware, pp=3)
    with sim.mesh.slice(pp=0).activate():
        kib().to_mesh(sim.mesh.slice(pp=1)).to_mesh(sim.mesh.slice(pp=2))
    assert sim.report().time == 1 / 64 + 1


def test_a_sender_does_not_wait_for_its_receiver():
    sim = simulator(Hardware(link_bandwidth=KIB))
    source, target = sim.mesh.slice(dp=0), sim.mesh.slice(dp=1)
    with target.activate():
        takes(5, kib())
    with source.activate():
        kib().to_mesh(target)
        takes(5.5, kib())
    assert sim.report().time == 6.5


def test_a_storage_counts_once_until_its_last_view_has_gone():
    sim = simulator()
    with sim.mesh.activate():
        x = kib(4)
        view = x[:10].view(2, 5)
        del x
        assert sim.report().ranks[0].memory == 4 * KIB
        lent, borrow = SIDE.borrow(view)
        with borrow, SIDE.activate():
            lent.t()
        del view
        kept = kib(3)
        rank = sim.report().ranks[0]
        assert (rank.memory, rank.peak_memory) == (3 * KIB, 4 * KIB)
        kept.resize_(5 * KIB)
        assert sim.report().ranks[0].memory == 5 * KIB
        kept.drop()
    assert sim.report().ranks[0].memory == 0


def test_the_peak_of_two_streams_depends_on_whether_they_overlap():
    sim = simulator()
    with sim.mesh.activate():
        with SIDE.activate():
            takes(1, kib(2))
        torch.empty(0).neg()
        takes(1, kib(3))
    rank = sim.report().ranks[0]
    assert rank.peak_memory == 10 * KIB
    assert [stream.peak_memory for stream in rank.streams.values()] == [6 * KIB, 4 * KIB]
    assert sim.report(Hardware(op_costs={"neg": 2})).peak_memory == 6 * KIB


def test_the_report_names_the_lines_that_hold_the_peak_and_says_whether_it_fits(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    sim = simulator(Hardware(memory=7 * KIB))
    with sim.mesh.activate():
        kib(6)
        line = next_line()
        kept = [torch.zeros(KIB // 4) for _ in range(3)]
    with sim.mesh.slice(dp=1).activate():
        torch.ones(5 * KIB, dtype=torch.uint8)
    report = sim.report()
    assert [rank.fits for rank in report.ranks] == [True, False] and not report.fits
    first, second = report.ranks[1].peak_holders
    assert (first.nbytes, first.lineno, first.filename) == (5 * KIB, line + 2, __file__)
    assert (second.nbytes, second.lineno, len(kept)) == (3 * KIB, line, 3)
    assert "DOES NOT FIT" in str(report) and "torch.ones(5 * KIB" in str(report)
    monkeypatch.setenv("COLUMNS", "50")
    assert [(len(line), line[-3:]) for line in str(report).splitlines()[-2:]] == [(50, "...")] * 2


def test_a_replay_has_the_time_and_memory_of_the_eager_run():
    def simulate(wrap):
        hardware = Hardware(flops=1e6, memory_bandwidth=1e6, link_bandwidth=1e5)
        sim = simulator(hardware, pp=2, dp=2)
        first, second = sim.mesh.slice(pp=0), sim.mesh.slice(pp=1)
        weight = amonarch.distribute(torch.ones(32, 32), first)

        @wrap
        def step(x):
            x = x @ weight + amonarch.distribute(torch.ones(2, 32), first, {"dp": 0})
            lent, borrow = SIDE.borrow(x)
            with SIDE.activate():
                total = lent.reduce("dp")
            x = x.relu()
            borrow.drop()
            weight.mul_(0.5)
            return x[1:], x.to_mesh(second).exp(), total, weight.t()

        kept = [step(amonarch.distribute(torch.ones(8, 32), first)) for _ in range(4)]
        del kept[1]
        report = sim.report()
        return report.time, [(rank.busy, rank.memory) for rank in report.ranks], report.cohorts

    assert simulate(amonarch.compile) == simulate(lambda step: step)


def test_a_thousand_ranks_that_do_the_same_work_are_one_cohort():
    sim = Simulator(dp=128, tp=8)
    model = amonarch.distribute(nn.Linear(4, 4), sim.mesh)
    batch = amonarch.distribute(torch.ones(128, 4), sim.mesh, {"dp": 0})
    model(batch).reduce("tp").sum().backward()
    amonarch.reduce_([p.grad for p in model.parameters()], "dp")
    report = sim.report()
    assert report.cohorts == [list(range(1024))]
    assert report.ranks[-1].coords == {"dp": 127, "tp": 7} and len(report.ranks) == 1024


@pytest.mark.parametrize("seed", range(8))
def test_cohorts_give_what_simulating_each_rank_does(seed, monkeypatch):
    rng = random.Random(seed)
    hardware = Hardware(
        link_bandwidth=KIB, network_bandwidth=99, devices_per_host=rng.choice([3, 4])
    )
    sim = simulator(hardware, a=3, b=2, c=4)
    for _ in range(6):
        name = rng.choice("abc")
        part = sim.mesh.slice({name: rng.randrange(2)})
        with rng.choice([part, sim.mesh]).activate() as mesh:
            x = takes(rng.random(), kib()).reduce(rng.choice(mesh.names))
            if mesh is part and rng.random() < 0.5:
                x.to_mesh(rng.choice([sim.mesh, sim.mesh.slice({name: 1})]))

    def figures(report):
        tracks = {
            rank: c.tracks["main"].end.tolist() for c in report._outcome.cohorts for rank in c.ranks
        }
        return report.time, tracks, list(report.ranks)

    merged = sim.report()
    split = symmetry.Cohorts._split
    monkeypatch.setattr(
        symmetry.Cohorts, "_split", lambda self, _: split(self, [(r, r) for r in range(24)])
    )
    separate = sim.report()
    assert len(separate.cohorts) == 24 and figures(separate) == figures(merged)


def test_a_workload_pickles_and_is_timed_again_on_other_hardware():
    sim = Simulator(dp=16, hardware="a100")
    assert (sim.report().time, sim.report().ranks[3].peak_memory) == (0, 0)
    with sim.mesh.activate():
        x = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
        (x @ x).reduce("dp")
        before = sim.report()
        workload = pickle.loads(pickle.dumps(sim.workload()))
        kept = x @ x
    assert workload.report("a100").time == before.time < sim.report().time
    assert workload.report("h100").time < before.time
    assert before.ranks[0].memory == x.nbytes == sim.report().ranks[0].memory - kept.nbytes


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Simulator(dp=2, hardware="v100"), "use one of"),
        (lambda: Simulator(dp=0), "at least 1"),
        (lambda: Simulator(8), "dp=8"),
        (lambda: Simulator(dp=2, device="mps"), "'cpu' or 'cuda'"),
        (lambda: Hardware(flops=0), "positive"),
        (lambda: Hardware(flops={"bf16": 1}), "dtypes"),
        (lambda: Hardware(link_latency=float("nan")), "seconds"),
        (lambda: Hardware(flops_efficiency=80), "at most 1"),
        (lambda: Hardware(network_bandwidth=1e9), "devices_per_host"),
        (lambda: Hardware(op_costs={"mm": -1}), "cost of mm"),
        (lambda: amonarch.remote(abs, cost="1"), "seconds"),
    ],
)
def test_bad_input_is_refused(make, text):
    with pytest.raises((TypeError, ValueError), match=text):
        make()


@pytest.mark.parametrize(
    ("efficiency", "causal", "share"), [(0.25, False, 0.25), (0.25, True, 0.5), (None, True, 0.8)]
)
def test_fused_attention_has_its_own_efficiency_and_skips_what_is_masked(efficiency, causal, share):
    hardware = Hardware(flops=1e9, flops_efficiency=0.8, attention_efficiency=efficiency)
    sim = amonarch.Simulator(hardware=hardware)
    with sim.mesh.activate():
        q = torch.empty(1, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
        nn.functional.scaled_dot_product_attention(q, q, q, is_causal=causal)
    assert sim.report().time == pytest.approx(4 * 2 * 128 * 128 * 64 / (1e9 * share))
