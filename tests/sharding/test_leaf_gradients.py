"""A leaf's gradient has the leaf's sharding, and is summed in buckets while backward runs."""

import copy

import pytest
import torch
from support import Gate, eventually, fail_on
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import assemble, fetch, local, shard
from amonarch.sharding import buckets
from amonarch.torch_compat.dispatcher import count_dispatch_modes


@pytest.fixture
def small_buckets(monkeypatch):
    """About two layers to a bucket."""
    monkeypatch.setattr(buckets, "SMALLEST_BYTES", 200)


class Net(nn.Module):
    """Its first and last layers are tied, and it has a parameter that it never uses."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(8))
        self.layers[-1].weight = self.layers[0].weight
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x, run=lambda layer, x: layer(x)):
        for layer in self.layers:
            x = x + run(layer, x).tanh()
        return x.square().mean()


def twins(mesh, **dims):
    ours = Net()
    return shard(copy.deepcopy(ours), mesh, dims), ours, torch.randn(7, 5)


def check_grads(model, expected):
    grads = [p.grad for p in model.parameters()]
    assert all(p.grad is None or p.grad.sharding == p.sharding for p in model.parameters())
    torch.testing.assert_close(fetch(grads).result(), [p.grad for p in expected.parameters()])


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)


@pytest.mark.parametrize("dims", [{}, {"dp": 0}, {"tp": 0}, {"dp": -1, "tp": 0}])
def test_gradients_accumulate_over_passes(mesh, small_buckets, dims):
    model, expected, x = twins(mesh, **dims)
    for run in ((), (), (reentrant,)):
        model(shard(x, mesh, dp=0), *run).backward()
        expected(x, *run).backward()
        check_grads(model, expected)


def test_a_small_model_needs_one_collective_and_one_stream(pair):
    model, _, x = twins(pair)
    for run in ((), ()):
        loss = model(shard(x, pair, dp=0), *run)
        with pair.traffic() as traffic:
            loss.backward()
        assert [(item.kind, item.nbytes) for item in traffic] == [("all_reduce", 4 * 215)]


def test_split_parameters_have_theirs_scattered(pair):
    weights, x = shard([torch.randn(3, 3) for _ in range(4)], pair, dp=0), torch.randn(5, 3)
    y = shard(x, pair, dp=0)
    for weight in weights:
        y = y @ shard(weight.requires_grad_(), pair)
    with pair.traffic() as traffic:
        y.sum().backward()
    assert [item.kind for item in traffic] == ["reduce_scatter"]


def test_a_bucket_is_summed_while_backward_goes_on(pair, small_buckets, tmp_path):
    """Backward is held up early in the model, and the second stream finishes a bucket meanwhile."""
    model, expected, x = twins(pair)

    def holding(layer, x):
        if layer is model.layers[5]:
            x.register_hook(lambda grad: assemble(gate.hold(local(grad)), dp=0))
        return layer(x)

    def progress():
        return pair.status().result()[0].first_uncompleted_ident.get("main.gradients", 0)

    loss = model(shard(x[:6], pair, dp=0), holding)
    with Gate(tmp_path) as gate, pair.traffic() as traffic:
        before = progress()
        loss.backward()
        eventually(lambda: gate.reached() and progress() > before)
    assert 3 <= len(traffic) <= 5
    expected(x[:6]).backward()
    check_grads(model, expected)


def test_hooks_and_autograd_grad_see_the_parameters_sharding(mesh, small_buckets):
    model, expected, x = twins(mesh, tp=0)
    seen = {}

    def hook_up(net, notes):
        first, second, third = net.layers[1:4]
        first.weight.register_hook(lambda grad: notes.append(grad.clone()) or grad.clamp(0))
        second.bias.register_post_accumulate_grad_hook(lambda p: notes.append(p.grad.clone()))
        # This one reads a gradient that is still waiting in its bucket.
        first.bias.register_hook(lambda _: notes.append(third.bias.grad.clone()))

    for net, given in ((model, shard(x, mesh, dp=0)), (expected, x)):
        hook_up(net, notes := seen.setdefault(net, []))
        loss = net(given)
        loss.backward(retain_graph=True)
        loss.backward(retain_graph=True)
        notes += torch.autograd.grad(loss, [net.layers[1].weight, net.layers[5].bias])
    assert [grad.sharding for grad in seen[model]] == [{"tp": 0}] * 9
    torch.testing.assert_close(fetch(seen[model]).result(), seen[expected])
    check_grads(model, expected)


def test_a_gradient_penalty(pair):
    model, expected, x = twins(pair)
    for net, given in ((model, shard(x, pair, dp=0)), (expected, x)):
        (grad,) = torch.autograd.grad(net(given), net.layers[2].weight, create_graph=True)
        grad.square().sum().backward()
    check_grads(model, expected)


def test_leaves_that_get_one_tensor_do_not_share_it(pair, small_buckets):
    x = torch.randn(4, 60)
    a, b, c = (shard(torch.zeros(60), pair).requires_grad_() for _ in range(3))
    ((a + c.sin() + b) * shard(x, pair, dp=0)).sum().backward()
    a.grad.zero_()
    torch.testing.assert_close(fetch([b.grad, c.grad]).result(), [x.sum(0)] * 2)


def test_an_error_in_backward_leaves_finished_gradients(pair, small_buckets):
    model, expected, x = twins(pair)
    for net, given in ((model, shard(x, pair, dp=0)), (expected, x)):
        hook = net.layers[3].bias.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            net(given).backward()
        hook.remove()
        net(given).backward()
    check_grads(model, expected)


def test_one_ranks_failure_reaches_every_copy_and_no_later_step(pair, small_buckets, live_tensors):
    model, expected, x = twins(pair)
    model(assemble(fail_on(2, local(shard(x[:6], pair, dp=0))), dp=0)).backward()
    for layer in model.layers:
        with pytest.raises(amonarch.RemoteException):
            fetch(layer.bias.grad.slice_mesh(dp=0)).result()
    model.zero_grad()
    model(shard(x, pair, dp=0)).backward()
    expected(x).backward()
    check_grads(model, expected)
    del model, layer
    assert live_tensors() == [0] * 4


@pytest.mark.parametrize("dims", [{}, {"dp": 0}])
def test_a_compiled_step_replays_the_buckets(pair, small_buckets, dims):
    model, expected, x = twins(pair, **dims)

    def stepper(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

        def step(x):
            optimizer.zero_grad()
            for _ in range(2):
                net(x).backward()
            optimizer.step()

        return step

    ours, theirs = amonarch.compile(stepper(model)), stepper(expected)
    for _ in range(6):
        ours(shard(x, pair, dp=0))
        theirs(x)
    torch.testing.assert_close(fetch(model.state_dict()).result(), expected.state_dict())


@pytest.mark.parametrize(
    "total",
    [
        torch.sum,
        lambda y: y.square().mean(),
        lambda y: y.mean(0).sum(),
        lambda y: y.flatten().mean(),
        lambda y: nn.functional.l1_loss(y, y.detach() + 1),
    ],
)
def test_no_rank_holds_the_whole_gradient_of_a_total(mesh, total):
    value, seen = torch.randn(5, 3, requires_grad=True), []
    x = shard(value, mesh, dp=0)
    y = x * 2
    y.register_hook(lambda grad: seen.append(grad.sharding))
    loss = total(y)
    with mesh.traffic() as traffic:
        loss.backward(retain_graph=True)
    assert seen == [{"dp": 0}] and not traffic
    (again,) = torch.autograd.grad(loss.square(), x, create_graph=True)
    again.square().sum().backward()
    (expected,) = torch.autograd.grad(total(value * 2).square(), value, create_graph=True)
    (total(value * 2) + expected.square().sum()).backward()
    torch.testing.assert_close(fetch(x.grad).result(), value.grad)


def test_a_total_whose_backward_raises_leaves_no_mode_behind(pair):
    loss = shard(torch.ones(4), pair, dp=0).requires_grad_().mean()
    loss.grad_fn.register_prehook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert count_dispatch_modes() == 0
