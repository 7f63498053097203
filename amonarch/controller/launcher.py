"""What the controller needs of whatever starts its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from amonarch.controller.relays import Relay
from amonarch.protocol.supervision import Vitals
from amonarch.transport.link import Link


def not_launched(error: Exception) -> str:
    """Goes on from "rank 3"."""
    return f"could not be launched, as the controller hit {type(error).__name__}: {error}."


class Launcher(Protocol):
    """All but `shared_memory` are called on the controller's loop."""

    #: Known once the workers have started.
    device: str
    #: Set by the controller. Takes a rank, and words such as "exited with code 1".
    exited: Callable[[int, str], None]
    #: Set by the controller. No restart comes between the losses that are told inside it.
    together: AbstractContextManager[object]
    #: Set by the controller. Takes a rank, its new worker's relay if any, and its serial.
    relayed: Callable[[int, Relay | None, int], None]

    def shared_memory(self, rank: int) -> memoryview | None:
        """For the rank's link, if it runs on this machine."""

    def start(self, rank: int, link: Link) -> None:
        """Has `link` listen, and a new worker dial it."""

    async def run(self) -> None:
        """When cancelled, ends all workers."""

    def vitals(self, rank: int) -> Vitals | None:
        """`None` if nobody can speak for the worker."""

    def end(self, rank: int) -> None: ...

    def epitaph(self, rank: int, printed: str) -> str:
        """Where the worker ran, and its last output, of which `printed` has arrived."""

    def is_queued(self) -> bool:
        """Whether a scheduler is holding the workers back, which no timeout counts."""

    def awaited(self, ranks: Sequence[int]) -> Sequence[int]:
        """Of the ranks that have not started, those that the others wait for."""

    def absence(self, ranks: Sequence[int]) -> str:
        """What to do about ranks that did not come."""
