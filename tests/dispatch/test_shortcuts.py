"""A function that is repeated from what it was seen to do must still do what torch does."""

import copy
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch.utils.flop_counter import FlopCounterMode

import amonarch
from amonarch import distribute, inspect
from amonarch.dispatch import ops
from amonarch.dispatch.shortcuts.calls import by_shortcut
from amonarch.handles.handle import ref_of

REPEATS = 4  # to learn, which may take two calls, and twice by the shortcut
KINDS = list, tuple


@pytest.fixture
def dispatched(monkeypatch):
    """The ops that came through torch's dispatcher."""
    seen, dispatch = [], ops.dispatch
    monkeypatch.setattr(ops, "dispatch", lambda op, *rest: seen.append(op) or dispatch(op, *rest))
    return seen


def operands():
    return torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(5, 4), torch.randn(5)


COMPOSITES = {
    "linear": lambda x, y, w, b: F.linear(x, w),
    "linear with a bias": lambda x, y, w, b: F.linear(x, w, b),
    "cat": lambda x, y, w, b: torch.cat((x, y), dim=-1),
    "layer_norm": lambda x, y, w, b: F.layer_norm(x, (4,), eps=0.1),
    "max": lambda x, y, w, b: x.max(1),
    "where": lambda x, y, w, b: torch.where(x > 0, y, 0.5),
    "cast": lambda x, y, w, b: x.double(),
    "attention": lambda x, y, w, b: F.scaled_dot_product_attention(x, y, y * 2),
}


@pytest.mark.parametrize("place", [distribute, lambda t, mesh: _split_batch(t, mesh)])
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_is_repeated_without_the_dispatcher(pair, dispatched, name, place):
    for _ in range(REPEATS):
        local = operands()
        remote = place(local, pair)
        dispatched.clear()
        result, expected = COMPOSITES[name](*remote), COMPOSITES[name](*local)
        assert isinstance(result, torch.Tensor) or type(result) is type(expected)
        was_dispatched = [*dispatched]
        torch.testing.assert_close(amonarch.fetch(result).result(), expected)
    assert was_dispatched == []


def _split_batch(tensors, mesh):
    return *amonarch.shard(tensors[:2], mesh, **{mesh.names[0]: 0}), *distribute(tensors[2:], mesh)


def test_a_composite_follows_its_floats(one):
    local = torch.randn(3)
    x = distribute(local, one)
    for value in [0.0] * REPEATS + [-0.0, 1.0, float("nan"), 0.0]:
        result, expected = torch.where(x > 9, x, value), torch.where(local > 9, local, value)
        assert str(inspect(result)) == str(expected)
    for p in [0.0] * REPEATS + [1.0] * REPEATS:
        assert_same(inspect(F.dropout(x, p)), F.dropout(local, p))


def test_a_random_composite_draws_anew(one):
    x = distribute(torch.ones(64), one)
    draws = inspect([F.dropout(x, 0.5) for _ in range(2 * REPEATS)])
    assert not any(itertools.starmap(torch.equal, itertools.combinations(draws, 2)))


def test_a_function_that_reads_a_value_reads_it_each_time(one):
    local = torch.arange(6.0)
    x = distribute(local, one)
    for k in [2] * REPEATS + [3, 1]:
        assert_same(inspect(x.topk(distribute(torch.tensor(k), one)).values), local.topk(k).values)
        classes = torch.tensor([0, k])
        assert_same(inspect(F.one_hot(distribute(classes, one))), F.one_hot(classes))


def test_one_tensor_given_twice_is_not_taken_for_two(one):
    a, b = distribute((torch.zeros(7), torch.ones(7)), one)
    for _ in range(REPEATS):
        torch.stack((a, a))
    assert inspect(torch.stack((a, b)))[:, 0].tolist() == [0, 1]


def test_a_result_that_is_a_view_stays_one(one):
    x = distribute(torch.zeros(2, 3), one)
    with torch.no_grad():
        for count in range(1, REPEATS + 1):
            x.reshape(6).add_(1)
            x.contiguous().add_(1)
            assert (x._version, inspect(x)[0, 0]) == (2 * count, 2 * count)


def test_a_repeated_composite_leaves_nothing_on_the_worker(one):
    x, _, w, b = distribute(operands(), one)

    def tensors_held():
        import gc

        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    counts = []
    for _ in range(2):
        for _ in range(25):
            F.linear(x, w, b)
        with one.activate():
            counts.append(amonarch.remote(tensors_held).call_on_shard_and_fetch().result())
    assert counts[1] <= counts[0]


def test_autocast_is_obeyed_after_a_shortcut_was_learned(one):
    x, _, w, _ = distribute(operands(), one)
    for _ in range(REPEATS):
        assert F.linear(x, w).dtype == x[0].mm(w.t()).dtype == torch.float32
    with torch.autocast(one.device.type, torch.bfloat16):
        assert F.linear(x, w).dtype == x[0].mm(w.t()).dtype == torch.bfloat16


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (4,), (0, 4)])
def test_linear_has_torchs_gradients(one, shape):
    def gradients(x, w, b):
        wanted = [tensor for tensor in (x, w, b) if tensor.requires_grad]
        y = F.linear(x, w, b).relu_()
        first = torch.autograd.grad(y.pow(3).sum(), wanted, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), wanted)
        F.linear(x, w, b).transpose(0, -1).square().sum().backward()
        return [t.detach() for t in (y, *first, *second, *(t.grad for t in wanted))]

    for needs in [(True, True, True)] * REPEATS + [*itertools.permutations((True, False, False))]:
        # In float64, since the terms of a second derivative add up in another order.
        local = [torch.randn(size, dtype=torch.float64) for size in (shape, (5, 4), 5)]
        remote = distribute(local, one)
        for tensor, need in zip((*local, *remote), needs * 2, strict=True):
            tensor.requires_grad_(need)
        torch.testing.assert_close(inspect(gradients(*remote)), gradients(*local))


def test_linear_has_batched_gradients(one):
    def jacobian(x, w):
        return torch.autograd.functional.jacobian(lambda x: F.linear(x, w), x, vectorize=True)

    local = torch.randn(2, 3, 4), torch.randn(5, 4)
    torch.testing.assert_close(inspect(jacobian(*distribute(local, one))), jacobian(*local))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (2, 1, 3, 4)])
def test_a_write_to_linears_result_keeps_the_hooks_that_torch_keeps(one, shape, bias):
    def run(x, w, b):
        y, hooked = F.linear(x.requires_grad_(), w.requires_grad_(), b if bias else None), []
        y.register_hook(hooked.append)
        y.mul_(3).square().sum().backward()
        return hooked, x.grad, w.grad

    local = torch.randn(shape), torch.randn(5, 4), torch.randn(5)
    torch.testing.assert_close(inspect(run(*distribute(local, one))), run(*local))


def test_linear_is_learned_from_its_first_call_at_a_new_size(one, dispatched):
    x, w = distribute((torch.randn(2, 37, 4), torch.randn(5, 4)), one)
    F.linear(x, w.requires_grad_())
    dispatched.clear()
    assert F.linear(x, w).shape == (2, 37, 5) and dispatched == []


def test_a_shortcut_inside_a_function_is_part_of_what_is_learned(one):
    def doubled_sine(x):
        return torch.sin(x).mul_(2)

    local = torch.randn(3)
    x = distribute(local, one)
    for _ in range(REPEATS):
        doubled_sine(x)
    for _ in range(REPEATS):
        assert_same(inspect(by_shortcut(doubled_sine, (x,), {})), doubled_sine(local))


def test_calls_of_one_function_with_many_kinds_of_arguments_are_told_apart(one):
    calls = [
        *(
            lambda x, n=n, kind=kind: torch.cat(kind([x] * n))
            for n in range(1, 10)
            for kind in KINDS
        ),
        *(lambda x, other=other: x.long().mul(other) for other in (1, True, 1.0, 2, 2.5)),
        *(lambda x: x.bool().mul(1), lambda x: x.bool().mul(True)),
        *(lambda x: x.clamp(min=0.1), lambda x: x.clamp(max=0.1), lambda x: x.clamp(0.1)),
        *(lambda x: x.clamp(min=0.1, max=0.5), lambda x: x.clamp(max=0.1, min=0.5)),
        *(lambda x: x.sum((0,)), lambda x: x.sum((0, 1)), lambda x: x.sum(0, True)),
    ]
    local = torch.randn(2, 3)
    x = distribute(local, one)
    for _ in range(3):
        assert_same(inspect([call(x) for call in calls]), [call(local) for call in calls])


def test_linear_notices_a_write_to_what_its_backward_needs(one):
    x, _, w, _ = distribute(operands(), one)
    y = F.linear(x, w.requires_grad_())
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_linear_differentiates_the_data_that_its_forward_read(one):
    def gradients(x, _, w, b):
        y = F.linear(x.requires_grad_(), w.requires_grad_(), b)
        x.data, w.data = x.data * 2, w.data * 3
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        return x.grad, w.grad

    local = operands()
    remote = distribute(local, one)
    torch.testing.assert_close(inspect(gradients(*remote)), gradients(*local))


def test_linear_lets_go_of_its_input_in_backward(one):
    x, _, w, _ = distribute(operands(), one)
    y, watcher = F.linear(x, w.requires_grad_()), weakref.ref(ref_of(x))
    del x
    assert watcher() is not None
    y.sum().backward()
    assert watcher() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros_like(x, requires_grad=True),
        lambda x: torch.full_like(x, 0.5, requires_grad=True),
        lambda x: x.new_ones(3, requires_grad=True),
    ],
)
def test_a_factory_that_is_told_to_require_grad_always_does(one, make):
    x = distribute(torch.zeros(3), one)
    assert all(make(x).requires_grad for _ in range(REPEATS))


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda a, b: torch.sub(other=a, input=b), torch.int64),
        (lambda a, b: a.index_put((a,), b), torch.int64),
        (lambda a, b: a.where(b, torch.ones_like(a)), torch.bool),
    ],
    ids=["keywords", "list", "method"],
)
def test_one_tensor_given_twice_does_not_decide_the_order_of_two(one, call, dtype):
    local = torch.tensor([1, 0, 3, 2], dtype=dtype), torch.tensor([0, 3, 1, 2], dtype=dtype)
    a, b = distribute(local, one)
    for _ in range(REPEATS):
        call(a, a)
    assert_same(inspect(call(a, b)), call(*local))


def test_a_python_function_checks_its_floats_each_time(one):
    x = distribute(torch.zeros(3), one)
    for _ in range(REPEATS):
        F.hardtanh(x, -0.5, 0.5)
    with pytest.raises(ValueError, match="min_val"):
        F.hardtanh(x, 0.5, -0.5)


@pytest.mark.parametrize("bias", [True, False])
def test_linear_computes_only_the_gradients_that_are_asked_for(one, bias):
    def outcome(at, x, _, w, b):
        tensors = [tensor.requires_grad_() for tensor in (x, w, b)[: 2 + bias]]
        first, second = (F.linear(*tensors).sum() for _ in range(2))
        with FlopCounterMode(display=False) as counter:
            (grad,) = torch.autograd.grad(first, tensors[at])
            second.backward(inputs=[tensors[at]])
        return grad, tensors[at].grad, counter.get_total_flops()

    for at in range(2 + bias):
        remote = distribute(local := operands(), one)
        torch.testing.assert_close(inspect(outcome(at, *remote)), outcome(at, *local))


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm(4), torch.nn.GroupNorm(2, 4)], ids=repr)
@pytest.mark.cpu_only("on CUDA, autocast widens the values first")
def test_a_norm_takes_narrower_values_than_its_weights(one, norm):
    """As it does after any product under autocast."""

    def outcome(norm, x):
        y = norm(x.requires_grad_())
        return y.detach(), torch.autograd.grad(y.sin().sum(), [x, *norm.parameters()])

    local = norm, torch.randn(3, 4, dtype=torch.bfloat16)
    remote = distribute(copy.deepcopy(local), one)
    torch.testing.assert_close(inspect(outcome(*remote)), outcome(*local), rtol=0.05, atol=0.05)
