"""What is inferred from a pattern, or on plain meta tensors, is what kernels return."""

import random

import pytest
import torch

from amonarch.dispatch import inference
from amonarch.dispatch.arguments import Arguments, Template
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
            with pytest.raises((RuntimeError, IndexError)):
                infer(op, args, one, inference.infer)
            fake_runs.pop()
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
