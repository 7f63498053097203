"""`mesh.debugger`."""

from __future__ import annotations

from amonarch.controller.future import Future, combine
from amonarch.debugger.sessions import DebugSession, Sessions, check_line
from amonarch.debugger.stacks import ask_each, those_that_answer
from amonarch.errors import UsageError
from amonarch.protocol.debugging import OpenPostMortem, Pause, ReleaseFrames, SessionId
from amonarch.protocol.geometry import Layout
from amonarch.protocol.replies import Failure

_MODES = ("auto", "manual", "ignore")


class Debugger:
    """The paused ranks of one mesh, which `mesh.debugger` gives. Its methods return futures, and
    coordinates select as in `mesh.slice`.
    """

    __slots__ = ("_layout", "_table")

    def __init__(self, table: Sessions, layout: Layout) -> None:
        self._table = table
        self._layout = layout

    def __repr__(self) -> str:
        return f"<Debugger mode={self.mode!r}, {len(self._matching({}))} paused>"

    @property
    def mode(self) -> str:
        """What a breakpoint does, on every view of these workers.

        `"auto"` prompts in the terminal or notebook, or logs how to attach. `"manual"` waits for
        this object's methods. `"ignore"` runs on.
        """
        return self._table.mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in _MODES:
            raise ValueError(f"the debugger's mode must be one of {_MODES}, not {mode!r}")
        self._table.set_mode(mode)

    @property
    def post_mortem(self) -> bool:
        """Whether a `RemoteException` that nothing catches opens the prompt in the worker's frame.

        It starts as true if `AMONARCH_POST_MORTEM` is 1.
        """
        return self._table.post_mortem

    @post_mortem.setter
    def post_mortem(self, on: bool) -> None:
        self._table.post_mortem = bool(on)

    @property
    def sessions(self) -> list[DebugSession]:
        """Those paused now, in rank order."""
        self._table.driven()
        return self._matching({})

    def next(self) -> Future[DebugSession]:
        """The oldest pause that this has not given yet, waiting for one if need be."""
        self._table.driven()
        return self._table.next(self._layout.ranks)

    def cast(self, line: str, /, **coords: int | slice) -> Future[dict[int, str]]:
        """Runs a pdb command on every matching paused rank, and gives each one's output."""
        check_line(line)
        self._table.driven()
        sessions = self._matching(coords)

        def finish(outputs: list[str]) -> dict[int, str]:
            by_rank: dict[int, str] = {}
            for session, output in zip(sessions, outputs, strict=True):
                by_rank[session.rank] = by_rank.get(session.rank, "") + output
            return by_rank

        return combine([session._send(line, str) for session in sessions], finish)

    def console(self) -> Future[None]:
        """Opens the prompt in the terminal or notebook, until the ranks paused now have gone on."""
        if not (sessions := self._matching({})):
            raise UsageError("no rank is paused; mesh.debugger.pause() breaks into what is running")
        return combine([session.console() for session in sessions], lambda _: None)

    def resume_all(self) -> Future[None]:
        """Continues every paused rank of this mesh."""
        return combine([session.resume() for session in self.sessions], lambda _: None)

    def pause(self, /, **coords: int | slice) -> Future[list[DebugSession]]:
        """Breaks into the remote functions now running, and gives the sessions paused by then.

        One that is in a long call to C pauses later, when that returns.
        """
        if self.mode == "ignore":
            raise UsageError("the debugger's mode is 'ignore'; set it to 'auto' or 'manual' first")
        ranks = self._layout.slice(coords).ranks
        asked = ask_each(self._table.controller, Pause, ranks)
        return those_that_answer(asked, lambda _: self._matching(coords))

    def release_frames(self) -> Future[None]:
        """Frees the frames that are kept for `post_mortem()`, and the tensors that they hold."""
        return self._table.controller.ask(self._layout.ranks, ReleaseFrames, lambda _: None)

    def _matching(self, coords: dict[str, int | slice]) -> list[DebugSession]:
        ranks = self._layout.slice(coords).ranks
        return [session for session in self._table.paused() if session.rank in ranks]


def post_mortem(table: Sessions, failure: Failure) -> Future[DebugSession]:
    rank = failure.rank

    def finish(answers: list[dict[int, SessionId | str]]) -> DebugSession:
        found = answers[0][rank]
        if isinstance(found, str):
            raise UsageError(f"no post-mortem for this failure on rank {rank}: {found}")
        if (session := table.find(rank, found)) is None:
            raise UsageError("the post-mortem was ended before it was awaited; open another")
        return session

    failed = (failure.ident, failure.step)
    return table.controller.ask([rank], lambda ident: OpenPostMortem(ident, failed), finish)
