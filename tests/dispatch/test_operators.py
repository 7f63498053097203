"""Python's operators give torch's values, and do not hide a refusal."""

import operator

import pytest
import torch
from twins import assert_matches_local

import amonarch

NAMES = ("add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
PLAIN = [
    getattr(operator, f"__{name}__")
    for name in (*NAMES, "truediv", "eq", "ne", "lt", "le", "gt", "ge")
]
IN_PLACE = [getattr(operator, f"__i{name}__") for name in NAMES]


@pytest.mark.parametrize("apply", PLAIN + IN_PLACE)
def test_operator_matches_local(one, apply):
    def both_ways(a, b):
        with amonarch.no_mesh.activate():
            scalar = torch.tensor(3)
        pairs = [(a, b), (a, 2), (2, a), (a, scalar), *[(scalar, a)] * (apply in PLAIN)]
        return [apply(x, y).clone() for x, y in pairs if y is not a or apply in PLAIN]

    def repeated(a, b):
        return [both_ways(a.clone(), b) for _ in range(4)]

    assert_matches_local(one, repeated, torch.tensor([9, 17, 30]), torch.tensor([1, 2, 3]))


@pytest.mark.parametrize("apply", [*PLAIN, *IN_PLACE, operator.matmul])
def test_operator_raises_the_refusal(mesh, one, apply):
    local = torch.tensor([1, 2, 3])
    remote, elsewhere = amonarch.distribute(local, one), amonarch.distribute(local, mesh)
    with pytest.raises(amonarch.LocalTensor):
        apply(remote, local)
    with pytest.raises(amonarch.LocalTensor):
        apply(local, remote)
    with pytest.raises(amonarch.WrongMesh):
        apply(remote, elsewhere)
    remote.drop()
    for operands in [(remote, remote)] if apply is operator.matmul else [(remote, 2), (2, remote)]:
        with pytest.raises(amonarch.Dropped):
            apply(*operands)


def test_adding_into_a_local_scalar_is_refused(one):
    total, remote = torch.tensor(1.0), amonarch.distribute(torch.tensor(2.0), one)
    with pytest.raises(amonarch.LocalTensor, match="cannot be written"):
        total += remote
    assert (total + remote).item() == 3.0


def test_other_types_get_their_turn(one):
    class Other:
        def __radd__(self, tensor):
            return "reflected"

    remote = amonarch.distribute(torch.ones(2), one)
    assert remote + Other() == "reflected"
    assert operator.eq(remote, None) is False
    assert {remote: 1}[remote] == 1
