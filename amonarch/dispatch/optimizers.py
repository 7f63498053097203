"""Keeps a fused optimizer's step counters on its parameters' mesh."""

from __future__ import annotations

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.dispatch.activation import activated
from amonarch.handles.handle import Handle, place_of
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.private import make_optimizer_state


@Patch.FUSED_COUNTERS.once
def keep_counters_on_mesh() -> None:
    register_optimizer_step_pre_hook(_make_state_on_mesh)


def _make_state_on_mesh(optimizer: Optimizer, *_: object) -> None:
    """A fused optimizer counts its steps on the GPU: outside `activate()`, on the controller's."""
    for group in optimizer.param_groups:
        if not (group.get("fused") or group.get("capturable")):
            continue
        for parameter in group["params"]:
            new = isinstance(parameter, Handle) and not optimizer.state.get(parameter)
            if new and parameter.is_cuda and parameter.grad is not None:
                with activated(place_of(parameter).mesh), torch.no_grad():
                    make_optimizer_state(optimizer, {**group, "params": [parameter]})
