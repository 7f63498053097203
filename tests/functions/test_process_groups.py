import pytest
import torch
import torch.distributed as dist
from support import assert_same, fail_on, per_rank
from torch import nn

import amonarch
from amonarch import OpaqueRef, fetch_all, remote


def every_collective(group, device):
    torch.set_default_device(device)
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    first, other = dist.get_global_rank(group, 0), dist.get_global_rank(group, 1 - rank)
    mine = torch.arange(4.0) + 10 * rank
    out = {name: mine.clone() for name in ("all_reduce", "broadcast", "reduce", "all_to_all")}
    dist.all_reduce(out["all_reduce"], dist.ReduceOp.MAX, group, async_op=True).wait()
    dist.broadcast(out["broadcast"], first, group)
    dist.reduce(out["reduce"], first, group=group)
    dist.all_to_all_single(out["all_to_all"], mine, group=group)
    dist.all_gather(out.setdefault("all_gather", [mine + 0, mine + 0]), mine, group)
    dist.all_gather_into_tensor(out.setdefault("into", torch.empty(4 * size)), mine, group)
    dist.reduce_scatter_tensor(out.setdefault("shard", torch.empty(2)), mine, group=group)
    dist.reduce_scatter(out.setdefault("listed", torch.empty(2)), [*mine.chunk(2)], group=group)
    out["gather"] = None if rank else [mine + 0, mine + 0]
    dist.gather(mine, out["gather"], first, group)
    out["scatter"] = torch.empty(2)
    dist.scatter(out["scatter"], None if rank else [*mine.chunk(2)], first, group)
    dist.all_gather_object(out.setdefault("objects", [None, None]), {"rank": rank}, group)
    out["received"] = torch.empty(4)
    operations = [(dist.isend, mine), (dist.irecv, out["received"])]
    for work in dist.batch_isend_irecv([dist.P2POp(*op, other, group) for op in operations]):
        work.wait()
    out["stepped"] = torch.arange(6.0).view(2, 3) * (rank + 1)
    dist.all_reduce(out["stepped"][:, 1], group=group)
    dist.barrier(group)
    return isinstance(group, dist.ProcessGroup), dist.get_process_group_ranks(group), out


async def test_every_collective_works(mesh):
    group = mesh.process_group("dp")
    results = await remote(every_collective).call_on_all_and_fetch(group, mesh.device)
    a, b = torch.arange(4.0), torch.arange(4.0) + 10
    assert [result[:2] for result in results] == [(True, [0, 2]), (True, [1, 3])] * 2
    first, second = results[1][2], results[3][2]
    assert_same((first["reduce"], first["gather"]), (a + b, [a, b]))
    del second["reduce"], second["gather"]
    expected = {
        "all_reduce": b,
        "broadcast": a,
        "all_to_all": torch.cat([a[2:], b[2:]]),
        "all_gather": [a, b],
        "into": torch.cat([a, b]),
        "shard": (a + b)[2:],
        "listed": (a + b)[2:],
        "scatter": a[2:],
        "objects": [{"rank": 0}, {"rank": 1}],
        "received": a,
        "stepped": torch.tensor([[0.0, 3, 4], [6, 12, 10]]),
    }
    assert_same(second, expected)


async def test_an_all_to_all_of_lists(pair):
    def swapped(group, x):
        dist.all_to_all(rows := [*torch.empty_like(x)], [*x], group)
        return torch.stack(rows)

    if pair.device.type == "cpu" and torch.__version__ < "2.12":
        pytest.skip("this release's gloo has none")
    x = torch.randn(2, 2, 3)
    results = remote(swapped).call_on_all_and_fetch(pair.process_group("dp"), per_rank(pair, x))
    assert_same(await results, [*x.transpose(0, 1)])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="torch has it since 2.14")
async def test_a_gather_into_one_tensor(pair):
    def gathered(group, x):
        rows = None if group.rank() else x.new_empty(4, 3)
        dist.gather_single(x, rows, group=group, group_dst=0)
        return rows

    x = torch.randn(2, 2, 3)
    results = remote(gathered).call_on_all_and_fetch(pair.process_group("dp"), per_rank(pair, x))
    assert_same(await results, [x.view(4, 3), None])


async def test_members_may_differ_where_torch_lets_them(pair):
    def uneven(group, device):
        torch.set_default_device(device)
        rank, first, out = group.rank(), dist.get_global_rank(group, 0), {}
        dist.all_gather_object(out.setdefault("objects", [None] * 2), "x" * 99 * rank, group)
        dist.gather_object("y" * rank, out.setdefault("own", None if rank else [0, 0]), 0, group)
        for name in ("broadcast", "all_reduce", "sent"):  # from a matrix into a flat buffer
            out[name] = torch.zeros(6) if rank else torch.arange(6.0).view(2, 3)
        dist.broadcast(out["broadcast"], first, group)
        dist.all_reduce(out["all_reduce"], group=group)
        (dist.recv if rank else dist.send)(out["sent"], 2 - 2 * rank, group)
        parts = [torch.ones(1), torch.ones(2)]
        dist.reduce_scatter(out.setdefault("part", torch.empty(rank + 1)), parts, group=group)
        parts = [torch.ones(2), torch.ones(2)] if rank else [torch.ones(2)] * 2  # one tensor twice
        dist.reduce_scatter(out.setdefault("half", torch.empty(2)), parts, group=group)
        return out

    group = pair.process_group("dp")
    first, second = await remote(uneven).call_on_all_and_fetch(group, pair.device)
    assert (first["own"], second["objects"]) == (["", "y"], ["", "x" * 99])
    assert_same([second[n] for n in ("broadcast", "all_reduce", "sent")], [torch.arange(6.0)] * 3)
    assert [first["part"].tolist(), second["part"].tolist()] == [[2], [2, 2]]
    assert second["half"].tolist() == [2, 2]


async def test_the_group_of_all_ranks_is_the_default(mesh):
    def spmd(group):
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        return total

    assert await fetch_all(await remote(spmd)(mesh.process_group(()))) == [6] * 4
    with pytest.raises(amonarch.RemoteException, match="group="):
        await remote(spmd)(mesh.process_group("dp"))


def make_model():
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@remote(propagate="cached")
def gradient(model, x, failing_rank=None):
    if dist.get_rank() == failing_rank:
        raise ValueError("before the collective")
    model.value.zero_grad()
    model.value(x).square().mean().backward()
    return model.value.module[0].weight.grad


async def test_ddp_lives_in_an_opaque_ref_and_outlives_a_failure(pair):
    x, reference = torch.randn(2, 5, 3), make_model()
    reference(x).square().mean().backward()
    wrap = remote(
        lambda g: OpaqueRef(nn.parallel.DistributedDataParallel(make_model(), process_group=g))
    )
    model, batch = await wrap(pair.process_group("dp")), per_rank(pair, x)
    for _ in range(3):
        actual = await fetch_all(gradient(model, batch))
        torch.testing.assert_close(actual, [reference[0].weight.grad] * 2)

    def poke(model):
        if dist.get_rank() == 2:
            raise ValueError("before the collective")
        dist.barrier(model.value.process_group)

    with pytest.raises(ValueError, match="before the collective"):
        await remote(poke)(model)
    torch.testing.assert_close(await fetch_all(gradient(model, batch)), actual)


async def test_dtensor(mesh):
    def multiply(group, a, b):
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

        devices = DeviceMesh.from_group(group, a.device.type)
        a, b = distribute_tensor(a, devices, [Shard(1)]), distribute_tensor(b, devices, [Shard(0)])
        product = (a @ b).redistribute(placements=[Shard(0)])
        return product.redistribute(placements=[Shard(1)]).full_tensor(), a.to_local().shape

    a, b = torch.randn(4, 6), torch.randn(6, 2)
    product, shard = await remote(multiply)(
        mesh.process_group("tp"), *amonarch.distribute((a, b), mesh)
    )
    assert shard == (4, 3)
    torch.testing.assert_close(await fetch_all(product), [a @ b] * 4)


@remote(propagate=lambda group, x, *_: x.new_empty(group.size(), *x.shape))
def gather(group, x, failing_rank=None, point_to_point=False):
    if dist.get_rank() == failing_rank:
        raise ValueError("before the collective")
    if point_to_point:
        dist.recv(x + 0, failing_rank, group)
    rows = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(rows, x, group)
    return torch.stack(rows)


@pytest.mark.parametrize("how", ["raises", "raises before a send", "is skipped"])
async def test_a_failed_rank_leaves_no_peer_waiting(mesh, how):
    group, on_host = mesh.process_group(("dp", "tp")), mesh.rank(("dp", "tp"))
    for rank, device in [(3, "cpu"), (0, mesh.device), (1, mesh.device)]:
        x = on_host.to(device)
        if how == "is skipped":
            failed = gather(group, fail_on(rank, x, ValueError("before the collective")))
        else:
            failed = gather(group, x, rank, how != "raises")
        queued_behind = gather(group, x)
        with pytest.raises(ValueError, match="before the collective") as caught:
            await failed.slice_mesh(dp=1, tp=0)
        assert caught.value.rank == rank
        assert [row.tolist() for row in await fetch_all(queued_behind)] == [[0, 1, 2, 3]] * 4


async def test_misuse_is_refused(mesh, pair):
    group = mesh.process_group("tp")
    with pytest.raises(amonarch.WrongMesh, match="whole groups"):
        gather(group, pair.rank("dp"))
    with pytest.raises(amonarch.UsageError, match="call_on_all_and_fetch"):
        gather.call_on_shard_and_fetch(group, mesh.rank("tp"))
    with pytest.raises(ValueError, match="unknown dimension"):
        mesh.process_group("pp")
    part = mesh.slice(dp=1)
    assert (await fetch_all(gather(group, part.rank("tp"))))[0].tolist() == [0, 1]


def return_early(group):
    if dist.get_rank(group):
        dist.all_reduce(torch.ones(2), group=group)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (return_early, "rank 0: has returned\n  rank 2: calls allreduce of float32"),
        (lambda g: dist.all_reduce(torch.ones(2 + 99 * g.rank()), group=g), "the same sizes"),
        (lambda g: dist.new_group([0, 1, 2, 3]), "mesh.process_group"),
        (lambda g: dist.new_group([0, 9], backend="gloo"), "distinct ranks from 0 to 3"),
        (lambda g: dist.init_process_group("gloo"), "a group of all 4 ranks"),
    ],
)
async def test_a_mistake_in_spmd_code_is_an_error_and_no_hang(pair, fn, text):
    group = pair.process_group("dp")
    with pytest.raises(amonarch.RemoteException, match=text):
        await remote(fn)(group)
    assert (await fetch_all(gather(group, pair.rank("dp"))))[0].tolist() == [0, 1]


async def test_a_receive_into_a_view_does_not_block_the_send(pair):
    def swap(group):
        other, received = dist.get_global_rank(group, 1 - group.rank()), torch.zeros(2, 3).t()
        work = dist.irecv(received, other, group)
        dist.isend(torch.arange(6.0).view(3, 2) + other, other, group).wait()
        work.wait()
        return received

    assert_same(
        amonarch.inspect(await remote(swap)(pair.process_group())), torch.arange(6.0).view(3, 2)
    )


async def test_a_collectives_write_must_be_declared(pair):
    large = amonarch.distribute(torch.ones(1 << 19), pair)
    with pytest.raises(amonarch.RemoteException, match="mutates"):
        await remote(lambda g, t: dist.all_reduce(t, group=g))(pair.process_group(), large)
