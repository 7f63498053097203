"""Counts and logs: variables that a body adds to and never looks at, which replays leave alone.

Such a variable falls behind, so a body that reads it later must not take it as it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from amonarch.recording.state.variables import (
    Variable,
    alike,
    assign,
    contents_of,
    in_list,
    keys_of,
    size_of,
    value_of,
)

_OF_THE_WHOLE = (contents_of, keys_of, size_of, len)


class Tally:
    """Once a body has read it, no replay may leave it out again."""

    def __init__(self, variable: Variable, name: str) -> None:
        self.variable = variable
        self.name = name
        self.is_read = False
        #: What replays have not added, or `None` if nothing can make up for that.
        self.owed: int | None = 0
        self._left: object = None

    def ran(self, before: object, after: object) -> None:
        # A change from elsewhere may have been an addition or a new start.
        if self.owed and not alike(before, self._left):
            self.owed = None
        self._left = after

    def skipped(self, step: int | None) -> None:
        now = None if step is None else value_of(self.variable)
        self.ran(now, now)
        # A count that is set back to the 0 that it still has would show no change.
        is_known = type(now) is int and now != 0
        self.owed = self.owed + step if step and is_known and self.owed is not None else None

    def catch_up(self) -> bool:
        """Whether it now has the value that eager calls would have given it."""
        if self.owed:
            now = value_of(self.variable)
            self.ran(now, now)
        if self.owed:
            assign(self.variable, now + self.owed)
            self.owed = 0
        return self.owed == 0


class _Tallies:
    """Those of all recordings. `clock` counts the ones ever made."""

    def __init__(self) -> None:
        self.clock = 0
        self._all = weakref.WeakValueDictionary[tuple[int, object], Tally]()

    def of(self, variable: Variable, name: str) -> Tally:
        key = id(variable[1]), _part_of(variable)
        if (tally := self._all.get(key)) is None:
            tally = self._all[key] = Tally(variable, name)
            self.clock += 1
        return tally

    def unread_among(self, variables: Iterable[Variable]) -> list[Tally]:
        """Those whose value shows in any of the variables."""
        parts: dict[int, list[tuple[object, Tally]]] = {}
        for (holder, part), tally in list(self._all.items()):
            if not tally.is_read:
                parts.setdefault(holder, []).append((part, tally))
        found = [
            tally
            for variable in variables
            for part, tally in parts.get(id(variable[1]), ())
            if _shows(part, variable)
        ]
        return list(dict.fromkeys(found))


def _part_of(variable: Variable) -> object:
    return variable[2] if len(variable) > 2 else None


def _shows(part: object, variable: Variable) -> bool:
    """Whether a change of that part of its holder may change it."""
    getter, holder, other = *variable[:2], _part_of(variable)
    if getter is in_list and isinstance(part, int):  # an index may count from either end
        return other in (part, part - len(holder), part + len(holder))
    return getter in _OF_THE_WHOLE or (getter is not type and (part is None or other in {part}))


tallies = _Tallies()
