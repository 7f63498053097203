"""What optimizers do in Python, out of sight of dispatch, and that would go wrong."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.errors import LocalTensor
from amonarch.protocol.torch_private import make_optimizer_state
from amonarch.tensors.place import Handle, place_of

_left_behind: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def leave_behind(parameter: torch.Tensor) -> None:
    """Notes that `distribute` has replaced this parameter in its module."""
    _left_behind[id(parameter)] = parameter
    _watch_for_left_behind()


@functools.cache
def _watch_for_left_behind() -> None:
    register_optimizer_step_pre_hook(_refuse_left_behind)


def _refuse_left_behind(optimizer: Optimizer, *_: Any) -> None:
    if not _left_behind:
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if parameters and all(id(p) in _left_behind and p.grad is None for p in parameters):
        raise LocalTensor(
            "this optimizer holds the local parameters that the module had before it was "
            "distributed, so it would train nothing; make the optimizer after distribute()"
        )


@functools.cache
def keep_counters_on_mesh() -> None:
    register_optimizer_step_pre_hook(_make_state_on_mesh)


def _make_state_on_mesh(optimizer: Optimizer, *_: Any) -> None:
    """A fused optimizer counts its steps on the GPU: outside `activate()`, on the controller's."""
    for group in optimizer.param_groups:
        if not (group.get("fused") or group.get("capturable")):
            continue
        for parameter in group["params"]:
            new = isinstance(parameter, Handle) and not optimizer.state.get(parameter)
            if new and parameter.is_cuda and parameter.grad is not None:
                with place_of(parameter).mesh.activate(), torch.no_grad():
                    make_optimizer_state(optimizer, {**group, "params": [parameter]})
