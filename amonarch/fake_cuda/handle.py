"""The handle of a mesh whose GPUs this process cannot see, and the mode that its ops run under."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

from amonarch.dispatch.ops import NOWHERE, Home, dispatch
from amonarch.dispatch.traits import traits_of
from amonarch.fake_cuda import devices
from amonarch.fake_cuda.kernels import CHOICES, stands_in
from amonarch.handles import scope
from amonarch.handles.handle import Handle, meta_of
from amonarch.movement.upload import upload
from amonarch.protocol.metadata import STAND_IN, Meta
from amonarch.shipping import trees
from amonarch.torch_compat.cuda import (
    STAND_IN_KEYS,
    only_lifts_cpu_tensors,
    set_only_lift_cpu_tensors,
)
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs, NoFunctionHooks
from amonarch.torch_compat.operators import OpOverload
from amonarch.torch_compat.task_modes import local

_EMPTY = torch.ops.aten.empty_strided.default


class StandInHome(Home):
    def call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        function, args, kwargs = devices.rewrite(function, args, kwargs)
        thread = devices.thread
        intercepting, only_lifted = thread.intercepting, only_lifts_cpu_tensors()
        thread.intercepting = True
        # Or `torch.tensor(data, device=...)` would move its data out of our sight, and lose it.
        set_only_lift_cpu_tensors(True)
        try:
            return super().call(function, args, kwargs)
        finally:
            thread.intercepting = intercepting
            set_only_lift_cpu_tensors(only_lifted)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if id(op) in CHOICES and stands_in(args[0]):  # these arrive whole under inference mode
            return self.call(CHOICES[id(op)], args, kwargs)
        if not devices.names_gpu(kwargs.get("device")):
            mocked = self is self.by_default and scope.active_mesh() is None  # in `mock_cuda`
            return dispatch(op, args, kwargs, NOWHERE if mocked else self)
        if args and isinstance(args[0], torch.Tensor) and not isinstance(args[0], Handle):
            with NoFunctionHooks():  # there is no GPU here to move a local tensor to
                args = (self._on_host(op, args[0]), *args[1:])
        return dispatch(op, args, kwargs, self)

    def _on_host(self, op: OpOverload, local: torch.Tensor) -> object:
        """A handle in its place. An op that takes only its shape may be given a meta tensor."""
        assert self.place is not None
        if not traits_of(op).takes_only_shape:
            return upload(self.place, local, "cpu")
        options = {"dtype": local.dtype, "device": torch.device("cpu")}
        return dispatch(_EMPTY, (list(local.shape), list(local.stride())), options, self)


class StandInHandle(Handle):
    """Methods and not routes of `intercept`, since those are not consulted during backward."""

    @classmethod
    def _device_arguments(cls, meta: Meta) -> tuple[object, ...]:
        if meta.device != "cuda":
            return super()._device_arguments(meta)
        return STAND_IN, False, False, None, False, False, STAND_IN_KEYS

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return meta_of(self).device == "cuda"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return False

    def get_device(self) -> int:
        return 0 if self.is_cuda else -1

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = super().type(dtype, *args, **kwargs)
        return result.replace(".meta.", ".cuda.") if dtype is None else result

    def to(self, *args: object, **kwargs: object) -> torch.Tensor:
        return self._rewritten(torch.Tensor.to, args, kwargs)

    def cuda(self, *args: object, **kwargs: object) -> torch.Tensor:
        return self._rewritten(torch.Tensor.cuda, args, kwargs)

    # Torch's own would take the device's type without its index, which is plain `meta`.

    def new_tensor(self, *args: object, device: object = None, **kwargs: object) -> torch.Tensor:
        kwargs["device"] = self.device if device is None else device
        return self._rewritten(torch.Tensor.new_tensor, args, kwargs)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_cuda or (args and isinstance(args[0], torch.Tensor)):
            return super().new(*args, **kwargs)
        if len(args) == 1 and not isinstance(args[0], int | torch.Size):
            return self.new_tensor(args[0], **kwargs)
        return self.new_empty(args[0] if len(args) == 1 else args or 0, **kwargs)

    def __getitem__(self, index: object) -> torch.Tensor:
        return super().__getitem__(_lists_as_tensors(index))

    def __setitem__(self, index: object, value: Any) -> None:
        super().__setitem__(_lists_as_tensors(index), value)

    def _rewritten(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        method, args, kwargs = devices.rewrite(method, (self, *args), kwargs)
        return method(*args, **kwargs)


def _lists_as_tensors(index: object) -> Any:
    """Torch would make them on the stand-in, where newer releases drop their data."""
    if type(index) is tuple:
        return tuple(_as_tensor(part) for part in index)
    is_flat = isinstance(index, list | range) and all(isinstance(n, Integral) for n in index)
    return _as_tensor(index) if is_flat else index


def _as_tensor(part: object) -> object:
    if not isinstance(part, list | tuple | range) or trees.find(part, Handle):
        return part
    with local():
        tensor = torch.tensor(part, device="cpu")
        return tensor if tensor.dtype is torch.bool else tensor.long()
