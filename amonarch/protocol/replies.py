"""What a worker sends."""

from __future__ import annotations

import signal
import traceback
from typing import Any, NamedTuple

LOST = -1

#: A file, a line number and a function; or nothing.
Origin = tuple[str, int, str] | tuple[()]


def how_it_ended(code: int) -> str:
    """Words for a process's exit status."""
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-code})"


class Failure(NamedTuple):
    """Why a value is missing. It travels with the data, from rank to rank.

    `ident` is the command that failed, or `LOST` if the worker itself did. Failures sort by cause,
    earliest first. `step` is the command within a replay, or counts the mesh's losses. `origin` is
    the user's line, for a replay or a pipe, where the ident does not tell it.
    """

    ident: int
    step: int
    rank: int
    text: str
    exception: bytes = b""
    origin: Origin = ()


class Hello(NamedTuple):
    """The worker is ready."""


class Answer(NamedTuple):
    """To a command that a future waits for. `value` is a `Failure` if there is none."""

    ident: int
    value: Any


class Failed(NamedTuple):
    """A command failed here, rather than upstream."""

    failure: Failure


class Progress(NamedTuple):
    """Each stream's first uncompleted ident. Doubles as the heartbeat."""

    first_uncompleted_ident: dict[str, int]


class GroupBroken(NamedTuple):
    """This rank cannot go on with a collective, so `members` must stop waiting for it."""

    label: str
    members: tuple[int, ...]
    generation: int
    failure: Failure


class Posted(NamedTuple):
    """An entry of the store in which a group's `members` meet. The controller passes it on."""

    name: str
    members: tuple[int, ...]
    key: str
    value: bytes


class Printed(NamedTuple):
    """Lines of output, which follow `left_out` bytes that were not sent."""

    stream: str
    text: str
    left_out: int = 0


class Warned(NamedTuple):
    """A warning about a command, whose line only the controller knows."""

    ident: int
    text: str


class Crashed(NamedTuple):
    """The worker's state can no longer be trusted. `how` goes on from "rank 3"."""

    how: str

    @classmethod
    def by_exception(cls) -> Crashed:
        return cls(f"hit a fault in amonarch:\n{traceback.format_exc()}")


class Drained(NamedTuple):
    """Everything sent before `Exit` has finished."""


Reply = (
    Hello | Answer | Failed | Progress | GroupBroken | Posted | Printed | Warned | Crashed | Drained
)
