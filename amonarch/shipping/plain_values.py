"""The state of a value, one level deep: its entries or items, or a fingerprint of its memory."""

from __future__ import annotations

import array
import contextlib
import ctypes
import dataclasses
import enum
import functools
import gc
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from xxhash import xxh3_128_digest

from amonarch.shipping.generators import AnyGenerator, reduce_shared
from amonarch.shipping.objects import attributes_of, lift
from amonarch.shipping.opaque import OpaqueRef
from amonarch.shipping.user_code import is_library
from amonarch.torch_compat.task_modes import local

ABSENT = object()
CODE_TYPES = (types.FunctionType, types.ModuleType, type)
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device})
SEQUENCES = (list, tuple, deque, set, frozenset)
BUFFERS = (numpy.ndarray, torch.Tensor, bytearray, array.array, AnyGenerator)

# Their objects are parts of the running process.
_MACHINERY = frozenset(
    {"amonarch", "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"}
    | {"socket", "subprocess", "trio", "typing", "weakref", "_io", "_thread", "_weakrefset"}
)
# Where decorators and descriptors keep their function.
_INNER = ("__wrapped__", "__func__", "__self__")
_MEMBERS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__", "__closure__"),
    types.CellType: ("cell_contents",),
}


def may_be_plain(kind: type) -> bool:
    """Whether a copy of such an object could serve in another process."""
    if issubclass(kind, torch.Tensor):
        return kind in (torch.Tensor, torch.nn.Parameter)
    # A finalizer would run for each copy too, and might remove what the original owns.
    if issubclass(kind, OpaqueRef | numpy.memmap | Iterator) or hasattr(kind, "__del__"):
        return False
    return str(kind.__module__).partition(".")[0] not in _MACHINERY


def is_namespace(value: object) -> bool:
    """Whether it is the globals of a module, which are read by name alone."""
    return type(value) is dict and "__builtins__" in value


def entries_of(value: Any) -> dict[object, object]:
    """The items of a dict, or the attributes of anything else, without running its code."""
    kind: type = type(value)
    if issubclass(kind, dict):
        if is_namespace(value):
            return {}
        entries = dict(
            OrderedDict.items(value) if issubclass(kind, OrderedDict) else dict.items(value)
        )
        if kind not in (dict, OrderedDict) and kind.__dictoffset__:
            entries[...] = attributes_of(value)
        return entries
    if kind is types.MappingProxyType:
        return {...: gc.get_referents(value)[0]}
    if issubclass(kind, type | types.ModuleType):
        is_enum = issubclass(kind, enum.EnumType)
        return {
            name: entry
            for name, entry in list(vars(value).items())
            if not (is_enum or str(name).startswith("__")) or hasattr(type(entry), "__get__")
        }
    members, shows_all = _members_of(kind)
    if members is None:
        return {}
    entries = {**attributes_of(value)}
    for name, member in members.items():
        with contextlib.suppress(AttributeError, ValueError):
            entries[name] = member.__get__(value)
    if kind is types.FunctionType and is_library(value.__globals__.get("__name__")):
        # A library's wrapper leads to the user's function, but its other state is its own.
        inner = "__wrapped__" in entries
        return {k: v for k, v in entries.items() if (k != "__closure__") is inner}
    return {k: v for k, v in entries.items() if shows_all or str(k)[:1] != "_" or k in _INNER}


_Members = tuple[Mapping[str, types.MemberDescriptorType] | None, bool]


def _read_members(kind: type) -> _Members:
    """A class's slots, or `None` if it is never opened; and whether private attributes count."""
    if kind in _MEMBERS:
        return {name: vars(kind)[name] for name in _MEMBERS[kind]}, True
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__} - {"typing"}
    if kind.__module__ == "amonarch.functions.remote":
        return {}, False
    if packages & _MACHINERY or kind.__module__ == "typing":
        return None, False
    members = {
        name: member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name not in ("__dict__", "__doc__")
    }
    records = issubclass(kind, torch.nn.Module | types.SimpleNamespace)
    return members, records or dataclasses.is_dataclass(kind) or not is_library(kind.__module__)


_members_of: Callable[[type], _Members] = functools.lru_cache(maxsize=1024)(_read_members)


def read_entry(holder: object, key: object) -> object:
    if isinstance(holder, dict) and key is not ...:
        return dict.get(holder, key, ABSENT)
    if isinstance(holder, list | tuple | deque):
        return holder[key] if isinstance(key, int) and key < len(holder) else ABSENT
    return entries_of(holder).get(key, ABSENT)


def write_entry(holder: object, key: object, value: object) -> None:
    """Past any `__setattr__` or `__setitem__`, whose effects on the controller come as entries."""
    kind: type = type(holder)
    base: type = object
    verbs = "__setattr__", "__delattr__"
    if isinstance(holder, type):
        base = type
    elif isinstance(holder, dict | list | deque):
        base = next(b for b in (OrderedDict, dict, list, deque) if isinstance(holder, b))
        verbs = "__setitem__", "__delitem__"
    elif key not in (_members_of(kind)[0] or ()):
        return write_entry(attributes_of(holder), key, value)
    if value is not ABSENT:
        getattr(base, verbs[0])(holder, key, value)
    elif read_entry(holder, key) is not ABSENT:
        getattr(base, verbs[1])(holder, key)


def _versions_of(dicts: Sequence[object]) -> Callable[[], bytes]:
    """Reads the number that Python changes at each write to a dict. They must be kept alive."""
    if not dicts:
        return bytes
    words = (numpy.fromiter(map(id, dicts), numpy.int64) + object.__basicsize__) // 8 + 1
    first, last = int(words.min()), int(words.max())
    memory = (ctypes.c_uint64 * (last - first + 1)).from_address(8 * first)
    view, places = numpy.frombuffer(memoryview(memory), numpy.uint64), words - first
    return lambda: view[places].tobytes()


def _least_with_version() -> int:
    """Python 3.13 leaves that number alone in an object's `__dict__`, and 3.14 has none."""
    read = _versions_of([probe := {0: 0}])
    before, probe[0] = read(), 1
    return sys.maxsize if read() == before else 0 if sys.version_info < (3, 13) else 1000


_LEAST_WITH_VERSION = _least_with_version()


class Seal:
    """Tells whether any of these objects points to other objects than it did.

    They may be many or large, so all of the loops are in C.
    """

    def __init__(self, objects: list[Any]) -> None:
        for each in list(objects):
            if issubclass(type(each), type):
                objects += gc.get_referents(vars(each))
            elif type(each).__dictoffset__:
                objects.append(attributes_of(each))
        self._versioned: list[object] = []
        self._others: list[Any] = []
        for each in itertools.filterfalse(is_namespace, objects):
            has_version = type(each) is dict and len(each) >= _LEAST_WITH_VERSION
            (self._versioned if has_version else self._others).append(each)
        self._versions = _versions_of(self._versioned)
        self._dicts = [each for each in self._others if issubclass(type(each), dict)]
        self._sized = [each for each in self._others if type(each) in (dict, *SEQUENCES)]
        self._state, self._held = self._read()

    def _read(self) -> tuple[object, object]:
        keys = itertools.chain.from_iterable(map(dict.keys, self._dicts))
        held = (*gc.get_referents(*self._others), *keys)
        # Ten times as fast as `map(id, held)`.
        ids = ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)
        return (ids, [*map(len, self._sized)], self._versions()), held

    def is_intact(self) -> bool:
        return self._read()[0] == self._state


def fingerprint(value: object) -> object:
    """Of one of the `BUFFERS`. It reads all the data, since a view may have written it."""
    if not may_be_plain(type(value)) or reduce_shared(value):
        return type(value)
    if isinstance(value, bytearray | array.array):
        return xxh3_128_digest(value)
    if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        if value.base is None and not value.flags.writeable:
            return value.shape
        flat = numpy.asarray(value).ravel("K")
        return value.shape, value.dtype, xxh3_128_digest(flat.view(numpy.uint8).data)
    with local():
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
            dense = value.detach().cpu().contiguous()
            # Not through numpy, which would forbid resizing the tensor from then on.
            memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
            return (
                value.shape,
                value.dtype,
                value.requires_grad,
                xxh3_128_digest(memoryview(memory)),
            )
        try:
            return xxh3_128_digest(lift(value, ())[0])
        except Exception:
            return None
