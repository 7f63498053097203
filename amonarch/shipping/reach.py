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
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from amonarch.protocol.shipments import Binding, Holder, Prelude, Reading
from amonarch.shipping import baselines, imports
from amonarch.shipping.baselines import Baseline, Survey, imported, latest
from amonarch.shipping.objects import attributes_of, token_of
from amonarch.shipping.opaque import OpaqueRef
from amonarch.shipping.plain_values import ABSENT, CODE_TYPES
from amonarch.shipping.territories import (
    CodeFollower,
    Territory,
    Variables,
    is_librarys,
    survey_of_variable,
)
from amonarch.shipping.user_code import is_library, is_named, is_users, mentions_of, nested_code

T = TypeVar("T")

_MOST_REMEMBERED = 64


class Body(NamedTuple):
    """A function without its closure, which may hold tensors."""

    code: types.CodeType
    globals: Variables


#: Code that an object on the workers may run, by its id. The script's classes are weak references.
Leads = Mapping[int, object]

# What goes by value has an empty baseline, so all of its variables count as changed.
_copies: dict[Holder, Baseline] = {}
_kept_classes: weakref.WeakSet[type] = weakref.WeakSet()
_territories: dict[Hashable, Territory] = {}
_lasting: dict[Hashable, Reach] = {}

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


def reach_of(met: Sequence[object], kept: Leads, may_keep: bool, advancing: bool) -> Reach:
    """`met` is the code that pickling a call came upon, and `kept` is its `OpaqueRef`s' code.

    `may_keep` says that the call can leave code on the workers, for later calls to run.
    """
    with imports.lock:
        if kept or may_keep:
            return Reach(met, kept, may_keep, advancing)
        key = advancing, *map(id, met)
        if (reach := _lasting.pop(key, None)) is None or not reach.holds():
            reach = Reach(met, kept, may_keep, advancing)
        return _remember(_lasting, key, reach) if reach.may_last else reach


def _remember(recent: dict[Hashable, T], key: Hashable, value: T) -> T:
    recent[key] = value
    if len(recent) > _MOST_REMEMBERED:
        del recent[next(iter(recent))]
    return value


class Reach(CodeFollower):
    """The `bindings` of one call. It follows by itself only what no `Territory` can keep.

    One that `may_last` met only code that lives on anyway, so it can serve later calls too.
    """

    def __init__(self, met: Sequence[object], kept: Leads, may_keep: bool, advancing: bool) -> None:
        while not self._walk(met, kept, may_keep):
            pass
        for survey in (*self.surveys, self._territory.total):
            for what in survey.refused:
                _warn_once(what)
            if advancing:
                survey.advance_generators()
        self.bindings = self._bindings()
        self.may_last = not (
            self.may_keep
            or self._territory.loose_variables
            or self._territory.loose_code
            or any(survey.is_restless for survey in self.surveys)
            or not all(map(_lives_on, self._followed.values()))
        )
        self._time = imports.noted, baselines.last_change

    def holds(self) -> bool:
        """Whether a new walk would find the same."""
        return (
            self._time == (imports.noted, baselines.last_change)
            and (self._territory is _NO_TERRITORY or self._territory.holds())
            and all(map(Survey.holds, self.surveys))
        )

    def _walk(self, met: Sequence[object], kept: Leads, may_keep: bool) -> bool:
        """False if it has used a territory that now reaches too far, and has forgotten that."""
        super().__init__()
        self._pending += met
        self._by_value = {id(f) for f in met if type(f) is types.FunctionType and not is_named(f)}
        self._roots: dict[int, object] = {}
        self._followed: dict[int, object] = {}
        self._territory = _NO_TERRITORY
        # What goes by value is up to date, so its variables matter only to copies that stay.
        self._copying = False
        self._copied: list[Body | type] = []
        if not self._follow_all():
            return False
        self.may_keep = may_keep or any(
            "OpaqueRef" in part.names or id(OpaqueRef) in part.seen
            for part in (self, self._territory)
        )
        fresh, self._copying = self._copied, True
        self._pending += kept.values()
        if self.may_keep or any(isinstance(c, type) and c in _kept_classes for c in fresh):
            for code in fresh:
                self._copy(code)
        return not self._pending or self._follow_all()

    def _follow_all(self) -> bool:
        self._follow_pending()
        if not self._roots or self._is_in(self._territory):
            return True
        by_value = frozenset(filter(imported.__contains__, self._by_value))
        key = frozenset(self._roots), frozenset(self.names), by_value
        territory = _territories.pop(key, None)
        if territory is None or not territory.holds():
            territory = Territory(by_value)
        territory.extend(self._roots, self.names)
        self._follow_loose(territory)
        while territory.extend(self._roots, self.names):
            self._follow_loose(territory)
        if not self._is_in(territory):
            return False
        self._territory = _remember(_territories, key, territory)
        return True

    def _is_in(self, territory: Territory) -> bool:
        return self._roots.keys() == territory.roots and self.names == territory.given

    def _follow_loose(self, territory: Territory) -> None:
        for node, variables, name in territory.loose_variables:
            self._bind(node, variables, [name])
        for value in territory.loose_code:
            self._follow_here(value)
        self._follow_pending()

    def _bindings(self) -> tuple[Prelude | Reading | Binding, ...]:
        bindings = dict(self._territory.total.bindings)
        for survey in self.surveys:
            bindings |= survey.bindings
        readings = dict(self._territory.readings)
        for holder in sorted(self.read.keys() | (latest.keys() & readings.keys())):
            names = {*self.read.get(holder, ()), *self._territory.read.get(holder, ())}
            readings[holder] = Reading.of(holder, names, latest.get(holder, {}))
        modules = [holder.module for holder in readings if not (holder.copied or holder.parcel)]
        read = [reading for reading in readings.values() if reading.names]
        return *imports.preludes(modules), *read, *bindings.values()

    def leads(self, called: object) -> Leads:
        """The code that an object from this call may run. The `called` function has ended."""
        leads = self._territory.code | self.code
        if isinstance(called, types.FunctionType) and (
            leads.pop(id(called), None) or leads.pop(id(called.__code__), None)
        ):
            leads |= {id(c): Body(c, called.__globals__) for c in nested_code(called.__code__)}
        for key, lead in self.code.items():
            if isinstance(lead, type):
                _kept_classes.add(lead)
                leads[key] = weakref.ref(lead)
        return leads

    def _meet(self, value: Any) -> None:
        if id(value) in imported and id(value) not in self._by_value:
            self._roots[id(value)] = value
        elif not (value is ABSENT or issubclass(type(value), types.ModuleType)):
            self._follow_here(value)
        elif is_users(attributes_of(value).get("__name__")):
            self._roots[id(value)] = value

    def _follow_here(self, value: Any) -> None:
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        self._take(self._survey_of(value))
        kind, is_own = type(value), id(value) not in imported
        if is_librarys(value):
            return
        if kind is types.FunctionType and id(value) in self._by_value:
            self._follow_body(Body(value.__code__, value.__globals__))
        elif kind is types.FunctionType and is_own and not is_named(value):
            # Even if it has no name: a decorator's wrapper may be all that has one.
            self._follow_here(Body(value.__code__, value.__globals__))
        elif kind is Body:
            self._follow_body(value)
            self._bind_globals(*value)
        elif kind is types.CodeType:
            self._note(value, {})
        elif kind is weakref.ref:
            self._pending.append(value())
        elif kind is str:  # the dotted path of a function
            self.names.update(value.replace(":", ".").split("."))
            self._follow_imports([value.partition(":")[0]], {})
        else:
            self._follow(value)
            if issubclass(kind, type) and is_own:
                self._pending += [each for each in vars(value).values() if type(each) is not str]
                if not is_named(value):
                    self._copy(value)

    def _follow_body(self, body: Body) -> None:
        self.code[id(body.code)] = body
        self._note(*body)
        self._copy(body)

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

    def _bind_one(self, node: Baseline, variables: Variables, name: str) -> None:
        kind = type(value := variables.get(name, ABSENT))
        if node.holder.copied and (issubclass(kind, CODE_TYPES) or hasattr(kind, "__get__")):
            self._pending.append(value)  # a copy keeps its code
        else:
            self._follow_variable(value, survey_of_variable(node, name, value))


_NO_TERRITORY = Territory(())


def _lives_on(code: Any) -> bool:
    """Whether to hold it keeps no tensor alive that would otherwise be freed."""
    is_fixed = id(code) in imported or type(code) is types.CodeType
    return is_fixed or (is_librarys(code) and is_named(code))


@functools.cache
def _warn_once(what: str) -> None:
    message = "the controller's new value of %s cannot be sent, so each worker keeps its own"
    logging.getLogger("amonarch").warning(message, what)
