"""The handle that a local tensor became, and what it takes over from that tensor."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amonarch.handles.handle import Handle, place_of, ref_of
from amonarch.torch_compat.private import TENSOR_HOOK_TABLES, version_of
from amonarch.torch_compat.task_modes import local

Hooks = dict[int, Callable[[torch.Tensor], object]]

_twins = WeakIdKeyDictionary()


class Twin:
    """A handle made of a local tensor. If `replaces`, it took that tensor's place in a module."""

    def __init__(
        self, tensor: torch.Tensor, handle: Handle, split: Mapping[str, int], replaces: bool
    ) -> None:
        self._handle = weakref.ref(handle)
        self._versions = _version(tensor), _version(handle)
        self.split = split
        self.replaces = replaces

    @property
    def handle(self) -> Handle | None:
        """`None` once nobody can use it."""
        handle = self._handle()
        if handle is None or place_of(handle).controller.closed:
            return None
        storage = ref_of(handle).storage
        return None if storage is not None and storage.dropped else handle

    def written(self, tensor: torch.Tensor, handle: Handle) -> tuple[bool, bool]:
        """Whether the tensor, and whether the handle, has been written since they were equal."""
        return _version(tensor) != self._versions[0], _version(handle) != self._versions[1]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def twins_of(tensor: torch.Tensor) -> list[Twin]:
    twins: list[Twin] = _twins.get(tensor, [])
    return twins


def note_twin(tensor: torch.Tensor, twin: Twin) -> None:
    # Of the plain copies only the last is kept, or a loop that makes many would be quadratic.
    kept = [old for old in twins_of(tensor) if old.replaces]
    if twin.replaces:
        kept = [old for old in kept if old.handle is not None and old.handle is not twin.handle]
    _twins[tensor] = [*kept, twin]


def carry_hooks(tensor: torch.Tensor, handle: Handle, replaces: bool) -> None:
    """What `register_hook` returned knows only the tensor's own table, and must go on working."""
    with local():
        for name in TENSOR_HOOK_TABLES:
            hooks: Hooks | None = getattr(tensor, name)
            if not hooks or (own := getattr(handle, name)) is hooks:
                continue
            if own is None:
                # A copy has a table of its own, so that hooks added later stay apart.
                setattr(handle, name, own := hooks if replaces else type(hooks)())
            for key in hooks:
                own.setdefault(key, functools.partial(_unless_removed, hooks, key))


def _unless_removed(hooks: Hooks, key: int, tensor: torch.Tensor) -> object:
    return hooks[key](tensor) if key in hooks else None
