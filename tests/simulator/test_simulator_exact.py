"""Known results, from simulating real programs."""

from collections import deque

import pytest
import torch
from pipeline import BACKWARD, FORWARD, schedule

import amonarch
from amonarch import Hardware, Simulator

T_FORWARD, T_BACKWARD = 0.003, 0.007
HALF = {"dtype": torch.float16, "device": "cuda"}


def same_shape(x):
    return torch.empty_like(x)


forward = amonarch.remote(same_shape, propagate=same_shape, cost=T_FORWARD)
backward = amonarch.remote(same_shape, propagate=same_shape, cost=T_BACKWARD)


def gpipe(_, microbatches):
    return [FORWARD] * microbatches + [BACKWARD] * microbatches


def run_pipeline(mesh, order, microbatches):
    """Each stage takes a microbatch in just before it needs it, and keeps it until its backward."""
    count = mesh.size("pp")
    stages = [mesh.slice(pp=at) for at in range(count)]
    plans = [deque(order(count - 1 - at, microbatches)) for at in range(count)]
    inboxes = [{FORWARD: deque(), BACKWARD: deque()} for _ in stages]
    saved = [deque() for _ in stages]
    inboxes[0][FORWARD] += [None] * microbatches
    while any(plans):
        results = []
        for at, (plan, inbox) in enumerate(zip(plans, inboxes, strict=True)):
            if plan and inbox[plan[0]]:
                way = plan.popleft()
                with stages[at].activate():
                    x = inbox[way].popleft()
                    if way == FORWARD:
                        saved[at].append(torch.empty(1 << 20, dtype=torch.uint8, device="cuda"))
                        y = forward(torch.empty(1) if x is None else x)
                    else:
                        y = backward(x)
                        saved[at].popleft()
                results.append((at + way, way, y))
        for to, way, y in results:
            if to == count:
                inboxes[-1][BACKWARD].append(y)
            elif to >= 0:
                inboxes[to][way].append(y.to_mesh(stages[to]))


@pytest.mark.parametrize("order", [gpipe, schedule], ids=["GPipe", "1F1B"])
@pytest.mark.parametrize(("p", "m"), [(1, 3), (2, 2), (4, 8), (5, 3)])
def test_a_pipeline_with_free_links_has_the_known_bubble(order, p, m):
    sim = Simulator(pp=p, dp=2, hardware=Hardware())
    run_pipeline(sim.mesh, order, m)
    report = sim.report()
    assert report.time == pytest.approx((m + p - 1) * (T_FORWARD + T_BACKWARD), rel=1e-12)
    for rank in report.ranks:
        assert rank.busy == pytest.approx(m * (T_FORWARD + T_BACKWARD), rel=1e-12)
        in_flight = m if order is gpipe else min(m, p - rank.coords["pp"])
        assert rank.peak_memory >> 20 == in_flight


@pytest.mark.parametrize("n", [1, 2, 8, 1024])
@pytest.mark.parametrize(
    ("collective", "laps"),
    [
        (lambda x: x.reduce("dp"), 2),
        (lambda x: x.reduce_("dp", "max"), 2),
        (lambda x: x.reduce("dp", scatter=True), 1),
        (lambda x: x[0].reduce("dp", "stack"), 1),
        (lambda x: x.reduce("dp", "stack", scatter=True), 1),
    ],
    ids=["all-reduce", "in place", "reduce-scatter", "all-gather", "all-to-all"],
)
def test_collectives_take_the_rings_time(n, collective, laps):
    bandwidth, latency = 50e9, 3e-6
    sim = Simulator(dp=n, hardware=Hardware(link_bandwidth=bandwidth))
    with sim.mesh.activate():
        x = torch.ones(n, (1 << 26) // n, device="cuda")
        collective(x)
    moving = laps * (n - 1) / n * (4 << 26) / bandwidth
    assert sim.report().time == pytest.approx(moving, rel=1e-12)
    slower = sim.report(sim.hardware.replace(link_latency=latency))
    assert slower.time == pytest.approx(moving + laps * (n - 1) * latency, rel=1e-12)


@pytest.mark.parametrize(
    ("dtype", "reduction", "n", "widened"),
    [
        (torch.float16, "avg", 3, True),
        (torch.float16, "sum", 2, False),
        (torch.float16, "max", 3, False),
        (torch.bfloat16, "sum", 3, False),
    ],
)
def test_a_float16_sum_of_three_travels_as_float32(dtype, reduction, n, widened):
    sim, count = Simulator(dp=n, hardware=Hardware(link_bandwidth=1e9)), 9 << 20
    with sim.mesh.activate():
        torch.empty(count, dtype=dtype, device="cuda").reduce_("dp", reduction)
    report = sim.report()
    assert report.time == pytest.approx(2 * (n - 1) / n * count * (4 if widened else 2) / 1e9)
    assert report.peak_memory == 2 * count + widened * (16 << 20)


@pytest.mark.parametrize(("stage", "gigabytes"), [(1, "31.4"), (2, "16.6"), (3, "1.88")])
def test_zero_holds_what_its_paper_says(stage, gigabytes):
    """One step of mixed-precision Adam, on 7.5 billion parameters in 3 layers."""
    ranks, width = 64, 50_000
    sim = Simulator(dp=ranks)
    with sim.mesh.activate():
        rows = [torch.randn(width * width // ranks, **HALF) for _ in range(3)]
        masters = [row.float() for row in rows]
        optimizer = torch.optim.Adam(masters)
        whole = lambda row: row.reduce("dp", "stack").view(width, width)  # noqa: E731
        weights = rows if stage == 3 else [whole(row) for row in rows]
        del rows
        grads = []
        for kept, master in zip(weights, masters, strict=True):
            weight = (whole(kept) if stage == 3 else kept.detach()).requires_grad_()
            (torch.ones(1, width, **HALF) @ weight).sum().backward()
            own = weight.grad.view(ranks, -1).reduce("dp", "avg", scatter=True)
            grads.append(weight.grad if stage == 1 else own)
            master.grad = own.float()
            optimizer.step()
            master.grad = None
            kept.copy_(master if stage == 3 else whole(master.half()))
            del weight, own
    held = {rank.memory for rank in sim.report().ranks}
    assert [f"{nbytes / 1e9:.3g}" for nbytes in held] == [gigabytes]
