"""Messages for looking into workers. All of them skip the streams and the flow-control window."""

from __future__ import annotations

import enum
from typing import NamedTuple

from amonarch.protocol.replies import Origin

#: A process id and a serial number, since a worker also speaks for its pipes' producers.
SessionId = tuple[int, int]


class WayOut(enum.Enum):
    """Ways out of a session, which work at any depth of nested prompts."""

    CONTINUE = enum.auto()
    DETACH = enum.auto()  # continue, and forget the breakpoints
    QUIT = enum.auto()
    INTERRUPT = enum.auto()


class Unfinished(NamedTuple):
    """A line so far. It is answered by a `Prompted` with the words that could end it."""

    line: str


class CtrlC(NamedTuple):
    """For a session that is running a command: it prompts again as soon as it can."""


class DebugInput(NamedTuple):
    """The answer to a `Prompted`. `None` is the end of input."""

    session: SessionId
    line: str | WayOut | Unfinished | CtrlC | None


class Pause(NamedTuple):
    ident: int


class Interrupt(NamedTuple):
    ident: int


class OpenPostMortem(NamedTuple):
    """Answered with the new session's id, or with the reason why there is none."""

    ident: int
    failed: tuple[int, int]


class ReleaseFrames(NamedTuple):
    ident: int


class AwaitStreams(NamedTuple):
    """Answered when the streams have run what they hold."""

    ident: int


class AskActivity(NamedTuple):
    ident: int


class StartTrace(NamedTuple):
    ident: int


class StopTrace(NamedTuple):
    """Answered when the streams have run what they hold, or after `patience` seconds."""

    ident: int
    patience: float | None


Request = (
    DebugInput
    | Pause
    | Interrupt
    | OpenPostMortem
    | ReleaseFrames
    | AwaitStreams
    | AskActivity
    | StartTrace
    | StopTrace
)


class Kind(enum.Enum):
    """What a session holds up."""

    STREAM = enum.auto()
    PIPE = enum.auto()
    THREAD = enum.auto()  # one that a function started, so perhaps any stream
    POST_MORTEM = enum.auto()


class Prompted(NamedTuple):
    """Pdb wrote `output`, and waits for a line."""

    session: SessionId
    kind: Kind
    stream: str
    where: tuple[str, int, str]
    output: str
    prompt: str


class Resumed(NamedTuple):
    """The session is over."""

    session: SessionId
    output: str


class Stalled(NamedTuple):
    """Sent each time that a stream has spent `after` more seconds in one command."""

    stream: str
    ident: int
    after: float


Event = Prompted | Resumed | Stalled


class Activity(NamedTuple):
    """What a busy stream is doing. `origin` is the user's line within a replay.

    `waits_for` has the `(rank, stream)` pairs that it cannot finish without; no stream means any.
    `in_collective` is set while it is actually waiting for those ranks.
    """

    stream: str
    ident: int
    step: int
    name: str
    seconds: float
    origin: Origin
    stack: str
    waits_for: tuple[tuple[int, str | None], ...]
    in_collective: bool


class Slice(NamedTuple):
    """A command in a trace. Times are nanoseconds since the epoch."""

    stream: str
    ident: int
    name: str
    origin: Origin
    start: int
    end: int
