"""What a controller and a supervisor say to each other: JSON, one message a line.

A supervisor forks workers, and speaks for them when they cannot: when they are dead, stopped, or
too busy to say anything. A `serial` tells a rank's worker from those that it replaced.
"""

from __future__ import annotations

import contextlib
import json
from types import UnionType
from typing import NamedTuple, get_args, get_origin, get_type_hints

LONGEST_LINE = 1 << 22
#: How much of the end of a dead process's output goes into the error.
LAST_WORDS = 4000


class Versions(NamedTuple):
    """A remote supervisor's first words. Like `Leave`, they must read the same in every release."""

    rank: int
    versions: dict[str, str]


class Join(NamedTuple):
    """One for each of a supervisor's `workers`.

    `address` is where other workers reach this one, and `gpus` has its devices' UUIDs.
    """

    host: str
    pid: int
    address: str
    local_rank: int | None
    gpus: list[str]
    cores: list[int]
    rank: int
    workers: int


class ForRelay(NamedTuple):
    """The first words on a supervisor's second connection. A `Ping` says that it was taken."""

    ticket: str


class Started(NamedTuple):
    rank: int
    serial: int
    pid: int


class Ended(NamedTuple):
    rank: int
    serial: int
    code: int
    output: str


class Vitals(NamedTuple):
    """`frames_sent` is as of the worker's last heartbeat. `output` is given if it is stopped."""

    rank: int
    serial: int
    frames_sent: int
    stopped: bool
    output: str


class Pong(NamedTuple):
    """Follows the `Vitals` that have changed."""


class Ask(NamedTuple):
    """For the `Join`s of a supervisor whose versions are right. `ticket` is for its relay."""

    interface: str | None
    ticket: str


class Admit(NamedTuple):
    lost_after: float
    path: list[str]
    directory: str


class Start(NamedTuple):
    """All that a worker is told before it dials. Its groups use the IP address `host`.

    With a `secret`, `address` is only a port, on the host at the other end of the line.
    `controller` is the id of that process.
    """

    rank: int
    serial: int
    size: int
    local_rank: int
    local_size: int
    address: str
    secret: str
    host: str
    gpu: int | None
    threads: int
    heartbeat: float
    stall_after: float
    controller: int
    lost_after: float


class End(NamedTuple):
    rank: int


class Ping(NamedTuple):
    pass


class Leave(NamedTuple):
    """With a `refusal`, the supervisor was not wanted."""

    refusal: str = ""


Report = Versions | Join | ForRelay | Started | Ended | Vitals | Pong
Order = Ask | Admit | Start | End | Ping | Leave

_KINDS = {kind.__name__: kind for kind in get_args(Report | Order)}
_FIELD_TYPES = {kind: [*get_type_hints(kind).values()] for kind in _KINDS.values()}


def to_line(message: Report | Order) -> bytes:
    return json.dumps([type(message).__name__, *message]).encode() + b"\n"


def from_line(line: bytes, expected: UnionType = Report | Order) -> Report | Order:
    """Raises `ValueError` if it is no message, or not an `expected` one."""
    message: Report | Order
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        match json.loads(line):
            case [kind, *fields]:
                message = _KINDS[kind](*fields)
                types = _FIELD_TYPES[type(message)]
                if isinstance(message, expected) and all(map(_is_a, message, types)):
                    return message
    raise ValueError(f"{line[:80]!r} is not a message of amonarch's")


def _is_a(value: object, kind: type) -> bool:
    if get_origin(kind) in (list, dict):  # JSON's keys are always strings
        if not isinstance(value, list | dict) or type(value) is not get_origin(kind):
            return False
        items = value.values() if isinstance(value, dict) else value
        return all(isinstance(item, get_args(kind)[-1]) for item in items)
    return isinstance(value, int | float if kind is float else kind)
