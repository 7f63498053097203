"""On a GPU, torch's optimizers step a whole list of parameters with each op."""

import contextlib

import pytest
import torch
from torch import nn, optim

import amonarch
from amonarch import distribute

KINDS = [optim.SGD, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.NAdam, optim.ASGD, optim.Rprop]
SETUPS = [
    *((kind, {}, False) for kind in KINDS),
    *((kind, {}, True) for kind in (optim.SGD, optim.AdamW)),
    *((optim.AdamW, {"fused": True}, active) for active in (False, True)),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "options", "active"), SETUPS)
def test_one_optimizer_steps_the_stages_of_a_pipeline(two, kind, options, compiled, active):
    stages = [distribute(nn.Linear(2, 2), two.slice(gpu=at % 2)) for at in range(4)]
    parameters = [*nn.ModuleList(stages).parameters()]
    optimizer = kind(parameters, lr=0.1, **options)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    step = amonarch.compile(lambda: optimizer.step()) if compiled else optimizer.step
    with two.activate() if active else contextlib.nullcontext():
        for _ in range(5):
            step()
    for parameter in parameters:
        amonarch.ready(parameter).result()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad])
def test_counters_need_not_be_on_the_active_mesh(two, one, kind, compiled):
    weight = distribute(torch.ones(2), one).requires_grad_()
    weight.grad, optimizer = torch.ones_like(weight), kind([weight])
    step = amonarch.compile(lambda: optimizer.step()) if compiled else optimizer.step
    for mesh in (amonarch.no_mesh if compiled else one, one, two, two, two):
        with mesh.activate():
            step()
    assert optimizer.state[weight]["step"].item() == 5


@pytest.mark.parametrize(
    ("pieces", "turns"),
    [
        ([(0, 2), (2, 4), (4, 8)], [[0, 1, 2]]),
        ([(0, 8), (0, 8)], [[0], [1]]),
        ([(6, 8), (3, 5), (0, 4), (5, 6), (1, 2)], [[0, 1, 3], [2], [4]]),
    ],
)
def test_no_kernel_writes_two_parameters_that_overlap(one, monkeypatch, pieces, turns):
    memory, written, add = distribute(torch.zeros(8), one), [], torch._foreach_add_
    parameters = [nn.Parameter(memory[start:end]) for start, end in pieces]
    numbers = {id(parameter): at for at, parameter in enumerate(parameters)}

    def noted(tensors, *args, **kwargs):
        written.append([numbers[id(tensor)] for tensor in tensors])
        add(tensors, *args, **kwargs)

    monkeypatch.setattr(torch, "_foreach_add_", noted)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optim.SGD(parameters, lr=0.1).step()
    assert written == turns
