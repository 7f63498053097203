"""What is inferred from a pattern, or on plain meta tensors, is what kernels return."""

import random

import pytest
import torch
import torch.nn.functional as F

import amonarch
from amonarch.dispatch import inference
from amonarch.dispatch.arguments import Arguments, Template
from amonarch.dispatch.plan import Plan
from amonarch.dispatch.traits import traits_of
from amonarch.protocol.commands import flatten_returns
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules import pointwise
from amonarch.sharding.rules.labels import solve
from amonarch.sharding.rules.table import RULES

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
    "joined": lambda x, w, y: torch.cat([x, y], 1),
    "padded": lambda x, w, y: F.pad(x, (1, 1)),
    "norm": lambda x, w, y: F.layer_norm(x, x.shape[1:]),
    "looked up": lambda x, w, y: F.embedding((x > 9).long(), w),
    "table": lambda x, w, y: aten.embedding_dense_backward(x, (y[:, 0] > 9).long(), 4, -1, False),
    "uncut": lambda x, w, y: aten.slice_backward(y, [len(y), w.shape[1]], 1, 0, 1, 1),
    "unselected": lambda x, w, y: aten.select_backward(x, [*x.shape, w.shape[1]], 2, 0),
    "attention": lambda x, w, y: F.scaled_dot_product_attention(*[x[:, None, :, None]] * 3),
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


def test_a_cut_is_checked_at_each_size(one):
    with one.activate():
        assert F.pad(torch.ones(3, 8), (-5, 5)).shape == (3, 8)
        with pytest.raises(RuntimeError):
            F.pad(torch.ones(3, 4), (-5, 5))


def test_a_rule_that_looks_at_the_sizes_is_asked_for_each(pair, monkeypatch):
    def rule(call):
        return solve(call, pointwise.rule_for(call)(call)) if call.first.shape[0] < 30 else None

    monkeypatch.setitem(RULES, "sinc", rule)
    small, large = (amonarch.shard(torch.ones(rows, 3), pair, dp=0).sinc() for rows in (22, 34))
    assert (small.sharding, large.sharding) == ({"dp": 0}, {})


#: Each is given a tensor of sizes (a, b, c), and those. Some calls are invalid.
VIEWS = {
    "rows": lambda x, a, b, c: x.view(-1, c),
    "columns": lambda x, a, b, c: x.view(a, b * c),
    "swapped sizes": lambda x, a, b, c: x.view(b, 1, a, c),
    "pairs": lambda x, a, b, c: x.view(2, -1, 2),
    "cut up": lambda x, a, b, c: x.view(a, 2, b // 2, c),
    "with gaps": lambda x, a, b, c: x[..., : c // 2].view(a * b, -1),
    "of a transpose": lambda x, a, b, c: x.transpose(1, -1).view(a, c, b),
    "t": lambda x, a, b, c: x[:, :, -1].t(),
    "permute": lambda x, a, b, c: x.permute(2, 0, -2),
    "unsqueeze": lambda x, a, b, c: x.transpose(0, 1).unsqueeze(c - 5),
    "slice": lambda x, a, b, c: x[:, 1:c],
    "steps": lambda x, a, b, c: x[b // 4 :: 1 + c // 6, :, 1::2],
    "expand": lambda x, a, b, c: x[:, :1].expand(1, b, a, c, -1),
    "expand or fail": lambda x, a, b, c: x.expand(a, c, c),
    "too few sizes": lambda x, a, b, c: x.expand(*(a, b, c)[c % 2 :]),
}


@pytest.mark.parametrize("splits", [{}, {"dp": 0}, {"dp": 1, "tp": 0}], ids=str)
def test_a_resized_view_is_torchs(mesh, monkeypatch, splits):
    draw, resized, resize = random.Random(0), [], Plan.resized
    monkeypatch.setattr(Plan, "resized", lambda *args: resized.append(args) or resize(*args))
    actual, expected = [], []
    for _ in range(30):
        sizes = draw.choices([1, 2, 3, 4, 4, 6, 8, 10, 12], k=3)
        local = torch.randn(sizes)
        remote = amonarch.shard(local, mesh, **splits)
        for name, view in VIEWS.items():
            try:
                theirs = view(local, *sizes)
            except (RuntimeError, IndexError):
                with pytest.raises((RuntimeError, IndexError)):
                    view(remote, *sizes)
                continue
            ours = view(remote, *sizes)
            assert Meta.of(ours) == Meta.of(theirs)._replace(device=mesh.device.type), (name, sizes)
            assert ours.storage_offset() == theirs.storage_offset(), (name, sizes)
            actual.append(ours), expected.append(theirs)
    torch.testing.assert_close(amonarch.fetch(actual).result(), expected)
    kinds = {"view", "t", "transpose", "permute", "unsqueeze", "select", "slice", "expand"}
    assert {model.traits.name for model, *_ in resized} >= kinds


def test_a_split_goes_where_each_views_own_sizes_put_it(pair):
    """No two sizes of a call are equal, so only their products tell these calls apart."""
    for shape, size in [
        ((6, 4, 10), (2, 3, 8, 5)),
        ((30, 4, 10), (2, 3, 5, 40)),
        ((6, 20, 4), (2, 5, 16, 3)),
    ]:
        local = torch.randn(shape)
        view = amonarch.shard(local, pair, dp=1).view(size)
        assert torch.equal(amonarch.fetch(view).result(), local.view(size))
