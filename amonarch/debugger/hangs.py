"""Explains a stall once, and refuses a wait that could never end."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from amonarch.controller.future import Future, loop_scheduler
from amonarch.debugger.sessions import DebugSession, Sessions, held_by
from amonarch.debugger.stacks import (
    Activities,
    RankStream,
    ask_each,
    collect,
    describe_busy,
    waits_on,
)
from amonarch.errors import MeshClosed, WouldDeadlock
from amonarch.protocol.debugging import Activity, AskActivity, Stalled

_log = logging.getLogger("amonarch")
_ANSWER_PATIENCE = 5.0
_REMEMBERED = 1000
# Another thread gets this long to show that it is answering pauses.
_GRACE = 0.5


class Stalls:
    def __init__(self, table: Sessions) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._reports: dict[tuple[int, str], Stalled] = {}
        self._looking = False
        self._warned: dict[int, None] = {}
        self._behind_pause: set[tuple[int, int]] = set()

    def report(self, rank: int, stalled: Stalled) -> None:
        with self._lock:
            if stalled.ident not in self._warned:
                self._reports[rank, stalled.stream] = stalled
                if not self._looking:
                    self._looking = True
                    threading.Thread(target=self._look, name="amonarch-stall", daemon=True).start()

    def _look(self) -> None:
        with contextlib.suppress(MeshClosed):
            while True:
                with self._lock:
                    reports, self._reports = self._reports, {}
                    self._looking = bool(reports)
                if not reports:
                    return
                survey = collect(ask_each(self._table.controller, AskActivity), _ANSWER_PATIENCE)
                self._explain(survey, reports)

    def _explain(self, survey: Activities, reports: dict[tuple[int, str], Stalled]) -> None:
        after = next(iter(reports.values())).after
        # Time spent behind a pause does not count, even once the pause is over.
        paused = self._table.held(within=after)
        everything = [(rank, activity) for rank, some in survey.items() for activity in some]
        # Remembered, since a command that is just moving on again shows no wait for a moment.
        self._behind_pause = {
            (rank, activity.ident)
            for rank, activity in everything
            if (paused and (rank, activity.ident) in self._behind_pause)
            or waits_on(survey, [(rank, activity.stream)], paused)
        }
        busy = [(rank, a) for rank, a in everything if (rank, a.ident) not in self._behind_pause]
        stalled: list[RankStream] = [
            (rank, activity.stream)
            for rank, activity in busy
            if (report := reports.get((rank, activity.stream)))
            and report.ident == activity.ident
            and activity.ident not in self._warned
        ]
        if not stalled:
            return
        idents = {activity.ident for rank, activity in busy if (rank, activity.stream) in stalled}

        def involved(rank: int, activity: Activity) -> bool:
            place = [(rank, activity.stream)]
            related = waits_on(survey, place, stalled) or waits_on(survey, stalled, place)
            return related or activity.ident in idents or activity.seconds > after / 2

        shown = [pair for pair in busy if involved(*pair)]
        with self._lock:
            self._warned.update(dict.fromkeys(activity.ident for _, activity in shown))
            while len(self._warned) > _REMEMBERED:
                del self._warned[next(iter(self._warned))]
        _log.warning(
            "amonarch: work has been stalled for over %g s (stall_after), and is still running.\n"
            "%s\nmesh.interrupt() ends a remote function, and mesh.debugger.pause() enters it.",
            after,
            describe_busy(self._table.controller, survey, shown),
        )


class Deadlocks:
    """`attended` says whether a console is, or may come to be, answering a session."""

    def __init__(self, table: Sessions, attended: Callable[[DebugSession], bool]) -> None:
        self._table = table
        self._attended = attended
        self._asked: dict[int, Future[list[Activity]]] = {}
        self._asked_at = 0.0

    def check(self, behind: Callable[[], list[RankStream]]) -> None:
        """Polled by a blocked thread that holds the controller's lock, so it cannot wait."""
        stuck = self._only_this_thread_can_resume()
        if not stuck or not (places := behind()):
            return
        survey = self._recent_survey()
        for session in stuck:
            if waits_on(survey, places, held_by([session])):
                raise WouldDeadlock(
                    f"this call would block forever: it waits for {session._describe()}, which is "
                    "paused until this very thread resumes it. Resume it first, await the value "
                    "instead of blocking, or set mesh.debugger.mode = 'auto'"
                )

    def _only_this_thread_can_resume(self) -> list[DebugSession]:
        table, this = self._table, threading.current_thread()
        with table.changed:
            paused, drivers = table.paused(), list(table.drivers)
        if not paused or any(thread is not this and _may_act(thread) for thread in drivers):
            return []
        if not (this in drivers or loop_scheduler() or _is_alone(this)):
            return []
        since = time.monotonic() - _GRACE
        return [s for s in paused if not (s._inputs or self._attended(s) or s._prompted_at > since)]

    def _recent_survey(self) -> Activities:
        """The answers to the last poll's question, which show waits that pass through peers."""
        asked, age = self._asked, time.monotonic() - self._asked_at
        complete = all(future.done() for future in asked.values())
        if complete or age > _ANSWER_PATIENCE:
            self._asked = ask_each(self._table.controller, AskActivity)
            self._asked_at = time.monotonic()
        return collect(asked, 0) if age < 2 * _GRACE else {}


def _may_act(thread: threading.Thread) -> bool:
    """False if it has ended, or is a pool's thread with no job."""
    frame = sys._current_frames().get(thread.ident or 0)
    in_pool = frame is not None and frame.f_globals.get("__name__") == ThreadPoolExecutor.__module__
    return thread.is_alive() and not in_pool


def _is_alone(this: threading.Thread) -> bool:
    return all(other is this or "amonarch-" in other.name for other in threading.enumerate())
