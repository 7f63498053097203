"""Whether the person at an interactive session is waiting for paused work.

Only then may a prompt open there: otherwise the keyboard belongs to their next cell.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import gc
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from amonarch.controller import future
from amonarch.controller.future import Future, Wait, report_blocked
from amonarch.debugger.sessions import DebugSession, Sessions, held_by
from amonarch.debugger.stacks import Activities, RankStream, ask_each, collect, waits_on
from amonarch.protocol.debugging import AskActivity

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_SURVEY_PERIOD = 0.5
_started_by: contextvars.ContextVar[Cell] = contextvars.ContextVar("amonarch.cell")


class Cell:
    """Made as a cell of IPython begins, by the thread and the task that run it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.task: asyncio.Task[object] | None = None
        with contextlib.suppress(RuntimeError):
            self.task = asyncio.current_task()
        self.running = True
        _started_by.set(self)
        self.context = contextvars.copy_context()

    def is_behind(self, wait: Wait) -> bool:
        if wait.woken is not None:
            return self.running and self.task in _waiting_for(wait.woken)
        # Whoever blocks the cells' thread holds up every cell, even if it is a background task.
        in_helper = self.running and wait.context.get(_started_by) is self
        return wait.thread == self.thread or in_helper


#: The latest, if this process has cells.
cell: Cell | None = None


def running_shell() -> InteractiveShell | None:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def is_interactive() -> bool:
    return cell is not None or hasattr(sys, "ps1")


def _waiting_for(first: asyncio.Future[None]) -> Iterator[object]:
    """The futures and tasks that its callbacks lead to, as those of `gather` and `wait` do."""
    unvisited: list[object] = [first]
    seen: dict[int, object] = {}
    while unvisited:
        if id(item := unvisited.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, asyncio.Future):
            yield item
            for held in gc.get_referents(item):
                if callable(held):
                    unvisited.append(held)
                elif type(held) is list:  # of further callbacks, each with its context
                    unvisited += [entry[0] for entry in held if type(entry) is tuple and entry]
        elif isinstance(item, types.FunctionType):
            unvisited += gc.get_referents(*item.__closure__ or ())
        elif isinstance(item, functools.partial):
            unvisited += item.args
        elif isinstance(item, asyncio.TaskGroup):
            unvisited += vars(item).values()
        elif callable(item):
            unvisited.append(getattr(item, "__self__", None))


class _Inquiry(threading.local):
    #: Who is asking what a future waits for, and the answers so far.
    asker: WaitTracker | None = None
    places: list[RankStream]


_inquiry = _Inquiry()


class WaitTracker:
    """For one controller's sessions. Only the console's thread asks it."""

    def __init__(self, table: Sessions) -> None:
        self._table = table
        self._surveyed_at = 0.0
        #: A wait that was once seen to be behind a session stays so, whatever later surveys catch.
        self._known: set[tuple[object, DebugSession]] = set()
        self._blocked: tuple[Cell | None, float, list[RankStream]] = (None, 0.0, [])

    def take(self, behind: Callable[[], list[RankStream]]) -> bool:
        """Hears what this thread is blocked on. True if it was only asked, and is not blocked."""
        if _inquiry.asker is self:
            _inquiry.places += behind()
        elif cell and cell.running and cell.thread == threading.get_ident():
            self._blocked = cell, time.monotonic(), behind()  # a full window has no future
        return _inquiry.asker is not None

    def is_on(self, sessions: list[DebugSession]) -> bool:
        """Whether the person waits for any of them."""
        waits: dict[object, Callable[[], list[RankStream]]] = {
            wait: functools.partial(self._places, wait.future)
            for wait in list(future.waits)
            if cell is None or cell.is_behind(wait)
        }
        blocked, at, places = self._blocked
        if blocked and blocked.running and time.monotonic() - at < 4 * future.BLOCKED_POLL:
            waits[blocked] = lambda: places
        self._known = {pair for pair in self._known if pair[0] in waits and pair[1].paused}
        if waits and self._table.controller.closed is not None:
            return bool(sessions)
        for wait, behind in waits.items():
            if not any(session in sessions for _, session in self._known):
                self._known |= {(wait, each) for each in self._holding_up(behind(), sessions)}
        return any(session in sessions for _, session in self._known)

    def _places(self, awaited: Future[object]) -> list[RankStream]:
        _inquiry.asker, _inquiry.places = self, []
        try:
            report_blocked(awaited)
        finally:
            _inquiry.asker = None
        return _inquiry.places

    def _holding_up(
        self, places: list[RankStream], sessions: list[DebugSession]
    ) -> list[DebugSession]:
        def by(survey: Activities) -> list[DebugSession]:
            return [s for s in sessions if waits_on(survey, places, {s._place, *held_by([s])})]

        if (direct := by({})) or not places:
            return direct
        if time.monotonic() - self._surveyed_at < _SURVEY_PERIOD:
            return []
        survey = collect(ask_each(self._table.controller, AskActivity), 2 * _SURVEY_PERIOD)
        self._surveyed_at = time.monotonic()
        return by(survey)
