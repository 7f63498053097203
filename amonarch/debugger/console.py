"""The prompt that a person types at: pdb, plus a few commands for many ranks."""

from __future__ import annotations

import contextlib
import functools
import re
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from amonarch.controller.future import Future, combine
from amonarch.debugger.sessions import DebugSession, Sessions, held_by
from amonarch.debugger.stacks import ask_each, collect, name_ranks, waits_on
from amonarch.errors import AmonarchError
from amonarch.protocol.debugging import AskActivity, Kind, Unfinished, WayOut

HELP = """\
Commands for many ranks
=======================
ranks                     list what is paused
rank 2, rank dp=1 tp=0    switch; again for that rank's next paused stream
cast p x                  run a command on all that are paused; equal answers are merged
cast dp=0 tp=0:2 p x      the same on a slice of the mesh
continue all, quit all    also `c all` and `q all`
"""
POLL = 0.05
# The prompt moves on from a step that waits for another paused rank. It stays with one that is
# merely slow, or a line typed ahead would run on the wrong rank.
_ANSWER_PATIENCE = 1.0
_LONGEST_WAIT = 120.0
_COORDS = r"(?:\w+=-?\d*:?-?\d+:?[ ,]*)"


_COMMANDS = ("cast", "rank", "ranks")

#: Given a line so far, the words that its last one could be.
Complete = Callable[[str], list[str]]


class Withdrawn(Exception):
    """The prompt was taken back before a line came."""


class Screen(Protocol):
    def write(self, text: str) -> None: ...

    def read(self, prompt: str, wanted: Callable[[], bool], complete: Complete) -> str | None:
        """A line, or `None` at the end of input. Raises `Withdrawn` once it is not `wanted`."""

    def wait(self, done: Callable[[], bool], interrupt: Callable[[], None]) -> None:
        """Passes on Ctrl-C until a command is `done`, which takes a moment to tell."""


class Console:
    """`visible` gives the sessions that it may talk to, for as long as a prompt is `wanted`."""

    def __init__(
        self,
        table: Sessions,
        screen: Screen,
        visible: Callable[[], list[DebugSession]],
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._wanted = wanted
        self._table = table
        self._screen = screen
        self._visible = visible
        self._current: DebugSession | None = None
        self._announced: set[DebugSession] = set()
        self._late: list[tuple[DebugSession, Future[str]]] = []

    def step(self) -> None:
        """Prompts for one line and runs it; or waits a moment, if nothing is ready for one."""
        self.write_late()
        if not self._ready():
            time.sleep(POLL)
            return
        session = self._choose()
        if session is None:
            return
        try:
            line = self._screen.read(
                self._prompt(session),
                lambda: session in self._ready() and self._wanted(),
                functools.partial(_endings, session),
            )
            self._run(session, line)
        except Withdrawn:
            pass
        except (AmonarchError, ValueError, IndexError) as error:
            self._screen.write(f"*** {error}\n")

    def _ready(self) -> list[DebugSession]:
        return [session for session in self._visible() if not session._is_busy]

    def _choose(self) -> DebugSession | None:
        if self._current is None or not self._current.paused:
            time.sleep(2 * POLL)  # ranks tend to pause together, and are announced together
        ready = self._ready() if self._wanted() else []
        self._announced &= set(self._visible())
        if new := [session for session in ready if session not in self._announced]:
            hint = " `ranks` lists them; `help` has more." if len(ready) > 1 else ""
            self._screen.write(f"amonarch: {self._name(new)} paused.{hint}\n")
            self._announced.update(new)
        if ready and self._current not in ready:
            # Stay with the rank that the user was on, as when it runs to its next breakpoint.
            last = self._current.rank if self._current else None
            self._switch(next((s for s in ready if s.rank == last), ready[0]))
        return self._current if ready else None

    def _switch(self, session: DebugSession) -> None:
        self._current = session
        self._screen.write(session._location)

    def _prompt(self, session: DebugSession) -> str:
        parts = [f"rank {session.rank}", *(f"{k}={v}" for k, v in session.coords.items())]
        if session._kind is Kind.POST_MORTEM:
            parts.append("post-mortem")
        elif session.stream != "main":
            parts.append(session.stream)
        return f"[{' '.join(parts)}] {session._prompt}"

    def _run(self, session: DebugSession, line: str | None) -> None:
        text = line.strip() if line is not None and "Pdb" in session._prompt else ""
        if text == "ranks":
            for each in self._visible():
                state = " (running a command)" if each._is_busy else ""
                self._screen.write(f"{'*' if each is session else ' '} {each._describe()}{state}\n")
        elif match := re.fullmatch(rf"rank +(\d+|{_COORDS}+)", text):
            matching = self._select(match[1])
            at = matching.index(session) + 1 if session in matching else 0
            self._switch(matching[at % len(matching)])
        elif match := re.fullmatch(rf"cast +({_COORDS}*)(?<=[ ,])([^ =].*)", text):
            self._send(self._select(match[1]), match[2], labelled=True)
        elif re.fullmatch(r"(c|cont|continue) +all", text):
            self._send(self._visible(), WayOut.CONTINUE)
        elif re.fullmatch(r"(q|quit) +all", text):
            self._send(self._visible(), WayOut.QUIT)
        else:
            self._send([session], line)
            if text in ("h", "help"):
                self._screen.write(HELP)

    def _select(self, text: str) -> list[DebugSession]:
        ranks: Sequence[int]
        if text.isdigit():
            ranks = [int(text)]
        else:
            coords = {name: _index(at) for name, at in re.findall(r"(\w+)=([-\d:]+)", text)}
            ranks = self._table.controller.layout.slice(coords).ranks
        if matching := [session for session in self._ready() if session.rank in ranks]:
            return matching
        raise ValueError("no such rank is at a prompt; `ranks` lists those that are")

    def _send(
        self, sessions: list[DebugSession], line: str | WayOut | None, labelled: bool = False
    ) -> None:
        sent = [(session, session._send(line, str)) for session in sessions]
        self._await_answers(sent)
        late = [pair for pair in sent if not pair[1].done()]
        self._write_answers([pair for pair in sent if pair not in late], labelled)
        self._late += late
        if late and self._ready() and self._wanted():
            who = self._name([session for session, _ in late])
            self._screen.write(f"amonarch: {who} still running; it may wait for a paused rank.\n")

    def _await_answers(self, sent: list[tuple[DebugSession, Future[str]]]) -> None:
        answered = combine([future for _, future in sent], list)
        start = checked = time.monotonic()
        given_up = False

        def running() -> list[DebugSession]:
            return [session for session, future in sent if not future.done()]

        def done() -> bool:
            nonlocal checked, given_up
            with contextlib.suppress(TimeoutError):
                answered.exception(POLL)
            if not answered.done() and time.monotonic() - checked > _ANSWER_PATIENCE:
                given_up = checked - start > _LONGEST_WAIT or self._wait_for_a_prompt(running())
                checked = time.monotonic()
            return given_up or answered.done() or not self._wanted()

        def interrupt() -> None:
            for session in running():
                session._interrupt()

        with contextlib.suppress(Withdrawn):  # the answers are then written when they come
            self._screen.wait(done, interrupt)

    def _wait_for_a_prompt(self, sessions: list[DebugSession]) -> bool:
        survey = collect(ask_each(self._table.controller, AskActivity), _ANSWER_PATIENCE)
        at_prompts = [other for other in self._table.paused() if not other._inputs]
        return waits_on(survey, held_by(sessions), held_by(at_prompts))

    def write_late(self) -> None:
        done = [pair for pair in self._late if pair[1].done()]
        self._late = [pair for pair in self._late if pair not in done]
        self._write_answers(done, any(session is not self._current for session, _ in done))

    def _write_answers(self, done: list[tuple[DebugSession, Future[str]]], labelled: bool) -> None:
        merged: dict[str, list[DebugSession]] = {}
        for session, future in done:
            error = future.exception()
            merged.setdefault(f"*** {error}\n" if error else future.result(), []).append(session)
        for output, sessions in merged.items():
            if labelled and output:
                output = f"{self._name(sessions)}:\n{textwrap.indent(output, '  ')}"
            self._screen.write(output)

    def _name(self, sessions: list[DebugSession]) -> str:
        return name_ranks(self._table.controller, sorted({session.rank for session in sessions}))


def _endings(session: DebugSession, line: str) -> list[str]:
    words = [word for word in _COMMANDS if word.startswith(line)]
    with contextlib.suppress(TimeoutError, AmonarchError):
        command = re.sub(rf"^cast +{_COORDS}*", "", line)
        words += session._send(Unfinished(command), str.split).result(5 * _ANSWER_PATIENCE)
    return sorted(words)


def _index(text: str) -> int | slice:
    if ":" not in text:
        return int(text)
    return slice(*(int(end) if end else None for end in text.split(":")))
