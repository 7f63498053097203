"""Logs: containers that a body appends to and never looks at, which replays leave alone.

Such a container falls behind, so a body that reads it later must not take it as it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from amonarch.recording.state.variables import Variable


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
