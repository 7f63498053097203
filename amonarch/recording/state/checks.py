"""Checks many guards at once. A transformer's training step has some 500 for each layer."""

from __future__ import annotations

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from amonarch.recording.state.interpreter import (
    Words,
    size_address,
    table_address,
    type_address,
    version_address,
)
from amonarch.recording.state.variables import (
    ABSENT,
    ATOMS,
    PLAIN_CONTAINERS,
    Variable,
    alike,
    contents_of,
    in_class,
    keys_of,
    size_of,
    value_of,
)

Check = Callable[[], bool]


class Guard(NamedTuple):
    """One that is `exact` takes no equal container for its own, as a replay writes into that."""

    variable: Variable
    value: Any
    name: str
    exact: bool = False
    may_be_deleted: bool = False

    def now(self) -> Any:
        try:
            return value_of(self.variable)
        except Exception as error:  # the body will meet it too, where the user can see it
            return error

    def holds(self) -> bool:
        value = self.now()
        if value is self.value or (value is ABSENT and self.may_be_deleted):
            return True
        try:
            return not self.exact and alike(self.value, value)
        except RecursionError:
            return False


def checks_for(guards: Sequence[Guard]) -> list[Check]:
    """For guards that hold now. The checks are all true whenever the guards all hold."""
    watched: dict[int, list[Guard]] = {}
    containers: list[Guard] = []
    others: list[Guard] = []
    # Reading the words costs as much as a few dozen guards.
    worth_watching = len(guards) > 64
    for guard in guards:
        getter, holder = guard.variable[:2]
        if worth_watching and (address := _address_of(guard)) is not None:
            watched.setdefault(address, []).append(guard)
        elif getter is contents_of and type(holder) in PLAIN_CONTAINERS:
            containers.append(guard)
        else:
            others.append(guard)
    checks = [_by_words(watched)] if watched else []
    checks += [_by_items(containers)] if containers else []
    return [*checks, _by_values(others)]


def _address_of(guard: Guard) -> int | None:
    """That of a word in the holder which changes whenever the variable does."""
    getter, holder, *rest = guard.variable
    if getter is getattr and rest[0] == "__dict__":
        return table_address(holder, guard.value)
    if getter is type:
        return type_address(holder)
    if getter is len and isinstance(holder, dict | list):
        return size_address(holder)
    if getter is in_class:
        return version_address(gc.get_referents(vars(holder))[0])
    if getter in (contents_of, keys_of):
        # An OrderedDict's order is no part of its version.
        can_turn = isinstance(holder, collections.OrderedDict) and size_of(holder) > 1
        return version_address(holder) if isinstance(holder, dict) and not can_turn else None
    is_of_a_dict = getter in (dict.get, dict.__contains__) and isinstance(holder, dict)
    return version_address(holder) if is_of_a_dict else None


def _by_words(watched: dict[int, list[Guard]]) -> Check:
    """Looks only at the guards whose word has changed since they last held."""
    words, groups = Words(list(watched)), list(watched.values())
    seen = ~words.read()

    def check() -> bool:
        now = words.read()
        for at in (now != seen).nonzero()[0].tolist():
            if all(_is_fixed(guard.value, guard.now()) for guard in groups[at]):
                seen[at] = now[at]
            elif not all(map(Guard.holds, groups[at])):
                return False
        return True

    check()
    return check


def _is_fixed(then: Any, now: Any) -> bool:
    """Whether they are alike for good, which two equal lists are not."""
    if then is now:
        return True
    if type(then) is tuple and type(now) is tuple:
        return len(then) == len(now) and all(map(_is_fixed, then, now))
    return type(then) in ATOMS and alike(then, now)


def _by_items(guards: list[Guard]) -> Check:
    """Compares the items of all the containers as one sequence."""
    flat = itertools.chain.from_iterable
    views: list[Any] = []
    for guard in guards:
        container = guard.variable[1]
        views += (container, container.values()) if isinstance(container, dict) else [container]
    sizes, items = list(map(len, views)), list(flat(guard.value for guard in guards))

    def check() -> bool:
        same = list(map(len, views)) == sizes and all(map(operator.is_, flat(views), items))
        return same or all(map(Guard.holds, guards))

    return check


def _by_values(guards: list[Guard]) -> Check:
    """C code finds the variables whose value is another object, and only those are compared."""
    variables, values = [guard.variable for guard in guards], [guard.value for guard in guards]

    def check() -> bool:
        others = map(operator.is_not, itertools.starmap(operator.call, variables), values)
        return all(map(Guard.holds, itertools.compress(guards, others)))

    return check
