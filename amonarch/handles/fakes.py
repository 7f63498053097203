"""Shape-only tensors, on which torch's fake kernels and users' propagators run."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

import torch

from amonarch.protocol.metadata import Meta
from amonarch.torch_compat.dispatcher import NoDispatchHooks
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import undisturbed
from amonarch.torch_compat.tensors import fake_tensor


class _ThreadsFakeMode(threading.local):
    mode: fake_tensor.FakeTensorMode
    depth = 0


_thread = _ThreadsFakeMode()
_mode_type = fake_tensor.FakeTensorMode
_around_users_code: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


@Patch.FAKE_LOG.once
def _silence_log() -> None:
    """Torch logs a traceback for each error of a fake kernel, which we raise to the user anyway."""
    logging.getLogger(fake_tensor.__name__).addFilter(lambda record: not _thread.depth)


def use_fake_mode(
    mode_type: type[fake_tensor.FakeTensorMode],
    around_users_code: Callable[[], contextlib.AbstractContextManager[object]],
) -> None:
    """For a process with no GPU, whose fake tensors need stand-ins too."""
    global _mode_type, _around_users_code
    _mode_type, _around_users_code = mode_type, around_users_code


def in_fake_mode() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def fake_mode(*, one_op: bool = False) -> Iterator[None]:
    """`one_op` says that no code of the user's will run, whose devices may need rewriting."""
    if type(getattr(_thread, "mode", None)) is not _mode_type and not _thread.depth:
        _silence_log()
        _thread.mode = _mode_type(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        _thread.mode.cache_enabled = False  # plans are the cache
    _thread.depth += 1
    try:
        with (
            undisturbed(),
            _thread.mode,
            contextlib.nullcontext() if one_op else _around_users_code(),
        ):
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
    return fake_tensor.FakeTensor(_thread.mode, shape_only, meta.torch_device)


def meta_of_fake(tensor: torch.Tensor) -> Meta:
    device = getattr(tensor, "fake_device", None) or tensor.device
    with NoDispatchHooks():
        return Meta.of(tensor)._replace(device=device.type)
