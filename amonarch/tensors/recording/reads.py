"""Turns the instructions that a body runs into the variables that it reads and writes.

Python code is followed, so a property or a `Mapping` needs no rule here. C code is not: a few of
its functions are known to touch one variable, and the rest count as reading all that they get.
"""

from __future__ import annotations

import collections
import contextvars
import datetime
import functools
import gc
import operator
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from amonarch.tensors import trees
from amonarch.tensors.recording.bytecode import Access, Act
from amonarch.tensors.recording.footprint import Footprint, item_name
from amonarch.tensors.recording.hyperparameters import Traced
from amonarch.tensors.recording.tracing import Follow, policy_of
from amonarch.tensors.recording.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    IMMUTABLE_TYPE,
    contents_of,
    in_cell,
    in_class,
    in_list,
    in_slot,
    is_cached,
    is_local_tensor,
    keys_of,
    size_of,
)
from amonarch.tensors.remote import Remote

_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_C_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHED = type(functools.cache(len))
_METADATA = {"shape", "dtype", "ndim", "device", "requires_grad", "is_cuda", "grad"}

# They look at no more than an object's identity and its type.
_BLIND = {id(f) for f in (isinstance, issubclass, type, id, callable, super, print, object.__new__)}
_GETTERS = {id(getattr), id(hasattr)}
_SETTERS = {id(setattr), id(delattr)}
_ADDING = {"append", "appendleft", "add", "extend"}
_OUTPUT = {"write", "writelines", "flush", "put", "put_nowait", "send_nowait"}
_COPYING = {"__reduce_ex__", "__reduce__", "__getstate__", "dumps", "dump", "format", "format_map"}
# What they return comes from the world, or from another thread.
_OUTSIDE_WORLD = {
    id(f)
    for f in (
        *(open, input, *vars(time).values(), *vars(sys.modules[os.name]).values()),
        *(f for name, f in vars(sys.modules["_thread"]).items() if name.startswith("start_")),
    )
    if isinstance(f, types.BuiltinFunctionType) and f not in (os.fspath, os.getpid, time.sleep)
}
_CLOCKS = {"now", "utcnow", "today"}


class Reads:
    """The `Witness` of a body's run."""

    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._new_cells: set[int] = set()
        self._operand_types: set[type] = set()
        self._looked_up: dict[tuple[int, str], tuple[type, Any]] = {}

    def missed(self, what: str) -> None:
        self._footprint.missed(what)

    def entered(self, frame: types.FrameType, first: object, cells: Sequence[int]) -> None:
        self._new_cells.update(cells)
        name = frame.f_code.co_name
        if name.startswith("__") and first is not None:  # C code may have looked it up
            self._in_type(in_cell(first) if type(first) is types.CellType else first, name)
        elif name == "result" and frame.f_globals.get("__name__") == "concurrent.futures._base":
            self.missed("the result of another thread")

    def accessing(self, frame: types.FrameType, access: Access, operands: list[Any]) -> None:
        footprint, name = self._footprint, access.name
        for operand in operands:
            if not type(operand).__flags__ & IMMUTABLE_TYPE:
                self._special_methods(operand)
                if type(operand) is Traced and not _is_torchs(frame):
                    operand.trace.is_exposed = True
        match access.act:
            case Act.GET_GLOBAL:
                variable = (dict.get, frame.f_globals, name, ABSENT)
                if footprint.read(variable, name, access.counts) is ABSENT:
                    footprint.read((dict.get, frame.f_builtins, name, ABSENT), name)
            case Act.GET_ATTRIBUTE:
                self._attribute(operands[0], name, access.counts)
            case Act.CALL:
                split = len(operands) - len(access.keywords)
                keywords = dict(zip(access.keywords, operands[split:], strict=True))
                self._call(frame, operands[0], operands[1:split], keywords)
            case Act.CALL_UNPACKED:
                function, args, *rest = operands
                self._iterate(args)
                known = isinstance(args, tuple | list)
                self._call(frame, function, list(args) if known else [args], dict(*rest))
            case Act.TEST:
                self._measure(operands[0])
            case Act.ITERATE:
                self._iterate(operands[0])
            case Act.USE:
                footprint.consume(operands)
            case Act.UPDATE:  # a list of the body's own may be long, and grow in a loop
                is_own = isinstance(operands[0], CONTAINERS) and not footprint.name_of(operands[0])
                footprint.consume(operands[is_own:])
            case Act.GET_ITEM:
                self._item(operands[0], operands[1], access.counts)
            case Act.SET_ITEM:
                self._set_item(*operands[-2:], operands[:-2])
            case Act.CONTAINS:
                self._contains(operands[1], operands[0])
            case Act.GET_CELL if id(operands[0]) not in self._new_cells:
                footprint.read((in_cell, operands[0]), name, access.counts)
            case Act.SET_CELL if id(operands[0]) not in self._new_cells:
                footprint.write((in_cell, operands[0]), name)
            case Act.NEW_CELL:
                self._new_cells.add(id(operands[0]))
            case Act.SET_GLOBAL:
                footprint.write((dict.get, frame.f_globals, name, ABSENT), name)
            case Act.SET_ATTRIBUTE:
                self._set_attribute(operands[0], name)
            case Act.GET_INHERITED:
                self._inherited(operands[0], operands[1], name)
            case Act.MATCH:
                for field in (*getattr(operands[1], "__match_args__", ()), *operands[2]):
                    self._attribute(operands[0], field)
            case Act.IMPORT if name in sys.modules:
                footprint.read((dict.get, sys.modules, name, ABSENT), name)

    # Attributes

    def _name_of(self, holder: Any) -> str | None:
        if issubclass(type(holder), type | types.ModuleType):
            self._footprint.found(holder, _instance_name(holder))
        return self._footprint.name_of(holder)

    def _in_classes(self, classes: Sequence[type], name: str) -> Any:
        for kind in classes:
            if kind.__flags__ & IMMUTABLE_TYPE:
                value = in_class(kind, name)
            else:
                value = self._footprint.read((in_class, kind, name), f"{kind.__name__}.{name}")
            if value is not ABSENT:
                return value
        return ABSENT

    def _in_type(self, holder: Any, name: str) -> Any:
        kind = type(holder)
        if not kind.__flags__ & IMMUTABLE_TYPE and (owner := self._footprint.name_of(holder)):
            self._footprint.read((type, holder), f"type({owner})")
        if (id(kind), name) not in self._looked_up:
            self._looked_up[id(kind), name] = kind, self._in_classes(kind.__mro__, name)
        return self._looked_up[id(kind), name][1]

    def _special_methods(self, operand: Any) -> None:
        """An operator or a built-in function finds these with no instruction of its own."""
        kind = type(operand)
        if kind not in self._operand_types:
            self._operand_types.add(kind)
            for base in kind.__mro__:
                for name, value in list(vars(base).items()) if _is_users(base.__module__) else ():
                    if name.startswith("__") and callable(value):
                        self._in_type(operand, name)

    def _inherited(self, after: type, holder: Any, name: str) -> None:
        is_class = isinstance(holder, type) and issubclass(holder, after)
        classes = (holder if is_class else type(holder)).__mro__
        self._in_classes(classes[classes.index(after) + 1 :], name)

    def _table_of(self, holder: Any, owner: str) -> dict[str, Any] | None:
        kind = type(holder)
        if issubclass(kind, threading.local):  # each thread has its own
            getter: Any = threading.local.__getattribute__
        elif not kind.__dictoffset__:
            return None
        elif isinstance(kind.__getattribute__, types.FunctionType):
            getter = object.__getattribute__
        elif kind is types.ModuleType:
            self._footprint.found(vars(holder), f"vars({owner})")
            return vars(holder)
        else:
            getter = getattr
        variable = (getter, holder, "__dict__", *[ABSENT] * (getter is getattr))
        table = self._footprint.read(variable, f"vars({owner})")
        return table if isinstance(table, dict) else None

    def _attribute(self, holder: Any, name: str, counts: bool = False) -> None:
        kind, footprint = type(holder), self._footprint
        if kind is super:
            return self._inherited(holder.__thisclass__, holder.__self__, name)
        if kind in weakref.ProxyTypes:
            return self._attribute(self._behind(holder), name, counts)
        if kind in ATOMS or (_is_ours(kind) and not issubclass(kind, torch.Tensor)):
            return None
        owner = self._name_of(holder)
        if issubclass(kind, type):
            if counts and name in vars(holder):
                footprint.read((in_class, holder, name), f"{owner}.{name}", counts)
            elif self._in_classes(holder.__mro__, name) is ABSENT:
                self._in_type(holder, name)
            if name == "__dict__":
                footprint.found(vars(holder), f"vars({owner})")
            return None
        inherited = self._in_type(holder, name)
        if owner is None:
            return None
        if inherited is ABSENT:
            self._by_alias(holder, "__getattr__", name)
        if name == "__dict__":
            self._table_of(holder, owner)
        elif isinstance(inherited, _C_FIELDS) or _is_c_property(inherited):
            self._field(holder, inherited, f"{owner}.{name}", counts)
        elif (
            _may_be_hidden(inherited, holder)
            and (table := self._table_of(holder, owner)) is not None
        ):
            variable = (dict.get, table, name, ABSENT)
            footprint.read(variable, f"{owner}.{name}", counts and name in table)
        return None

    def _by_alias(self, holder: Any, method: str, name: str) -> bool:
        """For a dict whose class says `__getattr__ = dict.get`, or the like."""
        alias = self._in_type(holder, method) if isinstance(holder, dict) else None
        if is_alias := isinstance(alias, _C_METHODS) and alias.__name__ != method:
            self._method(holder, alias.__name__, [name], {})  # type: ignore[union-attr]
        return is_alias

    def _field(self, holder: Any, field: Any, name: str, counts: bool) -> None:
        is_array = isinstance(holder, torch.Tensor | numpy.ndarray)
        if not is_array or (is_local_tensor(holder) and field.__name__ in _METADATA):
            self._footprint.read((in_slot, holder, field), name, counts)
        elif isinstance(holder, numpy.ndarray) and field.__name__ in _METADATA:
            self._footprint.read((getattr, holder, "shape", ABSENT), name)
        else:
            self._footprint.consume([holder])

    def _behind(self, proxy: Any) -> Any:
        target = proxy.__repr__.__self__ if hasattr(proxy, "__repr__") else None
        if (name := self._footprint.name_of(proxy)) is not None:
            self._footprint.found(target, name)
        return target

    def _set_attribute(self, holder: Any, name: str, directly: bool = False) -> None:
        kind, owner = type(holder), self._name_of(holder)
        if owner is None or (_is_ours(kind) and not issubclass(kind, torch.Tensor)):
            return
        if not directly and isinstance(kind.__setattr__, types.FunctionType):
            return
        if self._by_alias(holder, "__setattr__", name):
            return
        inherited = self._in_type(holder, name)
        if issubclass(kind, type):
            self._footprint.write((in_class, holder, name), f"{owner}.{name}")
        elif isinstance(inherited, types.MemberDescriptorType):
            self._footprint.write((in_slot, holder, inherited), f"{owner}.{name}")
        elif hasattr(type(inherited), "__set__"):
            self._footprint.consume([holder] if is_local_tensor(holder) else [])
        elif (table := self._table_of(holder, owner)) is not None:
            self._footprint.write((dict.get, table, name, ABSENT), f"{owner}.{name}")

    # Containers

    def _measure(self, value: Any) -> None:
        if isinstance(value, CONTAINERS):
            self._footprint.read_contents(value, size_of)
        elif self._footprint.name_of(value) and not isinstance(value, tuple):
            self._footprint.consume([value])

    def _iterate(self, value: Any) -> None:
        if isinstance(value, CONTAINERS):
            self._footprint.read_contents(
                value, keys_of if isinstance(value, dict) else contents_of
            )
        else:
            self._measure(value)

    def _item(self, container: Any, key: Any, counts: bool = False) -> None:
        footprint, name = self._footprint, self._footprint.name_of(container)
        if type(container) is types.MappingProxyType:
            self._item(gc.get_referents(container)[0], key)
        elif not isinstance(container, (*CONTAINERS, tuple)):
            footprint.consume([container, key])
        elif name is None or isinstance(container, tuple):
            footprint.consume([key])
        elif isinstance(container, dict) and _is_hashable(key):
            footprint.read((dict.get, container, key, ABSENT), item_name(name, key), counts)
        elif isinstance(container, list) and type(key) is int:
            footprint.read_part((in_list, container, key), item_name(name, key), counts)
        else:
            footprint.consume([container, key])

    def _set_item(self, container: Any, key: Any, value: Sequence[Any] = ()) -> None:
        footprint, name = self._footprint, self._footprint.name_of(container)
        if not isinstance(container, CONTAINERS):
            footprint.consume([container, key, *value])
        elif name is None:
            return
        elif isinstance(container, dict) and _is_hashable(key):
            footprint.write((dict.get, container, key, ABSENT), item_name(name, key))
        elif isinstance(container, list) and type(key) is int and value:
            footprint.write((in_list, container, key), item_name(name, key))
        else:
            footprint.consume([container, key, *value])

    def _contains(self, container: Any, key: Any) -> None:
        name = self._footprint.name_of(container)
        if not isinstance(container, dict | set) or not _is_hashable(key):
            self._footprint.consume([container, key])
        elif name is not None and isinstance(container, dict):
            self._footprint.read_presence(container, key, item_name(name, key))
        elif name is not None:
            self._footprint.read_contents(container)

    # Calls

    def _call(
        self, frame: types.FrameType, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        kind, footprint = type(function), self._footprint
        if kind is types.MethodType:
            self._call(frame, function.__func__, [function.__self__, *args], kwargs)
        elif kind is types.FunctionType:
            if _is_followed(function):
                return
            if _package_of(function.__globals__) == "amonarch" and not _is_torchs(frame):
                self.copied([*args, *kwargs.values()])  # such as `distribute`, which opens objects
            else:
                footprint.consume([*args, *kwargs.values()])
        elif issubclass(kind, functools.partial):
            self._call(frame, function.func, [*function.args, *args], function.keywords | kwargs)
        elif id(function) in _BLIND:
            self._in_type(args[0], "__class__") if args and function is not print else None
        elif kind is Remote:
            self.copied([function, *args, *kwargs.values()])
        elif kind is _CACHED:
            self._cached(function, args, kwargs)
        elif issubclass(kind, weakref.ref) and kind.__call__ is weakref.ref.__call__:
            if (name := footprint.name_of(function)) is not None:
                footprint.read((operator.call, function), f"{name}()")
        elif (
            issubclass(kind, type) and _is_followed(self._in_classes(function.__mro__, "__init__"))
        ) or _is_followed(self._in_type(function, "__call__")):
            return
        elif kind in _C_METHODS and args:
            self._method(args[0], function.__name__, args[1:], kwargs)
        elif kind in _C_FUNCTIONS and _is_bound(function):
            self._method(function.__self__, function.__name__, args, kwargs)
        else:
            self._function(frame, function, args, kwargs)

    def _cached(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Asks first, so that the body's own call finds the result in the cache."""
        if (name := self._footprint.name_of(function)) is not None:
            result = function(*args, **kwargs)
            self._footprint.found(result, f"{name}()")
            if not self._footprint.read((is_cached, function, result), f"the cache of {name}"):
                self.missed(f"`{name}()`")

    def _function(
        self, frame: types.FrameType, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        footprint = self._footprint
        if _hides_a_float(function) and not _is_torchs(frame):
            for setting in trees.find([args, kwargs], Traced, objects=False):
                setting.trace.has_escaped = True
        if id(function) in _GETTERS and len(args) > 1 and isinstance(args[1], str):
            self._attribute(args[0], args[1])
        elif id(function) in _SETTERS and len(args) > 1 and isinstance(args[1], str):
            self._set_attribute(args[0], args[1])
        elif function in (vars, dir) and args:
            self._attribute(args[0], "__dict__")
            if function is dir:
                self.copied(args, deep=False)
        elif function in (len, bool) and args:
            self._measure(args[0])
        elif function is globals:
            footprint.found(frame.f_globals, "globals()")
        elif id(function) in _OUTSIDE_WORLD:
            self.missed(f"`{footprint.name_of(function) or function.__name__}()`")
        else:
            self._unfollowed([function, *args, *kwargs.values()])

    def _unfollowed(self, values: list[Any]) -> None:
        """A call of C code, which may call any function among its arguments on the others."""
        if any(map(_opens_objects, values)):
            self.copied(values)
        else:
            self._footprint.consume(values)

    def _method(self, holder: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        footprint, owner = self._footprint, self._footprint.name_of(holder)
        if name == "__getattribute__" and args:
            self._attribute(holder, args[0])
        elif name in ("__setattr__", "__delattr__") and args:
            self._set_attribute(holder, args[0], directly=True)
        elif isinstance(holder, dict) and name in ("get", "__getitem__") and args:
            self._item(holder, args[0])
        elif isinstance(holder, dict) and name in ("pop", "setdefault") and args:
            self._item(holder, args[0])
            self._set_item(holder, args[0])
        elif isinstance(holder, dict) and name in ("__setitem__", "__delitem__") and args:
            self._set_item(holder, args[0])
        elif isinstance(holder, CONTAINERS) and name in _ADDING:
            if owner is not None:
                footprint.add_to(holder, owner)
            if name == "extend":
                footprint.consume(args)
        elif isinstance(holder, CONTAINERS) and owner is None and name in ("pop", "insert"):
            return
        elif isinstance(holder, contextvars.ContextVar):
            if owner is not None:  # before any `set`, whose value the body knows
                footprint.read((contextvars.ContextVar.get, holder, ABSENT), owner)
        elif name in _COPYING:
            self.copied([holder, *args, *kwargs.values()], deep=not name.startswith("__"))
        elif name in _CLOCKS and isinstance(holder, type) and issubclass(holder, datetime.date):
            self.missed(f"`{holder.__name__}.{name}()`")
        elif name == "seed" and all(arg is None for arg in args):
            self.missed("a seed from the operating system")
        elif name not in _OUTPUT:
            self._unfollowed([holder, *args, *kwargs.values()])

    def copied(self, values: Sequence[Any], deep: bool = True) -> None:
        """Reads all that pickling would, as for a remote function and its arguments."""
        footprint, pending, seen = self._footprint, list(values), {}
        while pending:
            value = pending.pop()
            if type(value) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                footprint.consume([value])
                parts = list(self._parts_of(value))
                pending += parts if deep else []

    def _parts_of(self, value: Any) -> Iterator[Any]:
        footprint, kind = self._footprint, type(value)
        if kind is types.FunctionType:
            yield from self._named_by(value)
        elif issubclass(kind, CONTAINERS):
            yield from contents_of(value)
        elif issubclass(kind, type):
            if _is_users(value.__module__):
                for name in list(vars(value)):
                    yield self._in_classes([value], name)
                yield from value.__bases__
        elif not issubclass(kind, types.ModuleType | torch.Tensor) and not _is_ours(kind):
            yield kind
            if (owner := footprint.name_of(value)) is not None:
                footprint.read_contents(self._table_of(value, owner))
                for base in kind.__mro__:
                    for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                        if isinstance(slot, types.MemberDescriptorType):
                            footprint.read((in_slot, value, slot), f"{owner}.{name}")
            yield from gc.get_referents(value)
        elif kind is Remote:
            if footprint.name_of(value) is not None:
                footprint.found(value.fn, value.name)
            yield value.fn

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        read, code = self._footprint.read, function.__code__
        yield from (function.__defaults__, function.__kwdefaults__)
        values = [
            read((in_cell, cell), name) if id(cell) not in self._new_cells else in_cell(cell)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        if not _is_users(function.__globals__.get("__name__")):
            yield from values
            return
        names, tables = _names_in(code), collections.deque([function.__globals__])
        seen = {id(function.__globals__)}
        while tables:
            table = tables.popleft()
            values += [read((dict.get, table, name, ABSENT), name) for name in names & table.keys()]
            for value in values:
                is_module = isinstance(value, types.ModuleType)
                if is_module and _is_users(value.__name__) and id(vars(value)) not in seen:
                    seen.add(id(vars(value)))
                    tables.append(vars(value))
        yield from values


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return set(code.co_names).union(*inner)


@functools.cache
def _is_users(module: str | None) -> bool:
    """An installed library on the workers has its own state."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return policy_of(module) is Follow.ALWAYS and "-packages" + os.sep not in file


def _is_torchs(frame: types.FrameType) -> bool:
    return _package_of(frame.f_globals) == "torch"


def _package_of(names: dict[str, Any]) -> str:
    return str(names.get("__name__")).partition(".")[0]


def _opens_objects(function: Any) -> bool:
    """Whether it is C code that reads the attributes of its arguments."""
    if type(function) in _C_FUNCTIONS:
        return id(function) in _GETTERS or function is vars or function.__name__ in _COPYING
    return type(function) in (operator.attrgetter, operator.methodcaller)


def _hides_a_float(function: Any) -> bool:
    """Whether it may round a traced setting, so that not even a second recording shows its use."""
    module = getattr(function, "__module__", None)
    is_listed = function in (int, round, torch.tensor, torch.as_tensor, torch.asarray)
    return is_listed or module in ("math", "numpy")


def _is_ours(kind: type) -> bool:
    return policy_of(kind.__module__) is Follow.NEVER


def _is_followed(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    return policy_of(function.__globals__.get("__name__")) is not Follow.NEVER


def _may_be_hidden(inherited: Any, holder: Any) -> bool:
    """Whether an attribute of the instance would be found in place of its class's."""
    if isinstance(holder, torch.Tensor):
        return inherited is ABSENT
    return not hasattr(type(inherited), "__set__")


def _is_c_property(value: Any) -> bool:
    return type(value) is property and isinstance(value.fget, operator.attrgetter)


def _is_bound(function: Any) -> bool:
    """The `__self__` of a plain C function is its module, or pybind's record of it."""
    holder = function.__self__
    is_record = type(holder).__module__.startswith("pybind11")
    return not (is_record or isinstance(holder, types.ModuleType | None))


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _instance_name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
