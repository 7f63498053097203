"""Sums of half precision are rounded once, at the end."""

import pytest
import torch
import torch.distributed as dist
from support import assert_same, per_rank

import amonarch
from amonarch import fetch_all, remote


def skip_on_cuda(mesh):
    if torch.device(mesh.device).type == "cuda":
        pytest.skip("NCCL adds in the tensor's own dtype")


def rows_of(dtype):
    """Columns that overflow float16, and that lose their small terms in either dtype."""
    columns = [[40000] * 4, [60000, 60000, -60000, -59000], [2048, 1, 1, 1], [1, 1, 1, 256]]
    return torch.tensor(columns).T.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("reduction", "local"), [("avg", torch.mean), ("sum", torch.sum)])
async def test_reduce(mesh, pair, dtype, reduction, local):
    if dtype is torch.bfloat16:
        skip_on_cuda(mesh)
    rows, dims = rows_of(dtype), ("dp", "tp")
    expected, x = local(rows.float(), 0).to(dtype), per_rank(mesh, rows)
    replayed = amonarch.compile(lambda x: x.reduce(dims, reduction))
    for result in [x.reduce(dims, reduction), *(replayed(x) for _ in range(4))]:
        assert_same(await fetch_all(result), [expected] * 4)
    scattered = per_rank(mesh.flatten("n"), rows).reduce("n", reduction, scatter=True)
    assert_same(await fetch_all(scattered), list(expected))
    two = per_rank(pair, rows[:2]).reduce("dp", reduction)
    assert_same(await fetch_all(two), [local(rows[:2].float(), 0).to(dtype)] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("op", "local"), [("AVG", torch.mean), ("SUM", torch.sum)])
async def test_process_groups(mesh, dtype, op, local):
    def reduce(group, mine):
        how = getattr(dist.ReduceOp, op)
        everywhere, at_root, part = mine.clone(), mine.clone(), mine.new_empty(1)
        future = dist.all_reduce(everywhere, how, group, async_op=True).get_future()
        dist.reduce(at_root, 3, how, group)
        dist.reduce_scatter_tensor(part, mine, how, group)
        return everywhere, future.wait()[0], at_root, part

    skip_on_cuda(mesh)
    rows = rows_of(dtype)
    expected, group = local(rows.float(), 0).to(dtype), mesh.process_group(("dp", "tp"))
    results = await remote(reduce).call_on_all_and_fetch(group, per_rank(mesh, rows))
    assert_same(results[3], (expected, expected, expected, expected[3:]))


async def test_ddp_in_half_precision(pair):
    def gradient(group):
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        wrapped(torch.full((1, 1), 1 + 2 * group.rank(), dtype=torch.bfloat16)).sum().backward()
        return model.weight.grad.item()

    skip_on_cuda(pair)
    assert await remote(gradient).call_on_all_and_fetch(pair.process_group("dp")) == [2, 2]
