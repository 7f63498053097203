import contextlib
import importlib

import pytest
import torch
from support import Gate, assert_same, eventually, fail_on

import amonarch
from amonarch import Stream, distribute, fetch_shard, inspect

side = Stream("side")


@pytest.fixture
def x(pair):
    return distribute(torch.arange(4.0), pair)


def test_the_default_stream_is_main(pair):
    assert amonarch.get_active_stream().name == "main"
    with side.activate(), pair.activate():
        assert amonarch.get_active_stream() is torch.ones(1).stream is side


async def test_a_fetch_waits_for_no_other_stream_or_rank(mesh, x, tmp_path):
    with Gate(tmp_path) as gate:
        held = fetch_shard(gate.hold(x))
        with side.activate():
            assert await fetch_shard(x.mesh.rank("dp").reduce("dp")) == 1
        assert await fetch_shard(mesh.slice(tp=1).rank("dp"), dp=1) == 1
        assert await fetch_shard(mesh.rank("tp").slice_mesh(tp=1)) == 1
        assert not held.done()
    await held


def test_a_tensor_belongs_to_its_stream(x):
    for _ in range(3):
        x + x
    with side.activate():
        for use in (lambda: x + x, lambda: x[0], lambda: x.reduce("dp"), lambda: fail_on(9, x)):
            with pytest.raises(amonarch.WrongStream, match=r"WRONG_STREAM.*'main'.*borrow"):
                use()
        assert_same(inspect(x), torch.arange(4.0))


async def test_the_borrower_waits_for_the_owners_earlier_work(x, tmp_path):
    with Gate(tmp_path) as gate:
        lent, borrow = side.borrow(gate.hold(x).add_(1))
        with borrow, side.activate():
            result = fetch_shard(lent * 2)
        eventually(gate.reached)
        assert not result.done()
    assert_same(await result, (torch.arange(4.0) + 1) * 2)


async def test_the_owner_waits_for_the_last_use_and_no_more(x, tmp_path):
    with Gate(tmp_path, "later") as later:
        with Gate(tmp_path) as gate:
            lent, borrow = side.borrow(x)
            with borrow, side.activate():
                read = gate.hold(lent)
                later.hold(read)
            overwritten = fetch_shard(x.zero_())
            eventually(gate.reached)
            assert not overwritten.done()
        assert not (await overwritten).any()
    assert_same(await fetch_shard(read), torch.arange(4.0))


def test_a_shared_borrow_lets_both_read_and_neither_write(x):
    view = x[1:]
    lent, borrow = side.borrow(x)
    assert_same(inspect(x + 1), torch.arange(4.0) + 1)
    line = r"(?s)MUTATING_BORROW.*test_streams.py.*side.borrow\(x\)"
    for write in (
        lambda: x.add_(1),
        view.zero_,
        lambda: x.reduce_("dp"),
        lambda: side.borrow(x, True),
    ):
        with pytest.raises(amonarch.MutatingBorrow, match=line):
            write()
    with pytest.raises(amonarch.Borrowed):
        x.drop()
    with side.activate(), pytest.raises(amonarch.MutatingBorrow):
        lent[0].zero_()
    borrow.drop()
    borrow.drop()
    assert_same(inspect(view.add_(1)), torch.arange(2.0, 5))


def test_a_mutable_borrow_is_exclusive(x):
    view = x[1:]
    lent, borrow = side.borrow(x, mutable=True)
    for use in (lambda: x + 1, view.zero_, lambda: fetch_shard(view), lambda: side.borrow(x)):
        with pytest.raises(amonarch.Borrowed, match=r"(?s)BORROWED.*mutable=True\)"):
            use()
    with borrow, side.activate():
        part = lent[2:].reduce_("dp")
    assert_same(inspect(view), torch.tensor([1.0, 4, 6]))
    for gone in (lent, part):
        with side.activate(), pytest.raises(amonarch.Dropped, match="borrow has ended"):
            gone + 1


def test_a_borrow_can_be_lent_on(x):
    third = Stream("third")
    lent, outer = side.borrow(x, mutable=True)
    again, inner = third.borrow(lent, mutable=True)
    with third.activate():
        again.mul_(3)
    with pytest.raises(amonarch.Borrowed):
        outer.drop()
    inner.drop()
    outer.drop()
    assert_same(inspect(x), torch.arange(4.0) * 3)


def test_borrows_leave_nothing_behind(mesh, live_tensors):
    x = mesh.rank("dp")
    _, unused = side.borrow(x)
    lent, used = side.borrow(x)
    with used, unused, side.activate():
        amonarch.ready(lent + 1).result()
    del x
    assert live_tensors() == [0] * 4


class ScalesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@pytest.mark.parametrize("how", ["eager", "coalesced", "compiled"])
def test_backward_gets_a_lent_tensor_that_forward_only_saved(x, how):
    def gradient(scale):
        with amonarch.coalescing() if how == "coalesced" else contextlib.nullcontext():
            lent, borrow = side.borrow(scale.detach().requires_grad_())
            with borrow, side.activate(), x.mesh.activate():
                leaf = torch.ones(4, device=x.device, requires_grad=True)
                loss = ScalesItsGradient.apply(leaf, lent).sum()
        with side.activate():
            return torch.autograd.grad(loss, leaf)[0]

    run = amonarch.compile(gradient) if how == "compiled" else gradient
    for step in range(5):
        assert_same(inspect(run(x + step)), torch.arange(4.0) + step)


def test_failures_cross_a_borrow_both_ways(x):
    lent, borrow = side.borrow(fail_on(0, x))
    with borrow, side.activate():
        failed = lent + 1
    lent, borrow = side.borrow(x, mutable=True)
    with borrow, side.activate():
        lent.add_(failed)
    with pytest.raises(ValueError, match="planned failure on 0"):
        inspect(x)


async def test_no_stream_changes_the_default_dtype_under_anothers_function(one, tmp_path):
    def in_bfloat16(gate):
        torch.set_default_dtype(torch.bfloat16)
        (hold,) = importlib.import_module("amonarch.worker.settings")._claims
        hold.patience = 0  # the shared mesh's `stall_after` is too long to wait for
        gate.wait()
        return torch.ones(1).dtype

    whole = distribute(torch.arange(3), one)
    with one.activate():
        for _ in range(3):  # so that generated code is tried too
            await (whole / 2)
        with Gate(tmp_path) as gate:
            with side.activate():
                dtype = amonarch.remote(in_bfloat16).call_on_shard_and_fetch(gate)
            eventually(gate.reached)
            made = await fetch_shard([torch.ones(2) for _ in range(4)])
            for needs_the_default in (whole / 2, whole.sqrt(), amonarch.remote(int)()):
                with pytest.raises(amonarch.RemoteException, match="another stream"):
                    await needs_the_default
    assert await dtype == torch.bfloat16
    assert_same(made, [torch.ones(2)] * 4)
    assert_same(await fetch_shard(whole / 2), torch.arange(3) / 2)
