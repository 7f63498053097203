"""Containers that a body adds to and never looks at. Each replay adds to them too.

The exception is a log, which gets only a literal `None` or `1`. That is how a program counts the
runs of a body, so replays leave it alone, and a body that reads it later must not take it as it is.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from amonarch.recording.state.variables import Variable, alike, base_of, contents_of


class Addition(NamedTuple):
    """One call of `append`, `appendleft` or `add`. The `name` is the container's."""

    container: object
    name: str
    method: str
    value: object
    is_mark: bool


def add(container: object, method: str, value: object) -> None:
    getattr(base_of(container), method)(container, value)


def are_all_that_changed(additions: list[Addition], before: tuple[object, ...]) -> bool:
    """They are to one container. Code that is not followed may have changed it too."""
    container = additions[0].container
    if isinstance(container, collections.deque):
        expected: object = collections.deque(before, container.maxlen)
    else:
        expected = base_of(container)(before)
    for addition in additions:
        add(expected, addition.method, addition.value)
    if isinstance(container, set):
        return expected == set(contents_of(container))
    return alike(contents_of(expected), contents_of(container))


class Log:
    """Once a body has read it, no replay may leave it out again."""

    def __init__(self, container: object, name: str) -> None:
        self.container = container  # which keeps its id from being used again
        self.name = name
        self.is_read = False
        self.is_behind = False


class _Logs:
    """Those of all recordings. `clock` counts the ones ever made."""

    def __init__(self) -> None:
        self.clock = 0
        self._all = weakref.WeakValueDictionary[int, Log]()

    def of(self, container: object, name: str) -> Log:
        if (log := self._all.get(id(container))) is None:
            log = self._all[id(container)] = Log(container, name)
            self.clock += 1
        return log

    def unread_among(self, variables: Iterable[Variable]) -> list[Log]:
        """Those whose contents show in any of the variables."""
        found = (self._all.get(id(holder)) for get, holder, *_ in variables if get is not type)
        return [log for log in dict.fromkeys(found) if log is not None and not log.is_read]


logs = _Logs()
