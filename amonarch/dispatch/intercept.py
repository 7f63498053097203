"""A call of a torch function, before autograd sees it: decides which place it runs at."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch.overrides import TorchFunctionMode

from amonarch.dispatch.local_tensors import MOVES, frame_running
from amonarch.dispatch.nans import anomalies_on_workers
from amonarch.dispatch.ops import NOWHERE, at_home, directly, first_of, home_of
from amonarch.dispatch.shortcuts.calls import by_shortcut, may_have_shortcuts
from amonarch.dispatch.shortcuts.linear import linear
from amonarch.dispatch.shortcuts.views import VIEWS, by_view
from amonarch.dispatch.totals import TOTALS, keep_gradient_split, keep_table_split
from amonarch.errors import UsageError
from amonarch.handles import scope
from amonarch.handles.backward import check_wanted, forget_engine, note_watcher
from amonarch.handles.handle import HANDLE_TYPES, Handle, place_of, spread_of
from amonarch.handles.mesh import place_on, world_of
from amonarch.handles.spread import Copies
from amonarch.shipping import trees
from amonarch.torch_compat.autograd import transforms_active, under_transforms
from amonarch.torch_compat.dispatcher import (
    Args,
    Function,
    Kwargs,
    NoFunctionHooks,
    NoSubclassHooks,
    count_function_modes,
    function_mode_at,
)
from amonarch.torch_compat.tensors import TensorBase
from amonarch.torch_compat.views import SET_GRAD_MODE, note_grad_mode, tie_loose_views

Route = Callable[[Function, Args, Kwargs], object]

# These only read a tensor's metadata.
_QUESTIONS = {
    *("size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "is_complex"),
    *("element_size", "storage_offset", "__len__", "__hash__", "requires_grad", "layout"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested"),
}
# These make no tensor of their own, so they need no home.
_DIRECT = {"requires_grad_", "detach"}
_REMEMBERED = 4096
_QUICK_TOTALS = set(filter(may_have_shortcuts, TOTALS))


def _backward(function: Function, args: Args, kwargs: Kwargs) -> object:
    wanted = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    if selects := wanted is not None:
        with NoFunctionHooks():
            check_wanted(trees.find([args[0]], Handle), trees.find([wanted], Handle))
    # Autograd's device threads would not have the task's scope.
    with (
        torch.autograd.set_multithreading_enabled(False),
        scope.changed(backward=True, backward_selects=selects),
        anomalies_on_workers(),
    ):
        try:
            return at_home(function, args, kwargs)
        finally:
            forget_engine()


def _watch_gradient(function: Function, args: Args, kwargs: Kwargs) -> object:
    with NoFunctionHooks():
        note_watcher(cast(Handle, args[0]))
    return at_home(function, args, kwargs)


def _batch_norm(function: Function, args: Args, kwargs: Kwargs) -> object:
    """With no process group here, `SyncBatchNorm` takes each rank's statistics for the batch's."""
    tensor, differ = args[0], Copies.DIFFER
    if isinstance(tensor, Handle) and differ in spread_of(tensor) and kwargs.get("training"):
        frame = frame_running(torch.nn.SyncBatchNorm.forward.__code__)
        if frame is not None and frame.f_locals["self"].training:
            name = place_of(tensor).layout.names[spread_of(tensor).index(differ)]
            raise UsageError(
                f"SyncBatchNorm was given values that differ along {name!r}, and would normalize "
                f"each rank's rows alone. Make the batch with shard(batch, mesh, {name}=0), so "
                "that it sees all of them; for each rank's own statistics, use BatchNorm"
            )
    return at_home(function, args, kwargs)


def _total(function: Function, args: Args, kwargs: Kwargs) -> object:
    result = (by_shortcut if function in _QUICK_TOTALS else at_home)(function, args, kwargs)
    if torch.is_grad_enabled():
        keep_gradient_split(args[0] if args else kwargs.get("input"), result)
    return result


def _embedding(function: Function, args: Args, kwargs: Kwargs) -> object:
    result = at_home(function, args, kwargs)
    keep_table_split(args[1], result)
    return result


def _ask(function: Function, args: Args, kwargs: Kwargs) -> object:
    with NoSubclassHooks():
        return function(*args, **kwargs)


def _first_call(function: Function, args: Args, kwargs: Kwargs) -> object:
    name = getattr(function, "__name__", "")
    is_property = isinstance(function, types.MethodWrapperType)
    if is_property and name == "__get__":
        name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
    route: Route
    if name in _QUESTIONS:
        route = _ask
    elif is_property or name in _DIRECT:
        route = directly
    else:
        route = by_shortcut if may_have_shortcuts(function) else at_home
    if len(_routes) < _REMEMBERED:
        _routes[function] = route
    return route(function, args, kwargs)


#: How each function is called.
_routes: dict[Function, Route] = {
    torch.nn.functional.linear: linear,
    torch.Tensor.backward: _backward,
    torch.autograd.backward: _backward,
    torch.autograd.grad: _backward,
    torch.Tensor.register_hook: _watch_gradient,
    torch.Tensor.retain_grad: _watch_gradient,
    **dict.fromkeys(VIEWS, by_view),
    **dict.fromkeys(TOTALS, _total),
    torch.nn.functional.embedding: _embedding,
    torch.nn.functional.batch_norm: _batch_norm,
}


def call_on_handles(
    cls: type[Handle],
    function: Function,
    kinds: Iterable[type],
    args: Args = (),
    kwargs: Kwargs | None = None,
) -> object:
    """`Tensor.__torch_function__`."""
    return _routes.get(function, _first_call)(function, args, kwargs or {})


class ActiveMeshMode(TorchFunctionMode):
    """Sends factories to the calling task's active mesh. One serves all tasks of a thread."""

    def __torch_function__(
        self,
        function: Function,
        kinds: Iterable[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        for kind in kinds:
            if kind in HANDLE_TYPES:
                if count_function_modes():
                    break
                # What `call_on_handles` does, without the cost of a second hook or a call.
                return _routes.get(function, _first_call)(function, args, kwargs or {})
        kwargs = kwargs or {}
        if function is SET_GRAD_MODE:
            note_grad_mode(bool(args and args[0]))
            return function(*args, **kwargs)
        if not _is_factory(function, args, kwargs) and not (
            (function in MOVES or "device" in kwargs) and _no_local_gpu()
        ):
            if transforms_active() and (handle := _wrapped_handle(args)) is not None:
                return home_of(place_of(handle)).call(function, args, kwargs)
            if not kinds:  # if a caller has turned our hook off, there may be handles all the same
                tie_loose_views()
            return function(*args, **kwargs)
        mesh = scope.mesh_for_factories()
        if mesh is None:
            return NOWHERE.call(function, args, kwargs)
        return home_of(place_on(mesh, scope.current().stream)).by_default.call(
            function, args, kwargs
        )


MESH_MODE = ActiveMeshMode()


def as_method(name: str) -> Function:
    """Torch's method would parse its arguments only to hand them to our hook."""
    function = getattr(TensorBase, name)

    @functools.wraps(function, assigned=("__name__", "__doc__"), updated=())
    def method(*args: object, **kwargs: object) -> object:
        modes = count_function_modes()
        if modes and (modes > 1 or function_mode_at(0) is not MESH_MODE):
            return function(*args, **kwargs)  # another's mode wants to see the call
        with NoFunctionHooks():
            return _routes.get(function, _first_call)(function, args, kwargs)

    return method


def _no_local_gpu() -> bool:
    """Whether a local tensor that asks for a GPU has only the active mesh's to go to."""
    mesh = scope.mesh_for_factories()
    return mesh is not None and world_of(mesh).stand_ins is not None


_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
# A tensor among these functions' arguments stands for a number.
_FROM_NUMBERS = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.empty_strided),
    *(torch.arange, torch.rand, torch.randn, torch.randint, torch.randperm),
}


def _is_factory(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call has no tensor to follow. `torch.tensor([a, b])` only reads its tensors."""
    if function in _FROM_NUMBERS:
        return True
    if args and isinstance(args[0], torch.Tensor):
        return False
    if function in _FROM_DATA and args:
        return True
    return first_of((*args, *kwargs.values()), torch.Tensor) is None


def _wrapped_handle(args: Args) -> Handle | None:
    """Under `vmap` or `grad` a handle shows as a plain tensor, and their rules call factories."""
    tensor = first_of(args, torch.Tensor)
    inner = None if tensor is None else under_transforms(tensor)
    return inner if isinstance(inner, Handle) and inner is not tensor else None
