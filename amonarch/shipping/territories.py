"""Follows the names in code to the variables that it could read, and on to the code in those.

One function can lead to thousands. So the part of a walk that lies in the user's modules is kept
as a territory, together with all that the walk looked at. A later call only checks that.
"""

from __future__ import annotations

import itertools
import operator
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

from amonarch.protocol.shipments import Holder, Reading
from amonarch.shipping import imports
from amonarch.shipping.baselines import Baseline, Survey, imported
from amonarch.shipping.objects import attributes_of
from amonarch.shipping.plain_values import ABSENT, ATOMS, CODE_TYPES, entries_of
from amonarch.shipping.user_code import (
    ANY_ATTRIBUTE,
    ANY_GLOBAL,
    is_library,
    is_users,
    mentions_of,
    modules_imported,
)

Variables = dict[str, Any]


class CodeFollower:
    """What a `Territory` and a call's own part of the walk have in common.

    `code` is the user's code that it met, by id, and `names` are all that this code mentions.
    `read` has the variables that it could read.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.code: dict[int, object] = {}
        self.seen: dict[int, object] = {}
        self.surveys: list[Survey] = []
        self.read: dict[Holder, set[str]] = {}
        self._bound: dict[Holder, set[str]] = {}
        self._surveyed: set[int] = set()
        self._pending: list[object] = []

    def _follow_pending(self) -> None:
        while self._pending:
            if id(value := self._pending.pop()) not in self.seen:
                self.seen[id(value)] = value
                self._meet(value)

    def _meet(self, value: object) -> None:
        raise NotImplementedError

    def _look_up(self, table: dict[Any, Any], name: object) -> object:
        return table.get(name, ABSENT)

    def _survey_of(self, value: object) -> Survey | None:
        node = None if id(value) in self._surveyed else imported.get(id(value))
        return node.survey() if node else None

    def _take(self, survey: Survey | None) -> None:
        if survey is not None:
            self.surveys.append(survey)
            self._pending += survey.code
            self._surveyed |= survey.covered
            for holder, name in survey.variables:
                self.read.setdefault(holder, set()).add(name)

    def _follow(self, value: Any) -> None:
        kind = type(value)
        if is_librarys(value):
            return
        if kind is types.FunctionType:
            self.code[id(value)] = value
            self._note(value.__code__, value.__globals__)
            self._bind_globals(value.__code__, value.__globals__)
        elif issubclass(kind, type):
            self.code[id(value)] = value
            self._pending += value.__bases__
        elif callable(value) or hasattr(kind, "__get__"):
            self._pending += filter(callable, entries_of(value).values())

    def _note(self, code: types.CodeType, variables: Mapping[str, object]) -> None:
        mentions = mentions_of(code)
        self.names |= mentions.names
        self._follow_imports(mentions.imports, variables)

    def _follow_imports(self, names: Iterable[str], importer: Mapping[str, object]) -> None:
        self._pending += [self._look_up(sys.modules, n) for n in modules_imported(names, importer)]

    def _bind_globals(self, code: types.CodeType, variables: Variables) -> None:
        name = variables.get("__name__", "")
        if attributes_of(self._look_up(sys.modules, name)) is variables and is_users(name):
            names = mentions_of(code).globals
            if ANY_GLOBAL.isdisjoint(names):
                self._bind(imports.baseline_of(name), variables, names)
            else:
                self._bind_all(imports.baseline_of(name), variables)

    def _bind_all(self, node: Baseline, variables: Variables) -> None:
        self._bind(node, variables, variables)

    def _bind(self, node: Baseline, variables: Variables, names: Iterable[Any]) -> None:
        bound = self._bound.setdefault(node.holder, set())
        read = self.read.setdefault(node.holder, set())
        for name in sorted(set(names) - bound, key=str):
            bound.add(name)
            read.add(str(name))
            self._bind_one(node, variables, name)

    def _bind_one(self, node: Baseline, variables: Variables, name: str) -> None:
        value = variables.get(name, ABSENT)
        self._follow_variable(value, survey_of_variable(node, name, value))

    def _follow_variable(self, value: object, survey: Survey | None) -> None:
        if issubclass(type(value), CODE_TYPES):
            self._pending.append(value)
        self._take(survey)


def survey_of_variable(node: Baseline, name: str, value: object) -> Survey | None:
    """`None` if nothing in it could have to be sent."""
    is_old = node.entries.get(name, ABSENT) is value and name not in node.changes
    is_simple = issubclass(type(value), CODE_TYPES) or type(value) in ATOMS or value is ABSENT
    return (
        None if (is_old and is_simple) or str(name).startswith("__") else node.survey(name, value)
    )


def is_librarys(value: Any) -> bool:
    """Whether it is a function or a class of a library."""
    if type(value) is types.FunctionType:
        return is_library(value.__globals__.get("__name__"))
    return issubclass(type(value), type) and is_library(value.__module__)


class Territory(CodeFollower):
    """All that some `roots` lead to, as far as imports made it and it does not keep changing.

    The rest is left to each call: the `loose_code`, and the `loose_variables` with their tables.
    `given` are the names that the call's own code mentions. What is `by_value` is not entered.
    """

    def __init__(self, by_value: Iterable[int]) -> None:
        super().__init__()
        self.seen = dict.fromkeys(by_value)
        self.roots: set[int] = set()
        self.given: set[str] = set()
        self.loose_code: list[object] = []
        self.loose_variables: list[tuple[Baseline, Variables, str]] = []
        self.total = Survey([])
        #: As they are while nothing in them has changed.
        self.readings: dict[Holder, Reading] = {}
        self._noted, self._is_stale = imports.noted, False
        self._modules: list[Baseline] = []
        self._entries: dict[tuple[int, object], tuple[dict[Any, Any], object, object]] = {}
        self._listed: list[dict[Any, Any]] = []
        self._keys: list[object] = []
        self._columns: list[tuple[Any, ...]] | None = None

    def extend(self, roots: Mapping[int, object], names: Set[str]) -> bool:
        """Whether any of them were new."""
        if roots.keys() <= self.roots and names <= self.given:
            return False
        self._pending += roots.values()
        self.roots.update(roots)
        self.given |= names
        self.names |= names
        known, self._columns = len(self.surveys), None
        while True:
            self._follow_pending()
            any_name = not self.names.isdisjoint(ANY_ATTRIBUTE)
            for node in self._modules:
                found = {*vars(node.value), *node.entries, *node.changes}
                self._bind(node, vars(node.value), found if any_name else found & self.names)
            if not self._pending:
                break
        self.total.absorb(self.surveys[known:])
        self.readings = {holder: Reading.of(holder, read, {}) for holder, read in self.read.items()}
        return True

    def holds(self) -> bool:
        """Whether a new walk would find the same. Once it would not, the answer stays no."""
        self._is_stale = self._is_stale or self._noted != imports.noted or not self._is_unchanged()
        return not self._is_stale

    def _is_unchanged(self) -> bool:
        """All the long loops are in C."""
        is_new = self._columns is None
        if self._columns is None:
            self._columns = [*zip(*self._entries.values(), strict=True)] or [(), (), ()]
            self.total.seal()
        tables, names, values = self._columns
        return (
            all(map(operator.is_, map(dict.get, tables, names, itertools.repeat(ABSENT)), values))
            and self._keys == [*itertools.chain.from_iterable(self._listed)]
            # The seal of the whole knows nothing of the time before it was made.
            and (all(map(Survey.holds, self.surveys)) if is_new else self.total.holds())
        )

    def _look_up(self, table: dict[Any, Any], name: object) -> object:
        value = table.get(name, ABSENT)
        self._entries.setdefault((id(table), name), (table, name, value))
        return value

    def _list(self, table: dict[Any, Any]) -> None:
        self._listed.append(table)
        self._keys += table

    def _meet(self, value: object) -> None:
        if issubclass(type(value), types.ModuleType):
            if is_users(name := attributes_of(value).get("__name__", "")):
                self.code[id(value)] = value
                self._look_up(sys.modules, name)
                self._modules.append(node := imports.baseline_of(name))
                self._list(vars(node.value))
                self._list(node.changes)
        elif id(value) in imported:
            survey = self._survey_of(value)
            if survey and survey.is_restless:
                self.loose_code.append(value)
            else:
                self._take(survey)
                self._follow(value)
        elif not (value is ABSENT or is_librarys(value)):
            self.loose_code.append(value)

    def _bind_all(self, node: Baseline, variables: Variables) -> None:
        self._list(variables)
        super()._bind_all(node, variables)

    def _bind_one(self, node: Baseline, variables: Variables, name: str) -> None:
        value = variables.get(name, ABSENT)
        survey = survey_of_variable(node, name, value)
        if survey and survey.is_restless:
            self.loose_variables.append((node, variables, name))
        else:
            self._entries[id(variables), name] = variables, name, value
            self._look_up(node.changes, name)
            self._follow_variable(value, survey)
