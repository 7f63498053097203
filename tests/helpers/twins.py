"""Runs one function locally and on a mesh, and compares what it returns."""

import copy

import torch

import amonarch


def assert_matches_local(mesh, function, *args, active=True, **tolerances):
    """`args` are tensors and modules. Each run gets its own copy of them."""
    expected = function(*copy.deepcopy(args))
    moved = amonarch.distribute(copy.deepcopy(args), mesh)
    with (mesh if active else amonarch.no_mesh).activate():
        result = function(*moved)
    torch.testing.assert_close(amonarch.inspect(result), expected, **tolerances)
    return result


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}
