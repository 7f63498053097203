"""What optimizers do in Python, out of sight of dispatch, and that would go wrong."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amonarch.errors import LocalTensor, UsageError
from amonarch.handles import scope
from amonarch.handles.capture import open_capture
from amonarch.handles.handle import HANDLE_TYPES, Handle, is_replica, place_of, spread_of
from amonarch.handles.spread import Copies, is_own
from amonarch.movement.fetch import inspect
from amonarch.movement.redistribution import redistribute
from amonarch.movement.twins import Twin, twins_of
from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.patches import Patch

#: The id of each optimizer's `state` at its last step. `load_state_dict` makes a new one.
_states: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@Patch.LEFT_BEHIND.once
def watch_for_left_behind() -> None:
    Patch.LEFT_BEHIND.undoing.callback(register_optimizer_step_pre_hook(_before_step).remove)


def _before_step(
    optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    if _states.get(optimizer) != id(optimizer.state) and open_capture() is None:
        _states[optimizer] = id(optimizer.state)
        _split_like_parameters(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _refuse(optimizer, _misses_gradients)
        _refuse_drift(optimizer)
    elif _refuse(optimizer, _is_replaced) or any(_replicas_in(optimizer)):

        def checked() -> object:
            """Only now does it show where the gradients go."""
            loss = closure()
            _refuse(optimizer, _misses_gradients)
            _refuse_drift(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, kwargs | {"closure": checked}
    return None


def _split_like_parameters(optimizer: Optimizer) -> None:
    """State that was loaded in another sharding would take more memory, and move at every step."""
    for parameter, state in optimizer.state.items():
        if not (isinstance(parameter, Handle) and isinstance(state, dict)):
            continue
        place, spread = place_of(parameter), spread_of(parameter)
        for key, value in state.items():
            if (
                isinstance(value, Handle)
                and spread_of(value) != spread
                and (place_of(value), value.shape) == (place, parameter.shape)
                and not any(map(is_own, (*spread, *spread_of(value))))
            ):
                with scope.changed(stream=place.stream_name):
                    (state[key],) = redistribute([value], [spread])


def _refuse(optimizer: Optimizer, is_left_behind: Callable[[torch.Tensor, Twin], bool]) -> bool:
    """Raises, or says whether any parameter has a twin at all."""
    has_twins = False
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            for twin in () if isinstance(parameter, Handle) else twins_of(parameter):
                has_twins = True
                if is_left_behind(parameter, twin):
                    raise LocalTensor(
                        f"parameter {position} of this optimizer's group {number}, of shape "
                        f"{tuple(parameter.shape)}, is the local one that distribute() has "
                        "replaced, so a step would not train it; make the optimizer after "
                        "distribute()"
                    )
    return has_twins


def _replicas_in(optimizer: Optimizer) -> Iterator[tuple[int, int, Handle]]:
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if type(parameter) in HANDLE_TYPES and is_replica(parameter):
                yield number, position, parameter


def _refuse_drift(optimizer: Optimizer) -> None:
    with NoFunctionHooks():
        for number, position, parameter in _replicas_in(optimizer):
            grad = parameter.grad
            if not isinstance(grad, Handle) or Copies.DIFFER not in spread_of(grad):
                continue
            names = place_of(parameter).layout.names
            for dim, ours, its in zip(names, spread_of(parameter), spread_of(grad), strict=False):
                if ours is Copies.EQUAL and its is Copies.DIFFER:
                    raise UsageError(
                        f"parameter {position} of this optimizer's group {number}, of shape "
                        f"{tuple(parameter.shape)}, has the same value along {dim!r} and gradients "
                        "that differ, so this step would make its copies drift apart. Split the "
                        f"batch with shard(batch, mesh, {dim}=0), which sums the gradients; or "
                        f"average them with reduce_(grads, {dim!r}, 'avg'); or, to train each "
                        "rank's copy apart, call local(model) first"
                    )


def _is_replaced(parameter: torch.Tensor, twin: Twin) -> bool:
    return twin.replaces and (twin.handle is not None or parameter.grad is None)


def _misses_gradients(parameter: torch.Tensor, twin: Twin) -> bool:
    """A tensor that was only copied may be trained here too, unless the copy gets the gradients."""
    if (handle := twin.handle) is None or twin.replaces or handle.grad is None:
        return _is_replaced(parameter, twin)
    if parameter.grad is None:
        return True
    return not parameter.grad.any() and bool(inspect(handle.grad).any())
