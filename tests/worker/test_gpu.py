"""The CUDA paths, on two ranks. With one GPU, they share it."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import assert_same, cuda_mesh, fail_on, pids_of
from torch import nn

import amonarch
from amonarch import Stream, distribute, fetch_all, inspect

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    with cuda_mesh(gpu=2) as mesh:
        yield mesh


@pytest.mark.parametrize("numel", [4, 1 << 24])
def test_tensors_go_to_the_gpu_and_back(gpus, numel):
    local = torch.randn(2, numel).t()
    x = distribute(local, gpus)
    assert x.is_cuda and not x.cpu().is_cuda
    assert_same(inspect([x, x.cpu().cuda() * 2]), [local, local * 2])
    with gpus.activate():
        assert torch.tensor([1.0, 2.0], device="cuda").sum().item() == 3


def test_a_borrow_orders_real_streams(gpus):
    side, x = Stream("side"), distribute(torch.zeros(1 << 26), gpus)
    for _ in range(20):
        x.add_(1)
        lent, borrow = side.borrow(x, mutable=True)
        with borrow, side.activate():
            lent.mul_(2).sub_(1).div_(2).add_(0.5)
    assert inspect((x.min(), x.max())) == (20, 20)


@pytest.mark.parametrize("backend", [None, "cudagraphs", "inductor"])
@pytest.mark.timeout(600)
def test_training_matches_the_cpu(gpus, backend):
    def losses(place, wrap):
        torch.manual_seed(0)
        model, x = place(
            (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)), torch.randn(4, 8))
        )
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        @wrap
        def step():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return inspect([step() for _ in range(8)])

    actual = losses(
        lambda tree: distribute(tree, gpus), amonarch.compile(warmup=1, backend=backend)
    )
    torch.testing.assert_close(actual, losses(lambda tree: tree, lambda fn: fn))


def test_dropout_follows_the_seed(gpus):
    x = distribute(torch.ones(1000), gpus)

    def draw():
        torch.manual_seed(0)
        return inspect([nn.functional.dropout(x), nn.functional.dropout(x)])

    first = draw()
    assert_same(draw(), first)
    assert not torch.equal(*first)


def test_nccl_collectives_sends_and_failures(gpus):
    x = distribute(torch.arange(4.0).view(2, 2), gpus, {"gpu": 0})[0]
    assert inspect(x.reduce("gpu")).tolist() == [2, 4]
    assert fetch_all(x.reduce("gpu", "max", scatter=True)).result() == [2, 3]
    assert inspect(x.slice_mesh(gpu=1).to_mesh(gpus)).tolist() == [2, 3]
    with pytest.raises(ValueError, match="planned"):
        inspect(fail_on(1, x).reduce("gpu").slice_mesh(gpu=0))
    total = amonarch.remote(lambda group, t: dist.all_reduce(t, group=group), mutates=["t"])
    total(gpus.process_group("gpu"), x).result()
    assert inspect(x).tolist() == [2, 4]


@pytest.mark.parametrize("waiting_in", ["reduce", "send", "hosted"])
def test_a_survivor_leaves_nccl_and_meets_the_replacement(gpus, waiting_in):
    def dawdle(t):
        time.sleep(600 * int(os.environ["RANK"]))
        return t.clone()

    def communicate(t):
        if waiting_in == "reduce":
            return t.reduce("gpu")
        if waiting_in == "send":
            return t.slice_mesh(gpu=0).to_mesh(gpus) * 2
        total = amonarch.remote(lambda g, t: dist.all_reduce(t, group=g), mutates=["t"])
        total(gpus.process_group("gpu"), t := t.clone())
        return t

    local = torch.arange(float(1 << 22))
    x, kept = distribute(local, gpus), distribute(local, gpus.slice(gpu=0))
    assert_same(inspect(communicate(x)), local * 2)
    pids = pids_of(gpus)
    stuck = fetch_all(communicate(amonarch.remote(dawdle, propagate=torch.clone)(x)))
    with pytest.raises(TimeoutError):
        stuck.result(1)
    os.kill(pids[1], signal.SIGKILL)
    assert isinstance(stuck.exception(), amonarch.WorkerLost)
    assert_same(inspect(kept + 1), local + 1)
    gpus.restart().result()
    gpus.pose_as_hosts()
    x.copy_(distribute(local + 1, gpus))
    assert_same(fetch_all(communicate(x)).result(), [local * 2 + 2] * 2)


def test_a_device_side_assert_is_named_and_a_restart_mends_it(gpus):
    first = gpus.slice(gpu=0)
    x, index = distribute([torch.ones(2), torch.tensor([5])], first)
    with pytest.raises(amonarch.WorkerLost, match=r"(?s)cannot use its GPU.*out of range"):
        amonarch.inspect(x.index_select(0, index))
    gpus.restart().result()
    gpus.pose_as_hosts()
    assert inspect(gpus.rank("gpu").reduce("gpu")) == 1
