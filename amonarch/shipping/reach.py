"""The variables in the user's modules that a function could read, and the changes to them.

A function of an importable module goes to the workers by name, and would there see the module as
its import left it. So each call follows the names in its code, and brings those changes along.
"""

from __future__ import annotations

import enum
import functools
import logging
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from amonarch.protocol.shipments import Address, Binding, Holder, Prelude, Reading
from amonarch.shipping import imports
from amonarch.shipping.baselines import Baseline, Survey, imported, latest
from amonarch.shipping.objects import attributes_of, token_of
from amonarch.shipping.opaque import OpaqueRef
from amonarch.shipping.plain_values import ABSENT, ATOMS, CODE_TYPES, entries_of
from amonarch.shipping.user_code import (
    absolute,
    is_library,
    is_named,
    is_users,
    mentions_of,
    nested_code,
)

# With these, code can read a variable that it does not name.
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "getmembers"})
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})


class Body(NamedTuple):
    """A function without its closure, which may hold tensors."""

    code: types.CodeType
    globals: dict[str, Any]


#: Code that an object on the workers may run, by its id. Classes are weak references.
Leads = Mapping[int, object]

# What goes by value has an empty baseline, so all of its variables count as changed.
_copies: dict[Holder, Baseline] = {}
_kept_classes: weakref.WeakSet[type] = weakref.WeakSet()

imports.watch()


def is_self_contained(code: object) -> bool:
    """A quick yes for code that leads to none of the user's modules, and keeps nothing."""
    if type(code) is types.FunctionType:
        return not is_users(code.__globals__.get("__name__")) and id(code) not in imported
    if type(code) is types.CodeType:
        return not ((mentions := mentions_of(code)).imports or "OpaqueRef" in mentions.names)
    if type(code) is types.ModuleType:
        return is_library(code.__name__)
    return isinstance(code, type) and code is not OpaqueRef and is_library(code.__module__)


class Reach:
    """`met` is the code that pickling a call came upon, and `kept` is its `OpaqueRef`s' code.

    `may_keep` says that the call can leave code on the workers, for later calls to run.
    """

    def __init__(self, met: Iterable[object], kept: Leads, may_keep: bool, advancing: bool) -> None:
        self._bindings: dict[Address, Binding] = {}
        self._advancing = advancing
        self._names: set[str] = set()
        self._open: list[Baseline] = []
        self._bound: dict[Holder, set[str]] = {}
        self._read: set[tuple[Holder, str]] = set()
        self._seen: dict[int, object] = {}
        self._surveyed: set[int] = set()
        self._code: dict[int, object] = {}
        self._pending = list(met)
        self._by_value = set(map(id, self._pending))
        # What goes by value is up to date, so its variables matter only to copies that stay.
        self._copying = False
        self._copied: list[Body | type] = []
        with imports.lock:
            self._follow_all()
            self.may_keep = may_keep or "OpaqueRef" in self._names or id(OpaqueRef) in self._seen
            fresh, self._copying = self._copied, True
            self._pending += kept.values()
            if self.may_keep or any(isinstance(c, type) and c in _kept_classes for c in fresh):
                for code in fresh:
                    self._copy(code)
            self._follow_all()

    def bindings(self) -> tuple[Prelude | Reading | Binding, ...]:
        read = self._bound
        for holder, name in self._read:
            read.setdefault(holder, set()).add(name)
        readings = [
            Reading(
                holder, frozenset((name, latest.get(holder, {}).get(name, 0)) for name in names)
            )
            for holder, names in sorted(read.items())
            if names
        ]
        modules = [holder.module for holder in read if not (holder.copied or holder.parcel)]
        return *imports.preludes(modules), *readings, *self._bindings.values()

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
                if id(value := self._pending.pop()) not in self._seen:
                    self._seen[id(value)] = value
                    self._follow(value)
            any_name = not self._names.isdisjoint(_ANY_ATTRIBUTE)
            for node in self._open:
                names = {*vars(node.value), *node.entries, *node.changes}
                self._bind(node, vars(node.value), names if any_name else names & self._names)

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if id(value) not in self._surveyed and (node := imported.get(id(value))):
            self._take(node.survey())
        if kind is types.FunctionType:
            self._follow_function(value)
        elif issubclass(kind, type):
            self._follow_class(value)
        elif issubclass(kind, types.ModuleType):
            if is_users(name := attributes_of(value).get("__name__", "")):
                self._code[id(value)] = value
                self._open.append(imports.baseline_of(name))
        elif kind is types.CodeType:
            self._note(value, {})
        elif kind is Body:
            self._follow_body(value, copied=True)
            self._bind_globals(value)
        elif kind is weakref.ref:
            self._pending.append(value())
        elif kind is str:  # the dotted path of a function
            self._names.update(value.replace(":", ".").split("."))
            self._follow_import(value.partition(":")[0])
        elif callable(value) or hasattr(kind, "__get__"):
            self._pending += filter(callable, entries_of(value).values())

    def _follow_function(self, function: types.FunctionType) -> None:
        if not is_library(function.__globals__.get("__name__")):
            body, named = Body(function.__code__, function.__globals__), is_named(function)
            is_copy = not named and (id(function) in self._by_value or id(function) not in imported)
            self._follow_body(body, copied=is_copy)
            # Even if it has no name: a decorator's wrapper may be all that has one.
            if named or id(function) not in self._by_value:
                self._bind_globals(body)

    def _follow_body(self, body: Body, copied: bool) -> None:
        self._code[id(body.code)] = body
        self._note(*body)
        if copied:
            self._copy(body)

    def _note(self, code: types.CodeType, variables: Mapping[str, object]) -> None:
        mentions = mentions_of(code)
        self._names |= mentions.names
        for name in mentions.imports:
            self._follow_import(absolute(name, variables))

    def _follow_import(self, name: str) -> None:
        while name:
            self._pending.append(sys.modules.get(name))
            name = name.rpartition(".")[0]

    def _follow_class(self, kind: type) -> None:
        if is_library(kind.__module__):
            return
        self._code[id(kind)] = kind
        self._pending += kind.__bases__
        if id(kind) not in imported:
            self._pending += [each for each in vars(kind).values() if type(each) is not str]
            if not is_named(kind):
                self._copy(kind)

    def _copy(self, code: Body | type) -> None:
        if not self._copying:
            self._copied.append(code)
            return
        names: Iterable[Any]
        if isinstance(code, Body):
            holder = Holder(code.globals.get("__name__", ""), copied=True)
            variables, names = code.globals, mentions_of(code.code).globals
            if attributes_of(sys.modules.get(holder.module)) is not variables:
                return  # that name is another module's
        else:
            holder = Holder(code.__module__, copied=True, token=token_of(code))
            names = variables = {} if issubclass(code, enum.Enum) else dict(vars(code))
        node = _copies.get(holder) or _copies.setdefault(holder, Baseline(None, holder))
        self._bind(node, variables, {*names, *node.changes} if holder.token else names)

    def _bind_globals(self, body: Body) -> None:
        module = body.globals.get("__name__", "")
        if is_users(module) and attributes_of(sys.modules[module]) is body.globals:
            names = mentions_of(body.code).globals
            every = not _ANY_GLOBAL.isdisjoint(names)
            self._bind(
                imports.baseline_of(module), body.globals, [*body.globals] if every else names
            )

    def _bind(self, node: Baseline, variables: Mapping[str, object], names: Iterable[Any]) -> None:
        bound = self._bound.setdefault(node.holder, set())
        for name in sorted(set(names) - bound, key=str):
            bound.add(name)
            kind = type(value := variables.get(name, ABSENT))
            is_code = issubclass(kind, CODE_TYPES)
            if is_code or (node.holder.copied and hasattr(kind, "__get__")):
                self._pending.append(value)
                if node.holder.copied:
                    continue  # a copy keeps its code
            is_old = node.entries.get(name, ABSENT) is value and name not in node.changes
            is_simple = is_code or kind in ATOMS or value is ABSENT
            if not ((is_old and is_simple) or str(name).startswith("__")):
                self._take(node.survey(name, value))

    def _take(self, survey: Survey) -> None:
        self._bindings |= survey.bindings
        self._pending += survey.code
        self._surveyed |= survey.covered
        self._read |= survey.variables
        for what in survey.refused:
            _warn_once(what)
        if self._advancing:
            survey.advance_generators()


@functools.cache
def _warn_once(what: str) -> None:
    message = "the controller's new value of %s cannot be sent, so each worker keeps its own"
    logging.getLogger("amonarch").warning(message, what)
