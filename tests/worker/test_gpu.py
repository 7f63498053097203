"""The CUDA paths, on two ranks. With one GPU, they share it."""

import contextlib
import copy
import os
import signal
import time

import pytest
import rig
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


def slowly(tensor):
    """A copy, behind a kernel that keeps the device busy for about half a second."""

    def copy(tensor):
        torch.cuda._sleep(10**9)
        return tensor.clone()

    return amonarch.remote(copy, propagate=torch.clone)(tensor)


def test_a_copy_to_the_host_has_landed_before_it_is_read(gpus):
    local = torch.arange(1.0, 5)
    host = slowly(distribute(local, gpus)).to("cpu", non_blocking=True)
    assert inspect(host).tolist() == local.tolist()
    host = slowly(distribute(local + 4, gpus)).to("cpu", non_blocking=True)
    assert inspect(host.sum()) == 26


def test_a_large_ring_exchange_does_not_deadlock(gpus):
    def swap(group, sent):
        other, received = 1 - dist.get_rank(group), torch.empty_like(sent)
        calls = [dist.P2POp(dist.isend, sent, other, group)]
        calls.append(dist.P2POp(dist.irecv, received, other, group))
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return received[-1].item()

    x = distribute(torch.arange(2.0).repeat_interleave(1 << 22), gpus, {"gpu": 0})
    swapping = amonarch.remote(swap).call_on_all_and_fetch(gpus.process_group("gpu"), x)
    assert swapping.result() == [1, 0]


def test_a_hook_in_backward_has_the_default_group(gpus):
    def size_seen_by_hook(group, x):
        sizes, doubled = [], x.clone().requires_grad_() * 2
        doubled.register_hook(lambda _: sizes.append(dist.get_world_size()))
        doubled.sum().backward()
        return sizes

    x, call = distribute(torch.ones(4), gpus), amonarch.remote(size_seen_by_hook)
    assert call.call_on_all_and_fetch(gpus.process_group("gpu"), x).result() == [[2], [2]]


def efficient_attention(query, _):
    options = (None, None, None, None, None, 0.0, 0, True)
    query = query.view(2, 5, 1, 8)
    return torch.ops.aten._efficient_attention_forward(query, query, query, *options, scale=1.0)[0]


def ctc_loss(scores, _):
    targets = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    return nn.functional.ctc_loss(scores.log_softmax(2), targets, [5, 4], [2, 1])


@pytest.mark.parametrize("call", [efficient_attention, ctc_loss, lambda x, lstm: lstm(x)[0]])
def test_an_op_that_reads_the_host_matches_local_cuda(gpus, call):
    def gradient(x, lstm):
        result = call(x.requires_grad_(), lstm)
        return result.detach(), *torch.autograd.grad(result.square().sum(), x)

    x, lstm = torch.randn(5, 2, 8), nn.LSTM(8, 8, 2)
    expected = gradient(x.cuda(), copy.deepcopy(lstm).cuda())
    inputs = distribute((x, lstm), gpus)
    with gpus.activate():
        actual = inspect(gradient(*inputs))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-2, atol=1e-2)


def test_a_sum_that_a_death_cut_short_is_not_returned(gpus):
    def stall_second(tensor):
        torch.cuda._sleep(10**11 * int(os.environ["RANK"]))
        return tensor.clone()

    x, pids = distribute(torch.ones(4), gpus), pids_of(gpus)
    assert inspect(x.reduce("gpu")).tolist() == [2] * 4
    with rig.hold_collectives(pids[1:]) if rig.ACTIVE else contextlib.nullcontext():
        first = amonarch.remote(stall_second, propagate=torch.clone)(x).reduce("gpu")
        x.reduce("gpu")
        total = amonarch.fetch_shard(first.slice_mesh(gpu=0))
        with pytest.raises(TimeoutError):
            total.result(2)
        os.kill(pids[1], signal.SIGKILL)
        assert isinstance(total.exception(), amonarch.WorkerLost)
    gpus.restart().result()
    gpus.pose_as_hosts()
