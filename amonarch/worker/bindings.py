"""Torch's Python functions call a kernel in half the time that its `OpOverload` takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NoReturn

import torch

from amonarch.shipping import trees
from amonarch.torch_compat.dispatcher import DispatchMode
from amonarch.torch_compat.operators import OpOverload, binding_spaces, kernel_of

_found: dict[Hashable, Callable[..., object]] = {}


class _Reached(Exception):
    pass


class _DispatchProbe(DispatchMode):
    """Stops a call at the dispatcher, and notes what arrived there."""

    arrived: object = None

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> NoReturn:
        tensors, rest = trees.extract([*args, kwargs or {}], torch.Tensor, objects=False)
        constants = [(type(constant), constant) for constant in rest.constants]
        # Ids first, so that `==` never gets to compare two tensors, which keep those ids taken.
        arrived = op, [*map(id, tensors)], rest.structure(), constants, tensors
        self.arrived = self.arrived or arrived
        raise _Reached


def fastest(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> Callable[..., object]:
    """A function that is seen to dispatch arguments like these exactly as `op` does."""
    if op.namespace != "aten":
        return kernel_of(op)
    key = op, *kwargs, *map(_kind, (*args, *kwargs.values()))
    return _found.get(key) or _found.setdefault(key, _search(op, args, kwargs))


def _kind(value: object) -> Hashable:
    """All that decides which overload a binding takes a value for."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim() > 0, value.numel() == 1
    if isinstance(value, list):
        return frozenset(map(_kind, value)), min(len(value), 8)
    # A binding may swap a value for its default, or take another overload for it.
    return type(value), None if _is_any_number(value) else value


def _is_any_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and value not in (-1, 0, 1, 2)


def _search(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> Callable[..., object]:
    kernel: Callable[..., object] = kernel_of(op)
    args = [*map(_apart, args)]
    if not (expected := _dispatched(kernel, args, kwargs)):
        return kernel
    bindings = (getattr(space, op.overloadpacket.__name__, None) for space in binding_spaces())
    return next((f for f in bindings if f and _dispatched(f, args, kwargs) == expected), kernel)


def _apart(value: object) -> object:
    """A tensor that is given twice would hide that a binding swaps the two, as `where` does."""
    return value.detach() if isinstance(value, torch.Tensor) else value


def _dispatched(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    with _DispatchProbe() as probe:
        try:
            function(*args, **kwargs)
        except Exception:
            return probe.arrived
    return None
