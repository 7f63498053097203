"""What is inferred from a pattern, or on plain meta tensors, is what kernels return."""

import random

import pytest
import torch

import amonarch
from amonarch.dispatch import inference
from amonarch.dispatch.arguments import Arguments, Template
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.traits import traits_of
from amonarch.protocol.commands import flatten_returns
from amonarch.protocol.metadata import Meta

aten = torch.ops.aten

#: Each is given a maker of tensors, and three sizes.
CALLS = {
    aten.add.Tensor: lambda t, a, b, c: (t(a, b, c), t(b, c)),
    aten.mul.Tensor: lambda t, a, b, c: (t(a, 1, c), t(b, 1)),
    aten.sub.Tensor: lambda t, a, b, c: (t(a, b), t(c, b)),
    aten.sum.dim_IntList: lambda t, a, b, c: (t(a, b, c), [1], True),
    aten.amax.default: lambda t, a, b, c: (t(a, b, c), [0]),
    aten.mm.default: lambda t, a, b, c: (t(a, b), t(c, a)),
    aten.bmm.default: lambda t, a, b, c: (t(a, b, c), t(a, c, b)),
    aten.cat.default: lambda t, a, b, c: ([t(a, b), t(0), t(a, c)], -1),
    aten.arange.start_step: lambda t, a, b, c: (a, 3 * b, c % 4 - 1),
    aten.constant_pad_nd.default: lambda t, a, b, c: (t(a, b), [1, 1] if c > 1 else [-2, c]),
    aten._to_copy.default: lambda t, a, b, c: (t(a, b, c),),
    aten.new_zeros.default: lambda t, a, b, c: (t(a), [b, c, 3]),
    aten.select_backward.default: lambda t, a, b, c: (t(a, b), [a, c + 1, b], 1, 0),
    aten._softmax.default: lambda t, a, b, c: (t(a, b, c), 1, False),
    aten.view.default: lambda t, a, b, c: (t(a, b, c), [a * b, c]),
    aten.expand.default: lambda t, a, b, c: (t(a, b), [c, a, 3]),
    aten.split.Tensor: lambda t, a, b, c: (t(a, b), c + 1, 1),
}


@pytest.mark.parametrize("op", CALLS, ids=str)
def test_inferred_results_are_the_kernels(one, op, monkeypatch):
    draw, fake_runs, anew = random.Random(0), [], inference._infer_anew
    monkeypatch.setattr(inference, "_infer_anew", lambda *a: fake_runs.append(a) or anew(*a))

    def tensor(*shape):
        if is_reversed:
            return torch.ones(shape[::-1]).permute(*reversed(range(len(shape))))
        return torch.ones(shape)

    accepted = 0
    for _ in range(150):
        is_reversed = draw.random() < 0.3
        args = CALLS[op](tensor, *draw.choices([0, 1, 2, 3, 3, 4, 5, 7, 9], k=3))
        try:
            expected = [Meta.of(result) for result in flatten_returns(op(*args))]
        except (RuntimeError, IndexError):
            before = len(fake_runs)
            with pytest.raises((RuntimeError, IndexError)):
                infer(op, args, one, inference.infer)
            del fake_runs[before:]
            continue
        accepted += 1
        inferred, faked = (infer(op, args, one, way).results for way in (inference.infer, anew))
        for result, fake, meta in zip(inferred, faked, expected, strict=True):
            assert (result.meta.shape, result.meta.dtype) == (meta.shape, meta.dtype)
            assert fake.meta.same_layout(result.meta.stride)  # which the worker then enforces
    assert len(fake_runs) < 0.8 * accepted


def infer(op, args, mesh, way):
    tensors = [value for value in flatten_returns(args) if isinstance(value, torch.Tensor)]
    with mesh.activate():
        handle = torch.ones(())

    def marked(value):
        if isinstance(value, list):
            return [*map(marked, value)]
        return handle if isinstance(value, torch.Tensor) else value

    traits, args = traits_of(op), marked([*args])
    template, scalars = Template(traits, args, {}, "cpu"), Arguments(traits, args, {}).scalars
    return way(traits, template, [*map(Meta.of, tensors)], [0] * len(tensors), scalars)


#: Each is given tensors of sizes (a, b), (b, c) and (a, 1).
PROGRAMS = {
    "broadcast": lambda x, w, y: x * y,
    "product": lambda x, w, y: x @ w,
    "product over the rows": lambda x, w, y: y.t() @ x,
    "sum of the rows": lambda x, w, y: x.sum(0),
    "mean": lambda x, w, y: x.t().mean(0, keepdim=True),
    "softmax of the rows": lambda x, w, y: x.softmax(0),
    "in place": lambda x, w, y: x.sub_(y),
    "several results": lambda x, w, y: torch.frexp(x)[1],
    "like": lambda x, w, y: torch.ones_like(x.t()),
}


@pytest.mark.parametrize("is_split", [False, True])
def test_a_resized_plan_gives_what_torch_does(pair, monkeypatch, is_split):
    """With sizes that are equal by chance, to each other or to a part's, and with uneven parts."""
    draw, resized, resize = random.Random(0), [], Plan.resized
    monkeypatch.setattr(Plan, "resized", lambda *args: resized.append(args) or resize(*args))
    actual, expected = [], []
    for _ in range(40):
        a, b, c = draw.choices([1, 2, 3, 4, 6, 8, 10, 12, 13], k=3)
        x, w, y = local = torch.randn(a, b), torch.randn(b, c), torch.randn(a, 1)
        rows = amonarch.shard((x, y), pair, **{pair.names[0]: 0} if is_split else {})
        remote = rows[0], amonarch.distribute(w, pair), rows[1]
        for program in PROGRAMS.values():
            ours, theirs = program(*remote), program(*local)
            assert ours.shape == theirs.shape and Meta.of(theirs).same_layout(ours.stride())
            actual.append(ours.clone()), expected.append(theirs.clone())
    torch.testing.assert_close(amonarch.fetch(actual).result(), expected)
    assert len(resized) > 40
