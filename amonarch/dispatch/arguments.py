"""An op's arguments, taken apart into tensors, scalars that vary, and a cache key for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch

from amonarch.dispatch.traits import Traits
from amonarch.errors import UsageError
from amonarch.handles.handle import HANDLE_TYPES, Handle, ref_of
from amonarch.protocol.commands import Input, Scalar
from amonarch.protocol.metadata import STAND_IN, not_a_handle
from amonarch.torch_compat.private import Args, Kwargs
from amonarch.torch_compat.settings import current_settings

NUMBERS = frozenset({int, float, bool, complex})
_PLAIN = frozenset(
    {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}


class Arguments:
    """`foreign` says that there is a local tensor, or something else that cannot be sent."""

    __slots__ = ("foreign", "generator", "handles", "key", "scalars")

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs) -> None:
        self.handles: list[Handle] = []
        self.scalars: list[object] = []
        self.generator: torch.Generator | None = None
        self.foreign = False
        self.key: list[object] = [traits, current_settings()]
        self._scan(args, traits.varies_at)
        if kwargs:
            self.key += kwargs
            self._scan(kwargs.values(), [name in traits.varies for name in kwargs])

    def _scan(self, values: Iterable[Any], varies_at: Iterable[bool]) -> None:
        key = self.key
        for value, varies in zip(values, varies_at):  # noqa: B905  (a keyword doubles its cost)
            kind = type(value)
            if kind in NUMBERS:
                # 1, 1.0 and True are one dict key and three dtypes.
                key.append(kind)
                (self.scalars if varies else key).append(value)
            elif kind in HANDLE_TYPES:
                self.handles.append(value)
                key.append(ref_of(value).signature)
            elif kind in _PLAIN:
                key.append(value)
            elif isinstance(value, (list, tuple)):
                if value and type(value[0]) is int and not varies:
                    key.append(tuple(value))
                else:
                    key.append((list, len(value)))
                    self._scan(value, [varies] * len(value))
            elif isinstance(value, torch.Generator):
                self.generator = value
                key.append(None)
            else:
                self.foreign = True


class Template:
    """The same arguments with `Input` and `Scalar` in place, in the order that `Arguments` has."""

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs, device: str) -> None:
        self.names: list[str] = []
        self.scalars = 0
        self._traits = traits
        self._device = device
        self.args = tuple(self._mark(n, v) for n, v in zip(traits.names, args, strict=False))
        self.kwargs = {name: self._mark(name, value) for name, value in kwargs.items()}
        self.bound = dict(zip(traits.names, self.args, strict=False)) | self.kwargs

    def positions(self, names: Collection[str]) -> tuple[int, ...]:
        if not names:
            return ()
        return tuple([position for position, name in enumerate(self.names) if name in names])

    def labels(self) -> list[str]:
        return [f"argument {name!r} of {self._traits.label}" for name in self.names]

    def _mark(self, name: str, value: object) -> object:
        if type(value) in HANDLE_TYPES:
            self.names.append(name)
            return Input(len(self.names) - 1)
        if type(value) in NUMBERS:
            if name not in self._traits.varies:
                return value
            self.scalars += 1
            return Scalar(self.scalars - 1)
        if isinstance(value, list | tuple):
            return [self._mark(name, item) for item in value]
        if isinstance(value, torch.device):
            if value == STAND_IN:
                value = torch.device("cuda")
            if value.type not in ("cpu", self._device) or (value.index and value.type != "cpu"):
                raise UsageError(
                    f"this mesh has no device {value}; use mesh.device, which is each rank's own"
                )
            return torch.device(value.type)
        if isinstance(value, torch.dtype) and value in _QUANTIZED:
            raise not_a_handle("quantized", "use torch.fake_quantize_per_tensor_affine()")
        return None if isinstance(value, torch.Generator) else value
