"""Brings ranks' standstills to one of them, which tells those that are deadlocked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container

from amonarch.protocol.replies import Posted
from amonarch.worker.comms.deadlocks import Standstill, deadlocked, who_does_what
from amonarch.worker.comms.stores import Noticeboard


class Arbiter:
    """`lost` gives the ranks that are gone, and have not been replaced."""

    def __init__(self, board: Noticeboard, lost: Callable[[], Container[int]]) -> None:
        self._board, self._lost = board, lost
        self._standstills: dict[str, dict[int, Standstill]] = {}
        board.subscribe("standstill", self._arbitrate)

    def report(self, standstill: Standstill) -> None:
        """To the first rank that lives, which so hears of every wait in a cycle."""
        lost = self._lost()
        arbiter = next(rank for rank in itertools.count() if rank not in lost)
        self._board.post(Posted("standstill", (arbiter,), "", standstill.encode()))

    def verdict(self, stream: str, call: str) -> str | None:
        """Who waits for what, if this rank's wait in the call can never end."""
        judged, _, text = self._board.entries["deadlock"].get(stream, b"").decode().partition("|")
        return text if judged == call else None

    def forget(self, stream: str) -> None:
        self._standstills.pop(stream, None)

    def _arbitrate(self, _: str, payload: bytes) -> None:
        new = Standstill.decode(payload)
        latest = self._standstills.setdefault(new.stream, {})
        latest[new.rank] = new
        if stuck := deadlocked([each for each in latest.values() if each.call == new.call]):
            text = who_does_what((each.rank, each.doing) for each in stuck)
            ranks = tuple(each.rank for each in stuck)
            self._board.post(Posted("deadlock", ranks, new.stream, f"{new.call}|{text}".encode()))
