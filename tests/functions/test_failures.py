import os
import pickle
import sys

import pytest
import torch
from support import assert_same, fail_on, per_rank

import amonarch
from amonarch import RemoteException, Stream, distribute, fetch_all, fetch_shard, inspect, remote


@pytest.fixture
def x(mesh):
    return distribute(torch.arange(4.0), mesh)


async def test_the_error_shows_both_sides(x):
    def look_up(table):
        return {}["missing"]

    result = remote(look_up, propagate=torch.clone)(x)
    with pytest.raises(KeyError) as caught:
        await (result + 1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, RemoteException) and isinstance(error, KeyError)
        assert (error.rank, error.exception.args) == (0, ("missing",))
        assert 'return {}["missing"]' in str(error) and "result = remote(look_up" in str(error)


async def test_a_failed_op_points_at_its_line(x):
    index = distribute(torch.tensor([9]), x.mesh)
    for _ in range(4):
        picked = x.index_select(0, index)
        with pytest.raises(IndexError, match=r"(?s)out of range.*picked = x.index_select"):
            await picked


async def test_awkward_exceptions_arrive(x):
    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def raiser(t, make):
        raise make()

    for make, text in [
        (lambda: NeedsTwo(1, 2), "1 and 2"),
        (lambda: ValueError(sys.stdin), "stdin"),
        (lambda: SystemExit(3), "SystemExit"),
        (StopIteration, "StopIteration"),
        (lambda: KeyError(type("Mute", (), {"__repr__": lambda _: 1 / 0})()), "KeyError"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
    ]:
        with pytest.raises(RemoteException, match=text):
            await remote(raiser)(x, make)


async def test_built_in_errors_keep_their_details(x):
    with pytest.raises(UnicodeDecodeError) as caught:
        await remote(lambda t: b"ab\xff".decode())(x)
    assert (caught.value.start, caught.value.object) == (2, b"ab\xff")
    with pytest.raises(ExceptionGroup) as caught:
        await fail_on(0, x, ExceptionGroup("several", [KeyError(1)]))
    assert caught.value.subgroup(KeyError) and caught.value.rank == 0


async def test_a_failure_follows_the_data_and_other_work_goes_on(mesh, x):
    base = x + 0
    view, failed = base[:2], fail_on(3, x)
    base[2:].add_(failed[2:])
    for tainted in (failed, failed[0], base, view, view.sum()):
        with pytest.raises(ValueError, match="planned failure on 3"):
            await fetch_shard(tainted)
    assert_same(await fetch_shard(x * 2), torch.arange(4.0) * 2)
    assert_same(await fetch_shard(failed.slice_mesh(dp=0)), torch.arange(4.0))


@pytest.mark.leaves_failures
async def test_the_first_cause_is_the_one_reported(x):
    first, second = fail_on(3, x), fail_on(0, x)
    for both in (second + first, [second, first], (second + first).reduce("dp")):
        with pytest.raises(ValueError, match="on 3"):
            await fetch_shard(both)


@pytest.mark.parametrize("reduction", ["sum", "max", "stack"])
async def test_a_failed_rank_takes_part_in_a_reduce_and_its_peers_hear_of_it(x, reduction):
    bad, good = amonarch.reduce([fail_on(1, x), x], "dp", reduction)
    for dp in (0, 1):
        with pytest.raises(ValueError, match="on 1"):
            await fetch_shard(bad.slice_mesh(dp=dp, tp=1))
    assert_same(await fetch_shard(bad.slice_mesh(tp=0)), await fetch_shard(good, tp=1))
    assert_same(await fetch_all(x.reduce("dp")), [torch.arange(4.0) * 2] * 4)


async def test_a_failure_crosses_meshes_and_streams(mesh, x, tmp_path):
    target = mesh.slice(dp=1)
    bad, good = amonarch.slice_mesh([fail_on(0, x), x], dp=0).to_mesh(target, Stream("side"))
    with Stream("side").activate():
        called = remote(lambda t: (tmp_path / os.environ["RANK"]).touch())(bad)
    with pytest.raises(ValueError, match="on 0"):
        await called
    assert os.listdir(tmp_path) == ["3"]
    assert_same(await fetch_shard(good), torch.arange(4.0))


async def test_a_wrong_shape_on_one_rank_is_an_error_and_no_abort(mesh):
    def ragged(rank):
        return torch.ones(3 + int(rank == 2))

    y = remote(ragged, propagate=lambda rank: torch.empty(3))(mesh.rank(("dp", "tp")))
    with pytest.raises(RemoteException, match=r"ragged returned.*\(4,\).*\(3,\)"):
        await y.reduce(())
    assert inspect(mesh.rank("dp").reduce(())) == 2


async def test_overwriting_a_whole_tensor_makes_it_good(x):
    flat = torch.cat([fail_on(2, x), x])
    left, right = flat.chunk(2)
    left[:3].copy_(x[:3])
    with pytest.raises(ValueError, match="planned"):
        await left
    left.copy_(x)
    assert_same(await fetch_shard(left + 1, dp=1), torch.arange(4.0) + 1)
    with pytest.raises(ValueError, match="planned"):
        await flat
    right.zero_()
    assert (await fetch_shard(flat, dp=1)).tolist() == [0, 1, 2, 3, 0, 0, 0, 0]


async def test_load_state_dict_repairs_a_model(pair):
    model = torch.nn.Linear(2, 2)
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    distribute(model, pair)
    with torch.no_grad():
        model.weight.mul_(fail_on(0, model.bias))
    with pytest.raises(ValueError, match="planned"):
        await model.weight
    model.load_state_dict(saved)
    assert_same(inspect(dict(model.state_dict())), saved)


@pytest.mark.leaves_failures
async def test_running_out_of_memory_is_a_failure_like_any_other(pair):
    with pair.activate():
        huge = torch.empty(2, 1 << 60, dtype=torch.uint8)
    for result in (huge[1, :5] + 1, huge.reduce("dp"), huge.slice_mesh(dp=0).to_mesh(pair)):
        with pytest.raises(RemoteException, match="allocate"):
            await result
    x = per_rank(pair, [torch.ones(1), torch.ones(1) * 2])
    assert inspect(x.reduce("dp")) == 3 and inspect(x.slice_mesh(dp=0).to_mesh(pair), dp=1) == 1


@pytest.mark.parametrize("name", [n for n in amonarch.__all__ if n[0].isupper()])
def test_errors_share_a_base_and_pickle(name):
    kind = getattr(amonarch, name)
    if not issubclass(kind, BaseException):
        assert kind.__doc__
        return
    extra = {"WorkerLost": (3,), "RemoteException": (3, OSError(2, "gone"))}.get(name, ())
    copy = pickle.loads(pickle.dumps(kind("the text", *extra)))
    assert isinstance(copy, kind) and isinstance(copy, amonarch.AmonarchError)
    assert "the text" in str(copy) and getattr(copy, "rank", 3) == 3
