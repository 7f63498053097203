"""The CUDA paths. Those that need two GPUs are skipped with one."""

import pytest
import torch
import torch.distributed as dist
from support import assert_same, fail_on
from torch import nn

import amonarch
from amonarch import Stream, distribute, fetch_all, inspect

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module")
def gpus():
    with amonarch.local_mesh(gpu=min(2, torch.cuda.device_count())) as mesh:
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


@two_gpus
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
