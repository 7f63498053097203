import collections
import math

import numpy
import pytest
import torch
from support import Gate, assert_same, per_rank
from torch import nn

import amonarch
from amonarch import distribute, fetch_all, fetch_shard, inspect


def arange(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


def write_through_views(x):
    row, column = x[1], x.t()[2]
    row.mul_(10)
    column += 0.5
    x[0, ::2] = 7
    x.view(-1)[-1].neg_()
    return x, row, column


def reshape_in_place(x):
    alias = x.detach()
    x.t_().unsqueeze_(0)
    out = x.new_empty(0)
    torch.mul(x, 2, out=out)
    return x, alias, out


def scalars_of_each_type(x):
    whole = x.long()
    return [whole + scalar for scalar in (1, 1.0, True, 2.5, 1j)] + [(x > 3) + True, whole / 2]


PROGRAMS = [
    write_through_views,
    reshape_in_place,
    scalars_of_each_type,
    lambda x: (x @ x.t()).softmax(-1).max(dim=0),
    lambda x: [x[i, j:] for i in range(-3, 3) for j in range(-5, 5)],
    lambda x: (x[x > 4], x.nonzero(), (x % 3).unique()),
    lambda x: (x[[2, 0]], x[torch.tensor([1])], x[..., None].expand(-1, -1, 2)),
    lambda x: (x[1:].as_strided((2, 2), (1, 2)), x[1].view(torch.int32), x.split([1, 2])),
    lambda x: (torch.complex(x, x).conj().imag, torch.cat([x, x.flip(0)]).contiguous()),
    lambda x: [x.add(x, alpha=alpha).clamp(-alpha, 20.0) for alpha in (1.0, 0.5, 2.0, 20.0, 3.0)],
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_match_local_torch(pair, program):
    # Repeated, since an op takes other paths once its plan and its code are cached.
    for _ in range(4):
        expected = program(arange(3, 4).to(pair.device))  # a GPU rounds otherwise than the CPU
        actual = program(distribute(arange(3, 4), pair))
        flat = [torch.utils._pytree.tree_leaves(tree) for tree in (actual, expected)]
        for ours, theirs in zip(*flat, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.storage_offset() == theirs.storage_offset() or not ours.numel()
        torch.testing.assert_close(
            inspect(actual, dp=1), expected, rtol=0, atol=0, check_device=False
        )


def test_the_default_dtype_is_followed(one):
    whole = distribute(torch.arange(1, 4), one)
    for dtype in [torch.float32] * 4 + [torch.float64] * 4 + [torch.float32]:
        torch.set_default_dtype(dtype)
        try:
            with one.activate():
                actual = (whole / 3, torch.ones(2))
            assert_same(inspect(actual), (torch.arange(1, 4) / 3, torch.ones(2)))
        finally:
            torch.set_default_dtype(torch.float32)


def test_autograd_matches_local_torch_inside_or_outside_activate(pair):
    def gradients(model, x):
        model(x)[1:, :2].square().sum().backward()
        return [p.grad for p in model.parameters()]

    def make():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))

    expected = gradients(make(), arange(3, 4))
    outside = gradients(*distribute((make(), arange(3, 4)), pair))
    remote = distribute((make(), arange(3, 4)), pair)
    with pair.activate():
        inside = gradients(*remote)
    torch.testing.assert_close(inspect([inside, outside]), [expected, expected])


def test_autograd_sees_a_write_to_a_saved_tensor(one):
    x, w = distribute((arange(3), arange(3).requires_grad_()), one)
    for _ in range(4):
        loss = (x * w).sum()
        x.add_(1.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


async def test_a_fetch_sees_the_values_at_its_point_of_the_program(one):
    x = distribute(torch.zeros(100_000), one)
    before = fetch_shard(x)
    x += 1
    assert (await fetch_shard(x)).min() == 1 and (await before).max() == 0


async def test_fetches_take_pytrees(mesh):
    Pair = collections.namedtuple("Pair", "a b")
    rank = mesh.rank(("dp", "tp"))
    tree = {"pair": Pair(rank, [rank * 2, "text"]), "local": torch.ones(1)}
    assert await fetch_shard(tree, {"dp": 1}, tp=1) == {"pair": Pair(3, [6, "text"]), "local": 1}
    assert [copy["pair"].a for copy in await fetch_all(tree)] == [0, 1, 2, 3]
    assert await amonarch.ready(tree) is tree and await fetch_shard([]) == []
    assert await fetch_all(rank.slice_mesh(tp=1)) == [1, 3]
    assert await fetch_shard([rank, mesh.slice(dp=0).rank("tp")], dp=1, tp=1) == [3, 1]


def test_blocking_reads_give_the_value_that_ranks_agree_on(mesh):
    x = distribute(torch.tensor([1.5, math.nan]), mesh)
    assert x[0].item() == float(x[0]) == 1.5 and bool(x[0]) and f"{x[0]:.2f}" == "1.50"
    assert math.isnan(x[1].item()) and x.tolist()[0] == 1.5
    numpy.testing.assert_array_equal(x.numpy(), [1.5, math.nan])
    assert torch.equal(x[:1], x[:1] * 1) is True


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.item(),
        bool,
        lambda t: t.tolist(),
        lambda t: t.numpy(),
        lambda t: f"{t:d}",
        lambda t: t.nonzero(),
        lambda t: torch.equal(t, t * 0),
    ],
)
def test_reads_refuse_ranks_that_disagree(mesh, read):
    with pytest.raises(amonarch.RanksDisagree, match=r"rank 0 .* rank 2 .*remote function"):
        read(mesh.rank("dp"))


def test_a_data_dependent_shape_needs_only_the_shape_to_agree(pair):
    x = per_rank(pair, [torch.tensor([1.0, 0, 2]), torch.tensor([0.0, 3, 4])])
    assert [t.tolist() for t in fetch_all(x[x > 0]).result()] == [[1, 2], [3, 4]]


def test_metadata_and_repr_never_block(one, tmp_path):
    with Gate(tmp_path) as gate:
        y = gate.hold(distribute(arange(2, 3), one)).t().sum(0)
        assert isinstance(y, amonarch.Tensor) and isinstance(y, torch.Tensor)
        assert (y.shape, y.mesh, y.stream.name) == ((2,), one, "main")
        assert "shape=(2,)" in repr(y) and f"{y}" == str(y)


def test_local_tensors_mix_by_torchs_rule_for_cpu_and_gpu(one):
    x, local = distribute(arange(3), one), arange(3)
    assert_same(inspect(x * torch.tensor(2.0)), local * 2)
    with pytest.raises(amonarch.LocalTensor, match=r"LOCAL_TENSOR.*'other'.*distribute"):
        x + local
    for write in (lambda: local.copy_(x), lambda: local[0].add_(x[0])):
        with pytest.raises(amonarch.LocalTensor, match="cannot be written"):
            write()
    with one.activate():
        assert type(local + local) is type(torch.zeros_like(local)) is torch.Tensor
        assert str(local) == "tensor([0., 1., 2.])"
        torch.testing.assert_close(inspect(x), local)
    assert x.cpu().mesh == one


@pytest.mark.parametrize("symbol", [*"+-*/@%&|^<>", "//", "**", "<<", ">>", "==", "!=", "<=", ">="])
@pytest.mark.cpu_only("CUDA has no product of integer vectors", symbol="@")
def test_operators_do_not_swallow_a_refusal(one, symbol):
    local = torch.arange(1, 4)
    names = {"x": distribute(local, one), "local": local, "scalar": torch.tensor(2)}
    statements = [f"x {symbol} local", f"local {symbol} x"]
    if symbol not in ("@", "<", ">", "==", "!=", "<=", ">="):
        statements += [f"x {symbol}= local", f"scalar {symbol}= x[0]"]
    for statement in statements:
        with pytest.raises(amonarch.LocalTensor):
            exec(statement, dict(names))
    assert_same(inspect(eval(f"x {symbol} x", names)), eval(f"local {symbol} local", names))


def test_misuse_raises_at_the_call_and_sends_nothing(mesh, one):
    x, short = distribute((arange(3), arange(2)), one)
    elsewhere = distribute(arange(3), mesh)

    def progress():
        amonarch.ready(x).result()
        return one.status().result()[0].first_uncompleted_ident["main"]

    before = progress()
    with pytest.raises(amonarch.WrongMesh, match=r"WRONG_MESH.*'other'.*to_mesh"):
        x + elsewhere
    with pytest.raises(RuntimeError, match="must match the size"):
        x + short
    with pytest.raises(IndexError):
        x[3]
    assert progress() == before + 1
    assert_same(inspect(x + x), arange(3) * 2)


def test_distribute_replicates_or_splits_a_snapshot(mesh):
    source = arange(4, 6)
    copies = distribute({"whole": source, "n": 3}, mesh)
    chunks = distribute(source.t(), mesh, split={"tp": 0, "dp": -1})
    source.zero_()
    assert_same(fetch_all(copies["whole"]).result(), [arange(4, 6)] * 4)
    expected = [part for half in arange(4, 6).t().chunk(2, 1) for part in half.chunk(2, 0)]
    assert_same(fetch_all(chunks).result(), expected)
    with pytest.raises(ValueError, match="does not split evenly"):
        distribute(arange(3), mesh, split={"dp": 0})
    with pytest.raises(ValueError, match="unknown dimension"):
        distribute(arange(4), mesh, split={"pp": 0})


def test_distribute_moves_a_module_in_place_and_keeps_ties(pair):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    assert distribute(model, pair) is model and model[2].weight is model[0].weight
    assert isinstance(model[0].weight, nn.Parameter) and model[1].running_var.mesh == pair
    assert [p.requires_grad for p in model[0].parameters()] == [True, False]
    assert_same(inspect(dict(model.state_dict())), expected)


def test_an_optimizer_made_before_distribute_is_refused(pair):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    distribute(model, pair)(distribute(arange(2), pair)).sum().backward()
    with pytest.raises(amonarch.LocalTensor, match="after distribute"):
        optimizer.step()


@pytest.mark.slow
def test_garbage_collection_and_drop_free_the_workers_memory(mesh, live_tensors):
    x = distribute(arange(4), mesh)
    view, copy = x[1:], x + 1
    assert live_tensors() == [3] * 4
    del copy
    assert live_tensors() == [2] * 4
    view.drop()
    assert live_tensors() == [0] * 4
    for use in (lambda: x + 1, lambda: fetch_shard(view), lambda: x.reduce("dp"), lambda: x[0]):
        with pytest.raises(amonarch.Dropped, match=r"(?s)DROPPED.*test_tensors.py.*view.drop\(\)"):
            use()
    x.drop()


@pytest.mark.parametrize("nbytes", [0, (1 << 20) + 1, 256 << 20, (2 << 30) + 5])
def test_transfers_of_any_size_arrive_intact(one, nbytes):
    pattern = torch.arange(251, dtype=torch.uint8)
    remote = distribute(pattern.repeat(nbytes // 251 + 1)[:nbytes], one)
    fetched = inspect(remote)
    remote.drop()
    whole = nbytes - nbytes % 251
    assert fetched.shape == (nbytes,) and torch.equal(fetched[whole:], pattern[: nbytes - whole])
    assert torch.equal(fetched[:whole].view(-1, 251), pattern.expand(whole // 251, 251))


async def test_a_large_fetch_gives_the_values_from_before_later_writes(one):
    def views(x):
        return [x, x.t(), x[1:], x[:, ::2], x.conj(), x.conj().imag, x[0].expand(2048, -1), x[0, 0]]

    local = torch.randn(2048, 1024, dtype=torch.complex64)
    remote = distribute(local, one)
    fetches = []
    for _ in range(3):
        fetches.append(amonarch.fetch_shard(views(remote)))
        remote.add_(1j)
    for fetch in fetches:
        assert_same(await fetch, views(local))
        local.add_(1j)


async def test_awaiting_a_large_tensor_moves_no_data(one):
    shell = one._world.controller.network
    with one.activate():
        x = torch.empty(256 << 20, dtype=torch.uint8)
    before = shell.bytes_received
    assert await x is x
    assert shell.bytes_received - before < 8192
