"""Torch's Python functions call a kernel in half the time that its `OpOverload` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from amonarch.torch_compat.private import DispatchMode, OpOverload, binding_spaces, kernel_of


class _Reached(Exception):
    pass


class _Probe(DispatchMode):
    """Stops a call at the dispatcher, and notes what arrived there."""

    arrived: Any = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.arrived = self.arrived or (op, args, kwargs or {})
        raise _Reached


def fastest(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A function that is seen to dispatch these arguments exactly as `op` does."""
    kernel: Callable[..., Any] = kernel_of(op)
    if op.namespace != "aten":
        return kernel
    expected = _dispatched(kernel, args, kwargs)
    for space in binding_spaces():
        binding = getattr(space, op.overloadpacket.__name__, None)
        if binding and expected and _identical(_dispatched(binding, args, kwargs), expected):
            return binding  # type: ignore[no-any-return]
    return kernel


def _dispatched(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _Probe() as probe:
        try:
            function(*args, **kwargs)
        except Exception:
            return probe.arrived
    return None


def _identical(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_identical(a[key], b[key]) for key in a)
    return a is b if isinstance(a, torch.Tensor) else bool(a == b)
