"""A view that torch took by itself, or that was left loose, must be like any of local torch's."""

import contextlib
import random
import threading

import pytest
import torch
from support import assert_same
from torch.autograd.graph import increment_version

import amonarch
from amonarch import distribute, fetch, shard
from amonarch.dispatch import ops
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.views import loose

WARM = 3  # calls, after which a view has its shortcut
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
VIEWS = {
    "view": lambda x: x.view(4, -1),
    "reshape": lambda x: torch.reshape(x, (4, 6)),
    "transpose": lambda x: x.transpose(1, 2),
    "expand": lambda x: x.unsqueeze(1).expand(-1, 2, -1, -1),
    "row": lambda x: x[:, 1],
    "slice": lambda x: x[..., 1:],
    "new dimension": lambda x: x[:, :, None],
    "view of a view": lambda x: x[:, 1:][:, -1].t(),
}


def facts(view, base):
    layout = view.shape, view.size(), view.stride(), view.storage_offset()
    return layout, view.is_inference(), view.requires_grad, view._base is base


def warmed(take, base):
    return [take(base) for _ in range(WARM + 1)][-1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", [distribute, lambda x, m: shard(x, m, **{m.names[0]: 0})])
def test_a_warm_view_skips_our_hook_and_is_like_torchs(pair, monkeypatch, place, mode):
    local = torch.randn(4, 3, 2)
    base = place(local, pair)
    with pair.activate(), mode():
        for take in VIEWS.values():
            warmed(take, base)
        with monkeypatch.context() as patch:
            patch.delattr(ops, "dispatch")
            patch.delattr(amonarch.api.tensor, "dispatch")
            views = [take(base) for take in VIEWS.values()]
        assert bool(loose) == (mode is torch.no_grad)
        expected = [take(local) for take in VIEWS.values()]
    assert not loose
    assert [facts(view, base) for view in views] == [facts(view, local) for view in expected]
    assert_same(fetch(views).result(), expected)


def outcome(run, *args):
    try:
        return run(*args)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)[:24]


@pytest.mark.parametrize("mode", MODES)
def test_any_basic_index_gives_what_torch_does(one, mode):
    draw = random.Random(0)
    items = [0, -1, 2, None, ..., ..., *[slice(None)] * 4, slice(1, None), slice(-2, 9)]
    items += [slice(None, None, 2), slice(2, 1), slice(0, 3), slice(None, None, 0), True, 1.0]
    for shape in [(), (3,), (2, 3), (3, 2, 3)]:
        with mode():
            local = torch.randn(shape)
            base, views, expected = distribute(local, one), [], []
            for _ in range(100):
                index = tuple(draw.choices(items, k=draw.randint(1, 4)))
                with one.activate():
                    view = outcome(warmed, lambda x, index=index: x[index], base)
                if isinstance(wanted := outcome(local.__getitem__, index), tuple):
                    assert view == wanted, index
                else:
                    assert facts(view, base) == facts(wanted, local), index
                    views.append(view), expected.append(wanted)
        assert_same(fetch(views).result(), expected)


class Saving(torch.autograd.Function):
    """It keeps a tensor with no call of any hook."""

    @staticmethod
    def forward(ctx, weight, view):
        ctx.save_for_backward(view)
        return weight * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sum(), None


WRITES = {
    "operator": lambda view: view.__imul__(2),
    "method": lambda view: view.mul_(2),
    "assignment": lambda view: view.__setitem__(0, 1.0),
    "foreach": lambda view: torch._foreach_mul_([view], 2),
    "out": lambda view: torch.neg(view, out=view),
    "alias": lambda view: view.detach().mul_(2),
    "data": lambda view: view.data.mul_(2),  # which autograd does not see
    "none": lambda view: view * 2,
}


def write_through_a_view(write, base, weight):
    loss = (base * weight).sum()
    with torch.no_grad():
        write(warmed(VIEWS["row"], base))
    return torch.autograd.grad(loss, weight)


def write_under_a_kept_view(write, base, weight):
    with torch.no_grad():
        view = warmed(VIEWS["row"], base.add_(1))  # a new tensor would have another version
    loss = Saving.apply(weight, view).sum()
    write(base)
    return torch.autograd.grad(loss, weight)


def write_a_gradient_in(write, base, weight):
    with torch.no_grad():
        view = warmed(VIEWS["row"], base)
    return view.add_(weight)


def write_a_gradient_into_a_view(write, base, weight):
    base = base.clone()[1:].detach()  # whose offset a gradient does not have
    warmed(lambda x: x[:, 1:][1], base).mul_(weight)
    return torch.autograd.grad(base.square().sum(), weight)


def write_after_new_data(write, base, weight):
    with torch.no_grad():
        view = warmed(VIEWS["row"], base)
        base.data = torch.zeros(1)
        write(view)
    return base, view


def write_on_another_thread(write, base, weight):
    loss = (base * weight).sum()
    with torch.no_grad():
        thread = threading.Thread(target=write, args=[warmed(VIEWS["row"], base)])
        thread.start()
        thread.join()
    return torch.autograd.grad(loss, weight)


@pytest.mark.parametrize(
    "scene",
    [
        write_through_a_view,
        write_under_a_kept_view,
        write_a_gradient_in,
        write_a_gradient_into_a_view,
        write_after_new_data,
        write_on_another_thread,
    ],
)
def test_autograd_follows_a_write_as_in_torch(one, scene):
    def run(write):
        base = torch.arange(24.0).view(4, 3, 2).clone()
        return outcome(scene, write, base, torch.full((2,), 3.0, requires_grad=True))

    for name, write in [*WRITES.items()] * WARM:
        expected = run(write)
        with one.activate():
            actual = run(write)
        if isinstance(expected[0], type):
            assert actual == expected, name
        else:
            assert_same(fetch(actual).result(), expected)


class Doubling(torch.autograd.Function):
    """It keeps a view of a tensor that it has written."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(warmed(lambda x: x.view(4, 3, 2), torch.ones_like(x).add_(1)))
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def as_a_gradient(view):
    weight = torch.ones(4, 2, requires_grad=True)
    weight.grad = view()
    return weight.grad.mul_(2)


def given_a_gradient(view):
    row = view()
    row.grad = row * 2
    return row.mul_(2).grad


def in_an_extension(view):
    row = view()
    with NoFunctionHooks():  # as in C++ and in TorchScript
        return torch.mul(row, 2, out=row)


def as_the_base_of_a_tracked_view(view):
    warmed(lambda x: x.t(), view())
    row = view()
    with torch.inference_mode():
        return row.t().mul_(2)


def with_gradients_on_unseen(view):
    weight = torch.ones(4, 3, 2, requires_grad=True)
    with torch.inference_mode(False):
        return torch.autograd.grad(Doubling.apply(weight).sin().sum(), weight)[0]


#: Torch takes hold of the view with no call of any hook. Each is given a function that takes it.
HOLDERS = {
    "gradient": as_a_gradient,
    "owner of a gradient": given_a_gradient,
    "extension": in_an_extension,
    "base": as_the_base_of_a_tracked_view,
    "vmap": lambda view: torch.vmap(lambda row: row.mul_(2))(view()),
    "grad": lambda view: torch.func.grad(lambda x: x.sin().sum())(view()),
    "custom function": with_gradients_on_unseen,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_torch_may_hold_a_view_that_is_still_loose(one, holder):
    def run():
        base = torch.arange(24.0).view(4, 3, 2).clone()
        with torch.no_grad():
            result = HOLDERS[holder](lambda: warmed(VIEWS["row"], base))
        return base._version, (base, result)

    version, expected = run()
    for _ in range(WARM):
        with one.activate():
            ours, actual = run()
        assert ours == version
        assert_same(fetch(actual).result(), expected)


def bumped(base, weight):
    loss = (base * weight).sum()
    with torch.no_grad():
        increment_version(warmed(VIEWS["row"], base))
    try:
        return torch.autograd.grad(loss, weight)
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)


def swapped(base, weight):
    with torch.no_grad():
        other = -weight
        torch.utils.swap_tensors(view := warmed(VIEWS["row"], base), other)
        return view, other.mul_(2), base


def saved_as_a_block_begins(base, weight):
    with torch.no_grad():
        view = warmed(VIEWS["row"], base.add_(1))
        with torch.inference_mode(False):
            loss = Saving.apply(weight, view).sum()
    return torch.autograd.grad(loss, weight)


def saved_after_a_block_ends(base, weight):
    with torch.inference_mode(False):
        torch.set_grad_enabled(False)
        view = warmed(VIEWS["row"], base.add_(1))
    return torch.autograd.grad(Saving.apply(weight, view).sum(), weight)


@pytest.mark.parametrize(
    "program", [bumped, swapped, saved_as_a_block_begins, saved_after_a_block_ends]
)
def test_functions_of_torch_that_call_no_hook_find_a_loose_view_tied(one, program):
    def run():
        base = torch.arange(24.0).view(4, 3, 2).clone()
        return program(base, torch.ones(2, requires_grad=True))

    expected = run()
    for _ in range(WARM):
        with one.activate():
            actual = run()
        assert_same(fetch(actual).result(), expected)


def test_a_collective_that_writes_a_loose_view_is_seen_by_autograd(pair):
    with pair.activate():
        base = torch.ones(4, 3, 2)
        loss = (base * torch.ones(2, requires_grad=True)).sum()
        with torch.no_grad():
            warmed(lambda x: x[1], base).reduce_(pair.names[0])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_view_of_a_parameter_requires_grad_under_no_grad(one):
    with one.activate(), torch.no_grad():
        assert warmed(VIEWS["row"], torch.ones(4, 3, 2, requires_grad=True)).requires_grad


def test_a_write_across_a_split_in_inference_mode_leaves_a_normal_tensor(mesh):
    base = shard(torch.ones(5, 4), mesh, dp=0, tp=1)
    with torch.inference_mode():
        base[:, 1:].mul_(2)
    assert_same(fetch(base.t()[1]).result(), torch.full((5,), 2.0))


def test_a_view_that_torch_refuses_is_refused_at_once(one):
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        distribute(torch.ones(5, 4), one).t()[:, None].view(-1, 2)


def test_a_loose_view_keeps_nothing_alive_and_chains_stay_short(one):
    with one.activate(), torch.no_grad():
        warmed(VIEWS["row"], torch.ones(4, 3, 2))
        assert not loose
        rest = base = torch.arange(200.0).view(200, 1)
        for _ in range(3000):
            rest = rest.t()
        assert len(loose) < 40 and rest._base is base._base
    assert_same(fetch(rest).result(), torch.arange(200.0).view(200, 1))
