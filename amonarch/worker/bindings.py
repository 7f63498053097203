"""Torch's Python functions call a kernel in half the time that its `OpOverload` takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch

from amonarch.shipping import trees
from amonarch.torch_compat.private import DispatchMode, OpOverload, binding_spaces, kernel_of


class _Reached(Exception):
    pass


class _Probe(DispatchMode):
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
    """A function that is seen to dispatch these arguments exactly as `op` does."""
    kernel: Callable[..., object] = kernel_of(op)
    if op.namespace != "aten" or not (expected := _dispatched(kernel, args, kwargs)):
        return kernel
    bindings = (getattr(space, op.overloadpacket.__name__, None) for space in binding_spaces())
    return next((f for f in bindings if f and _dispatched(f, args, kwargs) == expected), kernel)


def _dispatched(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    with _Probe() as probe:
        try:
            function(*args, **kwargs)
        except Exception:
            return probe.arrived
    return None
