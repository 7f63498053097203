"""The state of autograd and of `torch.func`: the running pass, hooks, and rules for views."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

_native: Any = torch._C

any_requires_grad = _native._any_requires_grad

running_backward_id = _native._current_graph_task_id
graph_is_retained = _native._autograd._get_current_graph_task_keep_graph
running_autograd_node = _native._current_autograd_node
transforms_active = _native._are_functorch_transforms_active

ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


def hooks_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """A leaf's hooks: those that get its gradient, and then those that follow its accumulation."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (*(before or {}).values(), None, *(after or {}).values()) if before or after else ()


def saved_tensors_hooks() -> object:
    """The pair that torch's `saved_tensors_hooks` has set, unless it `only_watches`."""
    hooks = _native._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None or hasattr(hooks[0], "only_watches") else hooks


def copy_view_restrictions(source: torch.Tensor, target: torch.Tensor) -> None:
    """Autograd refuses writes to some views, such as those made in `no_grad` or by `unbind`."""
    _native._autograd._set_creation_meta(target, _native._autograd._get_creation_meta(source))


def no_view_tracking() -> AbstractContextManager[object]:
    """A context in which autograd records a view's gradient, but not that it is a view."""
    keys = _native.DispatchKeySet(_native.DispatchKey.ADInplaceOrView)
    return _native._ExcludeDispatchKeyGuard(keys)


#: It is -1 outside forward-mode AD. In C, for the per-op path.
forward_ad_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


#: The attributes in which a tensor keeps its gradient hooks.
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def autograd_may_save_unseen() -> bool:
    """In a custom function's forward or a checkpoint, which keep tensors that need no gradient."""
    if saved_tensors_hooks() is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def under_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside the wrappers of `vmap`, `grad` and the like."""
    while _native._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _native._functorch.get_unwrapped(tensor)
    return tensor


#: The function that starts every backward pass, as its owner and name.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")


def backward_will_run(node: object) -> bool:
    """Whether the running backward pass needs this node's gradient."""
    try:
        return bool(_native._will_engine_execute_node(node))
    except RuntimeError:  # torch refuses to say so of a leaf that `autograd.grad` was asked for
        return True
