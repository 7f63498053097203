"""Keeps `ActiveMeshMode` on a thread for as long as some task may need it.

Torch's mode stack is per thread and activations are per task, so the mode is not pushed and popped
with each block. It sits at the bottom of the stack, and goes when the last activation does.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import torch

from amonarch.dispatch.intercept import MESH_MODE
from amonarch.handles import scope
from amonarch.handles.mesh import Mesh, controller_of
from amonarch.handles.scope import Activation
from amonarch.torch_compat.dispatcher import (
    DeviceContext,
    count_function_modes,
    function_mode_at,
    pop_function_mode,
    push_function_mode,
)
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.views import note_grad_mode

_live: weakref.WeakSet[Activation] = weakref.WeakSet()


@contextlib.contextmanager
def activated(mesh: Mesh | None, mock: Mesh | None = None) -> Iterator[None]:
    try:
        with scope.changed(
            activation=_new_activation(mesh, mock), backward_chose_mesh=scope.current().backward
        ):
            _set_mode(True)
            yield
    finally:
        tidy()


def _new_activation(mesh: Mesh | None, mock: Mesh | None) -> Activation:
    activation = Activation(mesh, mock)
    if mesh is not None or mock is not None:
        _live.add(activation)
        _follow_into_thread_pools()
    return activation


def set_default_mesh(mesh: Mesh | None) -> None:
    """Where tensors are made outside any `activate()`. For notebooks."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"set_default_mesh() takes a mesh or None, not {mesh!r}; await it first")
    scope.default.mesh = mesh
    _follow_into_thread_pools()
    tidy()


def tidy() -> None:
    _set_mode(_needed())


def _needed() -> bool:
    meshes = [activation.mesh or activation.mock for activation in (scope.default, *_live)]
    return scope.current().activation is not None or any(
        mesh is not None and not controller_of(mesh).closed for mesh in meshes
    )


def _set_mode(present: bool) -> None:
    stack = [function_mode_at(index) for index in range(count_function_modes())]
    if stack.count(MESH_MODE) == present:
        return
    note_grad_mode(torch.is_grad_enabled() or not present)
    for _ in stack:
        pop_function_mode()
    others = [mode for mode in stack if mode is not MESH_MODE]
    if present:
        # Torch insists that `with torch.device(...)` is the very bottom.
        others.insert(int(bool(others) and isinstance(others[0], DeviceContext)), MESH_MODE)
    for mode in others:
        push_function_mode(mode)


@Patch.THREAD_POOLS.once
def _follow_into_thread_pools() -> None:
    """`asyncio.to_thread` copies the task's scope to a thread that lacks the mode to read it."""
    run_sync: Callable[..., Awaitable[object]] = anyio.to_thread.run_sync

    @functools.wraps(run_sync)
    async def run_sync_with_mode(*args: object, **options: object) -> object:
        return await run_sync(*_carrying_mode(args), **options)

    Patch.THREAD_POOLS.set(anyio.to_thread, "run_sync", run_sync_with_mode)
    Patch.THREAD_POOLS.wrap(
        ThreadPoolExecutor,
        "submit",
        lambda submit, pool, /, *args, **kwargs: submit(pool, *_carrying_mode(args), **kwargs),
    )


def _carrying_mode(call: tuple[object, ...]) -> tuple[object, ...]:
    """`call` is a function and its arguments."""
    return call if scope.mesh_for_factories() is None else (_with_mode, *call)


def _with_mode(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    _set_mode(True)
    try:
        return function(*args, **kwargs)
    finally:
        _set_mode(False)


class _NoMesh:
    """`with no_mesh.activate():` makes new tensors local again."""

    def activate(self) -> contextlib.AbstractContextManager[None]:
        return activated(None)

    def __repr__(self) -> str:
        return "no_mesh"


no_mesh = _NoMesh()
