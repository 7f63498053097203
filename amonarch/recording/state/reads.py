"""Turns the instructions that a body runs into the variables that it reads and writes.

Python code is followed, so a property or a `Mapping` needs no rule here. C code is not: a few of
its functions are known to touch one variable, and the rest count as reading all that they get.
"""

from __future__ import annotations

import contextvars
import datetime
import functools
import io
import operator
import os
import re
import sys
import time
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from amonarch.functions.remote import Remote
from amonarch.handles.handle import Handle, OpaqueHandle
from amonarch.recording.hyperparameters import Traced
from amonarch.recording.state import items
from amonarch.recording.state.attributes import C_METHODS, Attributes
from amonarch.recording.state.bytecode import Access, Act
from amonarch.recording.state.copies import read_as_copied
from amonarch.recording.state.footprint import Footprint
from amonarch.recording.state.tracing import is_followed, is_output
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    IMMUTABLE_TYPE,
    Use,
    in_cache,
    in_cell,
)
from amonarch.shipping import trees

_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_CACHED = type(functools.cache(len))

# They look at no more than an object's identity and its type.
_BLIND = {id(f) for f in (isinstance, issubclass, type, id, callable, super, object.__new__)}
_GETTERS = {id(getattr), id(hasattr)}
_SETTERS = {id(setattr), id(delattr)}
_ADDING = {"append", "appendleft", "add", "extend"}
_OUTPUT = {"write", "writelines", "put", "put_nowait", "send_nowait"}
_READING = ("get", "read")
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
# Torch's other globals are settings and modes, which are part of a call's key.
_THREAD_COUNTS = (torch.get_num_threads, torch.get_num_interop_threads)
_ASKS = re.compile(r"(get|is)_?[A-Za-z]|current_")


class Reads:
    """The `BodyWitness` of a body's run."""

    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._attributes = Attributes(footprint)
        self._has_shown = self._passes_mark = False

    def missed(self, what: str) -> None:
        self._footprint.missed(what)

    def made_cells(self, ids: Iterable[int]) -> None:
        self._footprint.new_cells.update(ids)

    def entered(self, frame: types.FrameType, first: object) -> None:
        name = frame.f_code.co_name
        if name.startswith("__") and first is not None:  # C code may have looked it up
            self._attributes.in_type(
                in_cell(first) if type(first) is types.CellType else first, name
            )
        elif name == "result" and frame.f_globals.get("__name__") == "concurrent.futures._base":
            self.missed("the result of another thread")

    def accessing(self, frame: types.FrameType, access: Access, operands: list[Any]) -> None:
        footprint, name = self._footprint, access.name
        self._has_shown |= access.use is Use.SHOWN
        self._passes_mark = access.ends_in_mark
        for operand in operands:
            if not type(operand).__flags__ & IMMUTABLE_TYPE:
                self._attributes.special_methods(operand)
                if type(operand) is Traced and not _is_torchs(frame):
                    operand.trace.is_exposed = True
        match access.act:
            case Act.GET_GLOBAL:
                variable = (dict.get, frame.f_globals, name, ABSENT)
                if footprint.read(variable, name, access.use) is ABSENT:
                    footprint.read((dict.get, frame.f_builtins, name, ABSENT), name)
            case Act.GET_ATTRIBUTE:
                self._attributes.get(operands[0], name, access.use)
            case Act.CALL if access.use is Use.SHOWN and _is_clock(operands[0]):
                pass
            case Act.CALL:
                split = len(operands) - len(access.keywords)
                keywords = dict(zip(access.keywords, operands[split:], strict=True))
                self._call(frame, operands[0], operands[1:split], keywords)
            case Act.CALL_UNPACKED:
                function, args, *rest = operands
                items.iterate(footprint, args)
                known = isinstance(args, tuple | list)
                self._call(frame, function, list(args) if known else [args], dict(*rest))
            case Act.TEST:
                items.measure(footprint, operands[0])
            case Act.ITERATE:
                items.iterate(footprint, operands[0])
            case Act.USE:
                footprint.consume(operands)
            case Act.UPDATE:  # a list of the body's own may be long, and grow in a loop
                is_own = isinstance(operands[0], CONTAINERS) and not footprint.name_of(operands[0])
                footprint.consume(operands[is_own:])
            case Act.GET_ITEM:
                items.get_item(footprint, operands[0], operands[1], access.use)
            case Act.SET_ITEM:
                items.set_item(footprint, operands[-2], operands[-1], operands[:-2])
            case Act.CONTAINS:
                items.contains(footprint, operands[1], operands[0])
            case Act.GET_CELL if id(operands[0]) not in self._footprint.new_cells:
                footprint.read((in_cell, operands[0]), name, access.use)
            case Act.SET_CELL if id(operands[0]) not in self._footprint.new_cells:
                footprint.write((in_cell, operands[0]), name)
            case Act.NEW_CELL:
                self._footprint.new_cells.add(id(operands[0]))
            case Act.SET_GLOBAL:
                footprint.write((dict.get, frame.f_globals, name, ABSENT), name)
            case Act.SET_ATTRIBUTE:
                self._attributes.set(operands[0], name)
            case Act.GET_INHERITED:
                self._attributes.inherited(operands[0], operands[1], name)
            case Act.MATCH:
                for field in (*getattr(operands[1], "__match_args__", ()), *operands[2]):
                    self._attributes.get(operands[0], field)
            case Act.IMPORT if name in sys.modules:
                footprint.read((dict.get, sys.modules, name, ABSENT), name)

    def _call(
        self, frame: types.FrameType, function: Any, args: list[object], kwargs: dict[str, object]
    ) -> None:
        kind, footprint = type(function), self._footprint
        if kind is types.MethodType:
            self._call(frame, function.__func__, [function.__self__, *args], kwargs)
        elif kind is types.FunctionType:
            if function.__name__ == "update" and is_output(function):  # a progress bar counts
                self._attributes.get(args[0], "n", Use.TALLIED)
                self._attributes.set(args[0], "n")
            if is_followed(function):
                return
            if _top_of(function.__globals__.get("__name__")) == "amonarch" and not _is_torchs(
                frame
            ):
                # Such as `distribute`, which opens objects.
                read_as_copied(self._attributes, [*args, *kwargs.values()])
            else:
                footprint.consume([*args, *kwargs.values()])
        elif issubclass(kind, functools.partial):
            self._call(frame, function.func, [*function.args, *args], function.keywords | kwargs)
        elif function is print:
            self._output_to(kwargs.get("file"))
        elif id(function) in _BLIND:
            if args:
                self._attributes.in_type(args[0], "__class__")
        elif kind is Remote:
            read_as_copied(self._attributes, [function, *args, *kwargs.values()])
        elif kind is _CACHED and function.cache_info().maxsize == 0:
            self._attributes.get(function, "__wrapped__")
            self._call(frame, function.__wrapped__, args, kwargs)
        elif kind is _CACHED:
            self._cached(function, args, kwargs)
        elif issubclass(kind, weakref.ref) and kind.__call__ is weakref.ref.__call__:
            if (name := footprint.name_of(function)) is not None:
                footprint.read((operator.call, function), f"{name}()")
        elif self._runs_python(function):
            return
        elif kind in C_METHODS and args:
            self._method(args[0], function.__name__, args[1:], kwargs)
        elif kind in _C_FUNCTIONS and _is_bound(function):
            self._method(function.__self__, function.__name__, args, kwargs)
        else:
            self._function(frame, function, args, kwargs)

    def _runs_python(self, function: object) -> bool:
        """For a class, or an object with `__call__`."""
        attributes = self._attributes
        if isinstance(function, type) and is_followed(
            attributes.in_classes(function.__mro__, "__init__")
        ):
            return True
        return is_followed(attributes.in_type(function, "__call__"))

    def _cached(self, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> None:
        """Asks first, so that the body's own call finds the result in the cache."""
        if (name := self._footprint.name_of(function)) is not None:
            misses = function.cache_info().misses
            result = function(*args, **kwargs)
            variable, is_new = (in_cache, function, result), function.cache_info().misses > misses
            if is_new and trees.find([result], (Handle, OpaqueHandle)):
                self._footprint.made(variable, f"{name}()")
            elif self._footprint.read(variable, f"{name}()") is ABSENT:
                self.missed(f"`{name}()`")

    def _function(
        self, frame: types.FrameType, function: Any, args: list[object], kwargs: dict[str, object]
    ) -> None:
        footprint = self._footprint
        if _hides_a_float(function) and not _is_torchs(frame):
            for setting in trees.find([args, kwargs], Traced, objects=False):
                setting.trace.has_escaped = True
        if id(function) in _GETTERS and len(args) > 1 and isinstance(args[1], str):
            self._attributes.get(args[0], args[1])
        elif id(function) in _SETTERS and len(args) > 1 and isinstance(args[1], str):
            self._attributes.set(args[0], args[1])
        elif function in (vars, dir) and args:
            self._attributes.get(args[0], "__dict__")
            if function is dir:
                read_as_copied(self._attributes, args, deep=False)
        elif function in (len, bool) and args:
            items.measure(footprint, args[0])
        elif function is globals:
            footprint.found(frame.f_globals, "globals()")
        elif id(function) in _OUTSIDE_WORLD:
            self.missed(f"`{footprint.name_of(function) or function.__name__}()`")
        elif _may_read_a_global(function) and not kwargs and {*map(type, args)} <= ATOMS:
            name = f"{footprint.name_of(function) or function.__name__}()"
            if _ASKS.match(function.__name__):
                footprint.read((operator.call, function, *args), name)
            elif _top_of(function.__module__) not in sys.stdlib_module_names:
                self.missed(f"`{name}`")  # which may do more than answer, so a guard cannot ask
        else:
            self._unfollowed([function, *args, *kwargs.values()])

    def _unfollowed(self, values: list[object]) -> None:
        """A call of C code, which may call any function among its arguments on the others."""
        if any(map(_opens_objects, values)):
            read_as_copied(self._attributes, values)
        else:
            self._footprint.consume(values)

    def _method(
        self, holder: object, name: str, args: list[Any], kwargs: dict[str, object]
    ) -> None:
        footprint, owner = self._footprint, self._footprint.name_of(holder)
        if name == "__getattribute__" and args:
            self._attributes.get(holder, args[0])
        elif name in ("__setattr__", "__delattr__") and args:
            self._attributes.set(holder, args[0], directly=True)
        elif isinstance(holder, dict) and name in ("get", "__getitem__") and args:
            items.get_item(footprint, holder, args[0])
        elif isinstance(holder, dict) and name in ("pop", "setdefault") and args:
            items.get_item(footprint, holder, args[0])
            items.set_item(footprint, holder, args[0])
        elif isinstance(holder, dict) and name in ("__setitem__", "__delitem__") and args:
            items.set_item(footprint, holder, args[0])
        elif isinstance(holder, CONTAINERS) and name in _ADDING and len(args) == 1:
            items.add(footprint, holder, name, args[0], self._passes_mark)
        elif isinstance(holder, CONTAINERS) and owner is None and name in ("pop", "insert"):
            return
        elif isinstance(holder, contextvars.ContextVar):
            if owner is not None:  # before any `set`, whose value the body knows
                footprint.read((contextvars.ContextVar.get, holder, ABSENT), owner)
        elif name in _COPYING:
            read_as_copied(
                self._attributes, [holder, *args, *kwargs.values()], deep=not name.startswith("__")
            )
        elif name in _CLOCKS and isinstance(holder, type) and issubclass(holder, datetime.date):
            self.missed(f"`{holder.__name__}.{name}()`")
        elif name == "initial_seed" and isinstance(holder, torch.Generator):
            footprint.saw_a_seed = True
        elif name == "seed" and all(arg is None for arg in args):
            self.missed("a seed from the operating system")
        elif self._has_shown and isinstance(holder, io.IOBase) and name.startswith(_READING):
            self.missed("text that it may have printed")  # from variables that have no guards
        elif name in _OUTPUT and not isinstance(holder, torch.Tensor):
            self._output_to(holder)
        elif name != "flush":
            self._unfollowed([holder, *args, *kwargs.values()])

    def _output_to(self, sink: object) -> None:
        """Replays leave out what is only shown, but a file or a queue must get all of its data."""
        consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        if (name := self._footprint.name_of(sink)) and not any(sink is c for c in consoles):
            self._footprint.spend(f"writes to `{name}`")


def _is_torchs(frame: types.FrameType) -> bool:
    return _top_of(frame.f_globals.get("__name__")) == "torch"


def _top_of(module: object) -> str:
    return str(module).partition(".")[0]


def _is_clock(function: object) -> bool:
    if type(function) is not types.BuiltinFunctionType:
        return False
    return function.__module__ == "time" or function.__name__ in _CLOCKS


def _may_read_a_global(function: object) -> bool:
    """One that an extension module keeps in C."""
    if type(function) is not types.BuiltinFunctionType:
        return False
    is_known = _top_of(function.__module__) in ("None", "builtins", "math", "numpy", "torch")
    return function in _THREAD_COUNTS or not is_known


def _opens_objects(function: object) -> bool:
    """Whether it is C code that reads the attributes of its arguments."""
    if type(function) is types.BuiltinFunctionType:
        return id(function) in _GETTERS or function is vars or function.__name__ in _COPYING
    return type(function) in (operator.attrgetter, operator.methodcaller)


def _hides_a_float(function: object) -> bool:
    """Whether it may round a traced setting, so that not even a second recording shows its use."""
    module = getattr(function, "__module__", None)
    is_listed = function in (int, round, torch.tensor, torch.asarray)
    return is_listed or module in ("math", "numpy")


def _is_bound(function: types.BuiltinFunctionType) -> bool:
    """The `__self__` of a plain C function is its module, or pybind's record of it."""
    holder = function.__self__
    is_record = type(holder).__module__.startswith("pybind11")
    return not (is_record or isinstance(holder, types.ModuleType | None))
