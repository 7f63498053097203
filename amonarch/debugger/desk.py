"""One controller's debugger: takes the workers' events, and finds somebody to answer a pause."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from amonarch.controller.backend import Backend
from amonarch.controller.future import Future, combine
from amonarch.controller.observer import Observer
from amonarch.controller.sites import Site, name_cells
from amonarch.debugger import aftermath, api, attention
from amonarch.debugger.console import POLL, Console
from amonarch.debugger.hangs import Deadlocks, Stalls
from amonarch.debugger.screens import Notebook, Terminal, await_no_prompt
from amonarch.debugger.server import Server
from amonarch.debugger.sessions import DebugSession, MakeError, Sessions
from amonarch.debugger.stacks import RankStream, ask_each, name_ranks
from amonarch.debugger.status.survey import Chronicle
from amonarch.errors import AmonarchError, MeshClosed
from amonarch.protocol.debugging import AwaitStreams, Event, Stalled
from amonarch.protocol.replies import LOST, Failure

_log = logging.getLogger("amonarch")
# A screen that is busy for this long gets a note on how to reach the paused ranks.
_SCREEN_PATIENCE = 1.0


class Desk(Observer):
    def __init__(self, controller: Backend) -> None:
        self.sessions = Sessions(controller, self._attend)
        self._controller = controller
        self.chronicle = Chronicle(self.sessions)
        self._server = Server(self.sessions, self.chronicle)
        self._attention = attention.WaitTracker(self.sessions)
        self._examined: Failure | None = None
        self._stalls = Stalls(self.sessions)
        self._deadlocks = Deadlocks(self.sessions, self._is_attended)
        self._attending = False
        self._can_prompt = True
        controller.observer = self

    def open(self) -> None:
        """Lets the command line find this controller."""
        if self._controller.closed is None:
            self._server.start()
            aftermath.follow_uncaught_errors()

    def received(self, rank: int, event: Event) -> None:
        if isinstance(event, Stalled):
            self._stalls.report(rank, event)
        else:
            self.sessions.received(rank, event)

    def blocked(self, behind: Callable[[], list[RankStream]]) -> None:
        if not self._attention.take(behind):
            self._deadlocks.check(behind)

    def post_mortem(self, failure: Failure) -> Future[DebugSession]:
        return api.post_mortem(self.sessions, failure)

    def examine(self, failure: Failure) -> None:
        session = self.post_mortem(failure).result()
        with contextlib.suppress(KeyboardInterrupt):
            session.console().result()
        session.resume()

    def failed(self, failure: Failure, site: Site | None) -> None:
        self.chronicle.failed(failure, site)

    def uncaught(self, failure: Failure) -> None:
        if self._offers_post_mortem() and failure != self._examined:
            self._examined = failure
            try:
                self.examine(failure)
            except AmonarchError as error:
                _log.warning("amonarch: %s", error)

    def ending(self, unseen: Callable[[], Failure | None] | None) -> None:
        """An error that closes the mesh on its way out would leave no frame to look at."""
        if not self._offers_post_mortem():
            return
        with contextlib.suppress(KeyboardInterrupt):  # the mesh must still be closed
            observer, failure = aftermath.failure_behind(sys.exception()) or (self, None)
            if failure is None and unseen is not None:
                self._await_streams()
                failure = unseen()
            if failure is not None and observer is self and failure.ident != LOST:
                if failure != self._examined:
                    print(name_cells(failure.text), end="", file=sys.stderr, flush=True)
                self.uncaught(failure)

    def _offers_post_mortem(self) -> bool:
        return self.sessions.post_mortem and self._controller.closed is None

    def _await_streams(self) -> None:
        """Or until one is paused with nobody to answer, which closing will deal with."""
        idle = combine([*ask_each(self._controller, AwaitStreams).values()], list)
        while not idle.done() and (self.sessions.mode == "auto" or not self.sessions.held(0)):
            with contextlib.suppress(TimeoutError):
                idle.exception(POLL)

    def lost(self, rank: int, error: MakeError) -> None:
        self.chronicle.lost(rank)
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
        if self._attending:  # or the process could exit with its terminal in the editor's mode
            await_no_prompt()

    def _is_attended(self, session: DebugSession) -> bool:
        return self._server.attached or self._needs_console(session)

    def _needs_console(self, session: DebugSession) -> bool:
        return not session._claimed and (self.sessions.mode == "auto" or session._invited)

    def _unanswered(self) -> list[DebugSession]:
        return list(filter(self._needs_console, self.sessions.paused()))

    def _visible(self) -> list[DebugSession]:
        return [] if self._server.attached else self._unanswered()

    def _screen(self) -> Terminal | Notebook | None:
        return (Notebook.find() or Terminal.find()) if self._can_prompt else None

    def _wants_prompt(self) -> bool:
        visible = self._visible()
        return bool(visible) and (not attention.is_interactive() or self._attention.is_on(visible))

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
        screen, last_prompt = None, 0.0
        with contextlib.suppress(MeshClosed):
            while self._still_attending():
                screen = self._screen() if console is None else screen
                if screen and self._can_prompt and self._may_use(screen):
                    console = console or Console(
                        self.sessions, screen, self._visible, self._wants_prompt
                    )
                    self._converse(console, screen)
                    last_prompt = time.monotonic()
                    continue
                if self._visible():
                    console = None  # so that the next one shows again where the rank is
                time.sleep(2 * POLL)
                since = time.monotonic() - (_SCREEN_PATIENCE if screen else 0)
                untold = [session for session in self._visible() if not session._announced]
                if last_prompt < since and any(each._prompted_at < since for each in untold):
                    self._tell(untold, screen is not None)

    def _may_use(self, screen: Terminal | Notebook) -> bool:
        return screen.is_free() and self._wants_prompt()

    def _converse(self, console: Console, screen: Terminal | Notebook) -> None:
        try:
            with screen.taken():
                while self._may_use(screen):
                    console.step()
            console.write_late()
        except MeshClosed:
            pass
        except Exception:  # the other ways in must go on working
            _log.exception("amonarch: cannot prompt here")
            self._can_prompt = False

    def _tell(self, sessions: list[DebugSession], has_screen: bool) -> None:
        for session in sessions:
            session._announced = True
        first = sessions[0]
        here = "For a prompt, run `await mesh.debugger.console()` here, or"
        _log.warning(
            "amonarch: %s paused in %s at %s. %s `amonarch debug %d` in a terminal.",
            name_ranks(self._controller, sorted({session.rank for session in sessions})),
            first.function,
            name_cells(f"{first.filename}:{first.lineno}"),
            here if has_screen and attention.is_interactive() else "To attach, run",
            os.getpid(),
        )
