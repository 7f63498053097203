"""`borrow` of more than one tensor: trees, modules and `OpaqueRef`s."""

import copy

import pytest
import torch
from support import Gate
from torch import nn

import amonarch
from amonarch import OpaqueRef, Stream, distribute, fetch, fetch_shard, remote

SIDE = Stream("side")
read = remote(lambda box: list(box.value)).call_on_shard_and_fetch
append = remote(lambda box, item: box.value.append(item), mutates=["box"], propagate="inspect")


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("fsdp", [False, True])
async def test_a_module_runs_on_the_borrower_and_its_gradients_return(pair, fsdp):
    local, x = tied_model(), torch.randn(2, 4)
    model = copy.deepcopy(local)
    model = amonarch.parallelize(model, pair, fsdp="dp") if fsdp else distribute(model, pair)
    lent, borrow = SIDE.borrow(model)
    assert lent[2].weight is lent[0].weight and model[0].weight.stream.name == "main"
    with borrow, SIDE.activate():
        loss = lent(amonarch.shard(x, pair)).square().sum()
        with pytest.raises(amonarch.MutatingBorrow), torch.no_grad():
            lent[1].running_mean.zero_()
    loss.backward()
    local(x).square().sum().backward()
    torch.testing.assert_close(await fetch(model[0].weight.grad), local[0].weight.grad)
    with pytest.raises(amonarch.Dropped), SIDE.activate():
        lent[1].running_mean + 1


@pytest.mark.parametrize("keep_gathered", [False, True])
async def test_a_borrowed_fsdp_model_computes_as_its_owner_does(pair, keep_gathered):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    options = {"fsdp": "dp", "dtype": torch.bfloat16, "keep_gathered": keep_gathered}
    model, x = amonarch.parallelize(layers, pair, **options), torch.randn(2, 4)
    with torch.no_grad():
        expected = await fetch(model(amonarch.shard(x, pair)))
        lent, borrow = SIDE.borrow(model)
        with borrow, SIDE.activate():
            actual = fetch(lent(amonarch.shard(x, pair)))
    torch.testing.assert_close(await actual, expected, rtol=0, atol=0)


async def test_a_tree_is_lent_whole_or_not_at_all(one):
    a, b = distribute([torch.ones(2), torch.ones(2)], one)
    _, first = SIDE.borrow(b)
    with pytest.raises(amonarch.MutatingBorrow):
        SIDE.borrow([a, b], mutable=True)
    first.drop()
    with pytest.raises(amonarch.UsageError, match="views of one memory"):
        SIDE.borrow([a, a[1:]], mutable=True)
    with pytest.raises(amonarch.LocalTensor):
        SIDE.borrow(nn.Linear(1, 1))
    lent, borrow = SIDE.borrow({"a": a, "again": a.detach(), "rest": (b, 3)}, mutable=True)
    with borrow, SIDE.activate():
        lent["again"].add_(lent["a"] * lent["rest"][1])
    assert (await fetch_shard(a + b)).tolist() == [5, 5] and "returned" in repr(borrow)


async def test_an_object_is_shared_or_handed_over(one, tmp_path):
    with one.activate():
        box = await remote(lambda: OpaqueRef([0]))()
    lent, borrow = SIDE.borrow(box)
    with borrow:
        with pytest.raises(amonarch.MutatingBorrow):
            append(box, 1)
        with SIDE.activate():
            assert await read(lent) == [0]
    lent, borrow = SIDE.borrow(box, mutable=True)
    with Gate(tmp_path) as gate:
        with borrow:
            with pytest.raises(amonarch.Borrowed):
                read(box)
            with SIDE.activate():
                gate.hold(distribute(torch.ones(1), one))
                append(lent, 1)
        afterwards = read(box)
    assert await afterwards == [0, 1]
    with pytest.raises(amonarch.Dropped), SIDE.activate():
        read(lent)


async def test_a_failed_write_of_the_borrower_fails_the_object(one):
    with one.activate():
        box = await remote(lambda: OpaqueRef(()))()
    lent, borrow = SIDE.borrow(box, mutable=True)
    with borrow, SIDE.activate():
        append(lent, 1)
    with pytest.raises(AttributeError, match="append"):
        await read(box)


async def test_an_object_with_a_group_stays_on_its_stream(pair):
    box = await remote(lambda group: OpaqueRef(group))(pair.process_group())
    with pytest.raises(amonarch.UsageError, match="process group"):
        SIDE.borrow(box)


def test_the_simulator_lends_objects():
    make = remote(lambda: OpaqueRef([]), propagate=lambda: OpaqueRef(None))
    use = remote(lambda box: None, propagate="inspect", cost=2.0)
    simulator = amonarch.Simulator(dp=1)
    with simulator.mesh.activate():
        box = make()
        SIDE.borrow(box)[1].drop()
        lent, borrow = SIDE.borrow(box, mutable=True)
        with borrow, SIDE.activate():
            use(lent)
        use(box)
    assert simulator.report().time >= 4
