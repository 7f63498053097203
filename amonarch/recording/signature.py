"""What about a call's arguments decides whether a recording fits it."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from amonarch.errors import LocalTensor, RequiresGrad
from amonarch.handles import scope
from amonarch.handles.handle import AnyHandle, Handle, OpaqueHandle, ref_of
from amonarch.shipping.objects import fill, lift
from amonarch.torch_compat.private import (
    any_autocast,
    any_requires_grad,
    pytree,
    saved_tensors_hooks,
)
from amonarch.torch_compat.settings import current_settings
from amonarch.torch_compat.task_modes import autocast_state

_PLAIN = frozenset({int, bool, str, bytes, type(None), torch.dtype, torch.device})
_BY_VALUE = (types.SimpleNamespace, numpy.ndarray, set, slice)
_KEYED_ELEMENTS = 64
_HANDLES = (Handle, OpaqueHandle)


class Identity:
    """A key for an object itself. It holds the object, so that the id stays its own."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class TreeTemplate:
    """A pytree with its handles taken out, which may be inside dataclasses too."""

    def __init__(self, tree: Any) -> None:
        self.handles: list[AnyHandle] = []
        self.leaves: list[Any] = []
        self._spec = _flatten(tree, self.leaves)
        #: For each leaf that has handles: its position, their number, and its pickle.
        self._holes: list[tuple[int, int, bytes | None]] = []
        for position, leaf in enumerate(self.leaves):
            skeleton, found = None, [leaf] if isinstance(leaf, _HANDLES) else []
            if not found and _is_record(leaf):
                skeleton, found = _lifted(leaf)
            if found:
                self.handles += found
                self._holes.append((position, len(found), skeleton))
                self.leaves[position] = _Hole(skeleton)

    def key(self, key_of: Callable[[Any], Any]) -> Any:
        return self._spec, *map(key_of, self.leaves)

    def is_like(self, other: TreeTemplate) -> bool:
        pairs = zip(self.leaves, other.leaves, strict=True)
        return self._spec == other._spec and all(
            a is b or (isinstance(a, _Hole) and a == b) for a, b in pairs
        )

    def filled(self, handles: list[Any]) -> Any:
        leaves, start = list(self.leaves), 0
        for position, count, skeleton in self._holes:
            found = handles[start : start + count]
            leaves[position] = found[0] if skeleton is None else fill(skeleton, found)
            start += count
        return _unflatten(self._spec, iter(leaves))


def _flatten(tree: Any, leaves: list[Any]) -> Any:
    """Torch's own takes a third of a replay's time, so it is left the unusual containers."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, *[_flatten(item, leaves) for item in tree]
    if kind is dict:
        return kind, *[(key, _flatten(item, leaves)) for key, item in tree.items()]
    if kind in _PLAIN or isinstance(tree, _HANDLES):
        leaves.append(tree)
        return None
    found, spec = pytree.tree_flatten(tree)
    leaves += found
    return spec


def _unflatten(spec: Any, leaves: Iterator[Any]) -> Any:
    if spec is None:
        return next(leaves)
    if type(spec) is not tuple:
        return pytree.tree_unflatten(list(itertools.islice(leaves, spec.num_leaves)), spec)
    if spec[0] is dict:
        return {key: _unflatten(item, leaves) for key, item in spec[1:]}
    return spec[0]([_unflatten(item, leaves) for item in spec[1:]])


class _Hole(NamedTuple):
    skeleton: bytes | None


def _is_record(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, torch.nn.Module | type | types.ModuleType):
        return False
    return dataclasses.is_dataclass(value) or isinstance(value, _BY_VALUE)


def _lifted(value: Any) -> tuple[bytes | None, list[Any]]:
    try:
        return lift(value, _HANDLES)
    except Exception:
        return None, []


def value_key(value: Any, depth: int = 4) -> Any:
    """Equal for arguments that the function could not tell apart."""
    kind = type(value)
    if kind in _PLAIN or kind is _Hole:
        return kind, value
    if isinstance(value, float | complex | numpy.generic):
        return kind, repr(value)  # NaN equals NaN, and 0.0 is not -0.0
    if isinstance(value, torch.Tensor) and not isinstance(value, Handle):
        if value.numel() > _KEYED_ELEMENTS:
            return Identity(value)
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, list | tuple):
        return kind, *(value_key(item, depth - 1) for item in value if depth)
    if isinstance(value, dict):
        return kind, *((key, value_key(item, depth - 1)) for key, item in value.items() if depth)
    if isinstance(value, (torch.nn.Module, torch.optim.Optimizer, *_HANDLES)):
        return Identity(value)  # guards watch these
    if _is_record(value) and not _holds_state(value) and (skeleton := _lifted(value)[0]):
        return kind, skeleton
    if kind.__eq__ is not object.__eq__ and kind.__hash__ is not None:
        # Guards watch the one that was recorded, so an equal one must have its attributes too.
        attributes = None if callable(value) else getattr(value, "__dict__", None)
        return kind, value, value_key(attributes, depth)
    return Identity(value)


class Argument:
    """A container or a record stands for all equal ones, so a body must not change it."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._before = TreeTemplate(value)
        self._keys = _mutable_keys(self._before)
        self.leaves = self._before.leaves

    def has_changed(self) -> bool:
        after = TreeTemplate(self._value)
        return not self._before.is_like(after) or self._keys != _mutable_keys(after)


def _mutable_keys(template: TreeTemplate) -> list[Any]:
    mutable = (v for v in template.leaves if isinstance(v, torch.Tensor) or _is_record(v))
    return [*map(value_key, mutable), *map(id, template.handles)]


def arguments_by_name(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Argument]:
    try:
        named = inspect.signature(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {f"args[{at}]": value for at, value in enumerate(args)} | kwargs
    return {name: Argument(value) for name, value in named.items()}


def _holds_state(record: Any) -> bool:
    fields = getattr(record, "__dict__", {}).values()
    return any(isinstance(field, torch.nn.Module | torch.optim.Optimizer) for field in fields)


def attributes_of(handle: AnyHandle) -> dict[str, object]:
    """Those that the user has set."""
    return {name: value for name, value in vars(handle).items() if not name.startswith("_")}


_NO_ATTRIBUTES = value_key({})


def key_of_call(name: str, arguments: TreeTemplate) -> Any:
    handles, active = arguments.handles, scope.current()
    if any_requires_grad(*handles):
        raise RequiresGrad(
            f"an argument of {name} requires grad, and autograd cannot see into a replay. Pass "
            "a detach(), or let the function capture the tensor and call backward() inside"
        )
    for leaf in arguments.leaves:
        if isinstance(leaf, torch.Tensor) and leaf.dim():
            raise LocalTensor(
                f"an argument of {name} is a local tensor of shape {tuple(leaf.shape)}; "
                "upload it with distribute(tensor, mesh)"
            )
    tensors: list[Any] = []
    first_on_storage: dict[int, int] = {}
    first_of_handle: dict[int, int] = {}
    for position, handle in enumerate(handles):
        ref = ref_of(handle)
        first = first_on_storage.setdefault(id(ref.storage or ref), position)
        apart = getattr(handle, "_offset", 0) - getattr(handles[first], "_offset", 0)
        groups = getattr(handle, "_groups", None)
        same = first_of_handle.setdefault(id(handle), position)
        attributes = value_key(attributes_of(handle)) if len(vars(handle)) > 1 else _NO_ATTRIBUTES
        tensors.append((ref.signature, first, apart, same, groups, attributes))
    autocast = any_autocast() and tuple(autocast_state())
    return (
        *(arguments.key(value_key), *tensors),
        *(scope.active_mesh(), active.stream, active.variations),
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(autocast, current_settings(), saved_tensors_hooks()),
    )
