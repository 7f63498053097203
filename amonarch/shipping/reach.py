"""The variables in the user's modules that a function could read, with their current values.

A function of an importable module goes to the workers by name, and would there see the module as
its import left it. So each call follows the names in its code, and brings those variables along.
"""

from __future__ import annotations

import enum
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from amonarch.protocol.shipments import DELETED, WORKERS_OWN, Binding, Holder
from amonarch.shipping.objects import attributes_of, token_of
from amonarch.shipping.opaque import OpaqueRef
from amonarch.shipping.plain_values import (
    ATOMS,
    CODE_TYPES,
    Snapshot,
    is_named,
    new_version,
    snapshot_of,
)
from amonarch.shipping.user_code import (
    absolute,
    describes_process,
    is_users,
    mentions_of,
    nested_code,
)

_ABSENT = object()
# With these, code can read a variable that it does not name.
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "getmembers"})
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_DEFAULTS = ("__defaults__", "__kwdefaults__")
# Where decorators and descriptors keep their function.
_INNER = ("__wrapped__", "__func__", "__self__", "func", "fn", "fget", "fset")


class Body(NamedTuple):
    """A function without its closure, which may hold tensors."""

    code: types.CodeType
    globals: dict[str, Any]


#: Code that an object on the workers may run, by its id. Classes are weak references.
Leads = Mapping[int, object]


class _Variable(NamedTuple):
    snapshot: Snapshot | None
    binding: Binding


_variables: dict[Holder, dict[str, _Variable]] = {}
_kept_classes: weakref.WeakSet[type] = weakref.WeakSet()
_lock = threading.RLock()


class _Open:
    """A holder whose attributes the code may read. `unread` are those that it has not named."""

    def __init__(self, holder: Holder, variables: Mapping[str, Any]) -> None:
        self.holder = holder
        self.variables = variables
        self.unread = {*variables, *_variables.get(holder, ())}


class Reach:
    """`met` is the code that pickling a call came upon, and `kept` is its `OpaqueRef`s' code.

    `may_keep` says that the call can leave code on the workers, for later calls to run.
    """

    def __init__(self, met: Iterable[object], kept: Leads, may_keep: bool, advancing: bool) -> None:
        self.bindings: dict[tuple[Holder, str], Binding] = {}
        self._advancing = advancing
        self._names: set[str] = set()
        self._open: list[_Open] = []
        self._seen: dict[int, object] = {}
        self._code: dict[int, object] = {}
        self._pending: deque[tuple[object, Holder | None]] = deque((code, None) for code in met)
        self._by_value = {id(code) for code, _ in self._pending}
        # What goes by value is up to date, so its variables matter only to copies that stay.
        self._copying = False
        self._copied: list[Body | type] = []
        with _lock:
            self._follow_all()
            self.may_keep = may_keep or "OpaqueRef" in self._names or id(OpaqueRef) in self._seen
            fresh, self._copying = self._copied, True
            self._pending += [(lead, None) for lead in kept.values()]
            if self.may_keep or any(isinstance(c, type) and c in _kept_classes for c in fresh):
                for code in fresh:
                    self._copy(code)
            self._follow_all()

    def leads(self, called: object) -> Leads:
        """The code that an object from this call may run. The `called` function has ended."""
        leads = dict(self._code)
        if isinstance(called, types.FunctionType) and leads.pop(id(called.__code__), None):
            leads |= {id(c): Body(c, called.__globals__) for c in nested_code(called.__code__)}
        for key, lead in leads.items():
            if isinstance(lead, type):
                _kept_classes.add(lead)
                leads[key] = weakref.ref(lead)
        return leads

    def _follow_all(self) -> None:
        while self._pending:
            while self._pending:
                value, place = self._pending.pop()
                key = -id(value) if place and not issubclass(type(value), CODE_TYPES) else id(value)
                if type(value) not in ATOMS and key not in self._seen:
                    self._seen[key] = value
                    self._follow(value, place)
            any_name = not self._names.isdisjoint(_ANY_ATTRIBUTE)
            for held in self._open:
                named = held.unread if any_name and not held.holder.path else self._names
                for name in held.unread & named:
                    held.unread.discard(name)
                    self._bind(held.holder, held.variables, name)

    def _follow(self, value: Any, place: Holder | None) -> None:
        """`place` is how a worker finds the value, if it is one that cannot travel."""
        kind = type(value)
        if kind is types.FunctionType:
            self._follow_function(value)
        elif issubclass(kind, type):
            self._follow_class(value)
        elif issubclass(kind, types.ModuleType):
            if is_users(name := attributes_of(value).get("__name__", "")):
                self._code[id(value)] = value
                self._open.append(_Open(Holder(name), vars(value)))
        elif kind is types.CodeType:
            self._note(value, {})
        elif kind is Body:
            self._follow_body(value, copied=True)
            if is_users(value.globals.get("__name__")):
                self._bind_globals(value, copied=False)
        elif kind is weakref.ref:
            self._pending.append((value(), None))
        elif not issubclass(kind, torch.Tensor):
            self._follow_object(value, place)

    def _follow_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        users = is_users(module)
        in_library = not users and _is_library(module)
        if in_library and not (function.__closure__ or function.__dict__):
            return
        body, named = Body(function.__code__, function.__globals__), is_named(function)
        if not in_library:
            self._follow_body(body, copied=not named)
        if users:
            # Even if it has no name: a decorator's wrapper may be all that has one.
            if named or id(function) not in self._by_value:
                self._bind_globals(body, copied=False)
            if named and (function.__defaults__ or function.__kwdefaults__):
                holder = Holder(function.__module__, tuple(function.__qualname__.split(".")))
                for name in _DEFAULTS:
                    if defaults := getattr(function, name):
                        self._bind(holder, {name: defaults}, name)
        inner = [function.__dict__.get("__wrapped__")]
        if id(function) in self._by_value and not named:
            return  # its closure has been pickled, and so met
        if users or not named or inner[0] is not None:
            inner += map(_contents_of, function.__closure__ or ())
        self._pending += [(value, None) for value in inner if callable(value) or users]

    def _follow_body(self, body: Body, copied: bool) -> None:
        self._code[id(body.code)] = body
        self._note(*body)
        if copied:
            self._copy(body)

    def _note(self, code: types.CodeType, variables: Mapping[str, object]) -> None:
        mentions = mentions_of(code)
        self._names |= mentions.names
        for imported in mentions.imports:
            name = absolute(imported, variables)
            while name:
                self._pending.append((sys.modules.get(name), None))
                name = name.rpartition(".")[0]

    def _follow_class(self, kind: type) -> None:
        if _is_library(kind.__module__):
            return
        self._code[id(kind)] = kind
        self._pending += [(base, None) for base in kind.__bases__]
        if is_named(kind):
            self._bind_attributes(kind, Holder(kind.__module__, (*kind.__qualname__.split("."),)))
        else:
            self._pending += [(value, None) for value in vars(kind).values()]
            self._copy(kind)

    def _follow_object(self, value: Any, place: Holder | None) -> None:
        kind = type(value)
        self._pending.append((kind, None))
        parts: Iterable[object] = ()
        variables: Mapping[str, Any] | None = None
        if issubclass(kind, dict):
            variables, parts = value, list(dict.values(value))
        elif issubclass(kind, list | tuple | set | frozenset | deque):
            parts = list(value)
        elif _has_users_attributes(kind):
            variables = attributes_of(value)
            parts = list(variables.values())
        elif callable(value) or hasattr(kind, "__get__"):
            own = attributes_of(value)
            parts = [getattr(value, n, None) for n in _INNER if n in own or hasattr(kind, n)]
        if variables is not None and place is not None and not place.copied:
            self._open.append(_Open(place, variables))
        self._pending.extend((part, None) for part in parts if type(part) not in ATOMS)

    def _copy(self, code: Body | type) -> None:
        if not self._copying:
            self._copied.append(code)
        elif isinstance(code, Body):
            self._bind_globals(code, copied=True)
        else:
            self._bind_attributes(
                code, Holder(code.__module__, (code.__name__, token_of(code)), True)
            )

    def _bind_globals(self, body: Body, copied: bool) -> None:
        holder = Holder(body.globals.get("__name__", ""), (), copied)
        if attributes_of(sys.modules.get(holder.module)) is not body.globals:
            return  # that name is another module's
        names: Iterable[str] = mentions_of(body.code).globals
        if not (copied or _ANY_GLOBAL.isdisjoint(names)):
            names = list(body.globals)
        for name in names:
            self._bind(holder, body.globals, name)

    def _bind_attributes(self, kind: type, holder: Holder) -> None:
        """All of them, since a base class in a library may read any."""
        variables = vars(kind)
        if issubclass(kind, enum.Enum):
            self._pending += [(value, None) for value in variables.values() if callable(value)]
            return
        for name in (*variables, *_variables.get(holder, ())):
            self._bind(holder, variables, name)

    def _bind(self, holder: Holder, variables: Mapping[str, Any], name: str) -> None:
        value = variables.get(name, _ABSENT)
        last = _variables.get(holder, _NONE).get(name)
        if (value is _ABSENT and last is None) or (holder, name) in self.bindings:
            return
        snapshot = last.snapshot if last else None
        if snapshot is None or not (
            (snapshot.is_constant and snapshot.value is value)
            # The variables of a copied function or class have bindings of their own.
            or (holder.copied and snapshot.has_same_data(value))
        ):
            stays = _stays(holder, name, value)
            snapshot = None if stays else snapshot_of(value, snapshot, self._advancing)
        if snapshot is not None:
            self._pending += [(code, None) for code in snapshot.code]
        elif value is not _ABSENT and not (_is_special(name) and not callable(value)):
            self._pending.append((value, holder._replace(path=(*holder.path, name))))
        if snapshot is not None or last is not None:
            if snapshot is None or last is None or last.snapshot is not snapshot:
                last = _changed(holder, name, value, snapshot, last)
            self.bindings[holder, name] = last.binding


_NONE: Mapping[str, _Variable] = {}


def _changed(
    holder: Holder, name: str, value: object, snapshot: Snapshot | None, last: _Variable | None
) -> _Variable:
    if snapshot is None:
        payload = DELETED if value is _ABSENT else WORKERS_OWN
        if last is not None and last.snapshot is None and last.binding.payload == payload:
            return last
        binding = Binding(holder, name, new_version(), payload)
    elif _is_each_workers_own(holder, name, value):
        binding = Binding(holder, name, new_version(), WORKERS_OWN)
    else:
        binding = Binding(holder, name, snapshot.version, snapshot.payload)
    variable = _variables.setdefault(holder, {})[name] = _Variable(snapshot, binding)
    return variable


def _is_each_workers_own(holder: Holder, name: str, value: object) -> bool:
    scalar = type(value) in ATOMS and not (holder.path or holder.copied)
    return scalar and describes_process(holder.module, name, value)


def _stays(holder: Holder, name: str, value: Any) -> bool:
    """Whether a worker has this value already, or it is no variable of the user's."""
    if value is _ABSENT or _is_special(name):
        return True
    if issubclass(type(value), types.FunctionType | type):
        home = (holder.module, ".".join((*holder.path, name)))
        return holder.copied or (
            (value.__module__, value.__qualname__) == home and holder.module != "__main__"
        )
    # What a decorator made of the module's function. It may have state, such as a cache.
    return callable(value) and "__wrapped__" in attributes_of(value)


def _is_library(module: object) -> bool:
    return module in sys.modules and module != "__main__" and not is_users(module)


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or (name.startswith("__") and name not in _DEFAULTS)


def _has_users_attributes(kind: type) -> bool:
    return (
        issubclass(kind, torch.nn.Module | types.SimpleNamespace)
        or kind.__module__ in ("__main__", "argparse")
        or is_users(kind.__module__)
    )


def _contents_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
