"""Turns the `cuda` in a call's arguments into the stand-in, before torch acts on it."""

from __future__ import annotations

import threading
from typing import TypeGuard

import torch

from amonarch.errors import UsageError
from amonarch.protocol.metadata import STAND_IN
from amonarch.torch_compat.dispatcher import Args, Function, Kwargs

# Newer torches drop the data that these are given for any meta device, so they are told `cuda`.
_FROM_DATA = frozenset({torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor})


class _ThreadsInterception(threading.local):
    #: Whether a mode is there to take the ops that name `cuda`.
    intercepting = False


thread = _ThreadsInterception()


def names_gpu(device: object) -> TypeGuard[torch.device | str | int]:
    """Whether a `device=` argument means a GPU. To torch, a bare index does."""
    if isinstance(device, torch.device):
        return device.type == "cuda" or device == STAND_IN
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def moves_to_gpu(args: Args, kwargs: Kwargs) -> bool:
    """For the arguments of `to()`, less the tensor or module itself."""
    return names_gpu(args[0] if args else kwargs.get("device"))


def replaced(device: object) -> object:
    if not names_gpu(device) or device == STAND_IN:
        return device
    if device if type(device) is int else torch.device(device).index:
        raise UsageError(
            f"this mesh has no device {device!r}; use mesh.device, which is each rank's own"
        )
    return STAND_IN


def rewrite(function: Function, args: Args, kwargs: Kwargs) -> tuple[Function, Args, Kwargs]:
    """The same call, with the stand-in in place of a GPU."""
    if function is torch.Tensor.cuda:
        kwargs = dict(zip(("device", "non_blocking"), args[1:], strict=False)) | dict(kwargs)
        device = kwargs.get("device")
        if device is not None and not names_gpu(device):
            raise RuntimeError("Invalid device, must be cuda device")
        function, args = torch.Tensor.to, args[:1]
        kwargs = {**kwargs, "device": STAND_IN if device is None else device}
    if function is torch.Tensor.to and len(args) > 1:
        args = (args[0], replaced(args[1]), *args[2:])
    if "device" in kwargs:
        device = replaced(kwargs["device"])
        if device == STAND_IN and function in _FROM_DATA and _is_plain_data(function, args, kwargs):
            device = torch.device("cuda", 0)
        kwargs = {**kwargs, "device": device}
    return function, args, kwargs


def _is_plain_data(function: Function, args: Args, kwargs: Kwargs) -> bool:
    given = (*args[function is torch.Tensor.new_tensor :], *kwargs.values())
    return not any(isinstance(value, torch.Tensor) for value in given)
