"""The variables that getting or setting an attribute touches, by Python's own rules."""

from __future__ import annotations

import operator
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from amonarch.recording.state import items
from amonarch.recording.state.footprint import Footprint
from amonarch.recording.state.tracing import is_ours, is_program
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    IMMUTABLE_TYPE,
    Use,
    in_class,
    in_slot,
    is_local_tensor,
)

C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_C_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METADATA = {"shape", "dtype", "ndim", "device", "requires_grad", "is_cuda", "grad"}


class Attributes:
    def __init__(self, footprint: Footprint) -> None:
        self.footprint = footprint
        self._operand_types: set[type] = set()
        self._looked_up: dict[tuple[int, str], tuple[type, object]] = {}

    def _name_of(self, holder: object) -> str | None:
        if issubclass(type(holder), type | types.ModuleType):
            self.footprint.found(holder, _instance_name(holder))
        return self.footprint.name_of(holder)

    def in_classes(self, classes: Sequence[type], name: str) -> object:
        for kind in classes:
            if kind.__flags__ & IMMUTABLE_TYPE:
                value = in_class(kind, name)
            else:
                value = self.footprint.read((in_class, kind, name), f"{kind.__name__}.{name}")
            if value is not ABSENT:
                return value
        return ABSENT

    def in_type(self, holder: object, name: str) -> object:
        kind = type(holder)
        if not kind.__flags__ & IMMUTABLE_TYPE and (owner := self.footprint.name_of(holder)):
            self.footprint.read((type, holder), f"type({owner})")
        if (id(kind), name) not in self._looked_up:
            self._looked_up[id(kind), name] = kind, self.in_classes(kind.__mro__, name)
        return self._looked_up[id(kind), name][1]

    def special_methods(self, operand: object) -> None:
        """An operator or a built-in function finds these with no instruction of its own."""
        kind = type(operand)
        if kind not in self._operand_types:
            self._operand_types.add(kind)
            for base in kind.__mro__:
                for name, value in list(vars(base).items()) if is_program(base.__module__) else ():
                    if name.startswith("__") and callable(value):
                        self.in_type(operand, name)

    def inherited(self, after: type, holder: object, name: str) -> None:
        classes = (
            holder if isinstance(holder, type) and issubclass(holder, after) else type(holder)
        ).__mro__
        self.in_classes(classes[classes.index(after) + 1 :], name)

    def table_of(self, holder: object, owner: str) -> dict[str, object] | None:
        kind = type(holder)
        if issubclass(kind, threading.local):  # each thread has its own
            getter: Callable[..., object] = threading.local.__getattribute__
        elif not kind.__dictoffset__:
            return None
        elif isinstance(kind.__getattribute__, types.FunctionType):
            getter = object.__getattribute__
        elif kind is types.ModuleType:
            self.footprint.found(vars(holder), f"vars({owner})")
            return vars(holder)
        else:
            getter = getattr
        variable = (getter, holder, "__dict__", *[ABSENT] * (getter is getattr))
        table = self.footprint.read(variable, f"vars({owner})")
        return table if isinstance(table, dict) else None

    def get(self, holder: Any, name: str, use: Use = Use.READ) -> None:
        kind, footprint = type(holder), self.footprint
        if kind is super:
            return self.inherited(holder.__thisclass__, holder.__self__, name)
        if kind in weakref.ProxyTypes:
            return self.get(self._behind(holder), name, use)
        if kind in ATOMS or (is_ours(kind) and not issubclass(kind, torch.Tensor)):
            return None
        owner = self._name_of(holder)
        if issubclass(kind, type):
            if use is not Use.READ and name in vars(holder):
                footprint.read((in_class, holder, name), f"{owner}.{name}", use)
            elif self.in_classes(holder.__mro__, name) is ABSENT:
                self.in_type(holder, name)
            if name == "__dict__":
                footprint.found(vars(holder), f"vars({owner})")
            return None
        inherited = self.in_type(holder, name)
        if owner is None:
            return None
        if inherited is ABSENT:
            self._by_alias(holder, "__getattr__", name)
        if name == "__dict__":
            self.table_of(holder, owner)
        elif isinstance(inherited, _C_FIELDS) or _is_c_property(inherited):
            self._field(holder, inherited, f"{owner}.{name}", use)
        elif (
            _may_be_hidden(inherited, holder)
            and (table := self.table_of(holder, owner)) is not None
        ):
            variable = (dict.get, table, name, ABSENT)
            footprint.read(variable, f"{owner}.{name}", use if name in table else Use.READ)
        return None

    def _by_alias(self, holder: object, method: str, name: str) -> bool:
        """For a dict whose class says `__getattr__ = dict.get`, or the like."""
        alias = self.in_type(holder, method) if isinstance(holder, dict) else None
        if is_alias := isinstance(alias, C_METHODS) and alias.__name__ != method:
            (items.get_item if method == "__getattr__" else items.set_item)(
                self.footprint, holder, name
            )
        return is_alias

    def _field(self, holder: object, field: Any, name: str, use: Use) -> None:
        is_array = isinstance(holder, torch.Tensor | numpy.ndarray)
        if not is_array or (is_local_tensor(holder) and field.__name__ in _METADATA):
            self.footprint.read((in_slot, holder, field), name, use)
        elif isinstance(holder, numpy.ndarray) and field.__name__ in _METADATA:
            self.footprint.read((getattr, holder, "shape", ABSENT), name)
        else:
            self.footprint.consume([holder])

    def _behind(self, proxy: Any) -> object:
        target = proxy.__repr__.__self__ if hasattr(proxy, "__repr__") else None
        if (name := self.footprint.name_of(proxy)) is not None:
            self.footprint.found(target, name)
        return target

    def set(self, holder: object, name: str, directly: bool = False) -> None:
        kind, owner = type(holder), self._name_of(holder)
        if owner is None or (is_ours(kind) and not issubclass(kind, torch.Tensor)):
            return
        if not directly and isinstance(kind.__setattr__, types.FunctionType):
            return
        if self._by_alias(holder, "__setattr__", name):
            return
        inherited = self.in_type(holder, name)
        if issubclass(kind, type):
            self.footprint.write((in_class, holder, name), f"{owner}.{name}")
        elif isinstance(inherited, types.MemberDescriptorType):
            self.footprint.write((in_slot, holder, inherited), f"{owner}.{name}")
        elif hasattr(type(inherited), "__set__"):
            self.footprint.consume([holder] if is_local_tensor(holder) else [])
        elif (table := self.table_of(holder, owner)) is not None:
            self.footprint.write((dict.get, table, name, ABSENT), f"{owner}.{name}")


def _may_be_hidden(inherited: object, holder: object) -> bool:
    """Whether an attribute of the instance would be found in place of its class's."""
    if isinstance(holder, torch.Tensor):
        return inherited is ABSENT
    return not hasattr(type(inherited), "__set__")


def _is_c_property(value: object) -> bool:
    return type(value) is property and isinstance(value.fget, operator.attrgetter)


def _instance_name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
