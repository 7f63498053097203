"""An op's first call is inferred, its second has a plan, and later ones may have a shortcut.

All must do what local torch does, whatever has changed since they were learned.
"""

import contextlib
import itertools

import pytest
import torch
from support import assert_same

import amonarch
from amonarch import distribute, inspect

OPS = {
    "add": lambda a, b: a + b,
    "function": lambda a, b: torch.add(a, b, alpha=2),
    "float": lambda a, b: a * 0.5,
    "method in place": lambda a, b: a.mul_(b),
    "operator in place": lambda a, b: a.__iadd__(b),
    "float in place": lambda a, b: a.clamp_(min=0.5),
    "copy": lambda a, b: a.copy_(b),
    "out": lambda a, b: torch.mul(b, b, out=a),
    "foreach": lambda a, b: torch._foreach_mul_([a], [b])[0],
    "row": lambda a, b: a[1],
    "write to a row": lambda a, b: a[1].zero_(),
    "write to a composite's view": lambda a, b: a.reshape(-1).flatten().zero_(),
    "composite in place": lambda a, b: a.square_(),
    "views": lambda a, b: a.unbind()[1],
    "results": lambda a, b: a.max(0).values,
}


def inference_copy(tensor):
    with torch.inference_mode():
        return tensor.clone()


KINDS = [torch.clone, inference_copy, lambda tensor: tensor.clone().requires_grad_()]
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
_sizes = itertools.count(101)  # for which no test has left a plan


def outcome(op, kind, mode, block, a, b):
    a = kind(a)
    version = None if a.is_inference() else a._version
    try:
        with mode(), block():
            result = op(a, b)
    except RuntimeError as error:
        return str(error)[:40], []
    bumped = version is not None and a._version > version
    facts = result is a, result.requires_grad, result.is_inference(), bumped
    return facts, [result.detach(), a.detach()]


@pytest.mark.parametrize(
    ("name", "block"),
    [
        *((name, contextlib.nullcontext) for name in OPS),
        *((name, amonarch.coalescing) for name in ("add", "method in place", "row")),
    ],
)
def test_cold_and_warm_calls_agree_with_local_torch(one, name, block):
    cases = list(itertools.product(KINDS, MODES))
    cold = [(case, next(_sizes)) for case in cases]
    warm = list(zip([cases[0]] * 3 + cases * 2, itertools.repeat(next(_sizes))))
    expected, actual = [], []
    for case, size in cold + warm:
        local = torch.randn(2, size), torch.randn(2, size)
        facts, values = outcome(OPS[name], *case, contextlib.nullcontext, *local)
        our_facts, ours = outcome(OPS[name], *case, block, *distribute(local, one))
        assert our_facts == facts, (case, size)
        expected += values
        actual += ours
    assert_same(inspect(actual), expected)
