"""Each handle knows how its ranks relate, and per-rank programs are safer for it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import distribute

OWN = {"dp": "own"}


def rows(mesh, *shape):
    """Ones, which each `dp` coordinate has of its own."""
    return distribute(torch.ones(2 * shape[0], *shape[1:]), mesh, split={"dp": 0})


def differs_along(tensor):
    first, along_tp, along_dp, _ = amonarch.fetch_all(tensor).result()
    others = {"dp": along_dp, "tp": along_tp}
    return {name: "own" for name, other in others.items() if not torch.equal(first, other)}


def test_results_relate_as_their_operands_do(mesh):
    own = rows(mesh, 3)
    with mesh.activate():
        equal = torch.arange(3.0, device=mesh.device)
        for result in (equal, equal.exp(), torch.empty(2), torch.zeros_like(own), equal.nonzero()):
            assert result.sharding == {}
        for result in (own + equal, own[1:], own.nonzero(), torch.empty_like(own)):
            assert result.sharding == OWN
        assert (own * mesh.rank("tp")).sharding == {"dp": "own", "tp": "own"}
        assert own.reduce("dp").sharding == {}


def test_a_write_changes_every_alias(mesh):
    own = rows(mesh, 3)
    with mesh.activate():
        base = torch.zeros(2, 3, device=mesh.device)
    aliases = base, base.t(), base[1], base.data
    base[0].add_(own)
    assert [alias.sharding for alias in aliases] == [OWN] * 4
    base[1].zero_()  # the other row still differs
    assert base.sharding == OWN
    base.t().zero_()
    assert [alias.sharding for alias in aliases] == [{}] * 4
    lent, borrow = (side := amonarch.Stream("side")).borrow(base, mutable=True)
    with borrow, side.activate():
        lent.add_(mesh.rank("dp"))
    assert base.sharding == OWN
    base.data = torch.zeros_like(base)
    assert base.sharding == {} and aliases[1].sharding == OWN


def test_the_items_of_a_list_keep_their_own_relations(mesh):
    tensors = [distribute(torch.ones(3), mesh), rows(mesh, 3), distribute(torch.ones(3), mesh)]
    torch._foreach_add_(tensors, [tensors[0], tensors[2], tensors[1]])
    assert [tensor.sharding for tensor in tensors] == [{}, OWN, OWN]
    assert [tensor.sharding for tensor in torch._foreach_neg(tensors)] == [{}, OWN, OWN]


def test_a_replay_changes_relations_as_its_body_did(mesh):
    with mesh.activate():
        total = torch.zeros(3, device=mesh.device)
    view, add = total[1:], amonarch.compile(lambda x: (total.add_(x), total * 2)[1])
    for _ in range(3):
        assert add(torch.ones_like(total)).sharding == {} == view.sharding
        assert add(rows(mesh, 3)).sharding == OWN == view.sharding
        assert add(torch.ones_like(total)).sharding == OWN
        total.zero_()


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "channels": lambda x: F.dropout1d(x.view(1, -1, 1), 0.5),
    "like": torch.rand_like,
    "in place": lambda x: x.clone().normal_(),
    "multinomial": lambda x: torch.multinomial(x, 8),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_random_op_on_values_that_differ_draws_differently(mesh, draw):
    with mesh.activate():
        equal = torch.ones(64)
    for tensor, expected in ((equal, {}), (rows(mesh, 64), OWN)):
        drawn = draw(tensor)
        assert differs_along(drawn) == drawn.sharding == expected
        with mesh.vary_rng("tp"):
            drawn = draw(tensor)
        assert differs_along(drawn) == drawn.sharding == {**expected, "tp": "own"}


@pytest.mark.parametrize("propagate", [None, lambda x, group=None: x * 1])
async def test_a_remote_functions_result_draws_as_its_arguments_do(mesh, propagate):
    @amonarch.remote(propagate=propagate)
    def summed(x, group=None):
        x = x.clone()
        if group is not None:
            torch.distributed.all_reduce(x, group=group)
        return x

    async def draws_along(*args):
        result = summed(*args)
        return differs_along(F.dropout(await result if propagate is None else result))

    own = rows(mesh, 64)
    with mesh.activate():
        equal = torch.ones(64)
        assert await draws_along(equal) == {} and await draws_along(own) == OWN
        assert await draws_along(own, mesh.process_group("dp")) == {}
        assert await draws_along(own * (mesh.rank("tp") + 1), mesh.process_group("tp")) == OWN
    await amonarch.remote(lambda x: x.mul_(2).dim(), mutates=["x"])(own)
    assert differs_along(F.dropout(own)) == OWN


@pytest.mark.slow
@pytest.mark.parametrize("promised", [False, True])
async def test_a_pipes_data_draws_differently_where_it_differs(mesh, promised):
    def read(pipe):
        yield {"batch": torch.full((64,), 1.0 + pipe.ranks["dp"]), "same": torch.ones(64)}

    shaped = amonarch.remote_generator(read)(read)
    with mesh.activate(), shaped() if promised else amonarch.create_pipe(read) as pipe:
        (message,) = [message async for message in pipe]
    assert differs_along(F.dropout(message["batch"]) > 0) == OWN
    assert differs_along(F.dropout(message["same"])) == {}


def test_copies_draw_alike_in_a_buffer_that_also_holds_values_that_differ(mesh):
    with mesh.activate():
        flat = torch.zeros(128)
    with mesh.vary_rng("tp"):
        flat[:64].normal_()
    assert differs_along(flat) == flat.sharding == {"tp": "own"}
    assert not differs_along(flat[64:].normal_()) and not differs_along(F.dropout(flat[64:]))


def test_a_batch_that_differs_in_part_draws_differently(mesh):
    with mesh.activate():
        tokens, padded = torch.ones(4, 32), torch.ones(4, 32)
    tokens[:, 1:] = rows(mesh, 4, 31)
    tokens[:, 0] = 2
    padded[:3] = rows(mesh, 3, 32)
    for batch in (tokens, padded):
        assert differs_along(F.dropout(batch + 1)) == OWN


def test_draws_under_another_mesh_are_known_to_differ(mesh):
    with mesh.activate(), mesh.rename(dp="data").vary_rng("data"):
        drawn = torch.rand(8)
    assert differs_along(drawn) == drawn.sharding == OWN


def test_a_recomputation_draws_what_its_forward_drew(mesh):
    x = rows(mesh, 64).requires_grad_()
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    torch.testing.assert_close(*amonarch.fetch_all([x.grad, y]).result()[2])


def test_sync_batch_norm_refuses_values_that_differ(mesh):
    synced, plain = distribute([nn.SyncBatchNorm(3), nn.BatchNorm1d(3)], mesh)
    x = rows(mesh, 4, 3)
    with pytest.raises(amonarch.UsageError, match=r"shard\(batch, mesh, dp=0\)"):
        synced(x)
    assert synced.running_mean.sharding == {}
    assert synced(x.reduce("dp")).sharding == {}
    assert plain(x).sharding == synced.eval()(x).sharding == OWN


@pytest.mark.parametrize("rows", [(2, 1, 2, 1, 2), (1, 1, 1, 2, 1)])
def test_a_replay_knows_as_much_of_a_written_argument_as_eager_code(pair, rows):
    """All of a tensor becomes equal, but a row shares its relation with the rest."""
    (name,) = pair.names

    def summed(last):
        return last[0].reduce_(name)

    compiled = amonarch.compile(summed)
    for count in rows:
        local = torch.arange(6.0 * count).view(2 * count, 3)
        eager, ours = (
            run(amonarch.distribute(local.clone(), pair, {name: 0})[-1:])
            for run in (summed, compiled)
        )
        assert ours.sharding == eager.sharding == ({} if count == 1 else {name: "own"})
        assert torch.equal(amonarch.inspect(ours), local[count - 1] + local[-1])
