"""A view of a view of a view costs no more than the first, and autograd treats it as torch does."""

import gc

import psutil
import pytest
import torch
from support import assert_same, on_device_of

import amonarch
from amonarch import distribute, inspect

STEPS = {
    "slice": lambda x: x[1:],
    "tuple index": lambda x: x[1:, ...],
    "narrow": lambda x: x.narrow(0, 1, len(x) - 1),
    "transpose": lambda x: x.T,
    "reshape": lambda x: x.reshape(-1, 2).view(x.shape),
    "split": lambda x: x.split([1, len(x) - 1])[1],
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.unsqueeze(0)).t().t()[0]),
}


def chain(x, step, count):
    for _ in range(count):
        x = step(x)
    return x


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", STEPS)
def test_a_chain_lets_go_of_its_earlier_views(one, name, mode):
    local = torch.randn(200, 2, requires_grad=True)
    base = distribute(local, one)
    with mode():
        view = chain(base, STEPS[name], 60)
        assert_same(inspect(view), chain(local, STEPS[name], 60).detach())
    assert view._base is base
    if len(members := view._ref.storage.members) > 40:
        gc.collect()
    assert len(members) <= 40


@pytest.mark.parametrize("count", [31, 32, 33, 70])
def test_gradients_pass_through_every_view_of_a_chain(one, count):
    def gradients(x):
        views = [x * 2]
        for _ in range(count):
            views.append(views[-1][1:])
        return torch.autograd.grad(views[-1].square().sum(), [x, *views])

    local = torch.randn(80, requires_grad=True)
    assert_same(inspect(gradients(distribute(local, one))), gradients(local))


@pytest.mark.parametrize(
    ("dtype", "first"),
    [
        (torch.float32, lambda x: x.t()),
        (torch.float32, torch.view_as_complex),
        (torch.complex64, torch.conj),
        (torch.complex64, lambda x: x.real),
        (torch.complex64, lambda x: x.conj().imag),
    ],
)
def test_a_write_through_a_chain_has_torchs_gradient(one, dtype, first):
    def run(values, weight):
        base = values.clone()[3:].detach()
        if base.is_complex() or first is torch.view_as_complex:
            base = base.clone()  # with an offset, local torch fails on these
        view = chain(first(base)[1:], lambda x: x[None][0], 20)
        view.mul_(weight)
        base.mul_(2)
        loss = base.abs().square().sum() + view.abs().sum()
        return base.detach(), *torch.autograd.grad(loss, weight)

    local = torch.randn(8, 2, dtype=dtype), torch.tensor(1.5, requires_grad=True)
    assert_same(inspect(run(*distribute(local, one))), on_device_of(one, run, *local))


def test_a_chain_keeps_torchs_refusals(one):
    x = distribute(torch.ones(2, 80), one).requires_grad_() * 2
    with pytest.raises(RuntimeError, match="multiple views"):
        chain(x.unbind()[0], STEPS["slice"], 40).mul_(2)
    saved = x.sin()
    with torch.no_grad():
        chain(x, STEPS["transpose"], 40).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.sum().backward()


def test_chains_in_a_recording_and_in_inference_mode(one):
    def body(x):
        return chain(x + 1, STEPS["slice"], 40) * 2

    local, compiled = torch.randn(50), amonarch.compile(body)
    for _ in range(4):
        assert_same(inspect(compiled(distribute(local, one))), body(local))
    outside = distribute(local, one)
    with torch.inference_mode():
        assert_same(inspect(body(outside)), body(local))
        view = chain(outside, STEPS["slice"], 40)
    assert view._base is outside and not view.is_inference()


def test_the_worker_keeps_no_chain_behind_a_view_that_changes_the_dtype(one):
    def bytes_in_use():
        return psutil.Process(one.status().result()[0].pid).memory_info().rss

    local = torch.randn(3, 2, dtype=torch.complex64)
    view = distribute(local, one).conj().imag
    inspect(chain(view, torch.t, 4))
    before = bytes_in_use()
    view = chain(view, torch.t, 2000)
    assert_same(inspect(view), local.conj().imag)
    assert bytes_in_use() - before < 50 << 20
