"""Gradients across ranks, meshes and streams, against one process that differentiates their sum.

In the reference, a tensor's leading dimensions are those of its mesh.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import Gate, eventually, per_rank
from torch.utils.checkpoint import checkpoint

import amonarch

MAIN, SIDE, OTHER = map(amonarch.Stream, ("main", "side", "other"))
FOLDS = {
    "sum": torch.sum,
    "avg": torch.mean,
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


def spread(mesh, local):
    return per_rank(mesh, local.detach().reshape(mesh.size(), *local.shape[len(mesh.names) :]))


def leaf(mesh, *shape, dtype=torch.float64):
    """A handle with other values on each rank, and its reference."""
    local = torch.randn(*mesh.sizes.values(), *shape, dtype=dtype, requires_grad=True)
    return spread(mesh, local).detach().requires_grad_(), local


def assert_matches(handle, local):
    if local is None:
        assert handle is None
        return
    ranks = torch.stack(amonarch.fetch_all(handle.detach()).result())
    torch.testing.assert_close(ranks.view(*handle.mesh.sizes.values(), *handle.shape), local)


def losses(handle, local):
    """Each element on each rank has its own weight, so a gradient that goes astray shows."""
    assert_matches(handle, local)
    weights = torch.randn_like(local)
    with handle.stream.activate():
        return (handle * spread(handle.mesh, weights)).sum().real, (local * weights).sum().real


def assert_gradients(*leaves):
    for handle, local in leaves:
        assert_matches(handle.grad, local.grad)
        if handle.grad is not None:
            assert (handle.grad.mesh, handle.grad.stream) == (handle.mesh, handle.stream)


def reduced(local, dim, reduction="sum", scatter=False):
    """`reduce` along `dim` of a mesh with two dimensions."""
    if reduction == "stack":
        whole = local.movedim(dim, 1).unsqueeze(dim)
    else:
        whole = FOLDS[reduction](local, dim, keepdim=True)
    if scatter:
        rows = 3 if reduction == "stack" else 2
        return whole.transpose(dim, rows).squeeze(rows)
    return whole.expand(*local.shape[:2], *whole.shape[2:])


@pytest.fixture(params=["no mesh active", "whole mesh active", "elsewhere active"])
def check(request, mesh):
    """Runs both backward passes, and compares the gradients of the leaves."""

    def check(handle, local, *leaves):
        loss, expected = losses(handle, local)
        expected.backward()
        with contextlib.ExitStack() as scopes:
            if request.param == "whole mesh active":
                scopes.enter_context(mesh.activate())
            elif request.param == "elsewhere active":
                scopes.enter_context(mesh.slice(dp=1, tp=0).activate())
                scopes.enter_context(OTHER.activate())
            loss.backward()
        assert_gradients(*leaves)

    return check


# reduce


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "stack"])
@pytest.mark.parametrize("dim", [0, 1])
def test_reduce(mesh, check, dim, reduction, scatter):
    x, local = leaf(mesh, 2, 3)
    result = x.reduce(mesh.names[dim], reduction, scatter)
    check(result, reduced(local, dim, reduction, scatter), (x, local))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "stack"])
@pytest.mark.parametrize("size", [1, 4])
def test_reduce_in_groups_of_other_sizes(mesh, size, reduction, scatter):
    mesh = mesh.flatten("all").split(all=("rest", "group"), group=size)
    x, local = leaf(mesh, size, 3)
    result = x.reduce("group", reduction, scatter)
    for loss in losses(result, reduced(local, 1, reduction, scatter)):
        loss.backward()
    assert_gradients((x, local))


@pytest.mark.parametrize("reduction", FOLDS)
@pytest.mark.parametrize("dims", [(), ("tp", "dp")])
def test_reduce_over_several_dimensions(mesh, check, dims, reduction):
    x, local = leaf(mesh, 3)
    expected = FOLDS[reduction](local.flatten(0, 1), 0).expand_as(local)
    check(x.reduce(dims, reduction), expected, (x, local))


@pytest.mark.parametrize("reduction", FOLDS)
def test_reduce_on_a_mesh_with_no_dimensions(one, check, reduction):
    x, local = leaf(one, 3)
    check(x.reduce((), reduction), local, (x, local))


@pytest.mark.parametrize("reduction", ["prod", "min", "max"])
def test_ties_and_zeros(mesh, check, reduction):
    local = torch.tensor([[[0.0, 0, 2], [0, 3, 2]], [[0, 4, 2], [5, 4, -1]]]).requires_grad_()
    x = spread(mesh, local).detach().requires_grad_()
    expected = FOLDS[reduction](local.flatten(0, 1), 0).expand_as(local)
    check(x.reduce((), reduction), expected, (x, local))


@pytest.mark.parametrize("reduction", ["sum", "avg", "prod", "stack"])
def test_reduce_of_complex_numbers(mesh, check, reduction):
    x, local = leaf(mesh, 3, dtype=torch.complex128)
    check(x.conj().reduce("dp", reduction), reduced(local.conj(), 0, reduction), (x, local))


@pytest.mark.parametrize(
    ("reduction", "scatter"), [*((name, False) for name in FOLDS), ("stack", True)]
)
def test_reduce_in_place_on_a_view(mesh, check, reduction, scatter):
    x, local = leaf(mesh, 2, 3)
    y = x * 2
    y[:, 1:].reduce_("tp", reduction, scatter)
    part = reduced(local[..., 1:] * 2, 1, reduction, scatter)
    check(y, torch.cat([local[..., :1] * 2, part], -1), (x, local))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "stack"])
def test_reduce_into_out_replaces_its_history(mesh, reduction, scatter):
    x, local = leaf(mesh, 2, 3)
    expected = reduced(local, 0, reduction, scatter)
    old, old_local = leaf(mesh, *expected.shape[2:])
    out = old * 2
    assert x.reduce("dp", reduction, scatter, out=out) is out
    for loss in losses(out, (old_local * 2).copy_(expected)):
        loss.backward()
    assert_gradients((x, local), (old, old_local))


def test_reduce_in_place_refuses_a_leaf(mesh):
    x, local = leaf(mesh, 3)
    with pytest.raises(RuntimeError, match="leaf"):
        x.reduce_("dp")
    assert_matches(x, local)


@pytest.mark.parametrize("grad_mode", [True, False])
def test_backward_notices_that_reduce_overwrote_what_it_saved(mesh, grad_mode):
    y = leaf(mesh, 3)[0].exp()
    loss = y.sum()
    with torch.set_grad_enabled(grad_mode):
        y.reduce_("dp")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("function", [amonarch.reduce, amonarch.reduce_])
@pytest.mark.parametrize("reduction", FOLDS)
def test_tree_with_constant_and_unused_leaves(mesh, check, reduction, function):
    (a, local_a), (b, local_b), unused = leaf(mesh, 3), leaf(mesh, 3), leaf(mesh, 2)
    counts = torch.arange(1, 5).view(2, 2, 1)
    tree = {"a": a * 1, "rest": [b.detach().clone(), unused[0] * 1, None]}
    if reduction != "avg":  # whose result would not fit in integers
        tree["counts"] = spread(mesh, counts)
    result = function(tree, "dp", reduction)
    assert not result["rest"][0].requires_grad
    if "counts" in tree:
        assert_matches(result["counts"], reduced(counts, 0, reduction))
    expected = reduced(local_a, 0, reduction) * reduced(local_b.detach(), 0, reduction)
    check(result["a"] * result["rest"][0], expected, (a, local_a), (b, local_b), unused)


@pytest.mark.parametrize("function", [amonarch.reduce, amonarch.reduce_])
def test_tree_that_holds_one_tensor_twice(mesh, check, function):
    x, local = leaf(mesh, 3)
    first, second = function([x * 1] * 2, "dp")
    check(first * second, reduced(local, 0) ** 2, (x, local))


def test_tree_over_two_meshes(mesh, check):
    (a, local_a), (b, local_b) = leaf(mesh.slice(dp=0), 3), leaf(mesh.slice(dp=1), 3)
    total_a, total_b = amonarch.reduce([a, b], "tp")
    expected = (local_a.sum(0) * local_b.sum(0)).expand(2, 3)
    check(total_a.to_mesh(b.mesh) * total_b, expected, (a, local_a), (b, local_b))


def test_identity_passes_each_ranks_gradient_through(mesh, check):
    x, local = leaf(mesh, 3)
    expected = local + (reduced(local, 1) - local).detach()
    check(x.reduce("tp", grad="identity"), expected, (x, local))


def test_replicated_sums_the_gradient(mesh, check):
    x, local = leaf(mesh, 3)
    total = reduced(local, 1)
    check(x.replicated("tp"), total + (local - total).detach(), (x, local))


def test_replicated_and_identity_differentiate_one_copy_of_the_loss_twice(pair):
    w, local_w = leaf(pair, 3)
    local_x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    x = amonarch.distribute(local_x, pair)
    y = (x.replicated("dp") * w).sin().reduce("dp", grad="identity")
    for loss, start in (
        (y.pow(3).sum(), x),
        ((local_x * local_w).sin().sum(0).pow(3).sum(), local_x),
    ):
        (slope,) = torch.autograd.grad(loss, start, create_graph=True)
        slope.square().sum().backward()
    assert_matches(w.grad, local_w.grad)
    assert_matches(x.grad, local_x.grad.expand(2, 3))


def check_second_derivative(handle, local, x, local_x):
    loss, expected = losses(handle, local)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (local_slope,) = torch.autograd.grad(expected, local_x, create_graph=True)
    for loss in losses(slope, local_slope):
        loss.backward()
    assert_gradients((x, local_x))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "stack"])
def test_double_backward_through_reduce(mesh, reduction, scatter):
    x, local = leaf(mesh, 2, 3)
    result = x.sin().reduce("tp", reduction, scatter).sin()
    check_second_derivative(result, reduced(local.sin(), 1, reduction, scatter).sin(), x, local)


# to_mesh

ROUTES = {
    "to other ranks": (lambda m: m(dp=0), {}, lambda m: m(dp=1), lambda x: x),
    "to the same ranks": (lambda m: m, {}, lambda m: m, lambda x: x),
    "to overlapping ranks": (lambda m: m(dp=1), {}, lambda m: m(tp=0).rename(dp="tp"), lambda x: x),
    "transposed": (
        lambda m: m,
        {},
        lambda m: m.flatten("all").split(all=("tp", "dp"), dp=2),
        lambda x: x.transpose(0, 1),
    ),
    "broadcast": (lambda m: m(tp=1), {}, lambda m: m, lambda x: x[:, None].expand(2, 2, 3)),
    "from one to all": (lambda m: m(dp=1, tp=0), {}, lambda m: m, lambda x: x.expand(2, 2, 3)),
    "slice": (lambda m: m, {"dp": 1}, lambda m: m(dp=0), lambda x: x[1]),
    "slice and broadcast": (lambda m: m, {"dp": 1}, lambda m: m, lambda x: x[1].expand(2, 2, 3)),
    "range": (
        lambda m: m.flatten("all"),
        {"all": slice(1, 4)},
        lambda m: m.flatten("all")(all=slice(0, 3)),
        lambda x: x[1:],
    ),
}


@pytest.mark.parametrize("stream", [MAIN, SIDE], ids=repr)
@pytest.mark.parametrize("route", ROUTES)
def test_to_mesh(mesh, check, route, stream):
    source, coords, target, reference = ROUTES[route]
    x, local = leaf(source(mesh), 3)
    moved = x.sin().slice_mesh(**coords).to_mesh(target(mesh), stream)
    check(moved, reference(local.sin()), (x, local))


@pytest.mark.parametrize("route", ROUTES)
def test_double_backward_through_to_mesh(mesh, route):
    source, coords, target, reference = ROUTES[route]
    x, local = leaf(source(mesh), 3)
    moved = x.sin().slice_mesh(**coords).to_mesh(target(mesh), SIDE)
    with SIDE.activate():
        result = moved.sin()
    check_second_derivative(result, reference(local.sin()).sin(), x, local)


def test_tree_to_mesh_from_two_meshes_with_constant_and_unused_leaves(mesh, check):
    left, right = mesh.slice(dp=0), mesh.slice(dp=1)
    (a, local_a), (b, local_b), (c, local_c) = leaf(left, 3), leaf(right, 3), leaf(left, 3)
    unused = leaf(left, 5)
    moved = amonarch.to_mesh({"a": a, "b": b, "rest": (c.detach(), unused[0], "text")}, mesh)
    assert not moved["rest"][0].requires_grad
    result = moved["a"] * moved["b"] * moved["rest"][0]
    expected = (local_a * local_b * local_c.detach()).expand(2, 2, 3)
    check(result, expected, (a, local_a), (b, local_b), (c, local_c), unused)


def test_a_moved_tensor_can_be_written(mesh, check):
    x, local = leaf(mesh.slice(dp=0), 3)
    moved = x.to_mesh(mesh.slice(dp=1))
    moved[1:].mul_(3)
    check(moved, local * torch.tensor([1, 3, 3]), (x, local))


# Each keeps the shape (4, 4), and has a backward formula that makes a tensor from nothing.
FORMULAS = {
    "slice": lambda x: x[1:3].repeat(2, 1),
    "select": lambda x: x[2].expand(4, 4),
    "max": lambda x: x + x.max(1, keepdim=True).values + x.max(),
    "embedding": lambda x: F.embedding(x.detach().argmax(1), x),
    "index": lambda x: x[[3, 0, 0, 1]],
    "split": lambda x: x.split(2)[1].repeat(2, 1),
    "unbind": lambda x: x.unbind()[1].expand(4, 4),
    "trace": lambda x: x.trace() * x,
    "cumprod": lambda x: x.cumprod(1),
    "unfold": lambda x: x.flatten().unfold(0, 4, 3)[:4],
    "as_strided": lambda x: x.clone().as_strided((4, 4), (2, 1)),
    "unused output of a function": lambda x: _Twins.apply(x)[1],
}


class _Twins(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 + second * 3 + torch.zeros(4, 4, device=first.device)


@pytest.mark.parametrize("name", FORMULAS)
def test_backward_makes_tensors_where_the_forward_ran(mesh, check, name):
    formula = FORMULAS[name]
    x, local = leaf(mesh.slice(dp=0), 4, 4)
    moved = formula(x).to_mesh(mesh.slice(dp=1), SIDE)
    with SIDE.activate():
        lent, borrow = MAIN.borrow(formula(moved))
    with borrow:
        result = formula(lent) * 2
    expected = torch.stack([formula(formula(formula(rank))) * 2 for rank in local])
    check(result, expected, (x, local))


def test_one_backward_from_losses_on_two_meshes_and_streams(mesh):
    x, local = leaf(mesh.slice(dp=0), 3)
    here, there = losses(x[1:], local[:, 1:]), losses(x.to_mesh(mesh(dp=1), SIDE), local)
    for roots in zip(here, there, strict=True):
        torch.autograd.backward(roots)
    assert_gradients((x, local))


@pytest.mark.parametrize("stream", [MAIN, SIDE], ids=repr)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside_pipeline_stages(mesh, check, reentrant, stream):
    def stage(x, weight):
        ramp = torch.arange(3, device=x.device)
        return (x * weight + ramp).sin().reduce("tp")[[2, 0, 0]].cos()

    def local_stage(x, weight):
        return (x * weight + torch.arange(3)).sin().sum(0).expand(2, 3)[:, [2, 0, 0]].cos()

    first, second = mesh.slice(dp=0), mesh.slice(dp=1)
    (x, local_x), (v, local_v) = leaf(first, 3), leaf(first, 3)
    with first.activate():
        hidden = checkpoint(stage, x, v, use_reentrant=reentrant).to_mesh(second, stream)
    with stream.activate():
        w, local_w = leaf(second, 3)
    with second.activate(), stream.activate():
        result = checkpoint(stage, hidden, w, use_reentrant=reentrant)
    expected = local_stage(local_stage(local_x, local_v), local_w)
    check(result, expected, (x, local_x), (v, local_v), (w, local_w))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_change_of_mesh_and_stream(mesh, check, reentrant):
    first, second = mesh.slice(dp=0), mesh.slice(dp=1)

    def both_stages(x):
        with first.activate(), MAIN.activate():
            moved = (x + torch.arange(3, device=x.device)).sin().to_mesh(second, SIDE)
        with second.activate(), SIDE.activate():
            return (moved * torch.arange(1, 4, device=x.device)).sin()

    x, local = leaf(first, 3)
    expected = ((local + torch.arange(3)).sin() * torch.arange(1, 4)).sin()
    check(checkpoint(both_stages, x, use_reentrant=reentrant), expected, (x, local))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_in_a_later_stage_drops_out_the_same_units(mesh, check, reentrant):
    x, local = leaf(mesh.slice(dp=0), 64)
    with mesh.vary_rng("tp"):
        result = checkpoint(F.dropout, x.to_mesh(mesh.slice(dp=1)), use_reentrant=reentrant)
    kept = torch.stack(amonarch.fetch_all(result.detach()).result()) != 0
    assert not torch.equal(*kept)
    check(result, local * kept * 2, (x, local))


# Borrows


@pytest.mark.parametrize("dropped", [True, False])
@pytest.mark.parametrize("mutable", [False, True])
def test_borrow(mesh, check, mutable, dropped):
    x, local = leaf(mesh, 3)
    lent, borrow = SIDE.borrow(x * 2, mutable)
    with SIDE.activate():
        result = (lent * lent[1]).reduce("dp")
    if dropped:
        borrow.drop()
    with borrow:
        check(result, reduced(4 * local * local[..., 1:2], 0), (x, local))


def test_gradients_from_the_owner_and_two_borrowers_add_up(mesh, check):
    x, local = leaf(mesh, 3)
    lent, borrow = SIDE.borrow(x)
    onward, second_borrow = OTHER.borrow(lent)
    with borrow, second_borrow:
        result = x.square()
        for stream, tensor, function in ((SIDE, lent, torch.sin), (OTHER, onward, torch.cos)):
            with stream.activate():
                part = function(tensor).to_mesh(mesh, MAIN)
            result = result + part
    check(result, local.square() + local.sin() + local.cos(), (x, local))


def test_borrowed_constant_is_kept_for_backward(mesh, check):
    constant, local_constant = (tensor.detach() for tensor in leaf(mesh, 3))
    lent, borrow = SIDE.borrow(constant)
    with borrow, SIDE.activate():
        x, local = leaf(mesh, 3)
        result = x * lent
    del constant, lent
    check(result, local * local_constant, (x, local))


@pytest.mark.parametrize("kind", ["checkpoint", "reentrant checkpoint", "function"])
def test_borrowed_tensor_that_is_saved_but_not_used_in_grad_mode(mesh, check, kind):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    x, local = leaf(mesh, 3)
    lent, borrow = SIDE.borrow(x)
    with borrow, SIDE.activate():
        if kind == "function":
            result = Sine.apply(lent)
        else:
            result = checkpoint(torch.sin, lent, use_reentrant=kind != "checkpoint")
    check(result, local.sin(), (x, local))


@pytest.mark.parametrize("reentrant", [False, True])
def test_borrowed_constant_is_kept_for_a_recomputation(mesh, check, reentrant):
    constant, local_constant = (tensor.detach() for tensor in leaf(mesh, 3))
    lent, borrow = SIDE.borrow(constant)
    with borrow, SIDE.activate():
        x, local = leaf(mesh, 3)
        result = checkpoint(lambda x, c: x * c.exp(), x, lent, use_reentrant=reentrant)
    check(result, local * local_constant.exp(), (x, local))


def test_double_backward_through_a_dropped_borrow(mesh):
    x, local = leaf(mesh, 3)
    lent, borrow = SIDE.borrow(x.sin())
    with borrow, SIDE.activate():
        result = lent.sin().reduce("dp")
    check_second_derivative(result, reduced(local.sin().sin(), 0), x, local)


def test_backward_notices_that_the_owner_overwrote_what_the_borrower_saved(mesh):
    y = leaf(mesh, 3)[0] * 2
    lent, borrow = SIDE.borrow(y)
    with borrow, SIDE.activate():
        loss = lent.sin().sum()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("chain", [[SIDE], [OTHER, SIDE]], ids=["borrowed", "borrowed onward"])
def test_a_write_after_backward_waits_for_the_borrowers_read(mesh, tmp_path, chain):
    constant, local_constant = (tensor.detach() for tensor in leaf(mesh, 3))
    with Gate(tmp_path) as gate:
        with contextlib.ExitStack() as borrows, SIDE.activate():
            lent = constant
            for stream in chain:
                lent, borrow = stream.borrow(lent)
                borrows.enter_context(borrow)
            x, _ = leaf(mesh, 3)
            loss = (x * lent).sum()
        with SIDE.activate():
            gate.hold(x.detach())
        loss.backward()
        written = amonarch.ready(constant.zero_())
        with pytest.raises(TimeoutError):
            written.result(timeout=0.2)
    assert_matches(x.grad, local_constant)


def test_autograd_refuses_a_write_through_a_borrow(mesh):
    lent, borrow = SIDE.borrow(leaf(mesh, 3)[0] * 2, mutable=True)
    with borrow, SIDE.activate():
        for write in (lambda: lent.mul_(2), lambda: lent.reduce_("dp")):
            with pytest.raises(amonarch.RequiresGrad):
                write()


def test_backward_frees_what_a_dropped_borrow_kept(mesh, live_tensors):
    x, _ = leaf(mesh, 3)
    lent, borrow = SIDE.borrow(x * 2)
    with borrow, SIDE.activate():
        loss = lent.sin().sum()
    del lent
    loss.backward()
    amonarch.ready([loss, x.grad]).result()
    eventually(lambda: live_tensors() == [3] * mesh.size())  # x, its gradient and the loss
