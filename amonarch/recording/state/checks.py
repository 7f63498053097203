"""Checks many guards at once. A transformer's training step has some 500 for each layer."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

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
    """A replay writes into the objects whose ids are in `targets`, so no equal one will do."""

    variable: Variable
    value: Any
    name: str
    targets: Container[int] = ()
    may_be_deleted: bool = False

    def now(self) -> object:
        try:
            return value_of(self.variable)
        except Exception as error:  # the body will meet it too, where the user can see it
            return error

    def holds(self) -> bool:
        value = self.now()
        if value is self.value or (value is ABSENT and self.may_be_deleted):
            return True
        try:
            return alike(self.value, value, self.targets)
        except RecursionError:
            return False


def checks_for(guards: Sequence[Guard]) -> list[Check]:
    """For guards that hold now. The checks are all true whenever the guards all hold."""
    # Each kind of check costs as much as a few dozen guards.
    if len(guards) <= 64 and all(g.variable[0] is not contents_of for g in guards):
        calls = [
            g._replace(variable=(operator.call, functools.partial(g.variable[0], *g.variable[1:])))
            for g in guards
        ]
        return [_by_values(calls)] if calls else []
    watched: dict[int, list[Guard]] = {}
    containers: list[Guard] = []
    by_hash: dict[int, list[Guard]] = {}
    others: list[Guard] = []
    for guard in _simplified(guards):
        getter, holder = guard.variable[:2]
        if (address := _address_of(guard)) is not None:
            watched.setdefault(address, []).append(guard)
        elif getter is contents_of and type(holder) in PLAIN_CONTAINERS:
            containers.append(guard)
        elif getter is dict.get and isinstance(guard.variable[2], torch.Tensor):
            by_hash.setdefault(id(holder), []).append(guard)
        else:
            others.append(guard)
    checks = [_by_words(watched)] if watched else []
    checks += [_by_items(containers)] if containers else []
    return [*checks, *map(_by_table, by_hash.values()), *_by_getters(others)]


def _simplified(guards: Sequence[Guard]) -> Iterator[Guard]:
    """A class's variables as items of its dict, and no guard that follows from another."""
    entries = {
        (id(guard.variable[1]), guard.variable[2])
        for guard in guards
        if guard.variable[0] is dict.get and not guard.may_be_deleted
    }
    for guard in guards:
        getter, holder, *rest = guard.variable
        if getter is in_class:
            table = gc.get_referents(vars(holder))[0]
            yield guard._replace(variable=(dict.get, table, rest[0], ABSENT))
        elif getter is not dict.__contains__ or (id(holder), rest[0]) not in entries:
            yield guard


def _address_of(guard: Guard) -> int | None:
    """That of a word in the holder which changes whenever the variable does."""
    getter, holder, *rest = guard.variable
    if getter is getattr and rest[0] == "__dict__":
        return table_address(holder, guard.value)
    if getter is type:
        return type_address(holder)
    if getter is len and isinstance(holder, dict | list):
        return size_address(holder)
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


def _is_fixed(then: object, now: object) -> bool:
    """Whether they are alike for good, which two equal lists are not."""
    if then is now:
        return True
    if type(then) is tuple and type(now) is tuple:
        return len(then) == len(now) and all(map(_is_fixed, then, now))
    return type(then) in ATOMS and alike(then, now)


def _by_items(guards: list[Guard]) -> Check:
    """Compares the items of all the containers as one sequence."""
    flat = itertools.chain.from_iterable
    views: list[Collection[object]] = []
    for guard in guards:
        container = guard.variable[1]
        views += (container, container.values()) if isinstance(container, dict) else [container]
    sizes, items = list(map(len, views)), list(flat(guard.value for guard in guards))

    def check() -> bool:
        same = list(map(len, views)) == sizes and all(map(operator.is_, flat(views), items))
        return same or all(map(Guard.holds, guards))

    return check


def _by_table(guards: list[Guard]) -> Check:
    """Tensors hash in Python, so to compare all of a dict is faster than to look them up."""
    table = guards[0].variable[1]
    whole = contents_of(table) if all(_is_fixed(g.value, g.now()) for g in guards) else None

    def check() -> bool:
        now = contents_of(table)
        same = whole is not None and len(now) == len(whole) and all(map(operator.is_, now, whole))
        return same or all(map(Guard.holds, guards))

    return check


def _by_getters(guards: list[Guard]) -> list[Check]:
    groups: dict[tuple[object, int], list[Guard]] = {}
    # Most of the time goes on waiting for memory, so the guards of one holder come together.
    for guard in sorted(guards, key=lambda guard: id(guard.variable[1])):
        groups.setdefault((guard.variable[0], len(guard.variable)), []).append(guard)
    return [_by_values(group) for group in groups.values()]


def _by_values(guards: list[Guard]) -> Check:
    """C code finds the variables whose value is another object, and only those are compared."""
    (getter, *_), *columns = zip(*(guard.variable for guard in guards), strict=True)
    values = [guard.value for guard in guards]

    def check() -> bool:
        others = map(operator.is_not, map(getter, *columns), values)
        return all(map(Guard.holds, itertools.compress(guards, others)))

    return check
