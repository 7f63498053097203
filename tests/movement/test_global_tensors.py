"""The ways into global tensors and out of them."""

import collections
import copy
import inspect
import itertools
import operator

import pytest
import torch
from support import per_rank
from torch import nn

import amonarch
from amonarch import RanksDisagree, Stream, UsageError, assemble, fetch, fetch_all, local, shard
from amonarch.protocol.data import Data


def same(handle, expected):
    torch.testing.assert_close(fetch(handle).result(), expected)


SPLITS = [{}, {"dp": 0}, {"tp": -1}, {"dp": 1, "tp": 0}, {"dp": 0, "tp": 0}]


@pytest.mark.parametrize("shape", [(4, 8), (5, 3), (1, 1), (0, 2)])
def test_any_size_splits_and_comes_back(mesh, shape):
    for value in (torch.randn(shape), torch.randn(shape[::-1]).t(), torch.randn(shape) > 0):
        tensors = [shard(value, mesh, dims) for dims in SPLITS]
        assert all(tensor.shape == shape for tensor in tensors)
        same(tensors, [value] * len(SPLITS))
        assert tensors[3].tolist() == value.tolist()


def test_parts_come_with_no_padding(mesh):
    x = shard(torch.arange(5), mesh, dp=0, tp=0)
    assert [part.tolist() for part in fetch_all(x).result()] == [[0, 1], [2], [3, 4], []]
    assert amonarch.fetch_shard(x, tp=1).result().tolist() == [2]
    assert [p.tolist() for p in fetch_all(x.slice_mesh(dp=1)).result()] == [[3, 4], []]
    with pytest.raises(UsageError, match="only some parts"):
        fetch(x.slice_mesh(dp=1))


def test_a_remote_tensor_is_split_anew_on_any_mesh(mesh):
    value = torch.randn(5, 6)
    flat = mesh.flatten("all")
    targets = [(mesh, dims) for dims in SPLITS]
    targets += [(flat, {"all": 1}), (flat.slice(all=slice(1, 4)), {"all": 0})]
    targets += [(mesh.slice(dp=1), {"tp": 0}), (mesh.slice(dp=1, tp=0), {})]
    pairs = list(itertools.product(targets, repeat=2))
    moved = [shard(shard(value, *start), *end) for start, end in pairs]
    assert [tensor.mesh for tensor in moved] == [end[0] for _, end in pairs]
    same(moved, [value] * len(pairs))


def test_each_rank_is_sent_only_its_part(mesh, monkeypatch):
    sent, snapshot = [], Data.snapshot
    monkeypatch.setattr(Data, "snapshot", lambda part: sent.append(part.shape) or snapshot(part))
    shard(torch.zeros(7, 6), mesh, dp=0)
    assert sent == [(4, 6), (4, 6)]


def test_trees_keep_their_classes_and_their_other_leaves(mesh):
    class Encoding(collections.UserDict):
        pass

    ids, scale = torch.arange(6).view(3, 2), torch.tensor(2.0)
    batch = shard(Encoding(ids=ids, scale=scale, names=["a", "b", "c"]), mesh, {"dp": 0})
    assert (batch["ids"].sharding, batch["scale"].sharding) == ({"dp": 0}, {})
    back = fetch(batch).result()
    assert type(back) is Encoding and back["names"] == ["a", "b", "c"]
    assert torch.equal(back["ids"], ids) and back["scale"] == 2


def test_a_module_is_changed_in_place_and_fetched_whole(mesh):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model(torch.randn(4, 3)).square().sum().backward()
    expected, grads = copy.deepcopy(model.state_dict()), [p.grad for p in model.parameters()]
    assert shard(model, mesh, dp=0) is model
    parameters = list(model.parameters())
    for target, dims in ((mesh, {"dp": 0}), (mesh, {"tp": -1}), (mesh.slice(dp=1), {"tp": 0})):
        shard(model, target, dims)
        assert all(map(operator.is_, model.parameters(), parameters))
        weight = model[2].weight
        assert weight.mesh is target and weight.grad.sharding == weight.sharding != {}
        fetched = fetch(model).result()
        assert fetched[0].weight is fetched[2].weight and type(fetched[0].weight) is nn.Parameter
        torch.testing.assert_close(fetched.state_dict(), expected)
        same([p.grad for p in parameters], grads)


def test_gradients_flow_back_through_any_move(mesh):
    value, weights = torch.randn(2, 5, 3)
    three = mesh.flatten("all").slice(all=slice(3))
    for target, dims in ((mesh, {}), (mesh, {"tp": 0}), (three, {"all": 1}), (three, {})):
        for start in SPLITS[:4]:
            x = shard(value, mesh, start).requires_grad_()
            for through in (x, x * 1):
                (shard(through, target, dims) * shard(weights, target, dims)).sum().backward()
            assert x.grad.sharding == x.sharding
            same(x.grad, 2 * weights)


def test_a_move_has_second_derivatives_and_a_batch_rule(mesh):
    value = torch.randn(3, 4)
    x = shard(value, mesh, dp=0).requires_grad_()
    (first,) = torch.autograd.grad(shard(x, mesh, tp=1).pow(3).sum(), x, create_graph=True)
    assert first.sharding == {"dp": 0}
    same(torch.autograd.grad(first.sum(), x)[0], 6 * value)
    rows = torch.vmap(lambda row: shard(row, mesh, tp=0) * 2)(x.detach())
    assert rows.sharding == {"tp": 1}
    same(rows, value * 2)


def test_ranks_must_agree_on_their_own_values(mesh):
    own = mesh.rank("tp") * shard(torch.ones(2), mesh)
    assert own.sharding == {"tp": "own"}
    with pytest.raises(RanksDisagree, match=r"rank 0.*rank 1.*assemble"):
        fetch(own).result()
    same(own * 0, torch.zeros(2))
    same(own.slice_mesh(tp=1), torch.ones(2))
    with pytest.raises(RanksDisagree):
        fetch(assemble(own, dp=0)).result()


def test_a_partial_sum_is_never_fetched(mesh):
    def partial():
        return assemble(mesh.rank("dp") + 1.0, dp="partial")

    assert partial().sharding == {"dp": "partial"}
    assert fetch_all(partial()).result() == [3] * 4
    assert amonarch.inspect(partial(), dp=1) == partial().item() == 3
    assert fetch_all(local(partial())).result() == [3] * 4
    assert amonarch.remote(float).call_on_all_and_fetch(partial()).result() == [3] * 4
    total = partial()
    with Stream("other").activate():
        same(total, torch.tensor(3.0))


def test_local_shares_memory_and_assemble_undoes_it(mesh):
    value = torch.randn(4, 6)
    x = shard(value, mesh, dp=1, tp=0)
    part = x.local()
    assert (part.shape, part.sharding) == ((2, 3), {"dp": "own", "tp": "own"})
    part.mul_(2)
    same([x, assemble(part, dp=1, tp=-2)], [2 * value] * 2)
    same(assemble(shard(value, mesh), dp=0, tp="partial"), torch.cat([2 * value] * 2))


class Doubled(torch.autograd.Function):
    """Through remote functions, of whose results nothing is known."""

    @staticmethod
    def forward(ctx, x):
        return amonarch.remote(torch.mul, propagate="mocked")(x, 2)

    backward = forward


@pytest.mark.parametrize("double", [lambda x: x * 2, Doubled.apply])
@pytest.mark.parametrize("how", [0, "partial"])
def test_gradients_flow_through_code_for_each_rank(mesh, how, double):
    values = [torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
    x, w = shard(values[0], mesh, dp=0), shard(values[1], mesh)
    y = assemble(double(local(x) * local(w)), dp=how, tp="equal")
    (y.square().sum() + w.sum()).backward()
    expected = 2 * values[0] * values[1]
    expected = expected if how == 0 else expected[:2] + expected[2:]
    (expected.square().sum() + values[1].sum()).backward()
    same([y.detach(), x.grad, w.grad], [expected.detach(), *(value.grad for value in values)])
    assert x.grad.sharding["dp"] == 0 and "dp" not in w.grad.sharding


def test_autograd_knows_that_a_part_is_an_alias(pair):
    x = shard(torch.ones(2), pair, dp=0).requires_grad_()
    with pytest.raises(RuntimeError, match="view"):
        local(x * 2).mul_(3)
    y = x.exp()
    with torch.no_grad():
        local(y).mul_(3)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_local_makes_a_modules_parameters_each_ranks_own(mesh):
    model = shard(nn.Linear(2, 4), mesh, tp=0)
    weight, x = model.weight, shard(torch.ones(2), mesh)
    earlier = model(x).sum()  # its graph knows the weight's whole shape
    earlier.backward()
    assert local(model) is model and model.weight is weight and weight.shape == (2, 2)
    assert weight.sharding == {"dp": "own", "tp": "own"}
    model(x).sum().backward()
    assemble(model, tp=0, dp="equal")
    same(weight.grad, torch.full((4, 2), 2.0))
    assert (weight.shape, weight.sharding) == ((4, 2), {"tp": 0})


def test_a_global_gradient_counts_once_in_a_collective_for_each_rank(mesh):
    pair, rows = mesh.slice(tp=0), torch.randn(4, 2)
    for forward, expected in (
        (lambda t: t.reduce("dp"), rows.sum(0)),
        (lambda t: t.reduce("dp", grad="identity"), rows.sum(0)),
        (lambda t: t.reduce("dp", "avg"), rows.sum(0) / 2),
    ):
        own = per_rank(pair, [*torch.randn(2, 2)]).requires_grad_()
        (forward(own) * shard(rows, pair, dp=0)).sum().backward()
        torch.testing.assert_close(fetch_all(own.grad).result(), [expected] * 2)
    one = shard(torch.ones(2), mesh.slice(dp=1, tp=1)).requires_grad_()
    (one.to_mesh(pair) * shard(rows, pair, dp=0)).sum().backward()
    same(one.grad, rows.sum(0))


def test_to_mesh_and_borrow_keep_the_value(mesh):
    value, side = torch.randn(5, 3), Stream("side")
    x = shard(value, mesh.slice(tp=0), dp=0).requires_grad_()
    there, total = x.to_mesh(mesh), x.sum(0).to_mesh(mesh.slice(tp=1))
    assert there.sharding == {"dp": 0}
    same([there.detach(), total.detach()], [value, value.sum(0)])
    there.sum().backward()
    total.sum().backward()
    lent, borrow = side.borrow(x)
    with borrow, side.activate():
        assert (lent.shape, lent.sharding) == ((5, 3), {"dp": 0})
        lent.square().sum().backward()
    same(x.grad, 2 + 2 * value)


def test_results_know_how_their_ranks_relate(mesh):
    own = {"dp": "own", "tp": "own"}
    x = amonarch.distribute(torch.ones(4, 2), mesh, {"dp": 0, "tp": 1})
    assert x.sharding == own and amonarch.distribute(torch.ones(2), mesh).sharding == {}
    assert x.reduce("dp").sharding == x.reduce("dp", "stack").sharding == {"tp": "own"}
    assert x.reduce("tp").reduce("dp", scatter=True).sharding == {"dp": "own"}
    assert x.slice_mesh(dp=1).to_mesh(mesh).sharding == {"tp": "own"}
    assert x.reduce("tp").to_mesh(mesh.rename(dp="tp", tp="dp")).sharding == {"dp": "own"}
    row = x[0]
    row.reduce_(())
    assert x.sharding == own
    x.reduce_(())
    assert x.sharding == row.sharding == {}


def test_a_coordinate_differs_on_other_shapes_of_its_mesh(mesh):
    flat = mesh.flatten("all")
    for active, dim, expected in (
        (mesh, "dp", {"dp"}),
        (flat, "tp", {"all"}),
        (flat.slice(all=slice(2)), "dp", set()),
        (flat.slice(all=slice(1, 3)), "dp", {"all"}),
        (mesh.rename(dp="tp", tp="dp"), "dp", {"tp"}),
    ):
        with active.activate():
            assert set(mesh.rank(dim).sharding) == expected


def test_what_a_remote_function_makes_or_writes_is_each_ranks_own(pair):
    written, kept, read = (shard(torch.zeros(2), pair) for _ in range(3))
    view = amonarch.remote(lambda t: t[:1], propagate="mocked")(read)
    made = amonarch.remote(torch.add, propagate="mocked")(read, pair.rank())
    amonarch.remote(lambda t, n: t.add_(n), propagate="mocked")(written[:1], pair.rank())
    box = amonarch.remote(lambda t: amonarch.OpaqueRef([t]))(kept).result()
    assert read.sharding == view.sharding == kept.sharding == {}
    add = amonarch.remote(lambda box, n: box.value[0].add_(n), propagate="inspect", mutates="box")
    add(box, pair.rank()).result()
    assert made.sharding == written.sharding == kept.sharding == {"dp": "own"}


def test_traffic_lists_what_a_block_issues(mesh):
    x = shard(torch.ones(4, 6), mesh, dp=0)
    step = amonarch.compile(lambda x: shard(x, mesh))
    with mesh.traffic() as traffic, mesh.slice(tp=1).traffic() as inner:
        line = inspect.currentframe().f_lineno + 1
        mesh.slice(tp=0).rank().reduce("dp")
        shard(x, mesh, dp=1)
        shard(x, mesh.slice(tp=1), dp=0)
        for _ in range(3):
            step(x)
    shard(x, mesh)
    assert [(item.kind, item.dims, item.nbytes) for item in traffic] == [
        ("all_reduce", ("dp",), 8),
        ("all_to_all", ("dp",), 48),
        ("send", ("dp",), 48),
        *[("all_gather", ("dp",), 48)] * 3,
    ]
    assert (traffic[0].filename, traffic[0].lineno) == (__file__, line) and inner == traffic[1:]
    heading, gathers, *_, total = (row.split() for row in str(traffic).splitlines())
    assert heading == ["line", "kind", "dims", "count", "bytes"] and total == ["total", "6", "248"]
    assert gathers == [f"test_global_tensors.py:{line - 3}", "all_gather", "dp", "3", "144"]


def test_bad_input_names_the_repair(mesh):
    value, own = torch.ones(3, 2), mesh.rank("dp")
    x = shard(value, mesh, dp=0)
    for call, error, words in (
        (lambda: shard(value, mesh, pp=0), ValueError, r"'pp'.*\['dp', 'tp'\]"),
        (lambda: shard(value, mesh, dp=2), IndexError, "no dimension 2"),
        (lambda: shard(x, mesh, dp=-3), IndexError, "no dimension -3"),
        (lambda: shard(value, mesh, dp="partial"), ValueError, "dp=0"),
        (lambda: shard(value, mesh, dp=True), TypeError, "dp=0"),
        (lambda: shard(value, mesh, "dp"), TypeError, "dp=0"),
        (lambda: shard(value, "dp"), TypeError, "needs a mesh"),
        (lambda: shard(value.numpy(), mesh), TypeError, "as_tensor"),
        (lambda: shard(own, mesh), UsageError, "assemble"),
        (lambda: local(x), UsageError, "differ in size"),
        (lambda: local(value), amonarch.LocalTensor, "is local"),
        (lambda: assemble(own), TypeError, "dp=0"),
        (lambda: assemble(own, dp=0), IndexError, "unsqueeze"),
        (lambda: assemble(own, pp="partial"), ValueError, "'pp'"),
        (lambda: assemble(own, dp="sum"), ValueError, "'partial'"),
        (lambda: assemble(x, dp=0), UsageError, "global tensor already"),
        (lambda: x.reduce("dp"), UsageError, r"local\(\)"),
        (lambda: x.sum().reduce_("dp"), UsageError, "sum pending"),
        (lambda: x.replicated("tp"), UsageError, r"local\(\)"),
        (lambda: x.to_mesh(mesh.flatten("all")), UsageError, r"shard\("),
        (lambda: x.slice_mesh(dp=0).to_mesh(mesh), UsageError, "only some of it"),
        (lambda: x.slice_mesh(dp=slice(None, None, -1)).to_mesh(mesh), UsageError, "only some"),
        (lambda: amonarch.remote(lambda rows: 0)([x]), UsageError, r"'rows'.*local\("),
        (lambda: amonarch.remote(lambda: x)(), UsageError, r"local\("),
    ):
        with pytest.raises(error, match=words):
            call()
    with mesh.activate(), pytest.raises(UsageError, match=r"local\("):
        amonarch.create_pipe(lambda pipe, rows: None, x)


def test_a_refused_call_changes_no_module(mesh):
    model = nn.Linear(2, 2)
    with pytest.raises(IndexError):
        shard(model, mesh, dp=1)
    assert type(model.weight) is nn.Parameter
