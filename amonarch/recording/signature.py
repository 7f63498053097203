"""What about a call's arguments decides whether a recording fits it."""

from __future__ import annotations

import abc
import dataclasses
import operator
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy
import torch

from amonarch.errors import LocalTensor, RequiresGrad
from amonarch.handles import scope
from amonarch.handles.handle import (
    AnyHandle,
    Handle,
    OpaqueHandle,
    offset_of,
    ref_of,
    shown_offset_of,
)
from amonarch.shipping import reloads, trees
from amonarch.shipping.objects import lift
from amonarch.shipping.user_code import parameters_of
from amonarch.torch_compat.autograd import any_requires_grad, saved_tensors_hooks
from amonarch.torch_compat.dispatcher import any_autocast
from amonarch.torch_compat.settings import current_settings
from amonarch.torch_compat.task_modes import autocast_state

_PLAIN = frozenset({int, bool, str, bytes, type(None), torch.dtype, torch.device})
_KEYED_ELEMENTS = 64
_PLAIN_VALUES = 256
_HANDLES = (Handle, OpaqueHandle)
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)
_signature_of = operator.attrgetter("signature")


class Identity:
    """A key for an object itself. It holds the object, so that the id stays its own."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class ByValue(abc.ABC):  # noqa: B024
    """The classes that count by value, although a tree leaves them closed if they hold no leaf."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        by_value = issubclass(kind, types.SimpleNamespace | numpy.ndarray | slice)
        return (by_value or dataclasses.is_dataclass(kind)) and not issubclass(kind, _STATEFUL)


def split(tree: object) -> tuple[list[AnyHandle], trees.Skeleton]:
    """The handles that are arguments. Those in modules and other objects count as captures."""
    return trees.extract(tree, _HANDLES, closed=_STATEFUL, objects=False, apart=True)


def skeleton_key(skeleton: trees.Skeleton, depth: int = 4) -> Hashable:
    return skeleton.structure(), *[value_key(value, depth) for value in skeleton.constants]


def value_key(value: object, depth: int = 4) -> Hashable:
    """Equal for arguments that the function could not tell apart."""
    kind: type = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, float | complex | numpy.generic):
        return kind, repr(value)  # NaN equals NaN, and 0.0 is not -0.0
    if isinstance(value, (*_STATEFUL, *_HANDLES)) or not depth:
        return Identity(value)  # guards watch these
    if isinstance(value, torch.Tensor):
        is_small = value.numel() <= _KEYED_ELEMENTS
        return (value.dtype, value.shape, repr(value.tolist())) if is_small else Identity(value)
    if isinstance(value, list | tuple | dict) and kind is not torch.Size:
        handles, skeleton = split(value)
        return skeleton_key(skeleton, depth - 1), *map(Identity, handles)
    if isinstance(value, ByValue) and (pickled := _pickled(value)):
        return kind, pickled
    if kind.__eq__ is not object.__eq__ and isinstance(value, Hashable):
        # Guards watch the one that was recorded, so an equal one must have its attributes too.
        attributes = None if callable(value) else getattr(value, "__dict__", None)
        return kind, value, value_key(attributes, depth)
    return Identity(value)


def _pickled(record: object) -> bytes | None:
    if any(isinstance(field, _STATEFUL) for field in getattr(record, "__dict__", {}).values()):
        return None
    try:
        pickled, handles = lift(record, _HANDLES)
    except Exception:
        return None
    return None if handles else pickled


class Argument:
    """A container or a record stands for all equal ones, so a body must not change it."""

    def __init__(self, value: object) -> None:
        self._value = value
        self.constants, self._before = self._state()

    def _state(self) -> tuple[Sequence[object], Hashable]:
        handles, skeleton = split(self._value)
        held = [*skeleton.constants, *handles]
        data = [value_key(value) for value in held if isinstance(value, (torch.Tensor, ByValue))]
        return skeleton.constants, (skeleton.structure(), *map(Identity, held), *data)

    def has_changed(self) -> bool:
        return self._state()[1] != self._before


def arguments_by_name(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Argument]:
    try:
        named = parameters_of(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {f"args[{at}]": value for at, value in enumerate(args)} | dict(kwargs)
    return {name: Argument(value) for name, value in named.items()}


def attributes_of(handle: AnyHandle) -> dict[str, object]:
    """Those that the user has set."""
    ours = ("groups", "leads") if isinstance(handle, OpaqueHandle) else ()
    return {k: v for k, v in vars(handle).items() if not k.startswith("_") and k not in ours}


class CallArguments:
    """One call's arguments. Calls with equal `key` differ only in which tensors `handles` are."""

    __slots__ = ("handles", "key", "objects", "tree")

    def __init__(
        self,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        under_autograd: bool = False,
        mesh: Hashable = None,
    ) -> None:
        """A call `under_autograd` counts as made with `mesh` active."""
        self.tree = args, kwargs
        #: The arguments that count by their identity.
        self.objects: list[object] = []
        if (plain := _plain_key(args, kwargs)) is not None:
            self.handles, key = plain
        else:
            self.handles, skeleton = split(self.tree)
            self._refuse_local_tensors(name, skeleton)
            key = [skeleton_key(skeleton)]
            self.objects = [v for v in skeleton.constants if _is_plain_object(v)]
        if under_autograd:
            key += map(any_requires_grad, self.handles)
        elif any_requires_grad(*self.handles):
            raise RequiresGrad(
                f"an argument of {name} requires grad, and autograd cannot see into a replay. Pass "
                "a detach(), or let the function capture the tensor and call backward() inside"
            )
        around = mesh if under_autograd else (scope.active_mesh(), saved_tensors_hooks())
        self._finish(*key, around)

    @classmethod
    def of_backward(cls, grads: Sequence[Any], saved: Sequence[Handle]) -> CallArguments:
        """These are too many for the usual walk."""
        self = cls.__new__(cls)
        self.tree, self.objects = ((grads, saved), {}), []
        self.handles = [grad for grad in grads if grad is not None]
        # How the saved ones alias is the same for every replay of their forward.
        self._finish(*(grad is None for grad in grads), *map(_signature_of, map(ref_of, saved)))
        self.handles += saved
        return self

    def _finish(self, *key: Hashable) -> None:
        active = scope.current()
        self.key: Hashable = (
            *key,
            *_keys_of(self.handles),
            active.stream,
            active.variations,
            cast(Hashable, active.watch),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            any_autocast() and tuple(autocast_state()),
            current_settings(),
            reloads.so_far(),  # `%autoreload` changes a function's code, which no guard sees
        )

    def filled(self, stand_ins: Sequence[AnyHandle]) -> tuple[Sequence[object], dict[str, object]]:
        """The arguments, with others in place of `handles`."""
        in_place_of = dict(zip(map(id, self.handles), stand_ins, strict=True))
        handles, skeleton = split(self.tree)
        args, kwargs = skeleton.fill([in_place_of[id(handle)] for handle in handles])
        return args, kwargs

    def _refuse_local_tensors(self, name: str, skeleton: trees.Skeleton) -> None:
        """A record may have them beside its handles, as a batch has its lengths."""
        if any(isinstance(value, torch.Tensor) and value.dim() for value in skeleton.constants):
            for tensor in trees.find(
                self.tree, torch.Tensor, closed=(*_STATEFUL, ByValue), objects=False
            ):
                if not isinstance(tensor, Handle) and tensor.dim():
                    raise LocalTensor(
                        f"an argument of {name} is a local tensor of shape {tuple(tensor.shape)}; "
                        "upload it with distribute(tensor, mesh)"
                    )


def _is_plain_object(value: object) -> bool:
    return type(value) not in _PLAIN and hasattr(value, "__dict__") and not callable(value)


def _plain_key(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[AnyHandle], list[Hashable]] | None:
    """For the usual small call, whose time `split` would double."""
    handles: list[AnyHandle] = []
    key: list[Hashable] = [len(args), *kwargs]
    values = [*args, *kwargs.values()]
    for value in values:
        if isinstance(value, _HANDLES):
            handles.append(value)
            key.append(None)
        elif type(value) in _PLAIN or type(value) is float:
            key.append(value_key(value))
        elif len(values) > _PLAIN_VALUES:  # which ends a cycle too
            return None
        elif type(value) is tuple or type(value) is list:
            key.append((type(value), len(value)))
            values += value
        elif type(value) is dict and {*map(type, value)} <= {str}:
            key.append((dict, *value))
            values += value.values()
        else:
            return None
    return handles, key


def _keys_of(handles: Sequence[AnyHandle]) -> list[Hashable]:
    keys: list[Hashable] = []
    firsts: dict[int, int] = {}  # for each storage, and for each handle
    for position, handle in enumerate(handles):
        ref = ref_of(handle)
        keys.append(ref.signature)
        if (first := firsts.setdefault(id(ref.storage or ref), position)) != position:
            apart = offset_in(handle) - offset_in(handles[first])
            keys.append((first, apart, firsts.setdefault(id(handle), position)))
        else:
            firsts[id(handle)] = position
        if vars(handle):
            if attributes := attributes_of(handle):
                keys.append(value_key(attributes))
            if isinstance(handle, OpaqueHandle):
                keys.append((handle.groups, *handle.leads))
    return keys


def shown_offset_in(handle: AnyHandle) -> int:
    return shown_offset_of(handle) if isinstance(handle, Handle) else 0


def offset_in(handle: AnyHandle) -> int:
    return offset_of(handle) if isinstance(handle, Handle) else 0
