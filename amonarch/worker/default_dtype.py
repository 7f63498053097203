"""Torch has one default dtype for a process, which a worker's streams must share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from amonarch.errors import UsageError

_lock = threading.Lock()
_threads_in_functions: set[int] = set()


def switch_to(dtype: torch.dtype) -> None:
    """Refuses to change it under another stream's function: waiting for that could deadlock."""
    if torch.get_default_dtype() != dtype:
        with _lock:
            if _threads_in_functions - {threading.get_ident()}:
                raise _conflict(dtype)
            torch.set_default_dtype(dtype)


def confirm(dtype: torch.dtype) -> None:
    """After a kernel, since another stream may have switched while it ran."""
    if torch.get_default_dtype() != dtype:
        raise _conflict(dtype)


@contextlib.contextmanager
def for_function(dtype: torch.dtype) -> Iterator[None]:
    with _lock:
        _threads_in_functions.add(thread := threading.get_ident())
    try:
        switch_to(dtype)
        yield
    finally:
        _threads_in_functions.discard(thread)


def _conflict(dtype: torch.dtype) -> UsageError:
    return UsageError(
        f"this needs the default dtype {dtype}, but another stream of the worker is using "
        f"{torch.get_default_dtype()}, and torch has only one. Await that stream's work first, or "
        "run both on one stream"
    )
