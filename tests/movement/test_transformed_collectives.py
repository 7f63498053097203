"""`torch.func` and forward-mode AD through collectives, against all ranks' values in one tensor."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import amonarch
from amonarch import distribute, fetch_all, inspect, reduce, slice_mesh, to_mesh

# Each has a rank's code, and the same for a tensor whose first dimension is the rank.
FORMS = {
    "sum": (lambda x, _: reduce(x, "dp"), lambda w: w.sum(0).expand_as(w)),
    "in place": (lambda x, _: amonarch.reduce_(x.clone(), "dp"), lambda w: w.sum(0).expand_as(w)),
    "tree": (
        lambda x, m: reduce([m.rank("dp"), x, m.rank("dp") * 1.0], "dp")[1],
        lambda w: w.sum(0).expand_as(w),
    ),
    "scatter": (lambda x, _: reduce(x, "dp", "avg", True), lambda w: w.mean(0)),
    "stack": (lambda x, _: reduce(x, "dp", "stack"), lambda w: w.expand(2, *w.shape)),
    "all to all": (lambda x, _: reduce(x, "dp", "stack", True), lambda w: w.transpose(0, 1)),
    "max": (lambda x, _: reduce(x, "dp", "max"), lambda w: w.amax(0).expand_as(w)),
    "broadcast": (lambda x, m: to_mesh(slice_mesh(x, dp=1), m), lambda w: w[1].expand_as(w)),
}


def dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def gradient(f):
    return func.grad(lambda x: f(x).sin().sum())


TRANSFORMS = {
    "grad": lambda f, x: gradient(f)(x),
    "grad of grad": lambda f, x: gradient(gradient(f))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](f(x))[0],
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jvp of grad": lambda f, x: func.jvp(gradient(f), (x,), (x.cos(),))[1],
    "dual": dual_tangent,
    "vmap": lambda f, x: func.vmap(f, out_dims=-1)(torch.stack([x, x * x])),
    "vmap of grad": lambda f, x: func.vmap(gradient(f), out_dims=-1)(torch.stack([x, x * x])),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("form", FORMS)
def test_transforms_pass_through(pair, form):
    on_rank, on_whole = FORMS[form]
    whole = torch.randn(2, 2, 3, dtype=torch.float64)
    x = distribute(whole, pair, {"dp": 0})[0]
    for name, transform in TRANSFORMS.items():
        got = fetch_all(transform(lambda x: on_rank(x, pair), x)).result()
        assert_close({name: torch.stack(got)}, {name: transform(on_whole, whole)})


def test_a_gradient_crosses_meshes_and_counts_a_replicated_loss_once(mesh, pair):
    other = mesh.slice(tp=1)

    def loss(x):
        x = amonarch.Tensor.replicated(to_mesh(x, other), "dp")
        return reduce(x * (other.rank("dp") + 1), "dp", grad="identity").square().sum()

    grad = func.grad(loss)(distribute(torch.ones(2), pair))
    assert grad.mesh is pair and inspect(grad).tolist() == [18, 18]


def test_a_borrow_under_a_transform_is_refused(pair):
    with pytest.raises(amonarch.UsageError, match="cannot follow a borrow"):
        func.grad(amonarch.Stream("side").borrow)(distribute(torch.ones(()), pair))


def test_a_dual_handle_meets_python_numbers(one):
    def tangent(x):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x * 3)
            return torch.autograd.forward_ad.unpack_dual(2 / (dual * 2 + 1.0) - 1).tangent

    x = torch.arange(3.0)
    torch.testing.assert_close(amonarch.inspect(tangent(amonarch.distribute(x, one))), tangent(x))
