"""Gives each asyncio task its own grad mode, inference mode and autocast.

Torch keeps them for each thread, so a task that awaits inside `no_grad` would lend it to all the
others. A task starts with its creator's modes, and the thread has them only during its steps.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import torch

from amonarch.torch_compat.dispatcher import Function, InferenceGuard
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.task_modes import parked

#: Grad mode, inference mode, the depth of autocast's blocks, and its switch and dtype by device.
_Modes = tuple[bool, bool, int, bool, torch.dtype, bool, torch.dtype]

_NOTHING = contextlib.nullcontext()


def _modes() -> _Modes:
    torch.autocast_increment_nesting()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.autocast_decrement_nesting(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
    )


def _switch(old: _Modes, new: _Modes) -> None:
    grad, inference, depth, on_cpu, cpu_dtype, on_cuda, cuda_dtype = new
    if inference != old[1]:
        # Only a guard can set it, and each puts back what it found. The second found the new mode.
        guards = InferenceGuard(inference), InferenceGuard(inference)
        for guard in guards:
            guard.__enter__()
        for guard in guards:
            guard.__exit__(None, None, None)
    torch.set_grad_enabled(grad)
    if new[2:] != old[2:]:
        # The collector may have ended a dead task's block, and left a depth below zero.
        for _ in range(max(depth, 0) - old[2]):
            torch.autocast_increment_nesting()
        for _ in range(old[2] - max(depth, 0)):
            torch.autocast_decrement_nesting()
        torch.set_autocast_enabled("cpu", on_cpu)
        torch.set_autocast_dtype("cpu", cpu_dtype)
        torch.set_autocast_enabled("cuda", on_cuda)
        torch.set_autocast_dtype("cuda", cuda_dtype)
        torch.clear_autocast_cache()  # another task may be about to change the weights in it


class _OwnModes(Coroutine[Any, Any, object]):
    """A task's coroutine. Those who inspect it see the original's attributes."""

    __slots__ = ("_coroutine", "_first", "_latest")

    def __init__(self, coroutine: Coroutine[Any, Any, object]) -> None:
        self._coroutine = coroutine
        self._first = self._latest = _modes()

    def __getattr__(self, name: str) -> object:
        return getattr(self._coroutine, name)

    def __await__(self) -> Generator[Any, Any, object]:
        return self._coroutine.__await__()

    def send(self, value: object) -> object:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> object:  # type: ignore[override]
        try:
            return self._step(self._coroutine.throw, *error)
        finally:
            del error  # its traceback has this frame, and a cycle would keep tensors alive

    def close(self) -> None:
        self._coroutine.close()

    def _step(self, resume: Callable[..., object], *args: object) -> object:
        outer, has_ended = _modes(), True
        if self._latest != outer:
            _switch(outer, self._latest)
        try:
            awaited = resume(*args)
            has_ended = False
            return awaited
        finally:
            del args
            self._latest = now = _modes()
            # What it has set for good stays, as a notebook's `set_grad_enabled(False)` must.
            if now != outer and not (has_ended and now != self._first):
                _switch(now, outer)


def _create_task(create: Function, loop: object, coro: object, **options: object) -> object:
    # Our own threads' tasks have no modes, and every reply would pay for the switch.
    if asyncio.iscoroutine(coro) and not threading.current_thread().name.startswith("amonarch"):
        coro = _OwnModes(coro)  # type: ignore[arg-type]
    return create(loop, coro, **options)


def modes_kept() -> contextlib.AbstractContextManager[None]:
    """For a wait. A task of trio or uvloop, or one older than the import, must hide its modes."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return _NOTHING if task is not None and type(task.get_coro()) is _OwnModes else parked()


Patch.TASK_MODES.wrap(asyncio.BaseEventLoop, "create_task", _create_task)
