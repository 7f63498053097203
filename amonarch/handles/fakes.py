"""Shape-only tensors, on which torch's fake kernels and users' propagators run."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch

from amonarch.fake_cuda.fakes import StandInFakeMode, rewriting
from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.private import (
    InferenceGuard,
    NoDispatchHooks,
    NoFunctionHooks,
    fake_tensor,
    no_dispatch_modes,
    usual_dispatch_keys,
)


class _Thread(threading.local):
    mode: Any = None
    depth = 0


_thread = _Thread()
_mode_type: Any = fake_tensor.FakeTensorMode
# Torch logs a traceback for each error of a fake kernel, which we raise to the user anyway.
logging.getLogger(fake_tensor.__name__).addFilter(lambda record: not _thread.depth)


def use_stand_in() -> None:
    global _mode_type
    _mode_type = StandInFakeMode


def in_fake_mode() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Plain torch, as a new thread would find it."""
    with (
        no_dispatch_modes(),
        NoFunctionHooks(),
        InferenceGuard(False),
        usual_dispatch_keys(),
    ):
        yield


@contextlib.contextmanager
def fake_mode(*, one_op: bool = False) -> Iterator[None]:
    """`one_op` says that no code of the user's will run, whose devices may need rewriting."""
    if type(_thread.mode) is not _mode_type and not _thread.depth:
        _thread.mode = _mode_type(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        _thread.mode.cache_enabled = False  # plans are the cache
    _thread.depth += 1
    rewrites = _mode_type is StandInFakeMode and not one_op
    try:
        with undisturbed(), _thread.mode, rewriting() if rewrites else contextlib.nullcontext():
            yield
    finally:
        _thread.depth -= 1


def fake_storage(nbytes: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device="meta")


def fake(meta: Meta, offset: int = 0, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """Inside `fake_mode()`."""
    if storage is None:
        storage = fake_storage((offset + meta.extent) * meta.dtype.itemsize)
    with NoDispatchHooks():
        shape_only = meta.view(storage, offset)
    return fake_tensor.FakeTensor(_thread.mode, shape_only, meta.torch_device)  # type: ignore[no-any-return]


def meta_of_fake(tensor: torch.Tensor) -> Meta:
    device = getattr(tensor, "fake_device", None) or tensor.device
    with NoDispatchHooks():
        return Meta.of(tensor)._replace(device=device.type)
