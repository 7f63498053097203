"""What the controller sends. All but a `Batch` skip the streams' queues and the window."""

from __future__ import annotations

from typing import NamedTuple

from amonarch.protocol.commands import AnyCommand
from amonarch.protocol.debugging import Request
from amonarch.protocol.metadata import Meta
from amonarch.protocol.replies import Failure, GroupBroken, Posted


class Batch(NamedTuple):
    """`(stream, first ident, bytes of data, commands)` runs, in ident order.

    `epoch` counts the `AbortGroup` and `Replaced` messages sent before it.
    """

    epoch: int
    runs: list[tuple[str, int, int, list[AnyCommand]]]


class AskStatus(NamedTuple):
    ident: int


class PeerLost(NamedTuple):
    failure: Failure


class AbortGroup(NamedTuple):
    """Collectives on the group fail until `epoch`, when its members connect anew."""

    broken: GroupBroken
    epoch: int


class Replaced(NamedTuple):
    """From `epoch` on, these ranks have new workers, and their groups connect anew."""

    ranks: tuple[int, ...]
    epoch: int


class LostView(NamedTuple):
    ref: int
    meta: Meta
    offset: int


class Restore(NamedTuple):
    """To a new worker: the refs that were live when its predecessor was lost, by `failure`.

    Each of `storages` lists tensors that share memory. `loans` has the refs of a loan's two ends
    and of its tensor, and its uses so far.
    """

    failure: Failure
    storages: list[list[LostView]]
    objects: list[int]
    loans: list[tuple[int, int, int, int]]


class Retire(NamedTuple):
    """Every rank has finished this stream's work, so its threads and groups can go.

    A later command for the stream makes them anew.
    """

    stream: str


class Exit(NamedTuple):
    """Finish what is queued, then say `Drained`."""


Message = (
    Batch
    | AskStatus
    | PeerLost
    | AbortGroup
    | Posted
    | Replaced
    | Restore
    | Retire
    | Exit
    | Request
)
