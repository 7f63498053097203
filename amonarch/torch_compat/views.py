"""Makes views of a tensor subclass known to autograd, with no call of the subclass's hooks.

Even that costs as much as two ops, and under `no_grad` most views die before it could matter. So
such a view starts *loose*: it is a new tensor, of which autograd knows nothing. Whoever may write
to a tensor, show one to autograd or turn gradients on must first call `tie_loose_views`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from amonarch.torch_compat.autograd import running_backward_id
from amonarch.torch_compat.dispatcher import (
    Args,
    DispatchMode,
    Function,
    NoDispatchHooks,
    NoFunctionHooks,
    count_dispatch_modes,
    pop_dispatch_mode,
    push_dispatch_mode,
)
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import undisturbed
from amonarch.torch_compat.tensors import TensorBase

_native: Any = torch._C
_as_subclass = TensorBase.as_subclass
_increment_version = _native._increment_version  # before it is wrapped
_replays_views, _replay_views = _native._is_view_replay_enabled, _native._set_view_replay_enabled
#: It is false in a custom `forward`, whose result autograd may take, and in inference mode.
is_outside_forward = _native._is_fwd_grad_enabled

#: Function modes see this when `no_grad` and the like begin and end.
SET_GRAD_MODE = _native._set_grad_enabled
#: Each loose view's base, oldest first. An entry goes with its view.
loose: dict[weakref.ref[torch.Tensor], torch.Tensor] = {}
_tying = threading.RLock()


class _NoGradBlock(threading.local):
    #: Whether gradients are off, and we will be told before they are on again.
    is_open = False


no_grad_block = _NoGradBlock()


class _Adopting(DispatchMode):
    """Runs no op. Autograd takes the tensor that it answers with for the op's result."""

    def __init__(self, answer: torch.Tensor) -> None:
        self._answer = answer

    def __torch_dispatch__(self, *call: object, **options: object) -> object:
        return self._answer


def note_grad_mode(enabled: bool) -> None:
    """Torch turns gradients on unseen after backward, inference mode or a custom `forward`."""
    tie_loose_views()
    is_unseen = running_backward_id() >= 0 or not is_outside_forward()
    no_grad_block.is_open = not (enabled or is_unseen)


def native_view(function: Function, args: Args, kind: object, grad_enabled: bool) -> Any:
    """`function` must only take a view: a kernel would read a null pointer."""
    if loose:
        tie_loose_views()
    with NoFunctionHooks():
        # A guard holds while it lives, at half the cost of `with`. It is in a list because a
        # debugger's copy of the variables would keep it alive.
        guards = [NoDispatchHooks()]
        try:
            if not grad_enabled or _replays_views():
                return _as_subclass(function(*args), kind)
            # After a write, autograd would otherwise repeat the second step by its strides.
            try:
                _replay_views(True)
                return _as_subclass(function(*args), kind)
            finally:
                _replay_views(False)
        finally:
            guards.clear()


def leave_loose(view: torch.Tensor, base: torch.Tensor) -> None:
    loose[weakref.ref(view, _forget)] = base


def _forget(watcher: weakref.ref[torch.Tensor], pop: Function = loose.pop) -> None:
    pop(watcher, None)  # as a default, it is still there while Python exits


def tie_loose_views() -> None:
    """Makes each what it would have been: a view that was taken under `no_grad`."""
    if not loose:
        return
    with _tying, undisturbed(), torch.no_grad():
        for watcher in [*loose]:
            if (view := watcher()) is not None and (base := loose.get(watcher)) is not None:
                if view._base is None and not view.requires_grad:  # or autograd has it by now
                    _tie(view, base)
                del loose[watcher]


def _tie(view: torch.Tensor, base: torch.Tensor) -> None:
    """In place, since torch may hold the view already: under `vmap`, or as another's `.grad`."""
    layout = TensorBase.size(view), view.stride(), view.storage_offset()
    try:
        push_dispatch_mode(_Adopting(view))
        TensorBase.as_strided(base, *layout)
    finally:
        if count_dispatch_modes():
            pop_dispatch_mode(None)


@Patch.LOOSE_VIEWS.once
def tie_where_no_hook_is_called() -> None:
    Patch.LOOSE_VIEWS.wrap(torch.utils, "swap_tensors", _tying_first)  # it refuses weak references
    Patch.LOOSE_VIEWS.wrap(_native, "_increment_version", _tying_first)
    for name in ("__enter__", "__exit__"):
        Patch.LOOSE_VIEWS.wrap(torch.inference_mode, name, _noting_grad_mode)


def _tying_first(function: Function, *args: object, **kwargs: object) -> object:
    tie_loose_views()
    return function(*args, **kwargs)


def _noting_grad_mode(method: Function, block: torch.inference_mode, *error: object) -> object:
    """`inference_mode(False)` turns gradients on as it begins, and may do so again as it ends."""
    if not block.mode:
        note_grad_mode(True)
    return method(block, *error)


def bump_versions(tensors: Sequence[object]) -> None:
    """For a write that autograd has not seen."""
    if loose:
        tie_loose_views()
    _increment_version(tensors)
