"""A replay sums a tensor where it lies, but only if nobody can tell."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amonarch
from amonarch import compile, distribute, fetch, fetch_all, reduce, shard
from amonarch.worker.replay.program import Program

CALLS = range(5)  # enough to record, and to reach the generated code


@amonarch.remote
def ops_replayed_for(name):
    (program,) = (p for p in gc.get_objects() if type(p) is Program and name in p.spec.name)
    return [step.op.spec.name for step in program.steps if step.op]


def test_gradients_are_summed_where_backward_left_them(pair):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    batches = [(torch.randn(5, 4), torch.randint(3, (5,))) for _ in CALLS]

    def gradients_of_a_batch(x, labels):
        model.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        return [p.grad for p in model.parameters()]

    expected = [gradients_of_a_batch(*batch) for batch in batches]
    distribute(model, pair)
    step = compile(gradients_of_a_batch)
    found = [step(*shard(batch, pair, dp=0)) for batch in batches]
    torch.testing.assert_close(fetch(found).result(), expected)
    with pair.activate():
        ops = ops_replayed_for.call_on_shard_and_fetch("gradients_of_a_batch").result()
    assert "aten.mm.default" in ops and "aten.empty_like.default" not in ops


def summed(source, like=None):
    return reduce(source, "dp", out=torch.empty_like(source if like is None else like))


def into_a_target_in_use(x):
    view = (target := torch.empty_like(x)).view(-1)
    return reduce(x * 2, "dp", out=target), view


def twice(x):
    y = x * 2
    return reduce([y, y.t().t()], "dp", out=[torch.empty_like(x), torch.empty_like(x)])


def into_one_target_twice(x):
    first = summed(x * 2, x)
    return first + 0, reduce(x * 3, "dp", out=first)


BODIES = {
    "a spare source": lambda x: summed((x.t() * 2).t(), x).add_(1),
    "an argument": lambda x: (summed(x.t().t(), x + 1), x + 0),
    "a source that is returned": lambda x: (summed(y := x * 2, x), y),
    "a source with a view": lambda x: (v := (y := x * 2)[0], summed(y, x), v + 0),
    "a view of what is read later": lambda x: (summed((y := x * 2).view(9), x.view(9)), y + 0),
    "one of several views": lambda x: [summed((rows := (x * 2).unbind())[0], x[0]), rows[1] + 0],
    "an expanded source": lambda x: summed((x[0] * 2).expand(3, 3), x),
    "another layout": lambda x: summed((x * 2).t(), x).view(9),
    "a target in use": into_a_target_in_use,
    "one source twice": twice,
    "one target twice": into_one_target_twice,
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_replayed_sum_equals_an_eager_one(pair, body):
    compiled = compile(body)
    for _ in CALLS:
        local = torch.randn(6, 3)
        x, same = (distribute(local, pair, {"dp": 0}) for _ in range(2))
        found, expected = (
            fetch_all(each).result() for each in ((compiled(x), x), (body(same), same))
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
def test_one_ranks_failure_reaches_every_ranks_sum_and_not_the_next(pair):
    table = distribute(torch.arange(3.0), pair)
    step = compile(lambda index: summed(table.index_select(0, index), table[:1]))
    for _ in CALLS:
        good, bad = (distribute(torch.tensor([1, at]), pair, {"dp": 0}) for at in (2, 7))
        assert fetch(step(good)).result().item() == 3
        with pytest.raises(amonarch.RemoteException, match="out of range"):
            amonarch.inspect(step(bad), dp=0)
