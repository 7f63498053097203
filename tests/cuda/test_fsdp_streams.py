"""Under `fsdp`, gathers run beside the compute, and a device that lags costs no memory."""

import contextlib

import pytest
import rig
import torch
from support import call_on_all, eventually
from torch import nn

import amonarch

LAYERS, WIDTH = 10, 1536
BLOCK_BYTES = 4 * WIDTH**2


def sharded(two, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    amonarch.parallelize(model, two, fsdp="gpu", **options)
    with two.activate():
        return model, amonarch.shard(torch.empty(7, WIDTH, device="cuda"), two, gpu=0)


def settle(two, pids):
    eventually(lambda: not any(rank.running for rank in two.status().result()))
    eventually(lambda: not any(counts.unfinished for counts in rig.counts(pids)))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_block_computes_while_the_next_is_still_being_gathered(two, direction):
    (model, x), pids, overlaps = sharded(two), rig.pids(two), []
    model.requires_grad_(False)  # so that the only collectives are the gathers
    x.requires_grad_()
    model(x).sum().backward()
    holding = contextlib.ExitStack()

    def before(tensor):
        amonarch.ready(tensor).result()
        settle(two, pids)
        holding.enter_context(rig.hold_collectives(pids))

    def after(tensor):
        with holding:
            amonarch.ready(tensor).result(timeout=30)
            eventually(lambda: all(counts.unfinished_collectives for counts in rig.counts(pids)))
            overlaps.append(direction)

    def watch(module, args, result):
        if direction == "forward":
            after(result)
        else:
            result.register_hook(before)
            args[0].register_hook(after)

    if direction == "forward":
        model[5].register_forward_pre_hook(lambda module, args: before(args[0]))
    model[5].register_forward_hook(watch)
    model(x).sum().backward()
    amonarch.ready(x.grad).result()
    assert overlaps == [direction]


def allocator_peaks():
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    return peaks


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_memory_stays_bounded_while_the_device_lags(two, dtype, compiled):
    (model, x), pids = sharded(two, dtype=dtype), rig.pids(two)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = amonarch.compile(step) if compiled else step
    for _ in range(4):
        step()
    amonarch.ready(model).result()
    settle(two, pids)
    call_on_all(two, allocator_peaks)
    idle, reserved = call_on_all(two, allocator_peaks)[0]
    before = rig.counts(pids)[0]
    with rig.hold(pids):
        for _ in range(3):
            step()
        eventually(lambda: (rig.counts(pids)[0] - before).collectives >= 3 * 2 * LAYERS)
    amonarch.ready(model).result()
    peak, reserved_now = call_on_all(two, allocator_peaks)[0]
    gradients = LAYERS * BLOCK_BYTES // 2
    assert peak - idle <= gradients + 5 * BLOCK_BYTES
    assert reserved_now - reserved <= 2 * BLOCK_BYTES
