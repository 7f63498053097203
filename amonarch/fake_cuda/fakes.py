"""The stand-in for fake tensors, so that a propagator can index, copy and differentiate them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from amonarch.fake_cuda.devices import rewrite
from amonarch.protocol.metadata import STAND_IN
from amonarch.torch_compat.private import (
    FunctionHooks,
    count_function_modes,
    fake_tensor,
    pop_function_mode,
    push_function_mode,
)

_ASKS_FOR_DEVICE = torch.ops.prim.device.default


class StandInFakeMode(fake_tensor.FakeTensorMode):
    """Kernels see the true device. Autograd and composite ops, which run above, do not."""

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("device") == STAND_IN:
            kwargs = {**kwargs, "device": torch.device("cuda", 0)}
        result = super().dispatch(func, types, args, kwargs or {})
        hidden = func is _ASKS_FOR_DEVICE and result.type == "cuda"  # type: ignore[attr-defined]
        return STAND_IN if hidden else result


class _Rewriter(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0].device.type == "cuda"
        if function == torch.Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return args[0].device.type == "meta"
        function, args, kwargs = rewrite(function, args, kwargs or {})
        return function(*args, **kwargs)


@contextlib.contextmanager
def rewriting() -> Iterator[None]:
    """Rewrites device arguments, with no other function mode."""
    others = [pop_function_mode() for _ in range(count_function_modes())]
    try:
        with FunctionHooks(), _Rewriter():
            yield
    finally:
        for mode in reversed(others):
            push_function_mode(mode)
