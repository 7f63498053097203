"""The variables that one run of a body read and wrote, and the objects from outside it that it met.

An object is from outside if it was the value of such a variable. The others were made by the body
and follow from what it read, so they need no guards.
"""

from __future__ import annotations

import array
import enum
import functools
import gc
import re
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy

from amonarch.recording.state.checks import Guard
from amonarch.recording.state.tracing import Follow, policy_of
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    PLAIN_CONTAINERS,
    Variable,
    assign,
    contents_of,
    data_of,
    hides_state,
    in_cell,
    is_local_tensor,
    keys_of,
    size_of,
    value_of,
)
from amonarch.torch_compat.private import NoFunctionHooks

# These never change what they hold, and hand it out in C.
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, property, staticmethod, classmethod, types.MappingProxyType),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_BUFFERS = (numpy.ndarray, bytearray, array.array, memoryview)
_ATTRIBUTE_TABLE = re.compile(r"vars\((.+)\)|(.+)\._(?:modules|parameters|buffers)")
_LONGEST_NAME = 160


class Use(enum.Enum):
    """What the body did first with a variable, unless it has read the first value since."""

    READ = enum.auto()
    WRITTEN = enum.auto()
    #: Added to, as a count or a log is, which tells the body nothing.
    TALLIED = enum.auto()


class Touch(NamedTuple):
    use: Use
    first: Guard


class Footprint:
    """`met` hears of each object from outside, before the body uses it."""

    def __init__(self, met: Callable[[Any], None]) -> None:
        self.unguarded: str | None = None
        #: The ids of the cells that the body's own frames have made.
        self.new_cells: set[int] = set()
        self._met = met
        self._outside: dict[int, tuple[Any, str]] = {}
        self._touches: dict[tuple[Any, ...], Touch] = {}
        self._written: dict[tuple[Any, ...], Variable] = {}
        self._unguarded_tables: set[int] = set()
        self._consumed: set[int] = set()

    def name_of(self, value: object) -> str | None:
        """How the body reached an object, if that is from outside."""
        known = self._outside.get(id(value))
        return known and known[1]

    def missed(self, what: str) -> None:
        self.unguarded = self.unguarded or what

    def leave_to_others(self, table: dict[str, Any]) -> None:
        self._unguarded_tables.add(id(table))

    def found(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._outside:
            return
        if len(name) > _LONGEST_NAME:
            name = f"{name[:40]}...{name[-80:]}"
        self._outside[id(value)] = value, name
        self._met(value)
        if kind is types.FunctionType:
            self._found_function(value, name)
        elif kind is types.MethodType:
            self.found(value.__self__, name.rpartition(".")[0] or "self")
            self.found(value.__func__, name)
        elif issubclass(kind, functools.partial):
            self.found((value.func, value.args), name)
            self.found(value.keywords, f"{name}.keywords")
            self.read_contents(value.keywords)
        elif issubclass(kind, tuple):
            for index, item in enumerate(tuple.__iter__(value)):
                self.found(item, f"{name}[{index}]")
        elif issubclass(kind, _WRAPPERS):
            for held in gc.get_referents(value):
                self.found(held, name)

    def _found_function(self, function: types.FunctionType, name: str) -> None:
        policy = policy_of(function.__globals__.get("__name__"))
        if policy is not Follow.ALWAYS:  # it may run unseen, and call what it wraps
            for cell in function.__closure__ or ():
                self.found(in_cell(cell), name)
        if policy in (Follow.ALWAYS, Follow.FROM_BODY):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                self.read((getattr, function, part, ABSENT), f"{name}.{part}")
            self.read_contents(function.__kwdefaults__)

    def read(self, variable: Variable, name: str, counts: bool = False) -> Any:
        """The variable's value. `counts` says that it is fetched only to be added to."""
        key, value = _key_of(variable), value_of(variable)
        touch = self._touches.get(key)
        if touch is None and id(variable[1]) in self._unguarded_tables:
            self.found(value, name)
        elif counts and (type(value) in (int, float) or value is ABSENT):
            self._touches.setdefault(key, Touch(Use.TALLIED, Guard(variable, value, name)))
        elif touch is None or touch.use is Use.TALLIED:
            first = touch.first if touch else Guard(variable, value, name)
            self._touches[key] = Touch(Use.READ, first)
            if variable[0] in (contents_of, keys_of):
                self._found_items(variable[1], first.value, name)
            else:
                self.found(first.value, name)
        return value

    def _found_items(self, container: Any, items: tuple[Any, ...], name: str) -> None:
        keys = list(dict.keys(container)) if isinstance(container, dict) else []
        has_values = len(items) == 2 * len(keys)
        for at, item in enumerate(items):
            if type(item) not in ATOMS:
                self.found(item, item_name(name, keys[at - len(keys)] if has_values else at))

    def write(self, variable: Variable, name: str) -> None:
        """Called before the variable is assigned or deleted."""
        if id(variable[1]) not in self._unguarded_tables:
            key = _key_of(variable)
            first = Guard(variable, value_of(variable), name)
            self._touches.setdefault(key, Touch(Use.WRITTEN, first))
            self._written[key] = variable
            if isinstance(variable[1], CONTAINERS):
                self.add_to(variable[1], name)

    def add_to(self, container: Any, name: str) -> None:
        """Called before a container changes. What it held counts only if the body then looks."""
        variable = (contents_of, container)
        if _key_of(variable) not in self._touches:
            first = Guard(variable, contents_of(container), self.name_of(container) or name)
            self._touches[_key_of(variable)] = Touch(Use.TALLIED, first)

    def read_contents(self, container: Any, getter: Callable[[Any], Any] = contents_of) -> None:
        """Or only its keys or its size, unless the body has changed it."""
        if (name := self.name_of(container)) is not None:
            if self._has_snapshot(container):
                getter = contents_of
            elif getter is size_of and type(container) in PLAIN_CONTAINERS:
                getter = len
            self.read((getter, container), name)

    def read_part(self, variable: Variable, name: str, counts: bool = False) -> Any:
        """Reads an item whose position or presence a change of its container may have decided."""
        if not counts and self._has_snapshot(variable[1]):
            self.read_contents(variable[1])
        return self.read(variable, name, counts)

    def read_presence(self, table: dict[Any, Any], key: object, name: str) -> None:
        entry = (dict.get, table, key, ABSENT)
        if _key_of(entry) in self._touches:  # then the body may have put it there itself
            self.read(entry, name)
        else:
            self.read((dict.__contains__, table, key), name)

    def consume(self, values: Iterable[Any]) -> None:
        """Code that is not followed gets these, and may look at all that is in them."""
        pending = list(values)
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            kind, name = type(value), self.name_of(value)
            if kind in ATOMS or id(value) in seen or id(value) in self._consumed:
                continue
            (seen if name is None else self._consumed).add(id(value))
            if issubclass(kind, CONTAINERS):
                self.read_contents(value)
                pending += contents_of(value)
            elif issubclass(kind, _WRAPPERS):
                pending += gc.get_referents(value)
            elif name is None:
                if hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
                    pending += [] if kind is types.GeneratorType else gc.get_referents(value)
            elif issubclass(kind, _BUFFERS) or is_local_tensor(value):
                self.read((data_of, value), name)
            elif issubclass(kind, functools.partial):
                pending += (value.func, value.args, value.keywords)
            elif kind is types.SimpleNamespace:
                self.found(vars(value), name)
                pending.append(vars(value))
            elif hides_state(value):
                self.missed(f"`{name}`, a {kind.__name__} whose state is hidden in C code")

    def finish(self) -> tuple[list[Guard], list[tuple[Variable, Any]]]:
        """The guards, and the assignments that a replay must repeat."""
        guards, assignments = [], []
        with NoFunctionHooks():
            finals = {key: value_of(variable) for key, variable in self._written.items()}
        targets = {id(variable[1]) for variable in self._written.values()}
        for key, (use, first) in self._touches.items():
            final = finals.get(key)
            deleted = final is ABSENT and first.value is not ABSENT and _is_a_name(first)
            if use is Use.WRITTEN or deleted:
                assignments.append((first.variable, final))
            if use is Use.TALLIED and key in finals and type(final) not in (int, float):
                use = Use.READ
            if use is Use.READ:
                guards.append(
                    first._replace(exact=id(first.value) in targets, may_be_deleted=deleted)
                )
        return guards, assignments

    def can_undo(self, guard: Guard) -> bool:
        holder = guard.variable[1]
        is_refilled = type(holder) in PLAIN_CONTAINERS and self._has_snapshot(holder)
        return is_refilled or _key_of(guard.variable) in self._written

    def _has_snapshot(self, container: Any) -> bool:
        """Whether all that it held is noted, as it is before any change."""
        return _key_of((contents_of, container)) in self._touches

    def undo(self) -> None:
        """Puts back what the body assigned, and what it added to containers."""
        for key, (_, first) in self._touches.items():
            getter, holder = first.variable[:2]
            if key in self._written and type(holder) not in PLAIN_CONTAINERS:
                assign(first.variable, first.value)
            elif getter is contents_of and type(holder) in PLAIN_CONTAINERS:
                _refill(holder, first.value)


def _refill(container: Any, contents: tuple[Any, ...]) -> None:
    now = contents_of(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    if isinstance(container, dict):  # never emptied, as it may be a module's globals
        half = len(contents) // 2
        before = dict(zip(contents[:half], contents[half:], strict=True))
        for key in container.keys() - before.keys():
            del container[key]
        container.update(before)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _is_a_name(guard: Guard) -> bool:
    """A global or a captured variable, as against an item or an attribute."""
    return guard.name.isidentifier()


def _key_of(variable: Variable) -> tuple[Any, ...]:
    getter, holder, *rest = variable
    if getter in (dict.get, dict.__contains__):
        return getter, id(holder), rest[0]
    return getter, id(holder), *(part if type(part) in ATOMS else id(part) for part in rest)


def item_name(container: str, key: object) -> str:
    """As the user would write it, so a module's own tables are left out."""
    if type(key) is str and (table := _ATTRIBUTE_TABLE.fullmatch(container)):
        return f"{table[1] or table[2]}.{key}"
    return f"{container}[{key!r:.40}]" if type(key) in ATOMS else f"{container}[...]"
