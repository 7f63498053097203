"""Groups that a function makes, borrowed objects, generators and the status, on a device."""

import pytest
import rig
import torch
import torch.distributed as dist
from support import call_on_all, fail_on

import amonarch
from amonarch import OpaqueRef, Stream, remote


@remote
def make_groups(group):
    return OpaqueRef([dist.new_group(ranks) for ranks in ([0, 1], [1, 2])])


@remote
def reduce_in_each(groups, failing=None):
    if dist.get_rank() == failing:
        raise KeyError("before the collectives")
    x = torch.ones(24, device="cuda")
    for group in groups.value:
        if dist.get_rank(group) >= 0:
            dist.all_reduce(x, group=group)
    return x


async def test_new_groups_run_on_nccl_and_outlive_a_failure(eight):
    three = eight.slice(gpu=slice(3))
    groups = await make_groups(three.process_group())
    for failing in (2, 1):
        before = [len(calls) for calls in rig.collectives(three)]
        await amonarch.ready(await reduce_in_each(groups))
        calls = [calls[seen:] for calls, seen in zip(rig.collectives(three), before, strict=True)]
        assert [sum(call.count == 24 for call in own) for own in calls] == [1, 2, 1]
        with pytest.raises(KeyError, match="before the collectives"):
            await amonarch.ready(await reduce_in_each(groups, failing))


async def test_a_borrowed_object_changes_hands_without_a_race(one):
    @remote(mutates=["box"])
    def doubled(box):
        for _ in range(3):
            box.value = box.value * 2
            yield box.value.shape

    with one.activate():
        box = await remote(lambda: OpaqueRef(torch.ones(1 << 16, device="cuda")))()
    for name in ("side", "other"):
        lent, borrow = Stream(name).borrow(box, mutable=True)
        with borrow, Stream(name).activate():
            assert [shape async for shape in doubled.iterate(lent)] == [(1 << 16,)] * 3
        assert len([shape async for shape in doubled.iterate(box)]) == 3


async def test_the_status_has_the_devices_memory(one):
    with one.activate():
        held = await remote(lambda: OpaqueRef(torch.empty(50 << 20, device="cuda")))()
    (rank,) = await one.status()
    assert held and 200 << 20 <= rank.device_bytes < rank.device_capacity
    assert "device" in str(rank)


def test_a_function_runs_beside_a_failed_gradient_that_it_does_not_use(one):
    weight = amonarch.distribute(torch.ones(2), one).requires_grad_()
    weight.grad = fail_on(0, weight.detach())
    assert call_on_all(one, torch.Tensor.tolist, weight) == [[1, 1]]
    with pytest.raises(ValueError, match="planned"):
        call_on_all(one, lambda weight: weight.grad.tolist(), weight)
