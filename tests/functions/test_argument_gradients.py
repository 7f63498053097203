"""A function's arguments have the gradients that they would have in one process."""

import copy
import dataclasses

import pytest
import torch
from support import Gate, assert_same
from torch import nn

import amonarch
from amonarch import OpaqueRef, distribute, inspect, remote


def backward(model, x):
    with torch.enable_grad():
        model[0](x).square().sum().backward()
    return x + 1


def descend(model, x):
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.5).step()


def models(mesh):
    """The second layer is never used, so it never has a gradient."""
    local = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1)), torch.ones(2)
    return local, distribute(copy.deepcopy(local), mesh)


def state(model):
    return [(p.detach(), p.grad) for p in model.parameters()]


def fail(tensor):
    """On the host, since on a GPU an index out of range ends the worker."""
    tensor.copy_(tensor.cpu().flatten()[torch.tensor([99])].sum())
    assert isinstance(amonarch.ready(tensor).exception(), IndexError)


@pytest.mark.parametrize("propagate", [None, "inspect", "mocked", "cached", lambda _, x: x + 1])
def test_gradients_that_a_function_makes_reach_the_controller(pair, propagate):
    def program(model, x, call):
        for _ in range(2):
            with torch.no_grad():
                call(model, x), call(model, x)
            backward(model, x)
            descend(model, x)
            yield copy.deepcopy(state(model))
            model.zero_grad()

    local, handles = models(pair)
    there = remote(backward, propagate=propagate, mutates=["model"])
    assert_same(inspect(list(program(*handles, there))), list(program(*local, backward)))


def test_later_functions_find_them_without_a_round_trip(pair, tmp_path):
    local, (model, x) = models(pair)
    with Gate(tmp_path) as gate, torch.no_grad():
        x = gate.hold(x)
        for step in (backward, backward, descend):
            step(*local), remote(step, mutates=["model"])(model, x)
        seen = remote(state).call_on_shard_and_fetch(model)
    assert_same(seen.result(), state(local[0]))
    assert_same(inspect(state(model)), state(local[0]))


def test_a_rank_that_made_none_gets_zeros_and_a_block_is_refused(pair):
    _, (model, x) = models(pair)
    there = remote(backward, propagate="mocked", mutates=["model"])
    with torch.no_grad():
        there.call_on_shard_and_fetch(model, x)
        assert [bool(g.any()) for g in amonarch.fetch_all(model[0].bias.grad).result()] == [1, 0]
        model.zero_grad()
        with amonarch.coalescing():
            result = there(model, x)
    assert "made a .grad for argument 'model'" in str(amonarch.ready(result).exception())


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_gradient_of_a_read_only_model_is_used_or_refused(one, has_gradients):
    def returned(model, x):
        backward(model, x)
        return {"row": model[0].weight.grad[0]}

    def saliency(model, x):
        backward(model, x := x.clone().requires_grad_())
        return x.grad

    def cleared(model, x):
        backward(model, x := x.clone().requires_grad_())
        model.zero_grad()
        return x.grad

    def apart(model, x):
        return torch.autograd.grad(model[0](x).sum(), model[0].weight)

    def measured(model, x):
        backward(model, x)
        return model[0].weight.grad.norm().item()

    def halved(model, x):
        backward(model, x)
        return model[0].weight.grad.div_(2)

    def clipped(model, x):
        backward(model, x)
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()

    def again(model, x):
        model.zero_grad()
        backward(model, x)

    local, handles = models(one)
    if has_gradients:
        backward(*local), backward(*handles)
    for fn in (returned, saliency, cleared, apart, measured, halved):
        twin = copy.deepcopy(local)
        if has_gradients:
            backward(*twin)
        assert_same(remote(fn).call_on_shard_and_fetch(*handles).result(), fn(*twin))
    with torch.no_grad():
        for call in (
            *map(remote, (backward, clipped, again)),
            remote(backward, propagate="inspect"),
        ):
            with pytest.raises(amonarch.UsageError, match=r"argument 'model'.*lost.*`mutates`"):
                call(*handles).result()
    assert_same(inspect(state(handles[0])), state(local[0]))


def logged(model, x):
    backward(model, x)
    return model[0].weight.grad.norm().item()


@pytest.mark.parametrize("propagate", [None, "inspect"])
def test_a_step_is_refused_if_a_function_only_looked_at_its_gradients(pair, propagate):
    local, (model, x) = models(pair)
    with torch.no_grad():
        remote(logged, propagate=propagate)(model, x)
    with pytest.raises(amonarch.UsageError, match=r"logged made.*`mutates`"):
        descend(model, x)
    with torch.no_grad():
        remote(logged, propagate=propagate, mutates=["model"])(model, x)
    logged(*local), descend(*local), descend(model, x)
    assert_same(inspect(state(model)), state(local[0]))


def test_a_step_may_follow_a_function_that_reads_a_model(one):
    def program(model, x, call):
        with torch.no_grad():
            call(lambda model, x: model(x).item())(model, x)
            descend(model, x)  # with no gradients, and none were lost
            call(logged)(model, x)
        model.zero_grad(), backward(model, x), descend(model, x)
        model.zero_grad(), descend(model, x)
        return state(model)

    local, handles = models(one)
    assert_same(inspect(program(*handles, remote)), program(*local, lambda fn: fn))


@pytest.mark.slow
def test_torchs_compiler_reads_gradients_after_a_backward_into_a_read_only_model(one):
    def step(model, x):
        backward(model, x)
        doubled = torch.compile(lambda p: p.grad * 2, backend="eager", fullgraph=True)
        return doubled(model[0].weight), model[0].weight.grad

    local, handles = models(one)
    backward(*local)
    expected = local[0][0].weight.grad
    assert_same(remote(step).call_on_shard_and_fetch(*handles).result(), (expected * 2, expected))


def test_a_failed_gradient_fails_only_the_functions_that_use_it(one):
    def norm(model, x):
        try:
            return torch.stack([p.grad.norm() for p in model[0].parameters()]).sum().item()
        except Exception:
            return 0.0

    def again(model, x):
        model.zero_grad()
        backward(model, x)

    local, (model, x) = models(one)
    backward(*local), backward(model, x)
    fail(model[0].weight.grad)
    with torch.no_grad():
        assert inspect(remote(lambda _, x: x + 1)(model, x).result()).tolist() == [2, 2]
        for use in (norm, lambda m, _: m[0].weight.grad, lambda m, _: m[0].weight.grad.tolist()):
            assert isinstance(remote(use)(model, x).exception(), IndexError)
            assert isinstance(remote(use).call_on_all_and_fetch(model, x).exception(), IndexError)
        remote(again, mutates=["model"])(model, x).result()
    assert_same(inspect(state(model[0])), state(local[0][0]))


def test_a_gradient_that_is_lent_holds_up_only_the_functions_that_use_it(one):
    local, (model, x) = models(one)
    backward(*local), backward(model, x)
    _, borrow = amonarch.Stream("side").borrow(model[0].weight.grad, mutable=True)
    with borrow, torch.no_grad():
        for propagate in (None, "mocked"):
            y = remote(lambda m, x: m(x), propagate=propagate)(model, x)
            assert_same(inspect(y if propagate else y.result()), local[0](local[1]))
        error = remote(state).call_on_shard_and_fetch(model).exception()
        assert isinstance(error, amonarch.Borrowed) and ".grad of argument 'model'" in str(error)
        with pytest.raises(amonarch.Borrowed):
            remote(descend, mutates=["model"])(model, x)


def test_a_compiled_step_counts_a_functions_gradient_once(one):
    def program(model, x, call, step):
        with torch.no_grad():
            call(model, x)
        for _ in range(4):
            step(model, x)
        return state(model)

    local, handles = models(one)
    actual = program(*handles, remote(backward, mutates=["model"]), amonarch.compile(backward))
    assert_same(inspect(actual), program(*local, backward, backward))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, t):
        ctx.save_for_backward(t)
        return a * t

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def test_an_object_fails_with_a_tensor_that_its_graph_has_saved(one):
    def keep(t, how):
        return OpaqueRef(how(torch.ones(2, requires_grad=True), t).exp().sum())

    ways = [torch.mul, Scale.apply, lambda a, t: a.index_put((t.long(),), a) * t, torch.add]
    t = distribute(torch.ones(2), one)
    kept = [remote(keep)(t, how).result() for how in ways]
    fail(t)
    errors = [remote(lambda loss: loss.value.backward())(loss).exception() for loss in kept]
    assert [isinstance(error, IndexError) for error in errors] == [True, True, True, False]


def test_a_function_runs_in_inference_mode_and_its_results_can_be_written(one):
    x = distribute(torch.ones(2), one)
    with torch.inference_mode():
        mode, y = remote(lambda t: (torch.is_inference_mode_enabled(), t + 1))(x).result()
        z, row = remote(lambda t: (z := t * 3, z[:1]), propagate="mocked")(x)
        remote(lambda t: t.add_(1), propagate="mocked")(x)
        y.add_(1), row.add_(1)
    assert mode and [t.tolist() for t in (x, y, z)] == [[2, 2], [3, 3], [4, 3]]


@dataclasses.dataclass
class Table:
    values: torch.Tensor


def test_a_local_tensor_in_an_object_goes_by_value_unless_it_is_written(one):
    def add(t, tables):
        return t + tables[0].values.to(t.device)

    x, table = distribute(torch.ones(2), one), Table(torch.ones(2))
    assert remote(add)(x, [table]).result().tolist() == [2, 2]
    with pytest.raises(amonarch.LocalTensor, match="'tables'"):
        remote(add)(x, [table, {"loose": table.values}])
    with pytest.raises(amonarch.LocalTensor, match="'tables'"):
        remote(add, mutates=["tables"])(x, [table])
