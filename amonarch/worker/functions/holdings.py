"""The tensors that an object on a worker holds."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from amonarch.torch_compat.dispatcher import NoFunctionHooks
from amonarch.torch_compat.graphs import is_node, parts_of_node

# These lead to the whole process, and not to anything that the object owns.
_SHARED = (types.ModuleType, types.FrameType, types.CodeType, type)
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def tensors_held_by(root: object) -> list[torch.Tensor]:
    """At any depth, in attributes, containers, closures, autograd graphs and numpy arrays."""
    with NoFunctionHooks():
        return list(_search(root))


def _search(root: Any) -> Iterator[torch.Tensor]:
    # By `type`, since `isinstance` would ask a proxy, which may raise.
    seen, pending = {id(root): root}, [root]
    while pending:
        holder = pending.pop()
        parts = gc.get_referents(holder)
        if issubclass(type(holder), torch.Tensor):
            if holder.layout is torch.strided and _has_own_memory(holder):
                yield holder
            parts.append(holder.grad if holder.is_leaf else holder.grad_fn)
        elif issubclass(type(holder), numpy.ndarray):
            parts.append(holder.base)
        elif is_node(holder):
            parts += parts_of_node(holder)
        for part in parts:
            if type(part) not in _ATOMS and id(part) not in seen:
                seen[id(part)] = part
                if not _is_shared(part):
                    pending.append(part)


def _has_own_memory(tensor: torch.Tensor) -> bool:
    """A wrapper, such as a DTensor, has its memory in a tensor among its attributes."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _is_shared(value: object) -> bool:
    if type(value) is dict:
        name = value.get("__name__")
        return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is value
    kind = type(value)
    return issubclass(kind, _SHARED) or str(kind.__module__).startswith("amonarch.worker.")
