"""The stand-in for fake tensors, so that a propagator can index, copy and differentiate them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode

from amonarch.fake_cuda.devices import names_gpu, rewrite
from amonarch.protocol.metadata import STAND_IN
from amonarch.torch_compat.dispatcher import (
    Args,
    Function,
    FunctionHooks,
    Kwargs,
    count_function_modes,
    pop_function_mode,
    push_function_mode,
)
from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.tensors import fake_tensor

_ASKS_FOR_DEVICE = torch.ops.prim.device.default
_ASKS_FOR_TYPE = {getattr(torch.Tensor, f"is_{kind}").__get__: kind for kind in ("cuda", "meta")}


class StandInFakeMode(fake_tensor.FakeTensorMode):
    """Kernels see the true device. Autograd and composite ops, which run above, do not."""

    def dispatch(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if kwargs and kwargs.get("device") == STAND_IN:
            kwargs = {**kwargs, "device": torch.device("cuda", 0)}
        result = super().dispatch(func, types, args, kwargs or {})
        return STAND_IN if func is _ASKS_FOR_DEVICE and names_gpu(result) else result


class _Rewriter(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Function,
        kinds: Iterable[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if function in _ASKS_FOR_TYPE and isinstance(args[0], torch.Tensor):
            return args[0].device.type == _ASKS_FOR_TYPE[function]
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
