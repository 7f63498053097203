"""One controller's debugger: takes the workers' events, and finds somebody to answer a pause."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future
from amonarch.controller.observer import Observer
from amonarch.debugger import api
from amonarch.debugger.console import POLL, Console
from amonarch.debugger.hangs import Deadlocks, Stalls
from amonarch.debugger.screens import Notebook, Terminal
from amonarch.debugger.server import Server
from amonarch.debugger.sessions import DebugSession, MakeError, Sessions
from amonarch.debugger.stacks import Place, name_ranks
from amonarch.protocol.debugging import Event, Stalled
from amonarch.protocol.replies import Failure

_log = logging.getLogger("amonarch")
# A screen that is busy for this long gets a note on how to reach the paused ranks.
_SCREEN_PATIENCE = 1.0


class Desk(Observer):
    def __init__(self, controller: Backend) -> None:
        self.sessions = Sessions(controller, self._attend)
        self._controller = controller
        self._server = Server(self.sessions)
        self._stalls = Stalls(self.sessions)
        self._deadlocks = Deadlocks(self.sessions, self._is_attended)
        self._attending = False
        self._can_prompt = True
        controller.observer = self

    def open(self) -> None:
        """Lets the command line find this controller."""
        if self._controller.closed is None:
            self._server.start()

    def received(self, rank: int, event: Event) -> None:
        if isinstance(event, Stalled):
            self._stalls.report(rank, event)
        else:
            self.sessions.received(rank, event)

    def blocked(self, behind: Callable[[], list[Place]]) -> None:
        self._deadlocks.check(behind)

    def post_mortem(self, failure: Failure) -> Future[DebugSession]:
        return api.post_mortem(self.sessions, failure)

    def lost(self, rank: int, error: MakeError) -> None:
        self.sessions.lost(rank, error)

    def closing(self) -> None:
        """What is paused runs on. Queued work may still pause, if a person is there to answer."""
        table = self.sessions
        with table.changed:
            present = self._server.attached or (table.mode == "auto" and self._screen())
            table.running_on = bool(table.held(within=0)) or not present
            table.detach()

    def stopped(self, why: str) -> None:
        self.sessions.stopped(why)
        self._server.stop()

    def _is_attended(self, session: DebugSession) -> bool:
        return self._server.attached or self._needs_console(session)

    def _needs_console(self, session: DebugSession) -> bool:
        return not session._claimed and (self.sessions.mode == "auto" or session._invited)

    def _unanswered(self) -> list[DebugSession]:
        return list(filter(self._needs_console, self.sessions.paused()))

    def _visible(self) -> list[DebugSession]:
        return [] if self._server.attached else self._unanswered()

    def _screen(self) -> Terminal | Notebook | None:
        return (Notebook.find(self._is_awaited) or Terminal.find()) if self._can_prompt else None

    def _is_awaited(self) -> bool:
        return any(s._invited for s in self._unanswered()) or self._controller.is_awaited()

    def _attend(self) -> None:
        with self.sessions.changed:
            if not self._attending and self._unanswered():
                self._attending = True
                threading.Thread(target=self._prompt, name="amonarch-console", daemon=True).start()

    def _still_attending(self) -> bool:
        with self.sessions.changed:
            # Lingers, so that a rank which runs to its next breakpoint finds the same console.
            self._attending = bool(self.sessions.changed.wait_for(self._unanswered, 1.0))
            return self._attending

    def _prompt(self) -> None:
        """On a thread of its own, since the program's may be blocked in `.item()`."""
        console: Console | None = None
        told: set[DebugSession] = set()
        while self._still_attending():
            screen = self._screen()
            # With two meshes paused, one has the keyboard until it is done.
            if screen and self._visible() and screen.is_free() and _keyboard.acquire(timeout=POLL):
                try:
                    console = console or Console(self.sessions, screen, self._visible)
                    while self._visible() and screen.is_free():
                        console.step()
                    console.write_late()
                except Exception:  # the other ways in must go on working
                    _log.exception("amonarch: cannot prompt here")
                    self._can_prompt = False
                finally:
                    _keyboard.release()
                continue
            if self._visible():
                console = None  # so that the next one shows again where the rank is
            time.sleep(2 * POLL)
            since = time.monotonic() - (_SCREEN_PATIENCE if screen else 0)
            untold = [session for session in self._visible() if session not in told]
            if any(session._prompted_at < since for session in untold):
                told = set(self._visible())
                self._tell(untold, screen is not None)

    def _tell(self, sessions: list[DebugSession], has_screen: bool) -> None:
        if sessions:
            first = sessions[0]
            _log.warning(
                "amonarch: %s paused in %s at %s:%d. %s `amonarch debug %d` in a terminal.",
                name_ranks(self._controller, sorted({session.rank for session in sessions})),
                first.function,
                first.filename,
                first.lineno,
                "For a prompt, await the result, or run" if has_screen else "To attach, run",
                os.getpid(),
            )


_keyboard = threading.Lock()
