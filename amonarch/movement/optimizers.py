"""What optimizers do in Python, out of sight of dispatch, and that would go wrong."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.errors import LocalTensor
from amonarch.handles.handle import Handle
from amonarch.movement.twins import twins_of


@functools.cache
def watch_for_left_behind() -> None:
    register_optimizer_step_pre_hook(_refuse_left_behind)


def _refuse_left_behind(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if not isinstance(parameter, Handle) and _is_left_behind(parameter, has_closure):
                raise LocalTensor(
                    f"parameter {position} of this optimizer's group {number}, of shape "
                    f"{tuple(parameter.shape)}, is the local one that distribute() has replaced, "
                    "so a step would not train it; make the optimizer after distribute()"
                )


def _is_left_behind(parameter: torch.Tensor, has_closure: bool) -> bool:
    for twin in twins_of(parameter):
        handle, idle = twin.handle, parameter.grad is None
        if twin.replaces and (handle is not None or idle):
            return True
        # A tensor that was only copied may be trained here too, unless the copy gets the gradients.
        if handle is not None and handle.grad is not None and idle and not has_closure:
            return True
    return False
