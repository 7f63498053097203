"""Adam steps many small parameters together, where that changes nothing but the speed."""

import contextlib

import pytest
import torch

from amonarch import distribute, inspect
from amonarch.dispatch import optimizers

COUNT = optimizers._MANY_PARAMETERS


def train(parameters, scope, **options):
    optimizer = torch.optim.AdamW(parameters, **options)
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = parameter.sin()
        with scope():
            optimizer.step()
    return parameters, [state["exp_avg_sq"] for state in optimizer.state.values()]


@pytest.fixture
def list_steps(monkeypatch):
    calls, step = [], torch._foreach_addcdiv_
    monkeypatch.setattr(torch, "_foreach_addcdiv_", lambda *args: calls.append(1) or step(*args))
    return calls


@pytest.mark.parametrize("is_active", [False, True])
@pytest.mark.parametrize(
    ("options", "together"),
    [
        ({}, True),
        ({"amsgrad": True, "maximize": True}, True),
        ({"foreach": False}, False),
        ({"betas": (torch.tensor(0.5), torch.tensor(0.75))}, False),
    ],
)
@pytest.mark.cpu_only("on CUDA it is torch that chooses the lists")
def test_the_values_are_torchs(one, list_steps, options, together, is_active):
    local = [torch.randn(2 + at % 2) for at in range(COUNT)]
    scope = one.activate if is_active else contextlib.nullcontext
    remote = train(distribute(local, one), scope, **options)
    expected = train(local, contextlib.nullcontext, **options)
    torch.testing.assert_close(inspect(remote), expected, rtol=0, atol=0)
    assert len(list_steps) == 3 * together


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_values_are_torchs_in_half_precision(one, dtype):
    local, options = [torch.randn(8).to(dtype) for _ in range(COUNT)], {"betas": (0.9, 0.95)}
    remote = train(distribute(local, one), contextlib.nullcontext, eps=1e-3, **options)
    expected = train(local, contextlib.nullcontext, eps=1e-3, **options)
    torch.testing.assert_close(inspect(remote), expected, rtol=0, atol=0)


def test_parameters_on_two_meshes_are_not_stepped_together(mesh, list_steps):
    local = [torch.randn(2) for _ in range(COUNT)]
    remote = [distribute(tensor, mesh.slice(dp=at % 2)) for at, tensor in enumerate(local)]
    train(remote, contextlib.nullcontext), train(local, contextlib.nullcontext)
    torch.testing.assert_close([*map(inspect, remote)], local)
    assert len(list_steps) == (0 if mesh.device.type == "cpu" else 3 * 2)


def test_parameters_that_overlap_get_the_values_of_a_step_one_by_one(one):
    def run(memory):
        pieces = [memory[at : at + 2] for at in range(COUNT)]
        train(pieces, contextlib.nullcontext, lr=0.1, weight_decay=1)
        return memory

    local = torch.randn(COUNT + 1)
    torch.testing.assert_close(inspect(run(distribute(local, one))), run(local))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_step_of_lists_takes_one_mesh_at_a_time(mesh, options):
    local = [torch.randn(2) for _ in range(5)]
    remote = [distribute(tensor, mesh.slice(dp=at % 2)) for at, tensor in enumerate(local)]
    for parameters in (remote, local):
        train(parameters, contextlib.nullcontext, **options)
    torch.testing.assert_close([*map(inspect, remote)], local)
