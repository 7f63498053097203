"""The values of users' variables, pickled, and numbered anew whenever they change."""

from __future__ import annotations

import dataclasses
import enum
import io
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from amonarch.shipping.generators import AnyGenerator, jump, reduce_shared
from amonarch.shipping.objects import Lifter, fill, is_plumbing, reduce_with_globals
from amonarch.shipping.opaque import OpaqueRef
from amonarch.shipping.user_code import is_users
from amonarch.torch_compat.task_modes import local

CODE_TYPES = (types.FunctionType, types.ModuleType, type)
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device})

_PLAIN_PACKAGES = frozenset(
    {"__main__", "argparse", "array", "builtins", "collections", "datetime", "decimal"}
    | {"fractions", "functools", "numpy", "pathlib", "random", "re", "types", "uuid"}
)
_PLAIN_IN_TORCH = ("torch.nn.", "torch.storage", "torch.distributions.")
# A model's weights would be compared at every call, and a mapped file would be read whole.
_NEVER_PLAIN = (OpaqueRef, torch.nn.Parameter, numpy.memmap, Iterator)
_DESCRIPTORS = (property, classmethod, staticmethod, types.GetSetDescriptorType)

_versions = itertools.count(1)
new_version = _versions.__next__


class _NotPlain(Exception):
    pass


def may_be_plain(kind: type) -> bool:
    if kind is object or issubclass(kind, _NEVER_PLAIN + _DESCRIPTORS):
        return False
    module = str(kind.__module__)
    if module == "torch" or module.startswith(_PLAIN_IN_TORCH):
        return True
    # A finalizer would run for each copy too, and might remove what the original owns.
    return not hasattr(kind, "__del__") and (
        module.partition(".")[0] in _PLAIN_PACKAGES
        or is_users(module)
        or dataclasses.is_dataclass(kind)
        or issubclass(kind, (*CODE_TYPES, enum.Enum, dict, list, tuple))
    )


class _PlainLifter(Lifter):
    def __init__(self) -> None:
        super().__init__(())
        self.code: list[object] = []
        self.generators: list[AnyGenerator] = []

    def reducer_override(self, obj: Any) -> Any:
        if is_plumbing(obj):
            return NotImplemented
        if isinstance(obj, CODE_TYPES):
            self.code.append(obj)
            reduced = super().reducer_override(obj)
            by_value = reduced is not NotImplemented
            if by_value and isinstance(obj, types.FunctionType) and _has_importable_globals(obj):
                return reduce_with_globals(obj)
            return reduced
        if isinstance(obj, AnyGenerator) and not reduce_shared(obj):
            self.generators.append(obj)
        elif not may_be_plain(type(obj)) and not self._is_part_of_code(obj):
            raise _NotPlain
        return super().reducer_override(obj)

    def _is_part_of_code(self, obj: object) -> bool:
        """Annotations and the like, which a function or class that goes by value brings along."""
        kind = type(obj)
        parts = kind.__module__ in ("typing", "dataclasses", "abc", "amonarch.functions.remote")
        return bool(self.code) and (parts or issubclass(kind, _DESCRIPTORS))


def _has_importable_globals(function: types.FunctionType) -> bool:
    name = function.__globals__.get("__name__", "__main__")
    module = sys.modules.get(name)
    return name != "__main__" and getattr(module, "__dict__", None) is function.__globals__


class _Outliner(pickle.Pickler):
    """Writes the data in a value, with only the identity of its functions and classes."""

    def persistent_id(self, obj: object) -> int | None:
        return id(obj) if issubclass(type(obj), CODE_TYPES) else None


def _outline_of(value: object) -> bytes | None:
    file = io.BytesIO()
    try:
        with local():
            _Outliner(file, 5).dump(value)
    except Exception:
        return None
    return file.getvalue()


class Snapshot:
    """A plain value as it was pickled. `code` has the functions, classes and modules in it."""

    def __init__(self, value: object, lifter: _PlainLifter, payload: bytes) -> None:
        self.value = value
        self.version = new_version()
        self.payload = self.unchanged = payload
        self.code = lifter.code
        self.is_constant = _is_constant(value)
        self._outline = None if all(map(_goes_by_name, self.code)) else _outline_of(value)

    def has_same_data(self, value: object) -> bool:
        """A quick yes for a value with the script's classes in it, which are slow to pickle."""
        return value is self.value and bool(self._outline) and self._outline == _outline_of(value)

    def advance(self, generators: list[AnyGenerator]) -> None:
        """The workers go on from the state that was pickled, so the controller must leave it."""
        for generator in generators:
            jump(generator)
        self.unchanged = _pickled(self.value)[1]


_by_identity: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()


def snapshot_of(value: object, last: Snapshot | None, advancing: bool) -> Snapshot | None:
    """`last` if the variable has not changed since, and `None` if its value is not plain."""
    if not may_be_plain(type(value)):
        return None
    try:
        lifter, payload = _pickled(value)
    except Exception:
        return None
    if last is not None and last.is_constant and last.payload == payload:
        last.value = value
        return last
    known = _by_identity.get(id(value))
    if known is not None and known.unchanged == payload:
        return known
    snapshot = Snapshot(value, lifter, payload)
    if not snapshot.is_constant:
        try:
            with local():
                fill(payload, ())
        except Exception:  # many objects pickle, and then fail to load
            return None
        _by_identity[id(value)] = snapshot
    if lifter.generators and advancing:
        snapshot.advance(lifter.generators)
    return snapshot


def _pickled(value: object) -> tuple[_PlainLifter, bytes]:
    lifter = _PlainLifter()
    with local():
        return lifter, lifter.lift(value)[0]


def _is_constant(value: object) -> bool:
    """Whether its pickle can never change."""
    if isinstance(value, tuple | frozenset):
        return all(type(part) in ATOMS or _is_constant(part) for part in value)
    if isinstance(value, types.FunctionType | type):
        return is_named(value)
    if type(value) is numpy.ndarray:
        return value.base is None and not (value.flags.writeable or value.dtype.hasobject)
    return type(value) in ATOMS or isinstance(value, types.ModuleType | enum.Enum)


def _goes_by_name(code: object) -> bool:
    return isinstance(code, types.ModuleType) or is_named(code)


def is_named(code: Any) -> bool:
    """Whether a function or a class goes by name: its module has it, and is not the script."""
    if code.__module__ == "__main__":
        return False
    found = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code
