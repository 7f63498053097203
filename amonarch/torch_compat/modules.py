"""The insides of torch's modules and optimizers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from amonarch.torch_compat.dispatcher import Kwargs


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its own parameters, buffers and plain attributes."""
    return module._parameters, module._buffers, vars(module)


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def remove_forward_hooks(module: torch.nn.Module, hooks: Sequence[object]) -> None:
    """For hooks whose handles are gone, as those of a copied module are."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def run_first(hook: RemovableHandle) -> None:
    table: Any = hook.hooks_dict_ref()
    table.move_to_end(hook.id, last=False)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Optimizers and gradient clipping use their multi-tensor ops for listed types alone."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(kind)
    for_clipping.append(kind)


#: The function behind `Module.to`, as its owner and name.
MODULE_APPLY = (torch.nn.Module, "_apply")
#: What divides an optimizer's lists into those that one op takes.
OPTIMIZER_GROUPING = (
    sys.modules[torch.optim.Optimizer.__module__],
    "_group_tensors_by_device_and_dtype",
)


def make_optimizer_state(optimizer: torch.optim.Optimizer, group: Kwargs) -> None:
    """What torch's optimizers do at the start of their first step."""
    if hasattr(optimizer, "_init_group"):
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        optimizer._init_group(group, *([] for _ in range(lists)))
